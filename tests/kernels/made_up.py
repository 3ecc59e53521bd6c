"""An accelerator and kernels that are not there, for the decisions of "auto". The clock is made up too."""

import types

import jax

from hypdist.kernels import selection
from hypdist.kernels.autotuning import accelerators, cache, choices
from hypdist.kernels.autotuning import clock as real_clock
from hypdist.kernels.workload import Device
from hypdist.kernels.xla.backend import Xla

clock = types.SimpleNamespace(now=0.0, measurements=0)


def _read_clock():
    jax.effects_barrier()
    clock.now += 1
    return clock.now


class Quick(Xla):
    """Right. By the clock, XLA takes 1 and this `seconds`."""

    name, seconds = "pallas-gpu", 0.5

    def gradients(self, *args):
        jax.debug.callback(lambda: setattr(clock, "now", clock.now + self.seconds - 1))
        return super().gradients(*args)

    def rank(self, *args):
        jax.debug.callback(lambda: setattr(clock, "now", clock.now + self.seconds - 1))
        return super().rank(*args)


class WrongIds(Quick):
    def rank(self, *args):
        (scores, ids), summary = super().rank(*args)
        return (scores, (ids + 1) % 50), summary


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
        return found._replace(rows=found.rows._replace(time=found.rows.time.at[0].set(float("nan"))))


class Uncompilable(Quick):
    def summarize(self, formula, queries, planes, ids):
        summary = super().summarize(formula, queries, planes, ids)
        total = jax.ffi.ffi_call("nowhere", jax.ShapeDtypeStruct(summary.total.shape, "float32"))(ids)
        return summary._replace(total=total)


def install(monkeypatch, *kernels, platform="gpu"):
    """As in a new process, on an accelerator that has these kernels. Each has a tile of its own."""
    measure = accelerators.best_backend

    def counted(*args):
        clock.measurements += 1
        return measure(*args)

    def made(_, job, tile):
        found = [
            kernel(job.size._replace(rows=job.size.rows + extra)) for extra, kernel in enumerate(kernels)
        ]
        return found if tile is None else [min(found, key=lambda one: abs(one.tile.rows - tile.rows))]

    if measure.__name__ != "counted":
        monkeypatch.setattr(accelerators, "best_backend", counted)
    monkeypatch.setattr(Device, "of", lambda mesh: Device(platform, "cpu"))
    monkeypatch.setattr(selection, "kernels", made)
    monkeypatch.setattr(selection.tiles, "worth_timing", lambda job: [job.size])
    monkeypatch.setattr(real_clock, "time", types.SimpleNamespace(perf_counter=_read_clock))
    restart(monkeypatch)


def restart(monkeypatch):
    """As in a new process, in which even a small loss is worth autotuning."""
    clock.measurements = 0
    monkeypatch.setattr(selection, "LEAST_LOGITS", 100)
    monkeypatch.setattr(cache, "_known", {})
    monkeypatch.setattr(choices, "_logged", set())
