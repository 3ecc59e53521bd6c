import dataclasses
import json
import math
import shutil
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import hypdist
from hypdist.cli import main
from hypdist.config.jobs import job_of
from hypdist.encoders.custom.code import OwnCode
from hypdist.encoders.pretrained import models
from hypdist.encoders.pretrained import spec as pretrained
from hypdist.inference.ranker import Ranker
from hypdist.model.kinds import HEADS
from hypdist.runs.folder import RunFolder
from hypdist.runs.spec import Schedule
from hypdist.sharding.mesh import with_auto_axes
from hypdist.training import outputs
from hypdist.training.state import rates, training_blueprint
from tests.cases import assert_close, swept
from tests.processes import PIPES, ended
from tests.small_run import LABELS, config, logged, pretend_saved, snapshot, write_rows
from tests.tiny_model import write_model
from tools import launch

KEYS = [f"key{i}" for i in range(10)]


def tuning(folder, **changes):
    if not (folder / "model").exists():
        write_model(folder / "model")
    settings = {
        "encoder": str(folder / "model"),
        "batch_size": 20,
        "steps": 8,
        "log_every": 1,
        "checkpoint_every": 4,
    }
    files = {"train": write_rows(folder / "train.tsv"), "out": folder / "run"}
    return hypdist.Config(**files | settings | {"mesh": "1x1", "encoder_rate": 1e-3} | changes)


def arrays(module):
    return {path: np.asarray(one[...]) for path, one in nnx.to_flat_state(nnx.state(module, nnx.Param))}


def losses(settings, **options):
    hypdist.train(settings, **options)
    return logged(settings.out, "loss")


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    settings = tuning(tmp_path_factory.mktemp("tuned"))
    return settings, hypdist.train(settings)


def test_a_run_and_its_export_need_none_of_the_models_files(tuned, tmp_path, capsys):
    settings, classifier = tuned
    assert classifier.evaluate(KEYS, LABELS)["p@1"] >= 0.9
    Path(settings.encoder).rename(tmp_path / "away")
    try:
        main(["export", str(settings.out), str(tmp_path / "export"), "--mesh", "1x1"])
        main(["eval", str(tmp_path / "export"), str(settings.train), "--json", "--mesh", "1x1"])
        assert json.loads(capsys.readouterr().out)["p@1"] > 0.9
        assert job_of(settings).record.spec == RunFolder(settings.out).read().spec
    finally:
        (tmp_path / "away").rename(settings.encoder)
    repeated = hypdist.Config.from_file(settings.out / "repeat.toml", out=tmp_path / "again")
    assert job_of(repeated).record.spec == RunFolder(settings.out).read().spec


@pytest.mark.slow
def test_a_new_run_takes_the_encoder_over_and_points_its_new_classes(tuned, tmp_path):
    tuned[1].export(tmp_path / "export")
    (rows := write_rows(tmp_path / "rows.tsv")).write_text(rows.read_text().replace("003\t", "new\t"))
    settings = hypdist.Config(
        train=rows,
        out=tmp_path / "run",
        init_from=tmp_path / "export",
        steps=1,
        learning_rate=1e-9,
        freeze_encoder=True,
        mesh="1x2",
    )
    child = hypdist.train(settings)
    assert_close(arrays(child.model.encoder), arrays(tuned[1].model.encoder), 1e-6)
    assert child.predict(["key3 noise1 noise2"])[0].labels[0] == "new"
    assert job_of(settings).record.spec == RunFolder(settings.out).read().spec


@pytest.mark.slow
@pytest.mark.parametrize("mesh", ["4x1", "1x4"])
def test_the_losses_are_the_same_on_any_mesh(tuned, tmp_path, mesh):
    settings = dataclasses.replace(tuned[0], out=tmp_path / "run", mesh=mesh, cache=tmp_path)
    np.testing.assert_allclose(losses(settings), logged(tuned[0].out, "loss"), rtol=2e-4, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("family", swept(["mpnet", "modernbert"], kept=["modernbert"]))
def test_every_weight_of_a_family_is_tuned_and_alike_on_two_meshes(tmp_path, family):
    source = str(write_model(tmp_path / "model", family))
    classifier = hypdist.train(settings := tuning(tmp_path, checkpoint_every=8))
    assert classifier.evaluate(KEYS, LABELS)["p@1"] >= 0.9
    first = dict(models._weights(source, models.describe(source)))
    for path, array in arrays(classifier.model.encoder.body).items():
        assert 1e-4 < np.abs(array - first[".".join(map(str, path))]).max() < 0.02, path
    sharded = dataclasses.replace(settings, out=tmp_path / "sharded", mesh="2x2", remat=True)
    np.testing.assert_allclose(losses(sharded), logged(settings.out, "loss"), rtol=2e-4, atol=1e-6)


@pytest.mark.parametrize("width, rate", [(16, 4e-4), (256, 4e-4), (384, 4e-4), (768, 1e-4)])
def test_the_encoders_rate_falls_with_its_width_and_is_capped(tmp_path, width, rate):
    write_model(tmp_path / "model", hidden_size=width)
    assert job_of(tuning(tmp_path, encoder_rate=None)).record.spec.settings()["encoder_rate"] == rate


def test_a_run_that_began_under_another_rule_for_that_rate_keeps_its_rate(tmp_path, monkeypatch):
    settings = tuning(tmp_path, encoder_rate=None)
    with monkeypatch.context() as patch:
        patch.setattr(pretrained, "_TUNED_WIDTH", 16)
        earlier = pretend_saved(settings).spec
    assert earlier != job_of(dataclasses.replace(settings, out=tmp_path / "new")).record.spec
    assert job_of(settings).record.spec == earlier


def test_a_run_that_stores_only_the_first_releases_fields_predicts_the_same(tuned, tmp_path):
    path = shutil.copytree(tuned[0].out, tmp_path / "run") / "features.json"
    stored = json.loads(path.read_text())
    shape = (
        "width",
        "inner",
        "layers",
        "heads",
        "activation",
        "epsilon",
        "vocabulary",
        "positions",
        "pooling",
    )
    network = {name: stored["network"][name] for name in shape}
    first = {name: stored[name] for name in ("definition", "limit", "lower")} | {"network": network}
    path.write_text(json.dumps(first))
    texts = [*KEYS, "key1 " * 14 + "key2 " * 14]
    np.testing.assert_array_equal(
        hypdist.load(path.parent, mesh=hypdist.make_mesh(1, 1)).embed(texts), tuned[1].embed(texts)
    )


KILLED = """
import os, sys, time, hypdist
from pathlib import Path
out = Path(sys.argv[2])
def kill(line):
    while line["step"] == 6:
        time.sleep(0.05)
        if (out / "checkpoints/4").exists():
            os.kill(os.getpid(), 9)
joining = {"coordinator": sys.argv[-5], "num_processes": 2, "process_id": int(sys.argv[-1]), "simulate": 2}
hypdist.train(hypdist.Config.from_file(sys.argv[1], out=out, mesh="2x2", **joining), callbacks=[kill])
"""


@pytest.mark.slow
def test_two_processes_that_are_killed_resume_on_another_mesh(tuned, tmp_path):
    command = [sys.executable, "-c", KILLED, tuned[0].out / "repeat.toml", tmp_path / "run"]
    leader, other = launch.start(2, command, **PIPES)
    try:
        assert (result := ended([leader])[0])[0] == -9, result
    finally:
        other.kill()
        other.communicate()
    settings, expected = (
        dataclasses.replace(tuned[0], out=tmp_path / "run", mesh="1x3"),
        logged(tuned[0].out, "loss"),
    )
    np.testing.assert_allclose(logged(settings.out, "loss"), expected[:6], rtol=2e-4, atol=1e-6)
    np.testing.assert_allclose(losses(settings), expected, rtol=2e-4, atol=1e-6)


def own(seed=0):
    rngs = nnx.Rngs(seed)
    layers = nnx.Linear(10, 8, rngs=rngs), nnx.LayerNorm(8, rngs=rngs), nnx.Linear(8, 4, rngs=rngs)
    return {
        "encoder": nnx.Sequential(*layers),
        "featurize": lambda texts: np.array([[key in text for key in KEYS] for text in texts], np.float32),
    }


def plain(folder, **changes):
    settings = {"dim": 4, "batch_size": 20, "steps": 8, "log_every": 1, "mesh": "1x1"}
    return hypdist.Config(
        **{"train": write_rows(folder / "train.tsv"), "out": folder / "run"} | settings | changes
    )


@pytest.mark.slow
def test_four_batches_accumulated_are_one_of_four_times_the_size(tuned, tmp_path):
    parts = dataclasses.replace(
        tuned[0], out=tmp_path / "parts", batch_size=5, accumulate=4, remat=True, mesh="2x1"
    )
    np.testing.assert_allclose(losses(parts), logged(tuned[0].out, "loss"), rtol=2e-4, atol=1e-6)
    whole = losses(plain(tmp_path, negatives=3), **own())
    parts = plain(tmp_path, negatives=3, out=tmp_path / "own", batch_size=5, accumulate=4)
    np.testing.assert_allclose(losses(parts, **own()), whole, rtol=1e-5)
    narrow = losses(
        plain(tmp_path, negatives=3, out=tmp_path / "narrow", activations="bfloat16", remat=True), **own()
    )
    assert 1e-5 < np.abs(np.subtract(narrow, whole)).max() < 0.1


@pytest.mark.parametrize("large", [False, True], ids=["pretrained", "own"])
def test_eight_devices_each_hold_under_a_fifth_of_the_encoder(tmp_path, large):
    code = {"encoder": nnx.Linear(4200, 1024, rngs=nnx.Rngs(0)), "featurize": len} if large else {}
    job = job_of(plain(tmp_path, dim=1024) if large else tuning(tmp_path), OwnCode(**code))
    with jax.set_mesh(mesh := with_auto_axes(hypdist.make_mesh(2, 4))):
        shapes = training_blueprint(job.record, mesh, job.own.encoder).array_shapes()
    mine = [x for name, x in shapes.items() if ".encoder." in name]
    assert any(name.startswith("optimizer") and ".encoder." in name for name in shapes)
    assert sum(math.prod(x.sharding.shard_shape(x.shape)) for x in mine) < sum(x.size for x in mine) / 5


@pytest.mark.slow
@pytest.mark.parametrize("head", swept(HEADS))
def test_every_head_starts_at_its_rows(tuned, tmp_path, head):
    settings = dataclasses.replace(
        tuned[0], out=tmp_path, head=head, steps=1, dim=12, freeze_encoder=True, encoder_rate=None
    )
    # At a logit scale that sets a class 8 above the others. The default's is less, for so few classes.
    settings = dataclasses.replace(
        settings, logit_scale=8 / HEADS.spec({"head": head, "dim": 12}).logit_gap(1)
    )
    # The label has over half the probability; at random, a tenth.
    assert losses(settings)[0][1] < math.log(2)


@pytest.mark.slow
def test_a_frozen_encoder_runs_once_and_stays_as_it_is(tmp_path, monkeypatch):
    calls, encode = [], outputs._encode
    monkeypatch.setattr(outputs, "_encode", lambda *args: calls.append(1) or encode(*args))
    settings = tuning(
        tmp_path,
        freeze_encoder=True,
        encoder_rate=None,
        steps=12,
        cache=tmp_path,
        valid=write_rows(tmp_path / "valid.tsv", 20),
    )
    first, expected = hypdist.train(settings), logged(settings.out, "loss")
    shutil.rmtree(settings.out / "checkpoints/12")
    assert losses(settings) == expected and len(calls) == 6
    assert first.evaluate(KEYS, LABELS)["p@1"] >= 0.9

    frozen = hypdist.train(
        plain(tmp_path, out=tmp_path / "own", freeze_encoder=True, weight_decay=0.1), **own()
    )
    np.testing.assert_equal(arrays(frozen.model.encoder), arrays(own()["encoder"]))
    assert len(calls) == 11


@pytest.mark.slow
def test_the_encoder_has_its_own_rate_and_decay_spares_biases_and_norms(tmp_path):
    settings = plain(tmp_path, steps=1, learning_rate=0.1, encoder_rate=0.001)
    before, after = arrays(own()["encoder"]), arrays(hypdist.train(settings, **own()).model.encoder)
    assert max(np.abs(after[path] - before[path]).max() for path in before) == pytest.approx(0.001, rel=1e-2)
    decayed = hypdist.train(dataclasses.replace(settings, out=tmp_path / "decay", weight_decay=10.0), **own())
    for path, value in arrays(decayed.model.encoder).items():
        np.testing.assert_allclose(
            value, after[path] - 0.01 * before[path] * (path[-1] == "kernel"), atol=1e-6
        )


def test_the_schedules():
    def at(**options):
        return [
            float(rates(Schedule(learning_rate=1.0, steps=7, warmup=3, **options))(step)) for step in range(7)
        ]

    assert at() == [0.25, 0.5, 0.75, 1, 0.75, 0.5, 0.25] and at(schedule="constant")[3:] == [1] * 4
    np.testing.assert_allclose(
        at(schedule="cosine")[3:], (1 + np.cos(np.arange(4) * np.pi / 4)) / 2, rtol=1e-6
    )


@pytest.mark.slow
@pytest.mark.parametrize("negatives", [None, 10])
def test_a_clip_scales_the_whole_gradient_as_ones_own_optimizer_does(tmp_path, negatives):
    """With the cosine head, whose parameters share one learning rate, as with one's own optimizer."""
    clipped = config(
        tmp_path,
        head="cosine",
        negatives=negatives,
        optimizer="sgd",
        learning_rate=1.0,
        clip_norm=0.1,
        schedule="constant",
        mesh="1x2",
    )
    lines, rule = [], optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(1.0))
    ours = config(tmp_path, head="cosine", negatives=negatives, out=tmp_path / "own")
    np.testing.assert_allclose(
        losses(ours, optimizer=rule, callbacks=[lines.append]), losses(clipped), rtol=1e-5
    )
    assert min(norm for _, norm in logged(clipped.out, "gradient_norm")) > 0.1
    assert lines == RunFolder(ours.out).logged()


@pytest.mark.parametrize(
    "changes, options, message",
    [
        ({"head": "distance"}, {"optimizer": optax.adam(1)}, "would move off their manifold"),
        ({"warmup": 3}, {"optimizer": optax.adam(1)}, "warmup 3 has no effect"),
        ({"patience": 2}, {}, "no --valid to judge by"),
        ({"remat": True}, {}, "a bag has no layers"),
        ({"max_tokens": 9}, {}, "which is for pretrained"),
        ({"freeze_encoder": True, "encoder_rate": 0.1}, {}, "the encoder is frozen"),
        ({"encoder": "no.such:thing"}, {}, "cannot import the encoder"),
        ({"encoder": "builtins:dict"}, {}, "must"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, changes, options, message):
    with pytest.raises(ValueError, match=message):
        hypdist.train(plain(tmp_path, **changes), **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_run_that_runs_out_of_patience_ends_with_its_best_weights(tmp_path, monkeypatch):
    scores = iter([0.5, 0.9, 0.9, 0.7, 0.9])
    monkeypatch.setattr(Ranker, "evaluate", lambda *_: {"p@1": next(scores, 0.95)})
    settings = config(tmp_path, valid=tmp_path / "train.tsv", checkpoint_every=2, patience=2)
    best = hypdist.train(settings)
    assert logged(settings.out, "loss")[-1][0] == 8 and RunFolder(settings.out).latest_step() == 6
    np.testing.assert_equal(
        arrays(best.model), arrays(hypdist.load(settings.out, mesh=hypdist.make_mesh(1, 1)).model)
    )
    before = snapshot(settings.out)
    hypdist.train(settings)
    assert snapshot(settings.out) == before
    hypdist.train(dataclasses.replace(settings, patience=9))
    assert RunFolder(settings.out).latest_step() == 12


@pytest.mark.slow
def test_a_run_that_collapses_or_learns_nothing_says_so(tuned, tmp_path, capsys):
    hypdist.train(dataclasses.replace(tuned[0], out=tmp_path / "wrecked", encoder_rate=30.0))
    assert "training undid what the model knew" in capsys.readouterr().err
    dead = own() | {"encoder": nnx.Sequential(own()["encoder"], lambda h: 1 + nnx.relu(h - 100))}
    hypdist.train(plain(tmp_path, valid=tmp_path / "train.tsv"), **dead)
    said = capsys.readouterr().err
    assert "nearly the same output" in said and "lower --encoder-rate" in said
    assert "no better than guessing the commonest class: its P@1 is 10.0%" in said
    hypdist.train(dataclasses.replace(tuned[0], out=tmp_path / "sound", valid=tuned[0].train))
    assert "warning" not in capsys.readouterr().err


FACTORY = """
import numpy as np
from flax import nnx
def make(dim, rngs):
    featurize = lambda texts: np.float32([[f"key{i}" in text for i in range(10)] for text in texts])
    return nnx.Linear(10, dim, rngs=rngs), featurize
"""


def test_a_factory_may_import_its_neighbours_when_it_is_called(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("neighbour.py").write_text("from flax.nnx import Linear")
    Path("late.py").write_text(
        "def make(dim, rngs):\n    import neighbour\n    return neighbour.Linear(3, dim, rngs=rngs)"
    )
    assert OwnCode.from_factory("late:make", 6, 100, 0).encoder.out_features == 6
    assert str(tmp_path) not in sys.path


@pytest.mark.slow
def test_a_factory_is_named_each_time_and_never_by_a_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("my_encoder.py").write_text(FACTORY)
    write_rows(Path("rows.tsv"))
    named = ["--encoder", "my_encoder:make", "--mesh", "1x1"]
    main(["train", "rows.tsv", "--out", "run", "--dim", "6", "--steps", "60", *named])
    main(["export", "run", "export", *named])
    main(["eval", "export", "rows.tsv", "--json", *named])
    assert json.loads(capsys.readouterr().out)["p@1"] == 1
    del sys.modules["my_encoder"]
    Path("options.toml").write_text('encoder = "my_encoder:make"')
    for command in ("predict run rows.tsv", "train rows.tsv --out other --config options.toml"):
        with pytest.raises(SystemExit, match="2"):
            main(command.split())
        assert "--encoder" in capsys.readouterr().err and "my_encoder" not in sys.modules


@pytest.mark.slow
def test_plan_counts_the_encoder_and_its_activations(tuned, capsys):
    def plan(*more):
        main(["plan", "--classes", "10", "--encoder", tuned[0].encoder, "--mesh", "1x1", "--json", *more])
        return json.loads(capsys.readouterr().out)

    whole, frozen = plan(), plan("--freeze-encoder")
    assert whole["parameters_bytes"] == sum(x.nbytes for x in arrays(tuned[1].model).values())
    assert frozen["optimizer_state_bytes"] < whole["optimizer_state_bytes"] / 3
    assert (
        plan("--batch-size", "64", "--accumulate", "8")["temporaries_bytes"] < whole["temporaries_bytes"] / 2
    )
