"""Floors on real rows, with XLA's optimisations on. Each lies about four points under what was measured."""

import pytest

import hypdist
from hypdist.cli.recipe import Row, split, write_table
from hypdist.runs.folder import RunFolder
from recipes import icd10

pytestmark = pytest.mark.usefixtures("optimized")


@pytest.fixture(scope="module")
def injuries(tmp_path_factory):
    """ICD-10-CM's injuries to the lower limb."""
    folder = tmp_path_factory.mktemp("injuries")
    rows = [row for row in icd10.task().rows if "S70" <= row.id < "T"]
    parts = zip(("train", "valid"), split(rows, tune=False), strict=True)
    return {name: write_table(folder / f"{name}.tsv", Row._fields, part) for name, part in parts}


@pytest.mark.parametrize(
    "options, floor",
    [
        ({}, 0.74),
        ({"head": "poincare", "negatives": 128}, 0.66),
        ({"head": "distance"}, 0.73),
        ({"loss": "binary"}, 0.73),
    ],
)
@pytest.mark.slow
def test_the_defaults_learn_real_rows(injuries, tmp_path, options, floor):
    hypdist.train(hypdist.Config(**injuries, out=tmp_path, mesh="1x2", **options))
    folder = RunFolder(tmp_path)
    assert folder.validation(folder.latest_step())["p@1"] >= floor


@pytest.mark.slow
def test_the_readmes_recipe_keeps_its_accuracy(tmp_path):
    icd10.main(icd10.Recipe(out=tmp_path / "run", mesh="1x2"))
    folder = RunFolder(tmp_path / "run")
    assert folder.validation(folder.latest_step())["p@1"] >= 0.665
