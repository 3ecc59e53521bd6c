import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import hypdist
from hypdist.config.jobs import job_of
from hypdist.runs.folder import RunFolder
from hypdist.training.negatives import step_sample
from tests.small_run import LABELS, config, logged, snapshot, tensorboard, write_rows


def test_a_run_learns_and_reports(tmp_path):
    valid = write_rows(tmp_path / "valid.tsv", 9, seed=1)
    valid.write_text(valid.read_text(encoding="utf-8") + "new\tkey1\n", encoding="utf-8")
    settings = config(
        tmp_path,
        valid=valid,
        dim=3,  # So that the inputs' length is free to grow.
        steps=None,
        epochs=12,
        checkpoint_every=50,
        learning_rate=0.1,
        max_norm=1.0,
        profile="2:3",
    )
    classifier = hypdist.train(settings)

    steps, losses = zip(*logged(settings.out, "loss"), strict=True)
    assert steps == tuple(range(1, 61)) and losses[-1] < losses[0] / 3
    capped = [share for _, share in logged(settings.out, "capped")]
    assert capped[0] == 0 and 0.5 < capped[-1] <= 1
    assert logged(settings.out, "valid/p@1") == logged(settings.out, "valid/r@5") == [(50, 0.9), (60, 0.9)]
    assert logged(settings.out, "valid/p@5")[-1] == (60, 0.18)
    assert tensorboard(settings.out, "valid/p@1") == [50, 60]
    for name in ("c", "radius", "gradient_norm", "capped", "examples_per_second", "data_wait"):
        assert tensorboard(settings.out, name) == list(steps)
    assert list(settings.out.glob("tensorboard/plugins/profile/*/*.xplane.pb"))
    assert RunFolder(settings.out).steps() == [50, 60]
    assert RunFolder(settings.out).read().spec == job_of(settings).record.spec
    assert "jax" in json.loads((settings.out / "config.json").read_text())["versions"]

    known, empty = classifier.predict(["key9", ""], top_k=99)
    assert known.labels[0] == LABELS[9] and sorted(empty.labels) == sorted(LABELS)
    assert 0.9 < sum(known.scores) < 1  # One validation row has a label that is no class.
    assert known.scores == sorted(known.scores, reverse=True)


@pytest.mark.slow
@pytest.mark.parametrize("negatives", [None, 3])
def test_the_mesh_does_not_change_a_run(tmp_path, negatives):
    for mesh in ("1x1", "2x3"):
        hypdist.train(
            config(tmp_path, out=tmp_path / mesh, mesh=mesh, feature_dropout=0.3, negatives=negatives)
        )
    np.testing.assert_allclose(logged(tmp_path / "2x3", "loss"), logged(tmp_path / "1x1", "loss"), rtol=1e-5)


@pytest.mark.slow
def test_by_popularity_a_common_class_is_scored_in_every_step(tmp_path, monkeypatch):
    samples = []

    def recorded(*arguments):
        jax.debug.callback(samples.append, sample := step_sample(*arguments))
        return sample

    monkeypatch.setattr("hypdist.training.step.step_sample", recorded)
    rows = [(f"word{i}", min(i, 20)) for i in range(40)]  # Class 20 has half of the rows, and the others one.
    hypdist.train(config(tmp_path, train=rows, batch_size=1, negatives=3, sampler="popularity"))
    weights = np.array([np.exp(sample.log_weights) for sample in samples]).round(4)
    assert len(samples) == 12 and all(20 in sample.ids for sample in samples)
    assert set(weights.flat) == {0, 1, 10}  # Padding; class 20 and the label; two draws among twenty.


class Encoder(nnx.Module):
    """Has state of every kind, and gives NaN from its call `fails_at` on."""

    def __init__(self, fails_at=1000, width=4):
        rngs = nnx.Rngs(0)
        self.layers = nnx.Sequential(nnx.Embed(10, width, rngs=rngs), nnx.Dropout(0.1, rngs=rngs))
        self.calls, self.fails_at = nnx.BatchStat(jnp.zeros(())), fails_at

    def __call__(self, features):
        self.calls[...] += 1
        return self.layers(features["key"]) * jnp.where(self.calls[...] < self.fails_at, 1, jnp.nan)


def featurize(texts):
    return {"key": np.array([int(text[3]) for text in texts])}


@pytest.mark.slow
def test_the_users_own_encoder(tmp_path):
    settings, encoder = config(tmp_path, mesh="2x2", learning_rate=0.2, steps=16), Encoder()
    hypdist.train(settings, encoder=encoder, featurize=featurize)
    assert encoder.calls[...] == 0
    loaded = hypdist.load(settings.out, encoder=Encoder(), featurize=featurize)
    assert loaded.model.encoder.calls[...] == 16
    assert loaded.evaluate([f"key{i}" for i in range(10)], LABELS)["p@1"] == 1
    with pytest.raises(ValueError, match="with encoder= and featurize="):
        hypdist.load(settings.out)


@pytest.mark.slow
def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_last_checkpoint(tmp_path):
    settings = config(tmp_path, log_every=100)
    with pytest.raises(FloatingPointError, match=r"not finite at step 7.*checkpoint of step 4"):
        hypdist.train(settings, encoder=Encoder(fails_at=7), featurize=featurize)
    assert RunFolder(settings.out).latest_step() == 4
    hypdist.train(
        dataclasses.replace(settings, learning_rate=0.001, steps=14), encoder=Encoder(), featurize=featurize
    )
    assert [step for step, _ in logged(settings.out, "loss")] == [4, 8, 12, 14]


@pytest.mark.slow
def test_weights_that_are_not_finite_are_never_saved(tmp_path):
    with pytest.raises(FloatingPointError, match=r"a weight is not finite after step 1.*no checkpoint"):
        hypdist.train(config(tmp_path, checkpoint_every=1, learning_rate=1e30, weight_decay=1e30))
    assert RunFolder(tmp_path / "run").latest_step() == 0


class Particular(nnx.Module):
    """Has a frozen layer beside a live one, a mask of −inf, and a parameter that it wants sharded."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(10, 4, rngs=rngs)
        self.embed.embedding.set_metadata(out_sharding=("model", "elsewhere"))
        self.frozen, self.live = (
            nnx.BatchNorm(4, rngs=rngs),
            nnx.BatchNorm(4, use_running_average=None, rngs=rngs),
        )
        self.frozen.eval()
        self.mask = jnp.array([0, 0, 0, -jnp.inf])

    def __call__(self, features):
        return self.live(self.frozen(nnx.softmax(self.embed(features["key"]) + self.mask)))


def test_an_encoder_keeps_what_its_user_froze_masked_and_annotated(tmp_path, capsys):
    settings = config(tmp_path, mesh="1x2")
    encoder = hypdist.train(settings, encoder=Particular(), featurize=featurize).model.encoder
    assert not encoder.frozen.mean[...].any() and encoder.live.mean[...].any()
    assert "1 of the encoder's layers left in evaluation mode" in capsys.readouterr().err
    assert encoder.mask[3] == -np.inf and logged(settings.out, "loss")[-1][0] == 12
    assert encoder.embed.embedding[...].addressable_shards[0].data.shape == (5, 4)
    on_three = hypdist.load(
        settings.out,
        mesh=hypdist.make_mesh(1, 3, devices=jax.devices()[:3]),
        encoder=Particular(),
        featurize=featurize,
    )
    np.testing.assert_array_equal(on_three.model.encoder.embed.embedding[...], encoder.embed.embedding[...])


def test_an_encoder_of_the_wrong_width_writes_nothing(tmp_path):
    with pytest.raises(ValueError, match=r"shape \(22, 3\), not \(batch, 4\)"):
        hypdist.train(config(tmp_path), encoder=Encoder(width=3), featurize=featurize)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["config.json", "metrics.jsonl"])
def test_another_programs_folder_is_left_alone(tmp_path, name):
    (out := tmp_path / "run").mkdir()
    (out / name).write_text("{}")
    before = snapshot(out)
    with pytest.raises(ValueError, match=f"has a {name} that is not hypdist's"):
        hypdist.train(config(tmp_path))
    assert snapshot(out) == before
