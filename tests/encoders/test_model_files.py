"""Each setting in a pretrained model's files is honoured or refused. test_pretrained.py has the peers."""

import dataclasses
import json
import shutil

import huggingface_hub
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import hypdist
from hypdist.config.jobs import job_of
from hypdist.data.corpus import Corpus
from hypdist.data.rows import Row
from hypdist.encoders.pretrained import hub, models
from hypdist.encoders.pretrained.models import describe
from hypdist.encoders.pretrained.network import PretrainedEncoder
from hypdist.errors import UsageError
from tests.small_run import pretend_saved, write_rows
from tests.tiny_model import WORDS, as_sentence_model, with_prompt, write_files, write_model


def tokens(folder, text):
    ids = describe(str(folder)).encode(Corpus.of([Row([], text)], "texts")).values
    return " ".join(WORDS[index] for index in ids)


def weights(source, model=None):
    return dict(models._weights(str(source), model or describe(str(source))))


CASED = {"do_lower_case": False}
GENERIC = {"tokenizer_class": "PreTrainedTokenizerFast"}
CUT_LEFT = {"truncation": {"direction": "Left", "max_length": 9, "strategy": "LongestFirst", "stride": 0}}


@pytest.mark.parametrize(
    "files, text, expected",
    [
        ({"tokenizer_config": {"do_lower_case": True}}, "KEY1 kéy2", "key1 key2"),
        ({"tokenizer_config": CASED}, "KEY1 kéy2", "[UNK] [UNK]"),
        ({"tokenizer_config": CASED | {"strip_accents": True}}, "KEY1 kéy2", "[UNK] key2"),
        ({"tokenizer_config": {"strip_accents": False}}, "KEY1 kéy2", "key1 [UNK]"),
        ({"tokenizer_config": {"tokenize_chinese_chars": True}}, "東key1", "[UNK] key1"),
        ({"tokenizer_config": {"tokenize_chinese_chars": False}}, "東key1", "[UNK]"),
        ({"tokenizer_config": GENERIC}, "KEY1 key2", "[UNK] key2"),
        (
            {"tokenizer_config": CASED, "sentence_bert_config": {"do_lower_case": True}},
            "KEY1 [SEP]",
            "key1 [SEP]",
        ),
        ({"tokenizer_config": {"model_max_length": 3}}, "key1 key2", "key1"),
        ({"tokenizer_config": {"model_max_length": 3, "truncation_side": "left"}}, "key1 key2", "key2"),
        ({"tokenizer_config": {"model_max_length": 3}, "tokenizer": CUT_LEFT}, "key1 key2", "key2"),
        ({"sentence_roberta_config": {"max_seq_length": 3}}, "key1 key2", "key1"),
        ({"tokenizer_config": {"unk_token": "noise0"}}, "what", "noise0"),
        ({"special_tokens_map": {"additional_special_tokens": ["key1"]}}, "key1key2", "key1 key2"),
        ({"added_tokens": {"key1": 5}}, "KEY1key2", "key1 key2"),
    ],
)
def test_a_tokenizers_settings_are_honoured(tmp_path, files, text, expected):
    assert tokens(write_files(write_model(tmp_path / "model"), **files), text) == f"[CLS] {expected} [SEP]"


def test_the_default_prompt_comes_before_each_text_and_must_leave_it_room(tmp_path):
    folder = with_prompt(write_model(tmp_path / "model"), "noise1 noise2 ")
    assert tokens(folder, "key1") == "[CLS] noise1 noise2 key1 [SEP]"
    assert describe(str(folder)).limited(5).limit == 5
    with pytest.raises(UsageError, match="max_tokens must be from 5 to 16"):
        describe(str(folder)).limited(4)


def test_a_vocabulary_file_stands_in_for_tokenizer_json(tmp_path):
    (folder := write_model(tmp_path / "model")).joinpath("tokenizer.json").unlink()
    (folder / "vocab.txt").write_text("\r\n".join(WORDS).replace("noise0", "a\u2028b"), encoding="utf-8")
    assert tokens(folder, "Key1, noise2") == "[CLS] key1 [UNK] noise2 [SEP]"


def shard(folder, dtype=np.float32):
    arrays = safetensors.numpy.load_file(folder / "model.safetensors")
    places = {name: f"model-{index % 3}.safetensors" for index, name in enumerate(arrays)}
    for file in set(places.values()):
        part = {name: array.astype(dtype) for name, array in arrays.items() if places[name] == file}
        safetensors.numpy.save_file(part, folder / file)
    (folder / "model.safetensors").unlink()
    return write_files(folder, **{"model.safetensors.index": {"weight_map": places}})


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
def test_shards_of_any_float_type_give_the_weights_of_one_file(tmp_path, dtype):
    whole = weights(folder := write_model(tmp_path / "model", "mpnet"))
    expected = {name: array.astype(dtype).astype(np.float32) for name, array in whole.items()}
    np.testing.assert_equal(weights(shard(folder, dtype)), expected)


def test_a_missing_shard_a_pickled_one_and_integer_weights_are_refused(tmp_path):
    folder = shard(write_model(tmp_path / "model"), np.int8)
    with pytest.raises(UsageError, match="as I8"):
        weights(folder)
    (folder / "model-1.safetensors").unlink()
    with pytest.raises(UsageError, match=r"cannot read .*model-1\.safetensors"):
        weights(folder)
    write_files(folder, **{"model.safetensors.index": {"weight_map": {"a": "model.bin"}}})
    with pytest.raises(UsageError, match=r"'model\.bin', which is not a safetensors file"):
        weights(folder)


@pytest.mark.parametrize(
    "family, changes",
    [
        ("mpnet", {}),
        ("modernbert", {}),
        ("modernbert", {"attention_bias": True, "norm_bias": True}),
        ("vit", {"qkv_bias": False}),
    ],
)
def test_the_network_has_just_the_weights_that_the_model_has(tmp_path, family, changes):
    model = describe(str(folder := write_model(tmp_path / "model", family, **changes)))
    body = nnx.eval_shape(lambda: PretrainedEncoder(model, 4, nnx.Rngs(0))).body
    shapes = {".".join(map(str, path)): one.shape for path, one in nnx.to_flat_state(nnx.state(body))}
    assert shapes == {name: array.shape for name, array in weights(folder).items()}


@pytest.mark.parametrize(
    "steps, expected",
    [
        ({}, lambda x: (x / 255 - 0.5) / 0.5),
        ({"do_rescale": False}, lambda x: (x - 0.5) / 0.5),
        ({"rescale_factor": 0.01, "image_mean": 0.2, "image_std": [3, 3, 3]}, lambda x: (x / 100 - 0.2) / 3),
        ({"do_rescale": False, "do_normalize": False}, lambda x: x),
    ],
)
def test_pixels_are_rescaled_as_the_preprocessor_says(tmp_path, steps, expected):
    folder = write_files(write_model(tmp_path / "model", "vit"), preprocessor_config=steps)
    network, pixel = describe(str(folder)).network, np.array([0, 100, 255])
    np.testing.assert_allclose((pixel / 255 - network["mean"]) / network["deviation"], expected(pixel))


REFUSED = [
    ("bert", "config", "is_causal", True),
    ("bert", "config", "pruned_heads", {"0": [1]}),
    ("bert", "config", "hidden_act", "mish"),
    ("bert", "config", "num_attention_heads", 5),
    ("bert", "config", "architectures", ["BertForCausalLM"]),
    ("bert", "config", "transformers_weights", "other.safetensors"),
    ("bert", "tokenizer_config", "tokenizer_class", "BertJapaneseTokenizer"),
    ("bert", "tokenizer_config", "auto_map", {"AutoTokenizer": ["code.Tokenizer", None]}),
    ("bert", "tokenizer_config", "split_special_tokens", True),
    ("bert", "tokenizer_config", "truncation_side", "middle"),
    ("bert", "tokenizer_config", "model_input_names", ["input_ids"]),
    ("bert", "sentence_bert_config", "tokenizer_args", {"do_lower_case": False}),
    ("bert", "sentence_bert_config", "processing_kwargs", {"text": {"max_length": 4}}),
    ("bert", "sentence_bert_config", "transformer_task", "fill-mask"),
    ("bert", "sentence_bert_config", "max_seq_length", -1),
    ("bert", "config_sentence_transformers", "default_prompt_name", "absent"),
    ("bert", "config_sentence_transformers", "truncate_dim", 8),
    ("bert", "config_sentence_transformers", "model_type", "SparseEncoder"),
    ("mpnet", "config", "relative_attention_num_buckets", 64),
    ("modernbert", "config", "rope_scaling", {"rope_type": "linear", "factor": 2}),
    ("modernbert", "config", "rope_parameters", {"full_attention": {"rope_type": "yarn"}}),
    ("modernbert", "config", "layer_types", ["full_attention"]),
    ("vit", "config", "num_channels", 1),
    ("vit", "config", "head_dim", 8),
    ("vit", "config", "image_size", [8, 32]),
    ("vit", "config", "patch_size", [2, 8]),
    ("vit", "preprocessor_config", "size", {"height": 16, "width": 32}),
    ("vit", "preprocessor_config", "size", {"shortest_edge": 16, "longest_edge": 32}),
    ("vit", "preprocessor_config", "do_resize", False),
    ("vit", "preprocessor_config", "resample", None),
    ("vit", "preprocessor_config", "do_pad", True),
    ("vit", "preprocessor_config", "image_std", [1, 1]),
    ("vit", "preprocessor_config", "image_processor_type", "ConvNextImageProcessor"),
]


@pytest.mark.parametrize("family, file, key, value", REFUSED)
def test_a_setting_that_is_not_honoured_is_refused_by_name(tmp_path, family, file, key, value):
    folder = write_files(write_model(tmp_path / "model", family), **{file: {key: value}})
    with pytest.raises(UsageError, match=rf"/{file}\.json sets {key} to "):
        describe(str(folder))


def module(kind, path):
    return {"type": kind if "." in kind else f"sentence_transformers.models.{kind}", "path": path}


CROPPED = {"do_center_crop": True}


@pytest.mark.parametrize(
    "family, files, message",
    [
        ("bert", {"tokenizer_config": {"padding_side": "left"}}, "padding_side left"),
        ("bert", {"tokenizer_config": {"tokenizer_class": "RobertaTokenizer"}}, "is WordLevel, and"),
        ("bert", {"tokenizer_config": {"cls_token": "<s>"}}, "lacks its cls_token"),
        ("bert", {"adapter_config": {}}, "merge the adapter"),
        ("bert", {"modules": [module("Transformer", "0_Transformer")]}, "in '0_Transformer'"),
        ("bert", {"modules": [module("Transformer", "")]}, "needs a Pooling"),
        ("bert", {"modules": [module("Transformer", ""), module("own.Pooling", "1_Pooling")]}, "own.Pooling"),
        ("bert", {"2_Normalize/config": {"module_input_name": "token_embeddings"}}, "sets module_input_name"),
        ("bert", {"1_Pooling/config": {"pooling_mode": ["mean", "max"]}}, "pools by mean and max"),
        ("vit", {"preprocessor_config": {"size": {"shortest_edge": 16}}}, "do_center_crop to false"),
        ("vit", {"preprocessor_config": CROPPED | {"crop_size": [8, 16]}}, "sets crop_size"),
        ("vit", {"preprocessor_config": CROPPED | {"crop_size": 20}}, "does not pad"),
    ],
)
def test_files_that_ask_for_another_computation_are_refused(tmp_path, family, files, message):
    folder = write_model(tmp_path / "model", family)
    if family == "bert":
        as_sentence_model(folder, {"pooling_mode": "mean"}, "Normalize")
    with pytest.raises(UsageError, match=message):
        describe(str(write_files(folder, **files)))


OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def branches(tmp_path, monkeypatch):
    """A Hub whose one model has two commits, and the commit of each branch, which a test may change."""
    heads = {None: OLD, "v2": NEW}
    write_model(tmp_path / OLD)
    shard(write_model(tmp_path / NEW, "mpnet"))

    def download(name, revision, allow_patterns):
        commit = heads.get(revision, revision)
        for pattern in allow_patterns:
            for path in (tmp_path / commit).glob(pattern):
                (tmp_path / "cache" / commit).mkdir(parents=True, exist_ok=True)
                shutil.copy(path, tmp_path / "cache" / commit)
        return tmp_path / "cache" / commit

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(hub, "_downloaded", hub._downloaded.__wrapped__)
    return heads


def test_a_revision_chooses_the_commit_and_the_weights_come_from_the_one_described(tmp_path, branches):
    assert describe("some/model@v2").snapshot == f"some/model@{NEW}"
    np.testing.assert_equal(weights("some/model@v2"), weights(tmp_path / NEW))
    model, branches[None] = describe("some/model"), NEW
    np.testing.assert_equal(weights("some/model", model), weights(tmp_path / OLD))
    with pytest.raises(UsageError, match="is a folder, which has no revisions"):
        describe(f"{tmp_path / OLD}@v2")


def test_a_run_records_its_commit_and_is_repeated_and_resumed_with_it(tmp_path, branches):
    settings = hypdist.Config(
        train=write_rows(tmp_path / "train.tsv"), out=tmp_path / "run", encoder="a/model"
    )
    record, branches[None] = pretend_saved(settings), NEW
    assert json.loads((settings.out / "features.json").read_text())["snapshot"] == f"a/model@{OLD}"
    repeated = hypdist.Config.from_file(settings.out / "repeat.toml", out=tmp_path / "again")
    assert job_of(repeated).record.featurizer == record.featurizer
    for again in settings, dataclasses.replace(repeated, out=settings.out):
        assert job_of(again).record.spec == record.spec
    with pytest.raises(UsageError, match="holds a run with source a/model, not a/model@v2"):
        job_of(dataclasses.replace(settings, encoder="a/model@v2"))
