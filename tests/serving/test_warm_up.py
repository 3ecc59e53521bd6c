import jax
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import hypdist
from hypdist.data.ragged import Ragged
from hypdist.encoders.pretrained.spec import PretrainedSpec
from hypdist.encoders.pretrained.tokens import Tokenizer, TokenRows
from hypdist.sharding.processes import BatchShare
from tests.serving.running import assert_like, compilations, running
from tests.small_run import LABELS, config, write_rows
from tests.tiny_model import write_model

WORDS = [f"{kind}{index}" for kind in ("key", "noise") for index in range(9)]


def random_texts(rng, count, longest):
    return [" ".join(rng.choice(WORDS, round(longest ** rng.random()))) for _ in range(count)]


def assert_nothing_compiles(classifier, requests):
    """Some programs must compile in the warm-up, which shows that `compilations` sees them."""
    rng = np.random.default_rng(0)
    with compilations() as compiled, running(classifier, max_top_k=8) as client:
        assert compiled
        compiled.clear()
        answers = [client.answers(texts, top_k=int(rng.integers(1, 9))) for texts in requests]
        assert not compiled
    return answers


@settings(max_examples=60)
@given(st.sampled_from([3, 16, 17, 33, 100, 512, 1000, 8192]), st.integers(1, 8), st.data())
def test_the_made_up_tokens_have_every_shape_that_texts_can_have(limit, small, data):
    tokenizer, spec = Tokenizer("", limit, False, {}), PretrainedSpec(source="")
    most, share = spec.serving_batch_size(tokenizer), BatchShare.on(hypdist.make_mesh(1, 1))
    assert most == 1 or most * limit <= 4096

    def shapes(features, rows):
        size = 1 if len(rows) == 1 else small  # As `Ranker.batches` pads them.
        batches = np.split(rows, range(size, len(rows), size))
        return {(size, features.for_batches(batches).read(one, size, share).ids.shape) for one in batches}

    warmed = [shapes(features, np.arange(count)) for count, features in spec.of_every_shape(tokenizer, most)]
    lengths = data.draw(st.lists(st.integers(0, limit) | st.just(2), min_size=1, max_size=20))
    features = TokenRows(Ragged.of([[0] * length for length in lengths], np.int32))
    for rows in np.split(np.arange(len(lengths)), range(most, len(lengths), most)):
        assert shapes(features, rows) <= set().union(*warmed)


@pytest.mark.slow
def test_a_bag_compiles_nothing_later_even_where_many_classes_share_a_text(tmp_path):
    names = ["key0 key1"] * 9 + ["key2"] * 5 + ["key3"]
    labels = [*LABELS, *"abcde"]
    lines = (f"{label}\t{name}\n" for label, name in zip(labels, names, strict=True))
    (tmp_path / "names.tsv").write_text("label\ttext\n" + "".join(lines), encoding="utf-8")
    hypdist.train(config(tmp_path, class_texts=tmp_path / "names.tsv", exclude_own_class=True))
    classifier, rng = hypdist.load(tmp_path / "run", mesh="1x2"), np.random.default_rng(0)
    requests = [random_texts(rng, count, 500) for count in (1, 2, 16, 17, 65, 256)]
    requests += [[name, *others] for name in names[8:] for others in ([], ["key4"] * 20)]
    answers = assert_nothing_compiles(classifier, requests)
    for texts, found in zip(requests[6:8], answers[6:8], strict=True):  # Those that leave out nine classes.
        k = len(found[-1]["labels"])
        expected = [pytest.approx(one.scores[:k], rel=1e-4) for one in classifier.predict(texts, 8)]
        assert [one["scores"] for one in found] == expected
        assert not set(labels[:9]) & set(found[0]["labels"])


@pytest.mark.slow
@pytest.mark.sweep
def test_a_transformer_compiles_nothing_later(tmp_path):
    model = write_model(tmp_path / "model", "modernbert", max_position_embeddings=40)
    options = {"encoder": str(model), "freeze_encoder": True, "dim": 4, "steps": 4, "mesh": "1x1"}
    classifier = hypdist.train(
        hypdist.Config(train=write_rows(tmp_path / "train.tsv"), out=tmp_path / "run", **options)
    )
    rng = np.random.default_rng(0)
    requests = [random_texts(rng, count, longest) for count in (1, 2, 3, 8, 41) for longest in (5, 25, 90)]
    answers = assert_nothing_compiles(classifier, requests)
    assert_like(answers[-1][:8], classifier.predict(requests[-1][:8], len(answers[-1][0]["labels"])))


class Sum(nnx.Module):
    def __init__(self):
        self.table = nnx.Param(jax.random.normal(jax.random.key(0), (1000, 4)))

    def __call__(self, bag):
        return (bag.weights[..., None] * self.table[...][bag.ids]).sum(axis=1)


@pytest.mark.slow
@pytest.mark.sweep
def test_a_users_encoder_of_bags_compiles_nothing_later(tmp_path):
    classifier = hypdist.train(config(tmp_path, ngrams=2, feature_dropout=None), encoder=Sum())
    rng = np.random.default_rng(0)
    assert_nothing_compiles(classifier, [random_texts(rng, count, 2000) for count in (1, 1, 1, 2, 5, 30)])


@pytest.mark.slow
@pytest.mark.sweep
def test_a_users_encoder_of_plain_vectors_is_served_with_a_warning(tmp_path, capfd):
    rows = np.random.default_rng(0).normal(size=(30, 3)).astype(np.float32)
    examples = [(row, index % 5) for index, row in enumerate(rows)]
    settings = hypdist.Config(train=examples, out=tmp_path / "run", dim=4, steps=4, mesh="1x1")
    classifier = hypdist.train(settings, encoder=nnx.Linear(3, 4, rngs=nnx.Rngs(0)))
    with running(classifier) as client:
        assert_like(client.answers(rows[:4].tolist()), classifier.predict(rows[:4]))
        assert client.post([[1, 2]])[0] == 500
    assert "the first requests wait for compiling" in capfd.readouterr().err
