"""Run folders that a release wrote must open in every later one. Never rewrite a folder in formats/."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import hypdist
from hypdist.cli import main
from hypdist.cli.parsing import parse
from hypdist.cli.recipe import configure
from hypdist.cli.train import Train
from hypdist.config.jobs import job_of
from hypdist.runs.folder import RunFolder
from recipes import icd10, wordnet
from tests.small_run import logged, snapshot
from tests.test_recipes import TASK

FORMATS = Path(__file__).parent / "formats"

SHARED = "train.tsv --out run --mesh 1x1 --dim 3 --batch-size 8 --steps 6 --log-every 1"
COMMANDS = {
    "1": f"{SHARED} --head poincare --learn-curvature",
    "2": f"{SHARED} --head distance --negatives 4 --max-features 60",
    "3": f"{SHARED} --head pv --loss binary --max-features 60 --table-dtype bfloat16",
    "4": f"{SHARED} --head fgg --max-features 60 --hierarchy tree.tsv",
    "5": f"{SHARED} --max-features 60 --valid valid.tsv --class-terms 4",
}


@pytest.fixture
def saved(tmp_path, monkeypatch, request):
    """A run saved at step 4 of 6 on a 1×4 mesh, with its rows and what it gave then."""
    monkeypatch.chdir(shutil.copytree(FORMATS / getattr(request, "param", "1"), tmp_path / "saved"))
    return json.loads(Path("expected.json").read_text())


def edit(path, **changes):
    header = json.loads(Path(path).read_text())
    Path(path).write_text(json.dumps(header | {"config": header["config"] | changes}))


def job(command):
    return job_of(parse(Train, command.split()))


@pytest.mark.parametrize("saved, command", COMMANDS.items(), indirect=["saved"], ids=COMMANDS)
@pytest.mark.slow
def test_each_format_predicts_and_resumes_with_the_command_that_began_it(saved, command):
    (prediction,) = hypdist.load("run").predict([saved.get("text", "key3 noise1")], top_k=3)
    assert (prediction.labels, prediction.decision) == (saved["labels"], saved.get("decision"))
    np.testing.assert_allclose(prediction.scores, saved["scores"], rtol=1e-4)
    began = RunFolder("run").read().spec
    main(["train", *command.split()])
    np.testing.assert_allclose(logged(Path("run"), "loss"), saved["losses"], rtol=1e-4)
    assert job(command).record.spec == RunFolder("run").read().spec == began
    was_calibrated = command in (COMMANDS["4"], COMMANDS["5"])
    assert (RunFolder("run").calibration() is not None) == was_calibrated
    assert Path("run/repeat.toml").exists() == (command in (COMMANDS["3"], COMMANDS["4"], COMMANDS["5"]))

    before = snapshot(Path("run"))
    assert hypdist.train(parse(Train, command.split())).evaluate(["key3 noise1"], ["003"])["examples"] == 1
    assert snapshot(Path("run")) == before


@pytest.mark.parametrize("saved, command", COMMANDS.items(), indirect=["saved"], ids=COMMANDS)
def test_a_setting_that_a_run_lacks_keeps_its_plain_value(saved, command):
    spec = job(command).record.spec
    assert spec == RunFolder("run").read().spec
    assert (spec.model.head.init_scale, spec.model.encoder.opening_words) == (1, 0)
    assert spec.model.encoder.class_terms == (4 if command == COMMANDS["5"] else 0)


@pytest.mark.parametrize("saved", ["2"], indirect=True)
def test_a_sampled_run_keeps_the_sampler_that_it_began_with(saved):
    assert job(COMMANDS["2"]).record.spec.model.loss.sampler == "uniform"
    with pytest.raises(ValueError, match="holds a run with sampler uniform, not popularity"):
        job(COMMANDS["2"] + " --sampler popularity")


@pytest.mark.parametrize("saved", ["2"], indirect=True)
def test_an_option_that_a_release_ignored_is_still_taken_for_its_runs(saved):
    edit("run/config.json", clamping_factor=2.0, profile="50:60", seed="0", learning_rate="0.01")
    command = COMMANDS["2"] + " --clamping-factor 2 --profile 50:60 --learning-rate 0.01"
    for _ in range(2):  # The second time it has been migrated.
        (found := job(command)).folder.write(found.record)
    with pytest.raises(ValueError, match=r"clamping_factor 3\.0 has no effect"):
        job(COMMANDS["2"] + " --clamping-factor 3")


@pytest.mark.parametrize("saved", ["2"], indirect=True)
@pytest.mark.parametrize("recipe", [icd10, wordnet])
def test_a_recipes_run_keeps_the_defaults_that_its_release_had(saved, recipe):
    config = configure(recipe.Recipe(out=Path("run")), recipe.__name__.removeprefix("recipes."), TASK, 6)
    began = {"head": "hyperboloid-busemann", "dim": 64, "negatives": None, "logit_scale": 3.0, "ngrams": 1}
    edit("run/config.json", train=str(config.train), **began)
    header = json.loads(Path("run/config.json").read_text())
    rows = job_of(configure(recipe.Recipe(out=Path("new")), "other", TASK, 6)).rows
    Path("run/config.json").write_text(json.dumps(header | {"chosen": [], "data_digest": rows.digest}))
    assert job_of(config).record.spec.settings().items() >= (began | {"steps": 6}).items()


@pytest.mark.parametrize("saved", ["2", "3", "4", "5"], indirect=True)
def test_an_export_predicts(saved):
    (prediction,) = hypdist.load("export").predict([saved.get("text", "key3 noise1")], top_k=3)
    assert (prediction.labels, prediction.decision) == (saved["labels"], saved.get("decision"))
    np.testing.assert_allclose(prediction.scores, saved["scores"], rtol=1e-4)
    with pytest.raises(ValueError, match=r"checkpoint best has no effect.*is an export"):
        hypdist.load("export", checkpoint="best")


def test_a_later_format_asks_for_an_upgrade(saved):
    Path("run/config.json").write_text('{"hypdist_format": 999}')
    with pytest.raises(ValueError, match=r"format 999.*upgrade hypdist"):
        hypdist.load("run")
