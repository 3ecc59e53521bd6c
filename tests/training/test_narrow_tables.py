import dataclasses
import json
import shutil

import jax.numpy as jnp
import numpy as np
import pytest

import hypdist
from hypdist.cli import main
from hypdist.config.resolution import planned
from hypdist.config.settings import Architecture
from tests.cases import assert_close
from tests.small_run import config, logged


def kernel(classifier):
    return classifier.model.head.get_weights()["kernel"]


@pytest.mark.parametrize("options", [{"head": "poincare"}, {"negatives": 4}])
@pytest.mark.slow
@pytest.mark.sweep_beyond(1)
def test_a_bfloat16_run_learns_resumes_exports_and_starts_another(tmp_path, options):
    settings = config(tmp_path, table_dtype="bfloat16", mesh="1x2", steps=40, checkpoint_every=20, **options)
    whole = hypdist.train(settings)
    types = {name: value.dtype for name, value in whole.model.head.get_weights().items()}
    assert types.pop("kernel") == jnp.bfloat16 and set(types.values()) == {np.dtype("float32")}
    assert logged(settings.out, "loss")[-1][1] < 0.8 * logged(settings.out, "loss")[0][1]

    shutil.rmtree(settings.out / "checkpoints/40")
    np.testing.assert_array_equal(kernel(hypdist.train(settings)), kernel(whole))

    whole.export(tmp_path / "export")
    exported = hypdist.load(tmp_path / "export")
    np.testing.assert_array_equal(kernel(exported), kernel(whole))
    assert exported.predict(["key3"])[0].labels == whole.predict(["key3"])[0].labels

    changes = {"table_dtype": "float32", "init_from": tmp_path / "export", "steps": 1, "learning_rate": 1e-6}
    wide = hypdist.train(dataclasses.replace(settings, out=tmp_path / "wide", **changes))
    assert kernel(wide).dtype == np.float32
    assert_close(kernel(wide), np.float32(kernel(whole)), 1e-4)


@pytest.mark.slow
def test_plan_shows_about_half_the_bytes(capsys):
    def held(dtype, terms="--class-terms 0"):
        main(f"plan --classes 100000 --dim 128 --batch-size 8 --table-dtype {dtype} {terms} --json".split())
        answer = json.loads(capsys.readouterr().out)
        return answer["parameters_bytes"] + answer["optimizer_state_bytes"]

    assert held("bfloat16") / (wide := held("float32")) == pytest.approx(66 / 130, abs=1e-3)
    assert held("float32", terms="") - wide == 100_000 * (8 * 128 + 4)  # The default class terms.


def test_points_stay_float32(tmp_path):
    with pytest.raises(ValueError, match="points, which stay float32"):
        hypdist.train(config(tmp_path, head="distance", table_dtype="bfloat16"))


@pytest.mark.parametrize(
    "given, platform, expected",
    [
        ({}, "cpu", "highest"),
        ({}, "gpu", "bfloat16"),
        ({"head": "distance"}, "tpu", "bfloat16x3"),
        ({"precision": "highest"}, "gpu", "highest"),
    ],
)
def test_the_default_precision_suits_the_device(given, platform, expected):
    assert planned(Architecture(**given), platform).model.loss.precision == expected
