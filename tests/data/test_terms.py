"""The compiled analysis, against the definition that stored runs were trained with."""

import collections
import re
import unicodedata

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hypdist.data import corpus, featurizers
from hypdist.data.cache import Cache
from hypdist.data.rows import Row
from hypdist.data.terms import Analyzer

MARKS = "".join(c for c in map(chr, range(0x300, 0x10000)) if unicodedata.category(c)[0] == "M")


def defined(text, ngrams, char_ngrams, opening_words, marks):
    words = re.findall(rf"[\w{MARKS * marks}]+", unicodedata.normalize("NFC", text).lower())
    found = {" ".join(words[i : i + n]) for n in range(1, ngrams + 1) for i in range(len(words) - n + 1)}
    found |= {f"^{word}" for word in words[:opening_words]}
    for word in (f"<{word}>" for word in words):
        found |= {f"#{word[i : i + n]}" for n in range(2, char_ngrams + 1) for i in range(len(word) - n + 1)}
    return sorted(found)


AWKWARD = st.text("aB _-'\0\n\xa0ΣİßǅΩ²٣é\u0301\u0338=हि東😀𝐀\U000e0100", max_size=12)


@settings(max_examples=150)
@given(
    st.lists(AWKWARD | st.text(max_size=20), min_size=1, max_size=5),
    st.tuples(st.integers(1, 4), st.sampled_from([0, 2, 4, 10]), st.integers(0, 3), st.booleans()),
)
@example(["ΟΔΟΣ ΟΔΟΣ.Α İx", "", "?!"], (2, 4, 1, True))
@example([""], (2, 4, 1, True))
def test_the_terms_are_those_of_the_definition(texts, options):
    terms, rows = Analyzer(*options)(texts)
    found = [terms.take(ids).to_pylist() for ids in np.split(rows.values, rows.starts[1:-1])]
    assert found == [defined(text, *options) for text in texts]


def test_keys_too_large_for_32_bits():
    texts = [f"w{i} x" for i in range(50_000)]
    terms, rows = Analyzer(2, 0, 0, True)(texts)
    assert terms.take(rows.values[rows.starts[-2] :]).to_pylist() == ["w49999", "w49999 x", "x"]


def test_many_chunks_give_the_commonest_terms_and_each_rows_features(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "CHUNK_ROWS", 7)
    rng = np.random.default_rng(0)
    texts = [""] * 7 + [" ".join(f"é{n}" for n in rng.zipf(1.5, rng.integers(5))) for _ in range(60)]
    cache = Cache(tmp_path)
    rows = corpus.from_rows(cache, (Row(["a"], text) for text in texts), "rows", "key", 1)
    vocabulary = featurizers.fit(cache, rows, 2, 3, 50)
    bags = featurizers.features_of(cache, rows, vocabulary, packed=True)

    terms = [defined(text, 2, 3, 0, True) for text in texts]
    counts = collections.Counter(term for row in terms for term in row)
    assert vocabulary.terms == sorted(sorted(counts, key=lambda term: (-counts[term], term))[:50])
    found = [[vocabulary.terms[i] for i in ids] for ids in np.split(bags.ids, bags.weights.starts[1:-1])]
    assert found == [[term for term in row if term in vocabulary.terms] for row in terms]
