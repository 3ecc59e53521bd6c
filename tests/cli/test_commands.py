import json
import os
import subprocess
import sys

import pytest

from hypdist.cli import main
from tests.runs import LABELS, write_rows


def command(*args, text=None):
    ascii_locale = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    return subprocess.run(
        [sys.executable, "-m", "hypdist", *args],
        input=text,
        env=ascii_locale,
        capture_output=True,
        encoding="utf-8",
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    options = ["--simulate", "8", "--mesh", "1x8", "--dim", "4", "--steps", "30", "--learning-rate", "0.2"]
    result = command("train", write_rows(folder / "train.tsv"), "--out", folder / "run", *options)
    assert result.returncode == 0, result.stderr
    assert "mesh 1x8" in result.stderr and "examples/s" in result.stderr
    return folder / "run"


def test_a_run_from_eight_devices_predicts_in_a_process_with_one(run):
    result = command("predict", run, "-", "--top-k", "2", text="key7 noise1\nkey9\n")
    assert (result.returncode, result.stderr) == (0, "")
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    assert [line["labels"][0] for line in lines] == ["007", LABELS[9]]
    assert all(len(line["labels"]) == len(line["scores"]) == 2 for line in lines)


def test_eval(run, tmp_path, capsys):
    main(["eval", str(run), str(write_rows(tmp_path / "test.tsv", 9, seed=2)), "--json", "--mesh", "2x3"])
    metrics = json.loads(capsys.readouterr().out)
    assert (metrics["p@1"], metrics["r@5"], metrics["examples"]) == (1, 1, 9)


@pytest.mark.parametrize(
    "args, message",
    [
        ("train absent.tsv --out out", "cannot read absent.tsv: No such file"),
        (
            "train rows.tsv --out out --mesh 4x4",
            "mesh 4x4 needs 16 devices and this machine has 8; add --simulate 16",
        ),
        ("train rows.tsv --out out --mesh 2,4", "mesh must look like 2x4"),
        ("train rows.tsv --out out --curvature 0", "curvature must be a positive number, not 0"),
        ("train rows.tsv --out out --dim -3", "dim must be a positive number"),
        ("train rows.tsv --out out --epochs 1 --steps 1", "epochs or steps, not both"),
        ("train rows.tsv --out rows.tsv --mesh 1x1", "cannot write the run folder"),
        ("eval out rows.tsv", "out is not a whole hypdist run"),
        ("predict out rows.tsv --top-k 0", "top_k must be a positive number"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, monkeypatch, capsys, args, message):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "rows.tsv")
    with pytest.raises(SystemExit, match="2"):
        main(args.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and message in line
    assert not (tmp_path / "out").exists()
