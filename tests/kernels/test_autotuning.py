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
from hypdist import cores
from hypdist.config.jobs import job_of
from hypdist.kernels import selection
from hypdist.kernels.autotuning import accelerators, processors
from hypdist.kernels.autotuning.choices import Autotuner, Choice
from hypdist.kernels.blocks import Shape
from hypdist.kernels.links import Acosh, Asinh, Logarithm
from hypdist.kernels.tile import Formula
from hypdist.kernels.workload import Device, Workload
from hypdist.kernels.xla.backend import Xla
from tests.cases import Case, assert_close, on_mesh
from tests.kernels import made_up
from tests.small_run import config, logged
from tools import launch

WORKLOAD = Workload(
    Device("gpu", "cpu"), Shape(12, 50), 4, Formula(Logarithm(), "highest"), jnp.dtype("float32")
)


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def decide(job=WORKLOAD, **options):
    with Autotuner(**options).active() as autotuner:
        backend = selection.select("auto", job, None)
    return type(backend), autotuner.choice.reason


@pytest.mark.parametrize(
    "kernel, platform, reason",
    [
        (made_up.Quick, "tpu", "takes 0.50 of the time"),
        (made_up.WrongSum, "gpu", "disagrees"),
        pytest.param(made_up.Slow, "gpu", "slower: it takes 3.00", marks=pytest.mark.slow),
        pytest.param(made_up.WrongLastClass, "tpu", "disagrees", marks=pytest.mark.slow),
        pytest.param(made_up.NotANumber, "gpu", "disagrees", marks=pytest.mark.slow),
        pytest.param(made_up.Uncompilable, "gpu", "failed to compile.*nowhere", marks=pytest.mark.slow),
    ],
)
def test_only_a_kernel_that_is_right_and_faster_is_taken(monkeypatch, kernel, platform, reason):
    made_up.install(monkeypatch, kernel, platform=platform)
    backend, found = decide(WORKLOAD._replace(device=Device(platform, "cpu")))
    assert backend is (kernel if kernel is made_up.Quick else Xla)
    assert re.search(reason, found)


@pytest.mark.slow
def test_the_fastest_of_several_that_is_right_is_taken(monkeypatch):
    quickest = type("Quickest", (made_up.WrongSum,), {"seconds": 0.1})
    made_up.install(monkeypatch, made_up.Slow, quickest, made_up.Quick)
    backend, reason = decide(WORKLOAD._replace(size=Shape(15, 50)))
    assert backend is made_up.Quick and "disagrees" in reason


@pytest.mark.parametrize("kernel, taken", [(made_up.Quick, made_up.Quick), (made_up.WrongIds, Xla)])
@pytest.mark.slow
def test_top_k_is_autotuned_too(monkeypatch, kernel, taken):
    made_up.install(monkeypatch, kernel)
    assert type(selection.select("auto", WORKLOAD._replace(k=3), None)) is taken


@pytest.mark.parametrize(
    "implementation, link, precision, task",
    [
        ("pallas-tpu", Asinh(1.0), "bfloat16", {}),
        ("pallas-hopper", Acosh(), "bfloat16x3", {}),
        ("pallas-gpu", Logarithm(), "bfloat16", {}),
        ("pallas-hopper", Asinh(), "highest", {"k": 5}),
        pytest.param("pallas-hopper", Logarithm(), "bfloat16", {"ranked": 2}, marks=pytest.mark.sweep),
    ],
)
@pytest.mark.slow
def test_the_real_kernels_are_found_right(request, monkeypatch, implementation, link, precision, task):
    if implementation != "pallas-tpu":
        request.getfixturevalue("gpu_interpreter")
    monkeypatch.setattr(accelerators, "seconds", lambda _: 1)
    job = WORKLOAD._replace(
        device=Device("cpu", "cpu"), formula=Formula(link, precision), size=Shape(63, 127), **task
    )
    kernels = selection.kernels(implementation, job, None)[:1]
    assert "is right" in accelerators.best_backend(job, selection.xla(job, None), kernels).reason


def test_a_choice_is_kept_for_its_device_version_and_shape(monkeypatch, tmp_path):
    tried = []

    def measured_in_a_new_process(job=WORKLOAD, **options):
        made_up.install(monkeypatch, made_up.Quick)
        tried.clear()
        monkeypatch.setattr(
            accelerators, "best_backend", lambda *_: tried.append(1) or Choice("pallas", None, "made up")
        )
        assert decide(job, **options) == decide(job) == (made_up.Quick, "made up")
        return len(tried)

    assert [measured_in_a_new_process() for _ in range(2)] == [1, 0]
    assert measured_in_a_new_process(WORKLOAD._replace(size=Shape(13, 60))) == 0
    assert measured_in_a_new_process(afresh=True) == 1
    for change in ({"size": Shape(12, 70)}, {"dim": 8}, {"device": Device("tpu", "cpu")}):
        assert measured_in_a_new_process(WORKLOAD._replace(**change)) == 1
    for path in tmp_path.rglob("*.json"):
        path.write_text('{"kernel": tr')
    assert [measured_in_a_new_process() for _ in range(2)] == [1, 0]
    assert measured_in_a_new_process(cache=path) == 1  # A file, in which nothing can be kept.
    monkeypatch.setattr(jax, "__version__", "9")
    assert measured_in_a_new_process() == 1


def test_autotuning_that_ended_its_process_is_not_repeated(monkeypatch, tmp_path):
    def crash(*_):
        shutil.copytree(tmp_path / "before", tmp_path / "after")  # As a crash here would leave it.
        raise KeyboardInterrupt

    made_up.install(monkeypatch, made_up.Quick)
    monkeypatch.setattr(accelerators, "best_backend", crash)
    with pytest.raises(KeyboardInterrupt):
        decide(cache=tmp_path / "before")
    assert not [*(tmp_path / "before").rglob("*.json")]
    backend, reason = decide(cache=tmp_path / "after")
    assert backend is Xla and "has not finished" in reason


@pytest.mark.slow
def test_autotuning_runs_while_a_users_sharded_loss_is_traced_and_is_logged(monkeypatch, caplog):
    made_up.install(monkeypatch, made_up.WrongSum)
    with on_mesh((2, 2)), caplog.at_level("INFO", "hypdist"):
        case = Case("poincare-busemann", batch=16)
        assert_close(case.streamed(), case.dense(), 1e-4)
    assert len(re.findall("the loss runs on XLA.*pallas-gpu.*disagrees", caplog.text)) == 1


@pytest.mark.slow
def test_a_resumed_run_keeps_its_choice(monkeypatch, tmp_path, capsys):
    made_up.install(monkeypatch, made_up.Quick)
    settings = config(tmp_path, steps=8, cache=tmp_path / "first")
    hypdist.train(settings)
    assert "the loss runs on the fused kernel" in capsys.readouterr().err

    def resume(cache):
        shutil.rmtree(settings.out / "checkpoints/8")
        made_up.install(monkeypatch, made_up.Slow)
        hypdist.train(dataclasses.replace(settings, cache=tmp_path / cache))
        return json.loads((settings.out / "config.json").read_text())["backend"]["implementation"]

    assert (resume("second"), made_up.clock.measurements) == ("pallas-gpu", 0)
    assert "so it did before" in capsys.readouterr().err
    monkeypatch.setattr(jax, "__version__", "9")
    assert (resume("third"), made_up.clock.measurements) == ("xla", 1)


def on_a_processor(monkeypatch, seconds_a_logit):
    """As in a new process, on a CPU where a tile costs `seconds_a_logit(job, tile)`."""
    made_up.restart(monkeypatch)
    monkeypatch.setattr(processors, "_timed_call", lambda *given: (lambda: seconds_a_logit(*given), 1))
    monkeypatch.setattr(processors, "seconds", lambda call: call())


def test_a_cpu_takes_its_fastest_tile_for_any_class_count(monkeypatch):
    job = WORKLOAD._replace(device=Device("cpu", "cpu"), size=Shape(256, 272 * 500))
    on_a_processor(monkeypatch, lambda _, tile: tile.classes)
    assert selection.select("auto", job, None).tile == (256, 272)
    on_a_processor(monkeypatch, lambda _, tile: 1 / tile.classes)
    assert selection.select("auto", job._replace(size=Shape(250, 272 * 900)), None).tile == (250, 272)
    monkeypatch.setattr(cores, "processor", lambda: "another")
    on_a_processor(monkeypatch, lambda _, tile: 1 / tile.classes)
    assert selection.select("auto", job, None).tile.classes > 2000


def test_nothing_is_timed_before_other_work_has_settled(monkeypatch):
    events = []
    on_a_processor(monkeypatch, lambda *_: events.append("timed") or 1)
    for _ in range(2):
        decide(WORKLOAD._replace(device=Device("cpu", "cpu")), settle=lambda: events.append("settled"))
    assert events[:2] == ["settled", "timed"] and events.count("settled") == 1


@pytest.mark.slow
def test_a_cpus_tiles_are_really_timed_on_a_mesh(monkeypatch, caplog):
    made_up.restart(monkeypatch)
    with on_mesh((1, 2)), caplog.at_level("INFO", "hypdist"):
        case = Case("pv", batch=64, classes=5000)
        assert_close(case.streamed(), case.dense(), 1e-4)
    assert re.search(r"the loss runs on XLA, in tiles of 64 × [\d,]+: of 3 tiles", caplog.text)


@pytest.mark.slow
def test_a_run_keeps_its_tile_and_so_resumes_bit_for_bit(monkeypatch, tmp_path):
    monkeypatch.setattr(selection.tiles, "worth_timing", lambda job: [Shape(16, 16), Shape(4, 16)])
    on_a_processor(monkeypatch, lambda _, tile: tile.rows)
    monkeypatch.setattr(selection, "LEAST_LOGITS", 1)
    settings = config(tmp_path, steps=8, cache=tmp_path / "first")
    hypdist.train(settings)
    losses = logged(settings.out, "loss")

    shutil.rmtree(settings.out / "checkpoints/8")
    on_a_processor(monkeypatch, lambda *_: pytest.fail("it was measured again"))
    monkeypatch.setattr(selection, "LEAST_LOGITS", 1)
    hypdist.train(dataclasses.replace(settings, cache=tmp_path / "second"))
    assert json.loads((settings.out / "config.json").read_text())["backend"]["tile"] == [4, 16]
    assert list(logged(settings.out, "loss")) == list(losses)


@pytest.mark.parametrize(
    "flags, gain, options, precision",
    [
        ("avx512f amx_bf16", 2, {}, "bfloat16"),
        ("avx512f avx512_bf16", 1.05, {}, "highest"),
        ("avx512f", 2, {}, "highest"),
        ("amx_bf16", 2, {"dim": 8}, "highest"),
        ("amx_bf16", 2, {"head": "distance"}, "highest"),
        ("amx_bf16", 2, {"precision": "highest"}, "highest"),
    ],
)
def test_the_trainer_takes_bfloat16_where_a_processors_units_pay(
    monkeypatch, tmp_path, flags, gain, options, precision
):
    (tmp_path / "cpuinfo").write_text(f"model name\t: Made up\nflags\t\t: fpu {flags}\n\nflags\t\t: bf16\n")
    monkeypatch.setattr(cores, "CPUINFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(cores, "_description", cores._description.__wrapped__)
    on_a_processor(monkeypatch, lambda job, _: 1 / gain if job.formula.precision == "bfloat16" else 1)
    monkeypatch.setattr(selection, "LEAST_LOGITS", 1)
    job = job_of(config(tmp_path, **{"dim": 32} | options))
    assert job.record.spec.model.loss.precision == precision


TWO_PROCESSES = """
import sys, jax, pytest, hypdist
from flax import nnx
from hypdist.kernels.autotuning.choices import Autotuner
from hypdist.sharding import processes
from pathlib import Path
from tests.kernels import made_up
index = int(sys.argv[-1])
jax.config.update("jax_num_cpu_devices", 1)
processes.start(sys.argv[-5], 2, index, None, 60)
made_up.install(pytest.MonkeyPatch(), [made_up.Quick, made_up.Slow][index])
with jax.set_mesh(hypdist.make_mesh()), Autotuner(Path(sys.argv[1]) / str(index)).active() as autotuner:
    head = hypdist.heads.LinearHead(4, 100, rngs=nnx.Rngs(0))
    jax.eval_shape(hypdist.cross_entropy, head, jax.numpy.ones((8, 4)), jax.numpy.arange(8))
print(made_up.clock.measurements, autotuner.choice)
"""


@pytest.mark.slow
def test_all_processes_take_the_leaders_choice(tmp_path, request):
    command = [sys.executable, "-c", TWO_PROCESSES, tmp_path]
    started = launch.start(2, command, stdout=subprocess.PIPE, text=True, cwd=request.config.rootpath)
    try:
        leader, other = (process.communicate(timeout=240)[0].splitlines()[-1] for process in started)
    finally:
        for process in started:
            process.kill()
    assert leader.startswith("1 runs on the fused kernel") and other == "0" + leader[1:]
