import dataclasses
from typing import get_args

import numpy as np
import pytest
from flax import nnx

import hypdist
from hypdist.choices import HeadName
from hypdist.data.cache import Cache
from hypdist.data.rows import Reading
from hypdist.heads.registry import build_head
from hypdist.training import defaults
from hypdist.training.inputs import read_corpus
from hypdist.training.preparation import prepare
from tests.cases import ALL
from tests.runs import logged, write_rows


@pytest.mark.slow
@pytest.mark.parametrize("dim", [2, 8, 64, 512])
@pytest.mark.parametrize("head", ALL)
def test_every_head_learns_with_its_defaults(tmp_path, head, dim):
    files = {"train": write_rows(tmp_path / "a.tsv", 500), "valid": write_rows(tmp_path / "b.tsv", seed=1)}
    hypdist.train(hypdist.Config(**files, out=tmp_path / "run", head=head, dim=dim, mesh="1x1"))
    assert np.isfinite(logged(tmp_path / "run", "gradient_norm")).all()
    assert logged(tmp_path / "run", "valid/p@1")[-1][1] >= 0.95


def test_defaults_follow_the_head_that_a_run_inherits(tmp_path):
    assert set(defaults.TUNINGS) == set(get_args(HeadName))
    config = hypdist.Config(train=write_rows(tmp_path / "a.tsv"), out=tmp_path / "run")
    plain, fgg = (prepare(one) for one in (config, dataclasses.replace(config, head="fgg", dim=8)))
    assert plain.record.config.head == "hyperboloid-busemann"
    assert plain.record.config.learning_rate != fgg.record.config.learning_rate
    corpus = read_corpus(Cache(), config.train, Reading(), "train")
    assert defaults.resolve(config, corpus, 100, None, fgg.record) == fgg.record.config


@pytest.mark.parametrize("name", ["hyperboloid-busemann", "fgg", "distance"])
def test_init_scale_shrinks_the_class_rows(name):
    drawn, shrunk = (build_head(name, 3, 5, rngs=nnx.Rngs(0), init_scale=s).get_weights() for s in (1, 0.1))
    for parameter, value in drawn.items():
        part = np.s_[:, 1:] if name == "distance" else ...
        factor = 1 if parameter == "log_scale" else 0.1
        np.testing.assert_allclose(shrunk[parameter][part], factor * value[part], rtol=1e-5)


@pytest.mark.parametrize("dim", [8, 128])
def test_the_steps_grow_smoothly_with_the_rows(dim):
    config = hypdist.Config(train="rows", out="run", dim=dim)
    steps = np.array([defaults.schedule(int(rows), config)[1] for rows in 10 * 1.1 ** np.arange(170)])
    growth = steps[1:] / steps[:-1]
    assert growth.min() >= 1 and growth.max() < 1.12 and steps[-1] > 1000 * steps[0]


def test_a_batch_size_of_ones_own_keeps_the_epochs():
    config = hypdist.Config(train="rows", out="run", dim=128)
    batch, steps = defaults.schedule(51_200, config)
    assert defaults.schedule(51_200, dataclasses.replace(config, batch_size=batch // 4))[1] == pytest.approx(
        4 * steps, abs=2
    )
