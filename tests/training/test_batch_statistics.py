"""An encoder's batch statistics are the same on any mesh."""

import jax
import numpy as np
import pytest
from flax import nnx

import hypdist
from hypdist.encoders.images.resnet import Norm
from tests.cases import assert_close
from tests.pictures import write_folder
from tests.small_run import LABELS, logged, write_rows


def own():
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(10, 4, rngs=rngs), nnx.BatchNorm(4, momentum=0.5, rngs=rngs)
    return {
        "encoder": nnx.Sequential(*layers),
        "featurize": lambda texts: np.float32([[f"key{i}" in text for i in range(10)] for text in texts]),
    }


def assert_same_on_two_meshes(folder, code, **options):
    def trained(mesh):
        settings = hypdist.Config(
            out=folder / mesh, mesh=mesh, dim=4, steps=3, log_every=1, optimizer="sgd", **options
        )
        encoder = hypdist.train(settings, **code()).model.encoder
        statistics = nnx.to_pure_dict(nnx.state(encoder, nnx.BatchStat))
        return jax.device_get(statistics), np.array(logged(settings.out, "loss"))

    assert_close(trained("2x4"), trained("1x1"), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "batch_size, accumulate",
    [(5, 2), *(pytest.param(*case, marks=pytest.mark.sweep) for case in [(9, 1), (20, 2)])],
)
def test_a_users_encoder(tmp_path, batch_size, accumulate):
    rows = write_rows(tmp_path / "train.tsv", 23)
    assert_same_on_two_meshes(tmp_path, own, train=rows, batch_size=batch_size, accumulate=accumulate)


@pytest.mark.slow
@pytest.mark.sweep
def test_a_users_encoder_with_class_texts(tmp_path):
    texts = tmp_path / "texts.tsv"
    texts.write_text("label\ttext\n" + "".join(f"{label}\tkey{i}\n" for i, label in enumerate(LABELS)))
    rows = write_rows(tmp_path / "train.tsv", 23)
    assert_same_on_two_meshes(tmp_path, own, train=rows, batch_size=3, class_texts=texts)


@pytest.mark.slow
@pytest.mark.sweep
def test_the_resnet_in_parts(tmp_path):
    images = write_folder(tmp_path / "images")
    assert_same_on_two_meshes(tmp_path, dict, train=images, batch_size=3, accumulate=3, encoder_rate=0.01)


def test_a_part_that_is_all_padding_is_not_magnified():
    norm, x = Norm(2), np.float32([[3, -4], [1, 2]])
    assert_close(nnx.jit(Norm.__call__)(norm, x, np.zeros(2, bool)), x, 1e-4)
    assert norm.variance[...].tolist() == [1, 1]
