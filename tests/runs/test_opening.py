"""Runs that are unfinished, or still training, and exports that were cut short."""

import errno
import shutil

import grain
import numpy as np
import pytest

import hypdist
from hypdist.config.jobs import job_of
from hypdist.encoders.custom.code import OwnCode
from hypdist.runs import checkpoints, folder
from tests.small_run import config, pretend_saved


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    settings = config(tmp_path_factory.mktemp("opening"))
    hypdist.train(settings)
    return settings.out


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def test_an_unfinished_run_and_its_export_say_so(run, tmp_path, capsys):
    hypdist.load(run, mesh="1x1")
    assert not capsys.readouterr().err
    shutil.rmtree(run / "checkpoints/12")
    hypdist.load(run, mesh="1x1").export(tmp_path / "model")
    hypdist.load(tmp_path / "model", mesh="1x1")
    assert capsys.readouterr().err.count("step 8 of 12") == 2
    assert "step 8 of 12" in (tmp_path / "model/README.md").read_text()


def test_a_checkpoint_that_is_replaced_while_it_is_read(run, monkeypatch):
    restore, newest = checkpoints.restore, (run / "checkpoints/12").rename(run / "12")

    def overtaken(*arguments):
        if newest.exists():
            newest.rename(run / "checkpoints/12")
            shutil.rmtree(run / "checkpoints/8")
        return restore(*arguments)

    monkeypatch.setattr(checkpoints, "restore", overtaken)
    assert hypdist.load(run, mesh="1x1")._ranker.record.step == 12


def test_an_export_that_was_killed_or_ran_out_of_space(run, tmp_path, monkeypatch):
    classifier = hypdist.load(run, mesh="1x1")
    (tmp_path / "model/.partial-killed").mkdir(parents=True)
    classifier.export(tmp_path / "model")
    assert not list((tmp_path / "model").glob(".*"))

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(folder, "replace", full)
    with pytest.raises(
        ValueError, match=r"cannot write .*other: No space left on device; nothing was exported$"
    ):
        classifier.export(tmp_path / "other")
    assert not (tmp_path / "other").exists()


def test_arguments_of_the_wrong_type_say_what_is_expected(run):
    with pytest.raises(ValueError, match="mesh must come from make_mesh"):
        hypdist.load(run, mesh=(1, 1))
    with pytest.raises(ValueError, match=r"sample must be what hypdist.sample_classes returns"):
        hypdist.cross_entropy(np.eye(8), np.ones((1, 8)), np.array([3]), sample=np.array([3, 7]))


@pytest.mark.parametrize("own", [False, True])
def test_a_data_set_whose_features_have_changed_does_not_resume(tmp_path, own):
    def settings(shift):
        feature = (lambda i: np.full(3, i + shift, np.float32)) if own else (lambda i: f"word{i + shift}")
        return config(tmp_path, train=grain.MapDataset.range(600).map(lambda i: (feature(i), i % 3)))

    code = OwnCode(object() if own else None)
    pretend_saved(settings(0), code)
    assert job_of(settings(0), code).saved
    with pytest.raises(ValueError, match=r"holds a run with other (rows|features)"):
        job_of(settings(50), code)
