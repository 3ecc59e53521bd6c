import json
import os
import subprocess
import sys
import threading

import pytest
import safetensors.numpy

import hypdist
from hypdist.cli import main
from tests.small_run import LABELS, snapshot, write_rows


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
    options = ["--simulate", "8", "--mesh", "1x8", "--dim", "4", "--steps", "60"]
    result = command("train", write_rows(folder / "train.tsv"), "--out", folder / "run", *options)
    assert result.returncode == 0, result.stderr
    assert "mesh 1x8" in result.stderr and "examples/s" in result.stderr
    return folder / "run"


@pytest.mark.slow
def test_a_run_from_eight_devices_predicts_in_a_process_with_one(run):
    result = command("predict", run, "-", "--top-k", "2", text="key7 noise1\nkey9\n")
    assert (result.returncode, result.stderr) == (0, "")
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    assert [line["labels"][0] for line in lines] == ["007", LABELS[9]]
    assert all(len(line["labels"]) == len(line["scores"]) == 2 for line in lines)


@pytest.mark.slow
def test_eval(run, tmp_path, capsys):
    main(["eval", str(run), str(write_rows(tmp_path / "test.tsv", 9, seed=2)), "--json", "--mesh", "2x3"])
    metrics = json.loads(capsys.readouterr().out)
    assert (metrics["p@1"], metrics["r@5"], metrics["examples"]) == (1, 1, 9)


@pytest.mark.slow
def test_an_export_is_unpadded_and_loads_without_orbax(run, tmp_path):
    main(["export", str(run), str(out := tmp_path / "model"), "--mesh", "1x8"])
    assert safetensors.numpy.load_file(out / "model.safetensors")["head.kernel"].shape == (10, 4)
    program = f"""import json, sys; sys.modules.update(orbax=None, grain=None, tensorboardX=None)
import hypdist; print(json.dumps(hypdist.load({str(out)!r}).predict(["key7"])[0]))"""
    labels, scores = json.loads(subprocess.check_output([sys.executable, "-c", program]))
    (expected,) = hypdist.load(run).predict(["key7"])
    assert labels == expected.labels and scores == pytest.approx(expected.scores, rel=1e-4)
    before = snapshot(out)
    for args in (["export", str(run), str(out)], ["train", str(run.parent / "train.tsv"), "--out", str(out)]):
        with pytest.raises(SystemExit, match="2"):
            main(args)
    assert snapshot(out) == before


@pytest.mark.slow
def test_predict_answers_before_its_input_ends(run):
    args = [sys.executable, "-m", "hypdist", "predict", run, "-"]
    with subprocess.Popen(args, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        (timer := threading.Timer(120, process.kill)).start()
        for key in (3, 5):
            print(f"key{key}", file=process.stdin, flush=True)
            assert json.loads(process.stdout.readline())["labels"][0] == LABELS[key]
    timer.cancel()
    assert process.returncode == 0


@pytest.mark.parametrize("verb", ["", "train"])
def test_help_needs_no_jax(verb):
    program = "import sys; sys.modules.update(jax=None, numpy=None); from hypdist.cli import main; "
    program += f"main('{verb} -h'.split())"
    assert "train" in subprocess.check_output([sys.executable, "-c", program], encoding="utf-8")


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
        ("train rows.tsv --out out --negatives 5 --label-smoothing 0.1", "negatives or label_smoothing"),
        ("train rows.tsv --out out --negatives 5 --head distance --learn-curvature", "moves every row"),
        ("train rows.tsv --out out --process-id 0", "give all of --coordinator"),
        ("train rows.tsv --out out --profile 5", "profile must look like 10:20"),
        ("train rows.tsv --out out --label-column topic", "needs 'topic' and 'text'"),
        ("train rows.tsv --out out --init-from absent", "absent is not a whole hypdist run"),
        ("train huge.txt --out out", "2,000,000,000 classes at dim 128 need 2,861 GiB"),
        ("train rows.tsv --out out --opening-words -1", "opening_words must be 0 or more"),
        ("train rows.tsv --out out --config absent.toml", "cannot read absent.toml: No such file"),
        ("plan --classes 9 --head distance --table-dtype bfloat16", "has no effect"),
        ("plot out", "out is not a whole hypdist run"),
        ("plan --classes 0", "classes must be a positive number"),
        ("eval out rows.tsv", "out is not a whole hypdist run"),
        ("predict out rows.tsv --top-k 0", "top_k must be a positive number"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, monkeypatch, capsys, args, message):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "rows.tsv")
    (tmp_path / "huge.txt").write_text("1 1 2000000000\n0 0:1\n")
    with pytest.raises(SystemExit, match="2"):
        main(args.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and message in line
    assert not (tmp_path / "out").exists()
