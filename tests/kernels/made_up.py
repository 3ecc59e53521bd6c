"""An accelerator and kernels that are not there, for the decisions of "auto". The clock is made up too."""

import types

import jax

from hypdist.kernels import selection, trials, verdicts
from hypdist.kernels.backend import Xla
from hypdist.kernels.job import Device

clock = types.SimpleNamespace(now=0.0, trials=0)


def _read_clock():
    jax.effects_barrier()
    clock.now += 1
    return clock.now


class Quick(Xla):
    """Right. By the clock, XLA takes 1 and this `seconds`."""

    seconds = 0.5

    def gradients(self, *args):
        jax.debug.callback(lambda: setattr(clock, "now", clock.now + self.seconds - 1))
        return super().gradients(*args)


class Slow(Quick):
    seconds = 3


class WrongSum(Quick):
    def summarize(self, *args):
        summary = super().summarize(*args)
        return summary._replace(mass=1.01 * summary.mass)


class WrongLastClass(Quick):
    def gradients(self, formula, queries, planes, ids, cotangent):
        return super().gradients(formula, queries, planes, ids.at[-1].set(-1), cotangent)


class NotANumber(Quick):
    def gradients(self, *args):
        found = super().gradients(*args)
        return found._replace(time=found.time.at[0].set(float("nan")))


class Uncompilable(Quick):
    def summarize(self, formula, queries, planes, ids):
        summary = super().summarize(formula, queries, planes, ids)
        total = jax.ffi.ffi_call("nowhere", jax.ShapeDtypeStruct(summary.total.shape, "float32"))(ids)
        return summary._replace(total=total)


def install(monkeypatch, kernel, platform="gpu"):
    """As in a new process, on an accelerator that has this kernel."""
    trial = trials.trial

    def counted(*args):
        clock.trials += 1
        return trial(*args)

    if trial.__name__ != "counted":
        monkeypatch.setattr(trials, "trial", counted)
    clock.trials = 0
    monkeypatch.setattr(Device, "of", lambda mesh: Device(platform, "cpu"))
    monkeypatch.setattr(selection, "kernel", lambda _, job, tile: kernel(job.work))
    monkeypatch.setattr(selection, "LEAST_LOGITS", 100)
    monkeypatch.setattr(trials, "time", types.SimpleNamespace(perf_counter=_read_clock))
    monkeypatch.setattr(verdicts, "_known", {})
    monkeypatch.setattr(verdicts, "_logged", set())
