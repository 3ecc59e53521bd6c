"""Run folders that a release wrote must open in every later one. Never rewrite a folder in formats/."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import hypdist
from hypdist.cli import main
from hypdist.training.preparation import prepare
from hypdist.training.run_folder import RunFolder
from tests.runs import logged

FORMATS = Path(__file__).parent / "formats"


@pytest.fixture
def saved(tmp_path, monkeypatch, request):
    """A run saved at step 4 of 6 on a 1×4 mesh, with its rows and what it gave then."""
    monkeypatch.chdir(shutil.copytree(FORMATS / getattr(request, "param", "1"), tmp_path / "saved"))
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("saved", ["1", "2"], indirect=True)
@pytest.mark.slow
def test_each_format_predicts_and_resumes(saved):
    (prediction,) = hypdist.load("run").predict(["key3 noise1"], top_k=3)
    assert prediction.labels == saved["labels"]
    np.testing.assert_allclose(prediction.scores, saved["scores"], rtol=1e-4)
    hypdist.train(dataclasses.replace(RunFolder("run").read().config, mesh="1x1"))
    np.testing.assert_allclose(logged(Path("run"), "loss"), saved["losses"], rtol=1e-4)
    assert hypdist.load("run").evaluate(["key3 noise1"], ["003"])["examples"] == 1


@pytest.mark.slow
def test_the_command_of_a_format_1_run_resumes_it_though_the_defaults_have_moved(saved):
    options = "--mesh 1x1 --head poincare --dim 3 --learn-curvature --batch-size 8 --steps 6 --log-every 1"
    main(["train", "train.tsv", "--out", "run", *options.split()])
    np.testing.assert_allclose(logged(Path("run"), "loss"), saved["losses"], rtol=1e-4)


@pytest.mark.parametrize("saved", ["1", "2"], indirect=True)
def test_a_setting_that_a_run_lacks_keeps_its_plain_value(saved):
    old = RunFolder("run").read()
    config = prepare(dataclasses.replace(old.config, init_scale=hypdist.Config.init_scale), old).record.config
    assert (config.init_scale, config.opening_words) == (1, 0)


@pytest.mark.parametrize("saved", ["2"], indirect=True)
def test_an_export_predicts(saved):
    (prediction,) = hypdist.load("export").predict(["key3 noise1"], top_k=3)
    assert prediction.labels == saved["labels"]
    np.testing.assert_allclose(prediction.scores, saved["scores"], rtol=1e-4)


def test_a_later_format_asks_for_an_upgrade(saved):
    Path("run/config.json").write_text('{"hypdist_format": 999}')
    with pytest.raises(ValueError, match=r"format 999.*upgrade hypdist"):
        hypdist.load("run")
