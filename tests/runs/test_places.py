"""Run folders and exports, wherever people put them and whatever they do to them."""

import dataclasses
import json
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

import hypdist
from hypdist.cli import main
from hypdist.runs import lock, places, storage
from hypdist.runs.folder import RunFolder
from tests.small_run import config, logged, snapshot, weights, write_rows

ODD = "a[1] *?#%20 é'{x}:"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("places") / ODD).mkdir()
    settings = config(folder, valid=write_rows(folder / "valid.tsv", 20), cache=folder / "cache")
    return settings, hypdist.train(settings)


@pytest.fixture
def copy(trained, tmp_path):
    """The run, as it was after step 8."""
    shutil.copytree(trained[0].out, tmp_path / "run[2]")
    shutil.rmtree(tmp_path / "run[2]/checkpoints/12")
    return dataclasses.replace(trained[0], out=tmp_path / "run[2]")


def test_any_character_may_be_in_a_path(trained):
    settings, classifier = trained
    np.testing.assert_equal(weights(hypdist.load(settings.out)), weights(classifier))
    assert any(settings.out.glob("checkpoints/12/*/manifest.ocdbt"))


def test_a_checkpoint_that_a_release_wrote_under_brackets_opens(trained, copy, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(places._DiskPath, "glob")
        hypdist.train(copy)
    assert not any(copy.out.glob("checkpoints/12/*/manifest.ocdbt"))
    before = snapshot(copy.out)
    np.testing.assert_equal(weights(hypdist.load(copy.out)), weights(trained[1]))
    assert snapshot(copy.out) == before and len([*copy.out.glob("tensorboard/events.*")]) == 1


def test_an_export_goes_into_an_empty_folder_and_a_failure_leaves_nothing(trained, tmp_path, monkeypatch):
    (here := tmp_path / ODD).mkdir()
    monkeypatch.chdir(here)
    trained[1].export(".")
    np.testing.assert_equal(weights(hypdist.load(".")), weights(trained[1]))
    with pytest.raises(ValueError, match="exists already"):
        trained[1].export(here)

    def full(_, path):
        Path(path).touch()
        raise OSError("No space left on device")

    monkeypatch.setattr(safetensors.numpy, "save_file", full)
    with pytest.raises(ValueError, match="No space left"):
        trained[1].export(tmp_path / "new/folder")
    assert [*tmp_path.iterdir()] == [here]


def test_changed_weights_are_refused_and_stray_ones_passed_over(trained, copy, tmp_path):
    trained[1].export(tmp_path / "export")
    path = tmp_path / "export/model.safetensors"
    path.write_bytes(path.read_bytes()[:-4] + b"1234")
    with pytest.raises(ValueError, match="is not what was exported"):
        hypdist.load(path.parent)
    shutil.copy(path, copy.out)
    np.testing.assert_equal(
        weights(hypdist.load(copy.out)), weights(hypdist.load(trained[0].out, checkpoint=8))
    )


def test_the_best_checkpoint_is_chosen_on_one_file(copy, tmp_path):
    lines = [
        line | {"valid/p@1": 2.0} if "valid/p@1" in line else line for line in RunFolder(copy.out).logged()
    ]
    (copy.out / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    hypdist.train(dataclasses.replace(copy, valid=write_rows(tmp_path / "other.tsv", 20, seed=1)))
    assert logged(copy.out, "valid/p@1")[:2] == [(4, 2), (8, 2)]
    assert (
        RunFolder(copy.out).scores() == dict(logged(copy.out, "valid/p@1")[2:])
        and len(logged(copy.out, "valid/p@1")) == 5
    )


def test_a_checkpoint_may_be_a_link_to_another_disk(trained, copy, tmp_path):
    for step in "48":
        (copy.out / "checkpoints" / step).symlink_to(
            (copy.out / "checkpoints" / step).rename(tmp_path / step)
        )
    resumed = hypdist.train(dataclasses.replace(copy, keep_checkpoints=1))
    np.testing.assert_equal(weights(resumed), weights(trained[1]))
    assert not (copy.out / "checkpoints/4").is_symlink() and any((tmp_path / "4").iterdir())


@pytest.mark.parametrize("line", ['{"loss": 1}', "[1]", '{"step": "4"}', '{"step": 4, "loss": null}'])
def test_a_foreign_line_in_the_log_is_named_and_kept(copy, line):
    (copy.out / "metrics.jsonl").write_text('{"step": 1}\n' + line + "\n")
    before = snapshot(copy.out)
    with pytest.raises(ValueError, match=r"metrics.jsonl, line 2: expected a step"):
        hypdist.train(copy)
    assert snapshot(copy.out) == before


@pytest.mark.slow
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="no /dev/full")
def test_output_to_a_full_disk_is_one_message(trained):
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, "-m", "hypdist", "predict", trained[0].out, trained[0].valid]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (
        2,
        "error: cannot write to standard output: No space left on device\n",
    )


@pytest.mark.parametrize(
    "options, message",
    [
        ("--out run --cache gs://bucket/cache", "--cache must be on a disk"),
        ("--out a\\b", "cannot keep checkpoints under a path with"),
        ("--out hdfs://host/run", "give a folder, or a bucket"),
        ("--out gs://bucket/run[1]", r"\[ has a meaning of its own"),
    ],
)
def test_a_place_that_cannot_serve_is_refused_with_nothing_written(
    trained, tmp_path, monkeypatch, capsys, options, message
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        main(["train", str(trained[0].train), *options.split()])
    assert re.search(message, capsys.readouterr().err) and not any(tmp_path.iterdir())


def test_a_large_save_gets_more_time():
    sharding = jax.NamedSharding(hypdist.make_mesh(1, 1), jax.P())
    table = jax.ShapeDtypeStruct((10**8, 256), "float32", sharding=sharding)
    assert storage.write_options({"table": table}).asynchronous.timeout_secs > 10_000


@pytest.fixture
def hosts(monkeypatch):
    """Each claim comes from another host, and a file lock holds on its own host only."""
    names = iter(range(100))
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.2)
    monkeypatch.setattr(lock, "_file_lock", lambda *_: True)
    monkeypatch.setattr(lock, "this_machine", lambda: f"host{next(names)}")


def test_one_writer_a_run_where_locks_are_local(tmp_path, hosts):
    with (
        lock.locked(RunFolder(tmp_path)),
        pytest.raises(ValueError, match="in use"),
        lock.locked(RunFolder(tmp_path)),
    ):
        pass


def test_a_holder_that_was_frozen_stops_writing(tmp_path, hosts, monkeypatch):
    first, second = RunFolder(tmp_path), RunFolder(tmp_path)
    monkeypatch.setattr(lock._Lease, "_beat", lambda _: None)
    with lock.locked(first), lock.locked(second):
        with pytest.raises(ValueError, match="another run has taken over"), first.writing():
            pass
        second.require_claim()


def test_a_restart_on_the_same_host_does_not_wait(tmp_path, monkeypatch):
    with lock.locked(RunFolder(tmp_path)):
        left_behind = (tmp_path / "lease").read_text()
    (tmp_path / "lease").write_text(left_behind)
    monkeypatch.setattr(time, "sleep", None)
    with lock.locked(RunFolder(tmp_path)) as token:
        assert (tmp_path / "lease").read_text().startswith(token)
