import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest

import hypdist
from hypdist.config.jobs import job_of
from hypdist.runs import checkpoints, lock, storage
from hypdist.runs.folder import RunFolder
from hypdist.runs.spec import RunSpec
from hypdist.sharding.arrays import arrays_of
from hypdist.sharding.mesh import with_auto_axes
from hypdist.training.state import training_blueprint
from tests.cases import assert_close
from tests.small_run import config, logged, snapshot, tensorboard, write_rows


@pytest.fixture(scope="module", params=["poincare", pytest.param("fgg", marks=pytest.mark.slow)])
def whole(request, tmp_path_factory):
    """A finished run on four class shards, with checkpoints at steps 4, 8 and 12."""
    settings = config(tmp_path_factory.mktemp("whole"), head=request.param, learn_curvature=True, mesh="2x4")
    return settings, hypdist.train(settings).model.head.get_weights()


@pytest.fixture
def interrupted(whole, tmp_path):
    """That run, as if killed while it saved step 12."""
    out = shutil.copytree(whole[0].out, tmp_path / "run")
    (out / "checkpoints/12").rename(out / "checkpoints/12.orbax-checkpoint-tmp")
    with (out / "metrics.jsonl").open("a") as file:
        file.write('{"step": 1')
    return dataclasses.replace(whole[0], out=out)


def saved_state(settings, mesh, **changes):
    folder, mesh = RunFolder(settings.out), with_auto_axes(hypdist.make_mesh(*mesh))
    record = dataclasses.replace(folder.read(), spec=RunSpec.of(folder.read().spec.settings() | changes))
    with jax.set_mesh(mesh):
        return jax.device_get(arrays_of(checkpoints.restore(folder, 8, training_blueprint(record, mesh))))


@pytest.mark.parametrize("mesh", ["1x3", "1x1"])
@pytest.mark.slow
@pytest.mark.sweep_beyond(2)
def test_resuming_on_another_mesh_gives_the_same_run(whole, interrupted, mesh):
    weights = hypdist.train(dataclasses.replace(interrupted, mesh=mesh)).model.head.get_weights()
    assert_close(weights, whole[1], 1e-4)
    for name in ("loss", "c"):
        np.testing.assert_allclose(logged(interrupted.out, name), logged(whole[0].out, name), rtol=1e-5)
    assert tensorboard(interrupted.out, "loss") == list(range(1, 13))
    assert sorted(path.name for path in (interrupted.out / "checkpoints").iterdir()) == ["12", "4", "8"]


def test_rows_and_moments_come_back_exactly_under_any_padding(whole):
    unpadded, padded = saved_state(whole[0], (1, 1)), saved_state(whole[0], (1, 8))
    assert np.any(unpadded["optimizer.opt_state.nu.head.bias"]) and 16 in padded["model.head.kernel"].shape
    for name, value in unpadded.items():
        padding = [(0, wide - narrow) for wide, narrow in zip(padded[name].shape, value.shape, strict=True)]
        np.testing.assert_array_equal(padded[name], np.pad(value, padding) if padding else value)
    with pytest.raises(ValueError, match=r"holds shape .* and this model needs"):
        saved_state(whole[0], (1, 1), dim=3)


def test_another_run_is_refused_and_nothing_changes(interrupted, tmp_path):
    before = snapshot(interrupted.out)
    for changes, message in [
        ({"dim": 5}, "dim 4, not 5"),
        ({"head": "pv"}, "head .*, not pv"),
        ({"seed": 1}, "seed 0, not 1"),
        ({"init_from": tmp_path}, "init_from None, not"),
        ({"steps": 6}, "8 steps already"),
        ({"train": write_rows(tmp_path / "other.tsv", seed=1)}, "other rows"),
        ({"valid": tmp_path / "absent.tsv"}, "cannot read .*absent.tsv"),
        ({"mesh": "4x4"}, "needs 16 devices"),
    ]:
        with pytest.raises(ValueError, match=message):
            hypdist.train(dataclasses.replace(interrupted, **changes))
    assert snapshot(interrupted.out) == before


def test_a_spec_has_the_settings_and_rows_but_no_path_or_placement(whole, tmp_path):
    def spec(**changes):
        return job_of(dataclasses.replace(whole[0], out=tmp_path / "new", **changes)).record.spec

    moved = {"mesh": "1x1", "cache": tmp_path, "train": write_rows(tmp_path / "same.tsv"), "log_every": 7}
    assert spec() == spec(**moved) == RunFolder(whole[0].out).read().spec
    assert (
        len({spec(), spec(seed=1), spec(learning_rate=0.5), spec(train=write_rows(tmp_path / "a", seed=1))})
        == 4
    )


def test_a_finished_run_is_left_alone(whole):
    before = snapshot(whole[0].out)
    np.testing.assert_equal(hypdist.train(whole[0]).model.head.get_weights(), whole[1])
    np.testing.assert_equal(hypdist.load(whole[0].out).model.head.get_weights(), whole[1])
    assert snapshot(whole[0].out) == before


def test_new_validation_rows_and_a_new_hierarchy_take_effect_on_a_finished_run(whole, tmp_path):
    settings = dataclasses.replace(whole[0], out=shutil.copytree(whole[0].out, tmp_path / "run"))
    (tmp_path / "tree").write_text("000,top\n001,top\n")
    for count in (9, 9, 10):
        valid = write_rows(tmp_path / "valid.tsv", count)
        hypdist.train(dataclasses.replace(settings, valid=valid, hierarchy=tmp_path / "tree"))
    assert logged(settings.out, "valid/examples") == [(step, rows) for rows in (9, 10) for step in (4, 8, 12)]
    assert logged(settings.out, "loss") == logged(whole[0].out, "loss")
    assert ("001", "top") in RunFolder(settings.out).read().hierarchy.edges()


@pytest.mark.parametrize("harm", ["manifest", pytest.param("value", marks=pytest.mark.slow)])
def test_a_damaged_checkpoint_is_named_and_the_older_one_serves(whole, interrupted, harm, capsys):
    newest = interrupted.out / "checkpoints/8"
    if harm == "manifest":
        for path in newest.rglob("manifest.ocdbt"):
            path.write_bytes(b"damaged")
    else:  # As if a value had changed on the disk.
        metadata = json.loads((newest / "_CHECKPOINT_METADATA").read_text())
        metadata["custom_metadata"]["checksums"]["model.head.kernel"] += 1
        (newest / "_CHECKPOINT_METADATA").write_text(json.dumps(metadata))
    with pytest.raises(ValueError, match=r"cannot read .*checkpoints/8.*try --checkpoint 4"):
        hypdist.load(interrupted.out)
    assert len(hypdist.load(interrupted.out, checkpoint=4).labels) == 10
    np.testing.assert_equal(hypdist.train(interrupted).model.head.get_weights(), whole[1])
    assert "goes on from step 4" in capsys.readouterr().err and newest.with_suffix(".damaged").is_dir()


@pytest.mark.parametrize("rows, parts", [(10_000_000, 64), (10_000_019, 1), (3 * 10_000_019, 3), (1000, 1)])
def test_a_table_is_never_saved_a_row_at_a_time(rows, parts):
    table = jax.ShapeDtypeStruct(
        (rows, 32), np.float32, sharding=jax.device_put(0, jax.devices()[0]).sharding
    )
    assert storage.chunk_bytes(table) == max(rows * 128 // parts, 2**24)


def test_a_folder_in_use_is_refused(interrupted):
    before = snapshot(interrupted.out)
    with lock.locked(RunFolder(interrupted.out)), pytest.raises(ValueError, match="in use by another run"):
        hypdist.train(interrupted)
    assert snapshot(interrupted.out) == before
