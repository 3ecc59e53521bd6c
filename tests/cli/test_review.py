"""From a file to a reviewed spreadsheet: train, calibrate, predict --output and eval --report."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import hypdist
from hypdist.cli import main
from hypdist.inference.shortcut import Shortcut
from hypdist.runs.folder import RunFolder

LABELS = ["=cat", "007", "<b>owl", "dog\x1b[31m", "lion", "oak"]
HOSTILE = '=HYPERLINK("x") </script><img src=x onerror="document.title=1">'


def write_rows(path, count, seed):
    """A fifth of the rows have only a word that two sibling classes share."""
    rng = np.random.default_rng(seed)
    classes, vague = rng.integers(6, size=count), rng.random(count) < 0.2
    texts = [
        f"pair{one // 2}" if unclear else f"pair{one // 2} key{one}"
        for one, unclear in zip(classes, vague, strict=True)
    ]
    pd.DataFrame({"id": range(count), "category": np.array(LABELS)[classes], "description": texts}).to_csv(
        path, index=False
    )
    return path


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("review")
    pd.DataFrame({"child": LABELS, "parent": [f"pair{i // 2}" for i in range(6)]}).to_csv(
        folder / "tree.csv", index=False
    )
    write_rows(folder / "check.csv", 1000, seed=1)
    settings = {"dim": 8, "steps": 60, "mesh": "1x1", "hierarchy": folder / "tree.csv"}
    hypdist.train(
        hypdist.Config(train=write_rows(folder / "train.csv", 1500, 0), out=folder / "run", **settings)
    ).export(folder / "model")
    return folder


@pytest.fixture
def command(trained, tmp_path, monkeypatch, capsys):
    """Runs a command in a copy of that folder, and gives the JSON lines that it prints."""
    monkeypatch.chdir(shutil.copytree(trained, tmp_path / "copy"))

    def run(line):
        capsys.readouterr()
        main([*line.split(), "--mesh", "1x1"] if " run " in line else line.split())
        return [json.loads(one) for one in capsys.readouterr().out.splitlines()]

    return run


def refused(command, capsys, line):
    with pytest.raises(SystemExit, match="2"):
        command(line)
    return capsys.readouterr().err


def test_scores_are_probabilities_with_no_option(command):
    clear, vague = hypdist.load("run", mesh="1x1").predict(["pair0 key1", "pair0"])
    assert clear.scores[0] > 0.97 and vague.scores[:2] == pytest.approx([0.5, 0.5], abs=0.15)
    assert RunFolder("run").read().spec.data.aside_rows == RunFolder("run").calibration().rows == 225


def test_the_metrics_equal_scikit_learns(command):
    (found,), answers = (
        command("eval run check.csv --json --k 1 2"),
        command("predict run check.csv --top-k 6"),
    )
    truths, best = pd.read_csv("check.csv", dtype=str).category, [one["labels"][0] for one in answers]
    scores = [[one["scores"][one["labels"].index(label)] for label in sorted(LABELS)] for one in answers]
    assert found["p@1"] == metrics.accuracy_score(truths, best) and "p@5" not in found
    assert found["r@2"] == metrics.top_k_accuracy_score(truths, scores, k=2)
    for average in ("micro", "macro"):
        assert found[f"f1/{average}"] == pytest.approx(metrics.f1_score(truths, best, average=average))
    assert (found["level_accuracy/1"], found["level_accuracy/2"]) == (1, found["p@1"])
    assert found["calibration_error"] < 0.04 and "accepted" not in found


@pytest.mark.parametrize("folder", ["run", "model"])
def test_a_rule_accepts_the_sure_rows_and_backs_off_for_the_rest(command, folder):
    Path("new.txt").write_text("pair2 key4\npair2\n\nkeypairs\n")
    (summary,) = command(f"calibrate {folder} check.csv --target-precision 0.95 --json")
    assert [one["decision"] for one in command(f"predict {folder} new.txt")] == ["lion", None, None, None]
    (found,) = command(f"eval {folder} check.csv --json")
    assert found["accepted"] == summary["accepted"] > 0.75 and found["accepted_precision"] >= 0.95
    command(f"calibrate {folder} check.csv --back-off --target-precision 0.99 --json")
    answers = command(f"predict {folder} new.txt")
    assert [one["decision"] for one in answers] == ["lion", "pair2", None, None]
    assert answers[2] == {"labels": [], "scores": [], "decision": None}
    assert hypdist.load(folder, mesh="1x1").predict(["pair2"])[0].decision == "pair2"
    assert (Shortcut.of(Path(folder)) is not None) == (folder == "model")


def test_a_target_that_the_rows_cannot_support_changes_nothing(command, capsys, tmp_path):
    before = RunFolder("run").calibration()
    few = write_rows(tmp_path / "few.csv", 40, seed=2)
    assert "40 rows cannot support a precision of 0.95" in refused(
        command, capsys, f"calibrate run {few} --target-precision 0.95"
    )
    assert "below 1, such as 0.95" in refused(
        command, capsys, "calibrate run check.csv --target-precision 95"
    )
    assert RunFolder("run").calibration() == before


def test_calibrating_an_export_keeps_what_people_wrote_on_its_card(command):
    card = Path("model/README.md")
    card.write_text("Our model.\n" + card.read_text() + "\n## Licence\n\nOurs.\n", newline="\r\n")
    command("calibrate model check.csv --target-precision 0.8 --json")
    text = card.read_text()
    assert text.startswith("Our model.") and text.endswith("Ours.\n") and "## Settings" in text
    assert text.count("They are calibrated") == text.count('"target_precision": 0.8') == 1


def test_added_classes_keep_the_scores_but_not_the_rule(trained):
    classifier, rows = (
        hypdist.load(trained / "run", mesh="1x1"),
        pd.read_csv(trained / "check.csv", dtype=str),
    )
    classifier.calibrate(rows.description.tolist(), rows.category, target_precision=0.9)
    assert classifier.predict(["pair2 key4"])[0].decision == "lion"
    classifier.add_classes({"elm": "pair0"})
    assert classifier.predict(["pair2 key4"])[0].decision is None


@pytest.mark.parametrize("suffix", ["csv", "tsv", "parquet", "jsonl"])
def test_an_output_has_the_inputs_columns_beside_the_answers(command, capsys, suffix):
    lines = [
        {"sku": "007", "description": "pair0 key0", "decision": 1},
        {"sku": HOSTILE, "description": "", "late": -2.5},
    ]
    Path("new.jsonl").write_text("\n".join(map(json.dumps, lines)))
    command("calibrate model check.csv --target-precision 0.9 --json")
    assert command(line := f"predict model new.jsonl --top-k 2 --output out.{suffix}") == []
    if suffix in ("csv", "tsv"):
        table = pd.read_csv(
            f"out.{suffix}", sep="," if suffix == "csv" else "\t", dtype=str, keep_default_na=False
        )
        assert [*table] == [
            "sku",
            "description",
            "input_decision",
            "late",
            "decision",
            "label_1",
            "score_1",
            "label_2",
            "score_2",
        ]
        assert table.sku.tolist() == ["007", f"'{HOSTILE}"] and table.late.tolist() == ["", "-2.5"]
        assert table.decision.tolist() == table.label_1.tolist() == ["'=cat", ""]
    else:
        table = (
            pd.read_parquet("out.parquet")
            if suffix == "parquet"
            else pd.read_json("out.jsonl", lines=True, dtype=False)
        )
        assert (
            table.sku.tolist() == ["007", HOSTILE] and table.late[1] == -2.5 and table.decision[0] == "=cat"
        )
        assert [len(labels) for labels in table.labels] == [2, 0]
    assert "exists already" in refused(command, capsys, line)


def test_bad_input_leaves_no_output(command, capsys):
    with Path("check.csv").open("a") as file:
        file.write("one,row,too,long\n")
    before = set(Path().iterdir())
    assert "line 1002" in refused(command, capsys, "predict model check.csv --output out.csv")
    assert set(Path().iterdir()) == before


@pytest.fixture
def report(command):
    rows = pd.read_csv("check.csv", dtype=str)
    rows.loc[0, ["category", "description"]] = "elm", f"pair2 key4 {HOSTILE}"
    rows.to_csv("check.csv", index=False)
    (found,) = command("eval run check.csv --json --report report")
    return rows, found, [one["labels"][0] for one in command("predict run check.csv")]


def test_the_reports_tables(report, command, capsys):
    rows, found, best = report
    classes, errors = (
        pd.read_csv(f"report/{name}.csv", dtype={"label": str}) for name in ("classes", "errors")
    )
    labels = classes.label.str.removeprefix("'")
    expected = metrics.precision_recall_fscore_support(rows.category, best, labels=labels, zero_division=0)
    np.testing.assert_allclose(classes[["precision", "recall", "f1", "rows"]].fillna(0).T, expected)
    assert found["f1/macro"] == pytest.approx(classes.f1.mean()) and "'=cat" in classes.label.tolist()
    assert sorted(errors.row) == sorted(errors.id + 1) == (1 + np.flatnonzero(rows.category != best)).tolist()
    assert errors.score.is_monotonic_decreasing and errors.text[0].endswith(HOSTILE)
    command("eval run check.csv --json --report report")
    shutil.copy("check.csv", "errors.csv")
    assert "errors.csv that is not a report's" in refused(command, capsys, "eval run check.csv --report .")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_in_a_browser(report, tmp_path):
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --dump-dom" + " --no-sandbox" * (os.geteuid() == 0)
    browser = [
        "chromium",
        *flags.split(),
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={tmp_path}/profile",
    ]
    page = subprocess.run(
        [*browser, (tmp_path / "copy/report/index.html").as_uri()],
        capture_output=True,
        text=True,
        timeout=120,
    ).stdout
    drawn = re.search(r'<table id="classes">.*?</table>', page, re.DOTALL)[0]
    assert drawn.count("<tr") == 8 and "&lt;b&gt;owl" in drawn  # So its script ran.
    assert (
        "<title>run on check.csv</title>" in page and "<img" not in page and "&lt;/script&gt;&lt;img" in page
    )


def test_later_files_must_have_the_columns_of_training(command, capsys):
    pd.read_csv("check.csv", dtype=str).assign(title="key0", label="oak").to_csv("wide.csv", index=False)
    assert command("eval run wide.csv --json") == command("eval run check.csv --json")


def test_no_control_character_reaches_the_terminal(command, capsys, tmp_path):
    (tmp_path / "odd.tsv").write_text("label\ttext\n\x1b[2Jone\ta\n\x9btwo\tb\n")
    said = refused(command, capsys, f"eval run {tmp_path}/odd.tsv --label-column label --text-column text")
    assert "no label of" in said and "\x1b" not in said


@pytest.mark.parametrize(
    "folder, name", [("run", "labels"), ("model", "labels"), ("model", "features"), ("model", "calibration")]
)
def test_a_file_that_was_changed_is_refused(command, capsys, tmp_path, folder, name):
    content = json.loads((path := tmp_path / f"copy/{folder}/{name}.json").read_text())
    path.write_text(json.dumps(content[::-1] if name == "labels" else content, indent=2))
    assert f"{name}.json is not what" in refused(command, capsys, f"predict {folder} check.csv")
