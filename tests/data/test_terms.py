"""The compiled analysis, against the definition that stored runs were trained with."""

import collections
import itertools
import re
import unicodedata

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hypdist.data import corpus
from hypdist.data.cache import Cache
from hypdist.data.rows import Row
from hypdist.encoders.bag import featurizers, terms
from hypdist.encoders.bag.terms import Analyzer

MARKS = "".join(c for c in map(chr, range(0x300, 0x10000)) if unicodedata.category(c)[0] == "M")


def words_of(text):
    """With symbols: each word, and its kind, found one character at a time."""

    def wordy(character):
        return character.isalnum() or character == "_" or unicodedata.category(character)[0] == "M"

    words, last, text = [], None, f" {text} "
    for before, here, after in zip(text, text[1:], text[2:], strict=False):
        category = unicodedata.category(here)[0]
        sign = here in "-‐‑–" and wordy(before) != wordy(after)
        kind = "symbol" if sign or category == "S" or here in "#%&*@" else "letters" if wordy(here) else None
        kind = "syllable" if here.isalnum() and terms.UNSPACED.match(here) else kind
        if last and (category == "M" or kind == last == "letters"):
            words[-1][0] += here
        else:
            words += [[here, kind, last]] * bool(kind)
            last = kind
    return words


def defined(text, ngrams, char_ngrams, opening_words, marks, symbols=False):
    text = unicodedata.normalize("NFC", text).lower()
    words = spelled = re.findall(rf"[\w{MARKS * marks}]+", text)
    if symbols:
        parts = words_of(text)
        words, spelled = [part[0] for part in parts], [part[0] for part in parts if part[1] == "letters"]
    found = {" ".join(words[i : i + n]) for n in range(1, ngrams + 1) for i in range(len(words) - n + 1)}
    found |= {f"^{word}" for word in words[:opening_words]}
    for n, i in itertools.product((2, 3), range(len(words))) if symbols else ():
        if [part[1:] for part in parts[i + 1 : i + n]] == [["syllable", "syllable"]] * (n - 1):
            found.add(" ".join(words[i : i + n]))
    for word in (f"<{word}>" for word in spelled):
        found |= {f"#{word[i : i + n]}" for n in range(2, char_ngrams + 1) for i in range(len(word) - n + 1)}
    return sorted(found)


AWKWARD = st.text("aB _-'\0\n\xa0ΣİßǅΩ²٣é\u0301\u0338=हि東京ไที่+#😀𝐀\U000e0100", max_size=12)


@settings(max_examples=300)
@given(
    st.lists(AWKWARD | st.text(max_size=20), min_size=1, max_size=5),
    st.tuples(
        st.integers(1, 4), st.sampled_from([0, 2, 4, 10]), st.integers(0, 3), st.booleans(), st.booleans()
    ),
)
@example(["ΟΔΟΣ ΟΔΟΣ.Α İx", "", "?!"], (2, 4, 1, True))
@example([""], (2, 4, 1, True))
def test_the_terms_are_those_of_the_definition(texts, options):
    terms, rows = Analyzer(*options)(texts)
    found = [terms.take(ids).to_pylist() for ids in np.split(rows.values, rows.starts[1:-1])]
    assert found == [defined(text, *options) for text in texts]
    assert found == [*map(Analyzer(*options).of_one, texts)]


def test_a_few_texts_get_the_same_features_as_many():
    analyzer, texts = Analyzer(2, 3, 1, True, True), ["Straße -5", "", "東京都 tower", "unknown"]
    names = analyzer(texts[:3]).terms.to_pylist()[::-2]
    known, idf = {name: i for i, name in enumerate(names)}, np.linspace(1, 9, len(names), dtype=np.float32)
    weights, ids = analyzer.weighted(texts, known, idf)
    of_many, ids_of_many = analyzer.weighted(texts * 50, known, idf)
    assert weights.lengths().tolist() == of_many.lengths()[:4].tolist() and len(ids) > 10
    np.testing.assert_array_equal(ids, ids_of_many[: len(ids)], strict=True)
    np.testing.assert_array_equal(weights.values, of_many.values[: len(ids)], strict=True)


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


def test_symbols_tell_texts_apart():
    texts = ["A+", "A-", "B+", "B-", "A", "C", "C++", "C#", "5", "-5", "$5", "5%", "<5", ">5", "👍", "👎"]
    rows = Analyzer(2, 0, 0, True, True)(texts).rows
    assert len({row.tobytes() for row in np.split(rows.values, rows.starts[1:-1])}) == len(texts)
    assert Analyzer(1, 0, 0, True, True)(["non-fat - (raw), ok?"]).terms.to_pylist() == [
        "fat",
        "non",
        "ok",
        "raw",
    ]
