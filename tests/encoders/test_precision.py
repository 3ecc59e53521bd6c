"""No product of an encoder is left to a device's default, which on a GPU is TF32."""

import re

import jax
import numpy as np
import pytest
from flax import nnx

import hypdist
from hypdist.config.jobs import job_of
from hypdist.data.batches import batch_of
from hypdist.encoders.custom.code import OwnCode
from hypdist.model.module import Model
from hypdist.sharding.mesh import with_auto_axes
from hypdist.sharding.processes import BatchShare
from hypdist.training.state import training_blueprint
from tests.pictures import write_folder
from tests.small_run import write_rows
from tests.tiny_model import write_model


def products(function, *arguments):
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    return re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)


@pytest.mark.parametrize(
    "encoder, options",
    [
        ("own", {}),
        ("own", {"accumulate": 2, "activations": "bfloat16"}),
        pytest.param("resnet", {}, marks=pytest.mark.slow),
        pytest.param("bert", {"remat": True}, marks=pytest.mark.slow),
    ],
)
def test_training_and_predicting_multiply_in_the_stated_precision(tmp_path, encoder, options):
    rows, code = write_rows(tmp_path / "train.tsv", 10), OwnCode()
    if encoder == "own":
        code = OwnCode(nnx.Linear(3, 4, rngs=nnx.Rngs(0)), lambda texts: np.ones((len(texts), 3), np.float32))
    elif encoder == "resnet":
        rows = write_folder(tmp_path / "images", 4)
    else:
        options = options | {"encoder": write_model(tmp_path / "model")}
    settings = hypdist.Config(train=rows, out=tmp_path / "run", dim=4, mesh="1x1", **options)
    job, mesh = job_of(settings, code), with_auto_axes(settings.make_mesh())
    features = batch_of(job.training_data(), 4, BatchShare(), 0, 0).features
    with jax.set_mesh(mesh):
        blueprint = training_blueprint(job.record, mesh, code.encoder, None)

        def train(state, features):
            def total(model):
                return Model.activations(model, features, settings.accumulate).sum()

            return nnx.value_and_grad(total)(blueprint.model(state))

        def predict(state, features):
            return blueprint.model(state).embedded(features)

        training, predicting = (products(one, blueprint.shapes, features) for one in (train, predict))
    assert len(training) > len(predicting) > 0
    for line in training + predicting:
        assert line.count("HIGHEST") == 2 and ("bf16" in line) == ("activations" in options), line
