"""How "auto" decides."""

import dataclasses
import json
import re
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import hypdist
from hypdist.kernels import selection, trials, verdicts
from hypdist.kernels.backend import Xla
from hypdist.kernels.blocks import Shape
from hypdist.kernels.job import Device, Job
from hypdist.kernels.links import Acosh, Asinh, Logarithm
from hypdist.kernels.tile import Formula
from tests.cases import Case, assert_close, on_mesh
from tests.kernels import made_up
from tests.small_run import config
from tools import launch

JOB = Job(Device("gpu", "cpu"), Shape(12, 50), 4, Formula(Logarithm(), "highest"), jnp.dtype("float32"))


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def decide(job=JOB, **options):
    with verdicts.listening(**options) as heard:
        backend = selection.select("auto", job, None)
    return type(backend), heard[0].reason


@pytest.mark.parametrize(
    "kernel, platform, reason",
    [
        (made_up.Quick, "tpu", "takes 0.50 of its time"),
        (made_up.WrongSum, "gpu", "disagrees"),
        pytest.param(made_up.Slow, "gpu", "slower: it takes 3.00", marks=pytest.mark.slow),
        pytest.param(made_up.WrongLastClass, "tpu", "disagrees", marks=pytest.mark.slow),
        pytest.param(made_up.NotANumber, "gpu", "disagrees", marks=pytest.mark.slow),
        pytest.param(made_up.Uncompilable, "gpu", "failed to compile.*nowhere", marks=pytest.mark.slow),
    ],
)
def test_only_a_kernel_that_is_right_and_faster_is_taken(monkeypatch, kernel, platform, reason):
    made_up.install(monkeypatch, kernel, platform)
    backend, found = decide(JOB._replace(device=Device(platform, "cpu")))
    assert backend is (kernel if kernel is made_up.Quick else Xla)
    assert re.search(reason, found)


@pytest.mark.parametrize(
    "implementation, link, precision",
    [("pallas-tpu", Asinh(1.0), "bfloat16"), ("pallas-hopper", Acosh(), "bfloat16x3")],
)
@pytest.mark.slow
def test_the_real_kernels_are_found_right(request, monkeypatch, implementation, link, precision):
    if implementation == "pallas-hopper":
        request.getfixturevalue("hopper")
    monkeypatch.setattr(trials, "_seconds", lambda *_: 1)
    job = JOB._replace(device=Device("cpu", "cpu"), formula=Formula(link, precision), work=Shape(63, 127))
    verdict = trials.trial(job, selection.kernel(implementation, job, None), selection.xla(job, None))
    assert "is right" in verdict.reason


def test_a_verdict_is_kept_for_its_device_version_and_shape(monkeypatch, tmp_path):
    tried = []

    def trials_in_a_new_process(job=JOB, **options):
        made_up.install(monkeypatch, made_up.Quick)
        tried.clear()
        monkeypatch.setattr(trials, "trial", lambda *_: tried.append(1) or verdicts.Verdict(True, "made up"))
        assert decide(job, **options) == decide(job) == (made_up.Quick, "made up")
        return len(tried)

    assert [trials_in_a_new_process() for _ in range(2)] == [1, 0]
    assert trials_in_a_new_process(JOB._replace(work=Shape(13, 60))) == 0
    assert trials_in_a_new_process(afresh=True) == 1
    for change in ({"work": Shape(12, 70)}, {"dim": 8}, {"device": Device("tpu", "cpu")}):
        assert trials_in_a_new_process(JOB._replace(**change)) == 1
    for path in tmp_path.rglob("*.json"):
        path.write_text('{"kernel": tr')
    assert [trials_in_a_new_process() for _ in range(2)] == [1, 0]
    assert trials_in_a_new_process(cache=path) == 1  # A file, in which nothing can be kept.
    monkeypatch.setattr(jax, "__version__", "9")
    assert trials_in_a_new_process() == 1


def test_a_trial_that_ended_its_process_is_not_repeated(monkeypatch, tmp_path):
    def trial(*_):
        shutil.copytree(tmp_path / "before", tmp_path / "after")  # As a crash here would leave it.
        raise KeyboardInterrupt

    made_up.install(monkeypatch, made_up.Quick)
    monkeypatch.setattr(trials, "trial", trial)
    with pytest.raises(KeyboardInterrupt):
        decide(cache=tmp_path / "before")
    assert not [*(tmp_path / "before").rglob("*.json")]
    backend, reason = decide(cache=tmp_path / "after")
    assert backend is Xla and "has not finished" in reason


@pytest.mark.slow
def test_a_trial_runs_while_a_users_sharded_loss_is_traced_and_is_logged(monkeypatch, caplog):
    made_up.install(monkeypatch, made_up.WrongSum)
    with on_mesh((2, 2)), caplog.at_level("INFO", "hypdist"):
        case = Case("poincare-busemann", batch=16)
        assert_close(case.streamed(), case.dense(), 1e-4)
    assert caplog.text.count("the loss runs on XLA: the WrongSum kernel disagrees") == 1


@pytest.mark.slow
def test_a_resumed_run_keeps_its_verdict(monkeypatch, tmp_path, capsys):
    made_up.install(monkeypatch, made_up.Quick)
    settings = config(tmp_path, steps=8, cache=tmp_path / "first")
    hypdist.train(settings)
    assert "the loss runs on the fused kernel: the Quick kernel agrees" in capsys.readouterr().err

    def resume(cache):
        shutil.rmtree(settings.out / "checkpoints/8")
        made_up.install(monkeypatch, made_up.Slow)
        hypdist.train(dataclasses.replace(settings, cache=tmp_path / cache))
        return json.loads((settings.out / "config.json").read_text())["backend"]["implementation"]

    assert (resume("second"), made_up.clock.trials) == ("pallas", 0)
    assert "the fused kernel, as it did before" in capsys.readouterr().err
    monkeypatch.setattr(jax, "__version__", "9")
    assert (resume("third"), made_up.clock.trials) == ("xla", 1)


TWO_PROCESSES = """
import sys, jax, pytest, hypdist
from flax import nnx
from hypdist.kernels import verdicts
from hypdist.sharding import processes
from pathlib import Path
from tests.kernels import made_up
index = int(sys.argv[-1])
jax.config.update("jax_num_cpu_devices", 1)
processes.start(sys.argv[-5], 2, index, None, 60)
made_up.install(pytest.MonkeyPatch(), [made_up.Quick, made_up.Slow][index])
with jax.set_mesh(hypdist.make_mesh()), verdicts.listening(Path(sys.argv[1]) / str(index)) as heard:
    head = hypdist.heads.LinearHead(4, 100, rngs=nnx.Rngs(0))
    jax.eval_shape(hypdist.cross_entropy, head, jax.numpy.ones((8, 4)), jax.numpy.arange(8))
print(made_up.clock.trials, heard[0])
"""


@pytest.mark.slow
def test_all_processes_take_the_leaders_verdict(tmp_path, request):
    command = [sys.executable, "-c", TWO_PROCESSES, tmp_path]
    started = launch.start(2, command, stdout=subprocess.PIPE, text=True, cwd=request.config.rootpath)
    try:
        leader, other = (process.communicate(timeout=240)[0].splitlines()[-1] for process in started)
    finally:
        for process in started:
            process.kill()
    assert leader.startswith("1 the loss runs on the fused kernel") and other == "0" + leader[1:]
