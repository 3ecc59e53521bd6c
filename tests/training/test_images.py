import dataclasses
import json
import os
import signal
import subprocess

import grain
import jax
import numpy as np
import psutil
import pytest
from flax import nnx

import hypdist
from hypdist.cli import main
from hypdist.config.jobs import job_of
from hypdist.runs.folder import RunFolder
from tests.cases import assert_close
from tests.pictures import CLASSES, pixels, write_folder
from tests.processes import HYPDIST, PIPES, ended, eventually
from tests.small_run import logged

OPTIONS = {"dim": 4, "batch_size": 9, "steps": 40, "log_every": 1, "checkpoint_every": 10, "margin": 0.2}
NEW = [pixels(label, 99) for label in CLASSES]


def config(folder, out="run", **changes):
    return hypdist.Config(train=folder / "images", out=folder / out, **OPTIONS | {"mesh": "1x1"} | changes)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    write_folder((folder := tmp_path_factory.mktemp("images")) / "images")
    return folder, hypdist.train(config(folder, valid=write_folder(folder / "valid", 8, 50)))


@pytest.mark.slow
def test_a_folder_of_images_trains_predicts_embeds_and_exports(trained, tmp_path, capsys):
    folder, classifier = trained
    assert logged(folder / "run", "valid/p@1")[-1] == (40, 1)
    classifier.export(out := tmp_path / "model")
    assert [str(one.labels[0]) for one in hypdist.load(out).predict(NEW)] == CLASSES
    paths = sorted(map(str, folder.glob("valid/*/*")))
    (tmp_path / "paths.txt").write_text("\n".join(paths))
    for source in (folder / "valid", tmp_path / "paths.txt"):
        main(["predict", str(out), str(source), "--mesh", "1x1"])
        answers = list(map(json.loads, capsys.readouterr().out.splitlines()))
        assert [(one["id"], str(one["labels"][0])) for one in answers] == [
            (p, p.split("/")[-2]) for p in paths
        ]
    main(["embed", str(out), str(folder / "valid"), str(tmp_path / "e.npy"), "--mesh", "2x2"])
    assert json.loads((tmp_path / "e.ids.json").read_text()) == paths
    assert_close(np.load(tmp_path / "e.npy"), classifier.embed(paths), 1e-5)
    main(["eval", str(out), str(folder / "valid"), "--open-set", "--far", "0.1", "--json", "--mesh", "1x1"])
    found = json.loads(capsys.readouterr().out)
    assert (found["recall@1"], found["tar@0.1"], found["trained_classes"]) == (1, 1, 4)


def state(classifier):
    return jax.device_get(nnx.to_pure_dict(nnx.state(classifier.model.encoder, nnx.BatchStat)))


@pytest.mark.slow
def test_batch_statistics_do_not_depend_on_the_mesh(trained):
    one, many = (
        hypdist.train(config(trained[0], mesh, mesh=mesh, steps=3, optimizer="sgd", encoder_rate=0.01))
        for mesh in ("1x1", "2x4")
    )
    assert_close(state(many), state(one), 1e-3)
    assert np.abs(state(one)["norm"]["mean"]).max() > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.sweep_beyond(1)
def test_a_killed_run_leaves_no_worker_and_resumes_with_other_workers_on_another_mesh(trained, number):
    folder, options = (
        trained[0],
        OPTIONS | {"steps": 150, "optimizer": "sgd", "learning_rate": 1e-9, "encoder_rate": 1e-9},
    )
    # The weights stand still, so each step's loss shows which images it had, and how they were augmented.
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    command = [*HYPDIST, "train", folder / "images", "--out", out := folder / number.name, *flags]
    process = subprocess.Popen([*command, "--workers", "2", "--mesh", "1x1"], start_new_session=True, **PIPES)
    eventually(RunFolder(out).latest_step, lambda: ended([process], 1))
    children = psutil.Process(process.pid).children(recursive=True)
    (os.kill if number == signal.SIGKILL else os.killpg)(process.pid, number)
    ((status, _, errors),) = ended([process])
    assert len(children) >= 2 and status in (-9, 143) and RunFolder(out).latest_step() < 150, errors

    def is_gone(child):
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    eventually(lambda: all(map(is_gone, children)))
    hypdist.train(config(folder, out.name, **options, workers=1, mesh="2x2"))
    hypdist.train(config(folder, "whole", **options))
    np.testing.assert_allclose(logged(out, "loss"), logged(folder / "whole", "loss"), rtol=1e-3)


@pytest.mark.slow
def test_an_image_that_breaks_off_is_named_and_the_steps_so_far_are_kept(tmp_path):
    path = write_folder(tmp_path / "images") / "top/3.png"
    whole, settings = path.read_bytes(), config(tmp_path, checkpoint_every=100)

    def damage(line):
        if line["step"] == 2:
            path.write_bytes(whole[:200])

    with pytest.raises(ValueError, match=r"cannot read .*top/3.png: .*; the checkpoint of step \d+ is kept"):
        hypdist.train(settings, callbacks=[damage])
    assert RunFolder(settings.out).latest_step() == logged(settings.out, "loss")[-1][0]
    path.write_bytes(whole)
    assert str(hypdist.train(settings).predict(NEW)[0].labels[0]) == "007"


class Flat(nnx.Module):
    def __init__(self):
        self.linear = nnx.Linear(768, 4, rngs=nnx.Rngs(0))

    def __call__(self, values):
        return self.linear(values.reshape(len(values), -1) / 2550)


@pytest.mark.slow
def test_a_users_encoder_gets_the_pixels(trained):
    classifier = hypdist.train(config(trained[0], "own"), encoder=Flat())
    assert [str(one.labels[0]) for one in classifier.predict(NEW)] == CLASSES


def test_images_have_defaults_of_their_own_which_give_way_to_a_recipes(tmp_path):
    plain = hypdist.Config(train=write_folder(tmp_path / "images", 4), out=tmp_path / "run")
    found = job_of(plain).record.spec.settings()
    assert [found[name] for name in ("encoder", "image_size", "margin")] == ["resnet", 16, 0.3]
    assert job_of(dataclasses.replace(plain, presets={"image_size": 24})).record.featurizer.size == 24


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"encoder": "bag"}, "holds images; give --encoder resnet"),
        ({"ngrams": 3}, "ngrams 3 has no effect"),
        ({"loss": "binary"}, "margin 0.2 has no effect"),
    ],
)
def test_options_that_do_not_suit_images_are_refused(tmp_path, changes, message):
    write_folder(tmp_path / "images", 4)
    with pytest.raises(ValueError, match=message):
        job_of(config(tmp_path, **changes))


@pytest.mark.slow
@pytest.mark.parametrize("encoder", [None, Flat])
def test_a_grain_data_set_is_read_through_once_for_a_run(tmp_path, encoder):
    reads, shift = [], 0

    def element(index):
        reads.append(index)
        label = CLASSES[(index + shift * (index == 1)) % 4]
        return pixels(label, index) if encoder else f"word{label}", label

    dataset = grain.MapDataset.range(1000).map(element)
    settings, own = (
        dataclasses.replace(config(tmp_path, steps=2), train=dataset),
        {"encoder": encoder and encoder()},
    )
    hypdist.train(settings, **own)
    assert len(set(reads)) == 1000
    reads.clear()
    hypdist.train(dataclasses.replace(settings, steps=3), **own)
    # The same few are read several times, to tell changed features from random augmentation.
    assert len(set(reads)) < 100 and len(reads) < 400
    shift = 1  # A new run in the same place must not take the old one's labels.
    settings.out.rename(tmp_path / "old")
    assert sorted(hypdist.train(settings, **own)._ranker.record.classes.counts) == [249, 250, 250, 251]
