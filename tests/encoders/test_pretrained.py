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
from tests.tiny_model import TEXT_FAMILIES, as_sentence_model, with_prompt, write_files, write_model


def loaded(source):
    tokenizer = describe(str(source))
    body = Transformer(TextShape(**tokenizer.network), nnx.Rngs(0))
    load_weights(body, str(source), tokenizer)
    return tokenizer, body


def embed(source, texts, **options):
    """The texts' token ids, and their pooled outputs."""
    tokenizer, body = loaded(source)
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


@pytest.mark.parametrize(
    "family",
    [
        "bert",
        *(pytest.param(family, marks=[pytest.mark.slow, pytest.mark.sweep]) for family in TEXT_FAMILIES[1:]),
    ],
)
def test_a_text_gives_the_same_alone_packed_in_parts_and_recomputed(tmp_path, family):
    ids, together = embed(model := write_model(tmp_path / "model", family), TEXTS * 2)
    assert ids[:2] == [[2, 5, 16, 3], [2, 3]] and ids[2] == [2, *[7] * 14, 3]
    np.testing.assert_allclose(embed(model, TEXTS[:1])[1][0], together[0], atol=1e-5)
    np.testing.assert_allclose(embed(model, TEXTS * 2, parts=3, remat=True)[1], together, atol=1e-5)
    assert 1e-4 < np.abs(embed(model, TEXTS * 2, dtype="bfloat16")[1] - together).max() < 0.05


@pytest.mark.parametrize(
    "family, pooling",
    [("mpnet", "max"), ("modernbert", "mean"), pytest.param("bert", "cls", marks=pytest.mark.slow)],
)
def test_texts_padded_beyond_the_limit_give_what_packed_ones_do(tmp_path, family, pooling):
    model = with_prompt(write_model(tmp_path / "model", family), "noise1 ")
    as_sentence_model(model, {"pooling_mode": pooling, "include_prompt": False})
    ids, packed = embed(write_files(model, sentence_bert_config={"max_seq_length": 16}), TEXTS)
    padded = np.int32([row + [0] * (20 - len(row)) for row in ids])
    found = nnx.jit(lambda body: body.padded(padded, padded > 0))(loaded(model)[1])
    np.testing.assert_allclose(found, packed, atol=1e-5)


@pytest.mark.parametrize(
    "damage, message",
    [
        ({"model_type": "t5"}, "architecture 't5', and hypdist knows bert"),
        ({"auto_map": {"AutoModel": "code.Model"}}, "own code never runs"),
        ({"position_embedding_type": "relative_key"}, "position_embedding_type .* only a plain bert encoder"),
        ({"num_hidden_layers": 2}, "lacks layer.1"),
        ({"intermediate_size": 7}, "must be finite and of shape"),
        ({"max_position_embeddings": 8}, "positions.embedding must be finite and of shape"),
        (lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"), "are pickles"),
        (lambda folder: (folder / "tokenizer.json").unlink(), r"neither tokenizer.json nor vocab.txt"),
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
    " Two  spaces,\ta [MASK] and a <mask> in a line\n",
    "A text that goes on and on. " * 120,
]


def assert_as_sentence_transformers(name, texts):
    reference = pytest.importorskip("sentence_transformers").SentenceTransformer(str(name), device="cpu")
    ids, ours = embed(name, texts)
    prompt = reference.prompts.get(reference.default_prompt_name)
    assert ids == [reference.preprocess([text], prompt=prompt)["input_ids"][0].tolist() for text in texts]
    if type(reference[-1]).__name__ == "Normalize":
        ours = ours / np.linalg.norm(ours, axis=1, keepdims=True)
    np.testing.assert_allclose(ours, reference.encode(texts, batch_size=2), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.torch
@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "answerdotai/ModernBERT-base",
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
    pytest.importorskip("sentence_transformers")
    if isinstance(name, dict):
        real = hub.folder_of("sentence-transformers/all-MiniLM-L6-v2", *hub.DESCRIPTIONS, "model.safetensors")
        shutil.copytree(real, tmp_path / "model", ignore=shutil.ignore_patterns("1_Pooling"))
        pooling = {"word_embedding_dimension": 384, "pooling_mode_mean_tokens": False} | name
        name = as_sentence_model(tmp_path / "model", pooling)
    assert_as_sentence_transformers(name, REAL_TEXTS)


LEFT = {"truncation_side": "left"}
ROTARY = {
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "full_attention": {"rope_type": "default", "rope_theta": 50.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 7.0},
    },
}


@pytest.mark.slow
@pytest.mark.torch
@pytest.mark.parametrize("pooling", [{}, {"include_prompt": False}], ids=str)
@pytest.mark.parametrize(
    "family, config, tokenizer, mode",
    [
        ("bert", {"hidden_act": "silu", "layer_norm_eps": 0.1}, LEFT, "mean"),
        ("bert", {"hidden_act": "gelu_new"}, {"do_lower_case": False}, "cls"),
        ("mpnet", {"max_position_embeddings": 202}, {"padding_side": "right"}, "max"),
        ("modernbert", {"global_rope_theta": 30.0, "local_rope_theta": 5.0, "norm_eps": 0.1}, {}, "mean"),
        ("modernbert", {"attention_bias": True, "mlp_bias": True, "norm_bias": True} | ROTARY, LEFT, "mean"),
        ("modernbert", {"global_attn_every_n_layers": 1, "hidden_activation": "relu"}, {}, "cls"),
        ("modernbert", {"sliding_window": 5}, {"padding_side": "left"}, "max"),
    ],
)
def test_settings_have_the_effect_that_they_have_in_sentence_transformers(
    tmp_path, family, config, tokenizer, mode, pooling
):
    model = with_prompt(write_model(tmp_path / "model", family, **config), "noise1 noise2 ")
    as_sentence_model(model, {"pooling_mode": mode} | pooling)
    limit = {"max_seq_length": 16 if family == "bert" else 200}
    write_files(model, tokenizer_config=tokenizer, sentence_bert_config=limit)
    long = " ".join(f"key{index}" for index in np.random.default_rng(0).integers(10, size=300))
    assert_as_sentence_transformers(model, ["KEY1 key2 [SEP]", "key3", long])


MINILM, ROBERTA = "sentence-transformers/all-MiniLM-L6-v2", "FacebookAI/roberta-base"
NEW_TOKENS = {"additional_special_tokens": ["(diabetic)"], "added_tokens_decoder": {}}


@pytest.mark.slow
@pytest.mark.torch
@pytest.mark.parametrize(
    "name, settings, without",
    [
        (MINILM, {"do_lower_case": False, "strip_accents": True, "tokenize_chinese_chars": False}, None),
        (MINILM, NEW_TOKENS | {"cls_token": "[MASK]", "add_bos_token": False}, None),
        (MINILM, LEFT, "tokenizer.json"),
        ("sentence-transformers/all-mpnet-base-v2", {}, "tokenizer.json"),
        (ROBERTA, {"add_prefix_space": True}, None),
        (ROBERTA, {}, "tokenizer.json"),
        ("FacebookAI/xlm-roberta-base", {"add_prefix_space": False}, None),
        ("answerdotai/ModernBERT-base", {"add_prefix_space": True, "extra_special_tokens": ["on and"]}, None),
    ],
)
def test_a_real_tokenizer_with_other_settings_gives_the_ids_of_transformers(
    tmp_path, name, settings, without
):
    peer = pytest.importorskip("transformers")
    skipped = shutil.ignore_patterns("*.safetensors", without or "")
    model = shutil.copytree(hub.folder_of(name, *hub.DESCRIPTIONS), tmp_path / "model", ignore=skipped)
    write_files(model, tokenizer_config=settings, config={"vocab_size": 10**6})  # With room for new tokens.
    ours = describe(str(model)).limited(40).encode(Corpus.of([Row([], text) for text in REAL_TEXTS], "texts"))
    theirs = peer.AutoTokenizer.from_pretrained(model)(REAL_TEXTS, truncation=True, max_length=40)
    assert [part.tolist() for part in np.split(ours.values, ours.starts[1:-1])] == theirs["input_ids"]
