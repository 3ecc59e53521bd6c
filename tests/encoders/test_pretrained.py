import json
import shutil

import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

from hypdist.data.cache import Cache
from hypdist.data.corpus import Corpus
from hypdist.data.ragged import Ragged
from hypdist.data.rows import Row
from hypdist.encoders.pretrained.models import describe, hub, load_weights
from hypdist.encoders.pretrained.tokens import TokenRows
from hypdist.encoders.pretrained.transformer import TextShape, Transformer
from hypdist.sharding.processes import BatchShare
from tests.tiny_model import write_model


def embed(source, texts, **options):
    """The texts' token ids, and their pooled outputs."""
    tokenizer = describe(str(source))
    body = Transformer(TextShape(**tokenizer.network), nnx.Rngs(0))
    load_weights(body, str(source), tokenizer)
    rows = tokenizer.features(Cache(), Corpus.of([Row([], text) for text in texts], "texts"))
    tokens = rows.read(np.arange(len(texts)), len(texts), BatchShare())
    ids = [part.tolist() for part in np.split(rows.texts.values, rows.texts.starts[1:-1])]
    return ids, np.asarray(nnx.jit(lambda body: body(tokens, **options))(body))


@given(st.lists(st.integers(0, 70), min_size=1, max_size=30), st.integers(1, 3))
def test_packing_keeps_each_text_whole_in_one_row(lengths, devices):
    texts, size = Ragged.from_lengths(np.arange(sum(lengths), dtype=np.int32), lengths), 30
    shares = [
        TokenRows(texts).read(np.arange(len(lengths)), size, BatchShare((i,), devices))
        for i in range(devices)
    ]
    ids, positions, owners, counts = map(np.concatenate, zip(*shares, strict=True))
    assert counts.tolist() == lengths + [0] * (size - len(lengths))
    for text, length in enumerate(lengths):
        assert ids[owners == text].tolist() == texts.part(text, text + 1).values.tolist()
        assert (
            positions[owners == text].tolist() == [*range(length)] and (owners == text).any(axis=1).sum() <= 1
        )


def test_shuffled_batches_have_little_padding_and_nearly_always_one_shape():
    rng = np.random.default_rng(0)
    lengths = rng.gamma(4, 4, 20_000).astype(int) + 2
    rows = TokenRows(Ragged.from_lengths(np.zeros(lengths.sum(), np.int32), lengths))
    batches = [rows.read(rng.choice(20_000, 128), 128, BatchShare()).owners for _ in range(100)]
    assert (
        len({batch.shape for batch in batches}) <= 3
        and np.mean([np.mean(batch < 0) for batch in batches]) < 0.2
    )


TEXTS = ["key1 noise2", "", "key3 " * 40, "what key4"]


def test_a_text_gives_the_same_alone_packed_in_parts_and_recomputed(tmp_path):
    ids, together = embed(model := write_model(tmp_path / "model"), TEXTS * 2)
    assert ids[:2] == [[2, 5, 16, 3], [2, 3]] and ids[2] == [2, *[7] * 14, 3]
    np.testing.assert_allclose(embed(model, TEXTS[:1])[1][0], together[0], atol=1e-5)
    np.testing.assert_allclose(embed(model, TEXTS * 2, parts=3, remat=True)[1], together, atol=1e-5)
    assert 1e-4 < np.abs(embed(model, TEXTS * 2, dtype="bfloat16")[1] - together).max() < 0.05


def as_sentence_model(folder, pooling, *more):
    modules = [
        {"name": str(i), "type": f"sentence_transformers.models.{kind}", "path": f"{i}_{kind}" * bool(i)}
        for i, kind in enumerate(["Transformer", "Pooling", *more])
    ]
    (folder / "1_Pooling").mkdir()
    for name, content in {
        "modules": modules,
        "1_Pooling/config": pooling,
        "sentence_bert_config": {"max_seq_length": 8},
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize(
    "damage, message",
    [
        ({"model_type": "mpnet"}, "architecture 'mpnet', and hypdist knows bert"),
        ({"auto_map": {"AutoModel": "code.Model"}}, "own code never runs"),
        ({"position_embedding_type": "relative_key"}, "not a plain bert encoder"),
        ({"num_hidden_layers": 2}, "lacks layer.1"),
        ({"intermediate_size": 7}, "must be finite and of shape"),
        (lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"), "are pickles"),
        (lambda folder: (folder / "tokenizer.json").unlink(), r"cannot read .*tokenizer.json"),
        (
            lambda folder: (folder / "config.json").write_text('{"model_type": "bert"}'),
            "damaged or incomplete",
        ),
        (lambda folder: as_sentence_model(folder, {"pooling_mode": "lasttoken"}), "pools by lasttoken"),
        (
            lambda folder: as_sentence_model(folder, {"pooling_mode": "cls"}, "Dense"),
            "ends in a Dense module",
        ),
        (shutil.rmtree, "is no folder, Hugging Face name or module:factory"),
    ],
)
def test_a_model_that_we_cannot_run_is_a_clear_error(tmp_path, damage, message):
    folder = write_model(tmp_path / "model", **({} if callable(damage) else damage))
    if callable(damage):
        damage(folder)
    with pytest.raises(ValueError, match=message):
        embed(folder, ["key1"])


REAL_TEXTS = [
    "Type 2 diabetes mellitus, with (diabetic) chronic kidney disease; A+",
    "Ünïcödé naïve café, ΟΔΟΣ, Привет мир",
    "東京都に住む 😀 สวัสดี مرحبا",
    "short",
    "A text that goes on and on. " * 120,
]


@pytest.mark.slow
@pytest.mark.torch
@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "intfloat/e5-small-v2",
        "distilbert/distilbert-base-uncased",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
        {"pooling_mode_cls_token": True},
        {"pooling_mode_max_tokens": True},
    ],
    ids=str,
)
def test_ids_and_embeddings_are_those_of_sentence_transformers(name, tmp_path):
    peer = pytest.importorskip("sentence_transformers")
    if isinstance(name, dict):
        real = hub.folder_of("sentence-transformers/all-MiniLM-L6-v2", *hub.DESCRIPTIONS, hub._WEIGHTS)
        shutil.copytree(real, tmp_path / "model", ignore=shutil.ignore_patterns("1_Pooling"))
        pooling = {"word_embedding_dimension": 384, "pooling_mode_mean_tokens": False} | name
        name = str(as_sentence_model(tmp_path / "model", pooling))
    ids, ours = embed(name, REAL_TEXTS)
    reference = peer.SentenceTransformer(name, device="cpu")
    assert (
        ids
        == reference.tokenizer(REAL_TEXTS, truncation=True, max_length=reference.max_seq_length)["input_ids"]
    )
    if type(reference[-1]).__name__ == "Normalize":
        ours = ours / np.linalg.norm(ours, axis=1, keepdims=True)
    np.testing.assert_allclose(ours, reference.encode(REAL_TEXTS), atol=1e-4, rtol=0)
