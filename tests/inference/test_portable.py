import importlib.util
import json
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import hypdist
from examples import serve_onnx
from hypdist.cli import main
from hypdist.encoders.bag.terms import Analyzer
from hypdist.inference.portable import onnx
from tests.cases import ALL
from tests.data.test_terms import AWKWARD
from tests.pictures import CLASSES, pixels, write_folder
from tests.small_run import LABELS, config
from tests.tiny_model import as_sentence_model, with_prompt, write_files, write_model

TEXTS = ["key1 noise2", "key3 noise1 key4 key4 noise7 what", "key9"]
RUNTIMES = [
    "stablehlo",
    pytest.param(
        "onnx",
        marks=[
            pytest.mark.onnx,
            pytest.mark.skipif(not importlib.util.find_spec("jax2onnx"), reason="needs jax2onnx"),
        ],
    ),
]


@settings(max_examples=300)
@given(
    AWKWARD | st.text(max_size=20),
    st.tuples(st.integers(1, 4), st.sampled_from([0, 2, 4]), st.integers(0, 3), st.booleans(), st.booleans()),
)
def test_a_server_finds_the_same_terms(text, options):
    analyzer = Analyzer(*options)
    assert serve_onnx.terms(text, vars(analyzer)) == set(analyzer([text]).terms.to_pylist())


def run(folder, **inputs):
    if (folder / "model.onnx").exists():
        import onnxruntime

        return onnxruntime.InferenceSession(folder / "model.onnx").run(None, inputs)
    program = jax.export.deserialize(bytearray((folder / "model.stablehlo").read_bytes()))
    return program.call(safetensors.numpy.load_file(folder / "weights.safetensors"), *inputs.values())


def assert_same(classifier, examples, folder, **inputs):
    """In batches of two sizes."""
    expected = classifier.predict(examples)
    for count in (1, len(examples)):
        scores, ids = map(np.asarray, run(folder, **{name: array[:count] for name, array in inputs.items()}))
        assert [[classifier.labels[i] for i in row] for row in ids] == [
            one.labels for one in expected[:count]
        ]
        np.testing.assert_allclose(scores, [one.scores for one in expected[:count]], atol=1e-4, rtol=0)


def bags(folder, texts):
    features = json.loads((folder / "features.json").read_text())
    rows = [
        [i for i, term in enumerate(features["terms"]) if term in serve_onnx.terms(text, features)]
        for text in texts
    ]
    values = [[features["idf"][i] for i in row] for row in rows]
    return {"ids": serve_onnx.padded(rows, "int32"), "values": serve_onnx.padded(values, "float32")}


@pytest.fixture(scope="module", params=ALL)
def each_head(request, tmp_path_factory):
    options = {
        "pv": {"loss": "binary", "clamping_factor": 0.1},
        "poincare": {"learn_curvature": True},
        "fgg": {"mesh": "2x3", "negatives": 4},
        "cosine": {"table_dtype": "bfloat16"},
    }.get(request.param, {})
    return hypdist.train(config(tmp_path_factory.mktemp("head"), head=request.param, steps=4, **options))


@pytest.mark.slow
@pytest.mark.parametrize("to", RUNTIMES)
@pytest.mark.sweep_beyond(3)
def test_every_head_predicts_the_same(each_head, tmp_path, to):
    each_head.export(tmp_path, to=to)
    assert_same(each_head, TEXTS, tmp_path, **bags(tmp_path, TEXTS))


@pytest.mark.slow
@pytest.mark.parametrize("to", RUNTIMES)
@pytest.mark.parametrize(
    "encoder",
    [
        "dense",
        "resnet",
        "bert",
        *(pytest.param(one, marks=pytest.mark.sweep) for one in ("mpnet", "modernbert", "vit")),
    ],
)
def test_every_encoder_predicts_the_same(tmp_path, encoder, to):
    options, out = {"out": tmp_path / "run", "mesh": "1x1", "steps": 3, "dim": 4}, tmp_path / "out"
    if encoder == "dense":
        rows = np.random.default_rng(0).normal(3, 2, (30, 6)).astype(np.float32)
        classifier, examples = (
            hypdist.train(hypdist.Config(train=[*zip(rows, np.arange(30) % 7, strict=True)], **options)),
            rows[:3],
        )
    elif encoder == "resnet":
        classifier = hypdist.train(hypdist.Config(train=write_folder(tmp_path / "images"), **options))
        inputs = {"pixels": (examples := np.stack([pixels(label, 9) for label in CLASSES]))}
    elif encoder == "vit":
        model = write_model(tmp_path / "model", encoder, qkv_bias=False)
        classifier = hypdist.train(
            hypdist.Config(train=write_folder(tmp_path / "images"), encoder=model, **options)
        )
        inputs = {"pixels": (examples := np.stack([pixels(label, 9)[:16, :16] for label in CLASSES]))}
    else:
        classifier, examples = (
            hypdist.train(
                hypdist.Config(
                    train=config(tmp_path).train, encoder=write_model(tmp_path / "model", encoder), **options
                )
            ),
            TEXTS,
        )
        ids = np.int32([[2, 5, 16, 3, 0, 0, 0, 0], [2, 7, 15, 8, 8, 21, 1, 3], [2, 13, 3, 0, 0, 0, 0, 0]])
        inputs = {"ids": ids, "mask": np.int32(ids > 0)}
    classifier.export(out, to=to)
    if encoder == "dense":
        features = json.loads((out / "features.json").read_text())
        inputs = {
            "features": np.float32((examples[:, features["terms"]] - features["mean"]) * features["scale"])
        }
    assert_same(classifier, examples, out, **inputs)


@pytest.mark.slow
@pytest.mark.parametrize("to", RUNTIMES[1:])
@pytest.mark.parametrize("encoder", ["bag", "bert", "prompted"])
def test_the_example_serves_external_data_without_jax(tmp_path, monkeypatch, encoder, to):
    """CI names a Python that has none; elsewhere its import is made to fail."""
    (texts := tmp_path / "texts.tsv").write_text(
        "label\ttext\n" + "".join(f"{label}\tkey{i}\n" for i, label in enumerate(LABELS))
    )
    options = {"encoder": write_model(tmp_path / "model")} if encoder == "bert" else {"dim": 256}
    if encoder == "prompted":
        model = with_prompt(write_model(tmp_path / "model"), "noise1 ")
        as_sentence_model(model, {"pooling_mode": "cls", "include_prompt": False})
        options = {"encoder": write_files(model, tokenizer_config={"truncation_side": "left"})}
    settings = {"class_texts": texts, "exclude_own_class": True, "steps": 3, "mesh": "1x1"}
    if "dim" in options:  # The bag then has class terms.
        settings["valid"] = config(tmp_path).train
    classifier = hypdist.train(
        hypdist.Config(train=config(tmp_path).train, out=tmp_path / "run", **settings, **options)
    )
    monkeypatch.setattr(onnx, "MOST_INSIDE", 0), monkeypatch.setattr(onnx, "_ALIGNMENT", 4096)
    main(["export", str(tmp_path / "run"), str(out := tmp_path / "out"), "--to", to, "--top-k", "3"])
    assert (out / "model.onnx.data").stat().st_size > 8192
    script = "import runpy, sys; sys.modules.update(jax=None, hypdist=None); "
    script += f"runpy.run_path({serve_onnx.__file__!r}, run_name='__main__')"
    python, queries = os.environ.get("PYTHON_WITHOUT_JAX", sys.executable), [*TEXTS, "key9 "]
    printed = subprocess.check_output([python, "-c", script, out], input="\n".join(queries), text=True)
    for line, expected in zip(printed.splitlines(), classifier.predict(queries, 3), strict=True):
        assert json.loads(line) == {
            "labels": expected.labels,
            "scores": pytest.approx(expected.scores, abs=1e-4),
        }
    with pytest.raises(ValueError, match="an export for another runtime"):
        hypdist.load(out)
