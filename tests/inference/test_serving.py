import dataclasses
import hashlib
import json
import shutil
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest

import hypdist
from hypdist.cli import main
from hypdist.inference.shortcut import Shortcut
from tests.cases import each, swept
from tests.processes import HYPDIST, PIPES, ended
from tests.small_run import LABELS, config, write_rows


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serving")
    hypdist.train(config(folder, logit_scale=2.0, valid=write_rows(folder / "valid.tsv", 9, seed=1))).export(
        folder / "model"
    )
    return folder / "model"


@pytest.mark.slow
def test_after_three_calls_nothing_compiles(export, caplog):
    classifier, rng = hypdist.load(export, mesh=hypdist.make_mesh(1, 2)), np.random.default_rng(0)
    with jax.log_compiles():
        for count in (1, 2, 100):
            classifier.predict(["key1"] * count)
        assert "rank_batch" in caplog.text
        caplog.clear()
        for count in rng.geometric(0.02, 200):
            texts = [" ".join(f"key{i}" for i in range(length)) for length in rng.integers(60, size=count)]
            assert len(classifier.predict(texts, int(rng.integers(1, 6)))) == count
    assert "Compiling" not in caplog.text


def test_a_prediction_follows_weights_that_are_set_after_an_earlier_one(export):
    classifier = hypdist.load(export, mesh=hypdist.make_mesh(1, 1))
    (before,), head = classifier.predict(["key1"], 10), classifier.model.head
    assert sum(before.scores) == pytest.approx(1) and before.labels[0] == LABELS[1]
    assert classifier.predict(["key1"], 10, threshold=before.scores[1] - 1e-6)[0].labels == before.labels[:2]
    head.set_weights(head.get_weights() | {"bias": 50.0 * (np.arange(10) == 4)})
    assert classifier.predict(["key1"], 10)[0].labels[0] == classifier.labels[4]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_an_id_column_is_carried_through(export, tmp_path, capsys, suffix):
    table, path = (
        pd.DataFrame({"text": ["key2", "key3"], "SKU": ["007", "=a, b"]}),
        tmp_path / f"rows.{suffix}",
    )
    {
        "csv": table.to_csv,
        "parquet": table.to_parquet,
        "jsonl": lambda to: table.to_json(to, orient="records", lines=True),
    }[suffix](path)
    main(["predict", str(export), str(path), "--id-column", "sku", "--threshold", "0.999", "--mesh", "1x1"])
    answers = [*map(json.loads, capsys.readouterr().out.splitlines())]
    assert answers == [{"id": one, "labels": [], "scores": []} for one in table.SKU]
    with pytest.raises(SystemExit):
        main(["predict", str(export), str(path), "--id-column", "other", "--mesh", "1x1"])
    assert "'other'" in capsys.readouterr().err


@pytest.mark.slow
def test_a_pipe_gets_each_answer_before_it_sends_the_next_line(export):
    process = subprocess.Popen([*HYPDIST, "predict", export, "-"], stdin=subprocess.PIPE, **PIPES)
    for index in range(3):
        print(f"key{index}", file=process.stdin, flush=True)
        assert json.loads(process.stdout.readline())["labels"][0] == LABELS[index]
    assert ended([process]) == [(0, "", "")]


@pytest.mark.slow
def test_predicting_imports_nothing_that_only_training_needs(export):
    program = f"import sys, hypdist; hypdist.load({str(export)!r}).predict(['key1']); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "jax" in loaded and not loaded & {
        "orbax",
        "grain",
        "scipy",
        "tyro",
        "PIL",
        "hypdist.training",
    }


def test_an_export_has_a_card_and_a_checksum_of_each_file(export, tmp_path):
    hypdist.load(export).export(again := tmp_path / "again")
    for folder in (export, again):
        sums = dict(line.split()[::-1] for line in (folder / "SHA256SUMS").read_text().splitlines())
        files = [path for path in folder.iterdir() if path.name != "SHA256SUMS"]
        assert sums == {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
        card, header = (folder / "README.md").read_text(), json.loads((folder / "config.json").read_text())
        assert all(
            part in card
            for part in (header["spec"]["data"]["digest"], '"p@1": 1.0', '"dim": 4', jax.__version__)
        )


@pytest.mark.parametrize("head", swept(each()))
def test_the_shortcut_gives_what_the_devices_give(tmp_path, head):
    options = {
        "pv": {"loss": "binary"},
        "fgg": {"curvature": 0.5, "mesh": "2x3"},
        "distance": {"input_scale": 0.7},
    }
    settings = dataclasses.replace(
        config(tmp_path, head=head, **options.get(head, {})), logit_scale=hypdist.Config.logit_scale
    )
    (classifier := hypdist.train(settings)).export(tmp_path / "model")
    texts = ["key1 noise2", "", "unknown", "key3 key4 KEY9"]
    for k, threshold in (3, 0), (20, 0.02):
        found = Shortcut.of(tmp_path / "model").predict(texts, k, threshold)
        for (labels, scores), expected in zip(
            found, classifier.predict(texts, k, threshold=threshold), strict=True
        ):
            assert scores == pytest.approx(expected.scores, abs=1e-5)
            assert labels == expected.labels or np.ptp(scores) < 1e-5  # Rounding decides among equals.


def test_a_line_is_answered_without_jax_unless_the_export_is_damaged(export, tmp_path, capsys):
    program = "import sys; sys.modules['jaxlib'] = None; from hypdist.cli import main; main()"
    answer = subprocess.check_output(
        [sys.executable, "-c", program, "predict", export, "-"], input="key4\n", text=True
    )
    assert json.loads(answer)["labels"][0] == LABELS[4]
    weights = shutil.copytree(export, tmp_path / "model") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"1234")
    with pytest.raises(SystemExit):
        main(["predict", str(weights.parent), str(write_rows(tmp_path / "rows.tsv"))])
    assert "is not what was exported" in capsys.readouterr().err
