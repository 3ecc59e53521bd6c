"""Run folders that a release wrote must open in every later one. Never rewrite a folder in formats/."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import hypdist
from hypdist.training.run_folder import RunFolder
from tests.runs import logged

FORMATS = Path(__file__).parent / "formats"


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """A run saved at step 4 of 6 on a 1×4 mesh, with its rows and what it gave then."""
    monkeypatch.chdir(shutil.copytree(FORMATS / "1", tmp_path / "1"))
    return json.loads(Path("expected.json").read_text())


def test_format_1_predicts_and_resumes(saved):
    (prediction,) = hypdist.load("run").predict(["key3 noise1"], top_k=3)
    assert prediction.labels == saved["labels"]
    np.testing.assert_allclose(prediction.scores, saved["scores"], rtol=1e-4)
    hypdist.train(dataclasses.replace(RunFolder("run").read().config, mesh="1x1"))
    np.testing.assert_allclose(logged(Path("run"), "loss"), saved["losses"], rtol=1e-4)


def test_a_later_format_asks_for_an_upgrade(saved):
    Path("run/config.json").write_text('{"hypdist_format": 999}')
    with pytest.raises(ValueError, match=r"format 999.*upgrade hypdist"):
        hypdist.load("run")
