import dataclasses
import shutil
from pathlib import Path

import numpy as np
import pytest

import hypdist
from hypdist.cli import main
from hypdist.cli.parsing import parse
from hypdist.cli.train import Train
from hypdist.config.jobs import job_of
from hypdist.runs.folder import RunFolder
from recipes import icd10
from tests.small_run import logged, pretend_saved, write_rows


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    (tmp_path / "a [b]").mkdir()
    monkeypatch.chdir(tmp_path / "a [b]")
    write_rows(Path("rows.tsv"))


def parsed(text, flags="", kind=Train, name="run.toml"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(text.encode() if isinstance(text, str) else text)
    return parse(kind, ["--config", name, *flags.split()])


def test_a_file_says_what_flags_say_and_flags_override_it():
    text = 'train = "rows.tsv"\nout = "run"\ndim = 64\nlearning-rate = 1\n'
    text += 'max_norm = "None"\nlearn_curvature = true'
    flags = "rows.tsv --out run --dim 64 --learning-rate 1 --max-norm None --learn-curvature"
    assert dataclasses.replace(parsed(text), config=None) == parse(Train, flags.split())
    assert parsed(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode()) == parsed(text)
    over = parsed(text, "other.tsv --dim 8 --no-learn-curvature")
    assert (over.train, over.dim, over.learn_curvature, over.learning_rate) == (
        Path("other.tsv"),
        8,
        False,
        1,
    )
    assert over.batch_size is None and parsed(text).dim == 64
    assert hypdist.Config.from_file("run.toml", seed=3).seed == 3
    assert parsed("dim = 16", "--out run", icd10.Recipe).dim == 16


def test_either_flag_for_the_length_overrides_either_key():
    for flag, expected in ("--epochs 2", (2, None)), ("--steps=3", (None, 3)), ("", (None, 9)):
        config = parsed("steps = 9", f"rows.tsv --out run {flag}")
        assert (config.epochs, config.steps) == expected


def test_a_path_starts_from_the_files_folder():
    config = parsed('train = "../rows.tsv"\nout = "gs://bucket/run"', name="settings/run.toml")
    assert config.train.samefile("rows.tsv") and not RunFolder(config.out).local


@pytest.mark.parametrize(
    "text, message",
    [
        ("learning_rat = 1", "no option 'learning_rat'; did you mean learning_rate"),
        ("xyz = 1", "no option 'xyz'; --help"),
        ("[model]\ndim = 3", r"\[model\] is a section"),
        ('dim = "3"', "dim must be a whole number, not '3'"),
        ("dim = 3.5", "dim must be a whole number"),
        ("dim = true", "dim must be a whole number"),
        ('seed = "None"', "seed must be a whole number"),
        ('learn_curvature = "false"', "must be true or false"),
        ("valid = 3", "must be a path in quotes"),
        ('head = "flat"', "head must be one of 'poincare'"),
        ("batch-size = 1\nbatch_size = 2", "gives batch_size twice"),
        ("dim: 3", r"cannot read run\.toml: .*line 1"),
        ("dim = 3".encode("utf-16"), r"cannot read run\.toml: 'utf-8"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(text, message):
    with pytest.raises(ValueError, match=message):
        parsed(text, "rows.tsv --out run")


@pytest.mark.parametrize(
    "flags",
    [
        "row*.tsv --valid rows.tsv --label-column label --max-norm None --head cosine --epochs 2",
        "dense.npz --loss binary --head distance --learn-curvature",
        "rows.tsv --init-from parent --negatives 3",
    ],
)
def test_a_runs_own_file_leaves_nothing_open_and_works_from_any_folder(flags, tmp_path, monkeypatch):
    np.savez("dense.npz", x=np.eye(3), y=np.arange(3))
    pretend_saved(hypdist.Config(train=Path("rows.tsv"), out=Path("parent"), dim=5))
    began = pretend_saved(parse(Train, [*flags.split(), "--out", "run"]))
    repeat = Path("run/repeat.toml").absolute()
    monkeypatch.chdir(tmp_path)
    resumed = job_of(parse(Train, ["--config", str(repeat)]))
    assert resumed.saved and resumed.record.spec == began.spec
    again = job_of(hypdist.Config.from_file(shutil.copy(repeat, "copy.toml"), out="again")).record
    assert (again.spec, again.origin.reading) == (began.spec, began.origin.reading)
    in_use = {name for name, value in began.spec.settings().items() if value is not None}
    assert not in_use & {*again.origin.chosen}


@pytest.mark.slow
def test_it_repeats_the_run_exactly():
    main(
        [
            "train",
            "rows.tsv",
            "--out",
            "run",
            "--mesh",
            "1x1",
            "--dim",
            "4",
            "--steps",
            "8",
            "--log-every",
            "1",
            "--seed",
            "5",
        ]
    )
    main(["train", "--config", "run/repeat.toml", "--out", "again", "--mesh", "1x1"])
    assert logged(Path("again"), "loss") == logged(Path("run"), "loss") != []
