import dataclasses
import errno
import itertools
import signal
from pathlib import Path

import numpy as np
import pytest

import hypdist
from hypdist.inference.ranker import Ranker
from hypdist.runs import checkpoints, lock, logs
from hypdist.runs.folder import RunFolder
from tests.small_run import config, logged, tensorboard, weights


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return weights(hypdist.train(config(tmp_path_factory.mktemp("whole"))))


@pytest.mark.parametrize(
    "number, ending",
    [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)],
)
@pytest.mark.slow
def test_a_signal_saves_the_next_step(tmp_path, monkeypatch, whole, number, ending):
    settings, handler, training = config(tmp_path), signal.getsignal(number), logs.Logs.training
    with monkeypatch.context() as patch, pytest.raises(ending):
        patch.setattr(
            logs.Logs,
            "training",
            lambda *args: (training(*args), args[1] == 5 and signal.raise_signal(number)),
        )
        hypdist.train(settings)
    assert RunFolder(settings.out).steps() == [4, 6] and signal.getsignal(number) == handler
    np.testing.assert_equal(weights(hypdist.train(settings)), whole)
    assert [step for step, _ in logged(settings.out, "loss")] == list(range(1, 13))


@pytest.mark.slow
@pytest.mark.parametrize("part, name", [(checkpoints.ocp, "save_async"), (logs.EventsWriter, "flush")])
def test_a_full_disk_is_named_and_the_older_checkpoint_serves(tmp_path, monkeypatch, whole, part, name):
    settings, working = config(tmp_path, keep_checkpoints=1), getattr(part, name)

    def failing(*args, **options):
        if len(logged(settings.out, "loss")) > 6:
            raise OSError(errno.ENOSPC, "No space left on device")
        return working(*args, **options)

    with monkeypatch.context() as patch, pytest.raises(ValueError, match="No space left on device") as caught:
        patch.setattr(part, name, failing)
        hypdist.train(settings)
    assert "checkpoint" in str(caught.value) and RunFolder(settings.out).steps() == [4]
    np.testing.assert_equal(weights(hypdist.train(settings)), whole)


@pytest.mark.slow
def test_an_evaluation_that_was_cut_short_is_made_up(tmp_path, monkeypatch):
    settings = config(tmp_path, valid=tmp_path / "train.tsv")
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(logs.Logs, "validation", None)
        hypdist.train(settings)
    assert RunFolder(settings.out).steps() == [4]
    hypdist.train(settings)
    assert [step for step, _ in logged(settings.out, "valid/p@1")] == [4, 8, 12]


@pytest.mark.slow
def test_the_newest_checkpoints_and_the_best_are_kept(tmp_path, monkeypatch):
    scores = itertools.chain([0.1, 0.9], itertools.repeat(0.5))
    monkeypatch.setattr(Ranker, "evaluate", lambda *_: {"p@1": next(scores)})
    settings = config(tmp_path, valid=tmp_path / "train.tsv", checkpoint_every=2, keep_checkpoints=2, steps=8)
    hypdist.train(settings)
    hypdist.train(dataclasses.replace(settings, steps=12))
    assert RunFolder(settings.out).steps() == [4, 10, 12]
    best, fourth = (weights(hypdist.load(settings.out, checkpoint=which)) for which in ("best", 4))
    np.testing.assert_equal(best, fourth)
    with pytest.raises(ValueError, match=r"no checkpoint 2.*\[4, 10, 12\]"):
        hypdist.load(settings.out, checkpoint=2)


@pytest.fixture
def as_in_a_bucket(monkeypatch):
    """Local folders, treated as if they had no locks, appends or renaming of folders."""
    create = RunFolder.__init__

    def remote(self, path):
        create(self, path)
        self.local = False

    monkeypatch.setattr(RunFolder, "__init__", remote)
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.2)


def test_a_lease_keeps_others_out_only_while_its_holder_lives(tmp_path, as_in_a_bucket):
    folder = RunFolder(tmp_path)
    with lock.locked(folder):
        left_behind = (tmp_path / "lease").read_text()
        with pytest.raises(ValueError, match="in use"), lock.locked(folder):
            pass
    (tmp_path / "lease").write_text(left_behind)
    with lock.locked(folder):
        assert (tmp_path / "lease").read_text()[:32] != left_behind[:32]


@pytest.mark.slow
def test_a_run_in_a_bucket_resumes(tmp_path, as_in_a_bucket, whole):
    settings = config(tmp_path, keep_checkpoints=2)
    hypdist.train(settings)
    (settings.out / "checkpoints/12/commit_success.txt").unlink()
    assert RunFolder(settings.out).latest_step() == 8
    np.testing.assert_equal(weights(hypdist.train(settings)), whole)
    assert (
        tensorboard(settings.out, "loss")
        == [step for step, _ in logged(settings.out, "loss")]
        == [*range(1, 13)]
    )


@pytest.mark.slow
def test_in_a_bucket_too_a_damaged_checkpoint_is_set_aside(tmp_path, as_in_a_bucket, whole):
    hypdist.train(settings := config(tmp_path))
    for path in (settings.out / "checkpoints/12").rglob("manifest.ocdbt"):
        path.write_bytes(b"damaged")
    np.testing.assert_equal(weights(hypdist.train(settings)), whole)
    assert (settings.out / "checkpoints/12.damaged/_CHECKPOINT_METADATA").exists()


def test_a_buckets_address_survives_pathlib():
    folder = RunFolder(Path("gs://bucket/run"))
    assert (str(folder.checkpoints), folder.local) == ("gs://bucket/run/checkpoints", False)
