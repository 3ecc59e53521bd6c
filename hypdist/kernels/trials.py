"""Trying a kernel against the XLA path, on the device that would run it."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hypdist.choices import Precision
from hypdist.kernels.backend import Backend
from hypdist.kernels.blocks import Rows, Shape, Table
from hypdist.kernels.job import Job
from hypdist.kernels.links import Acosh, Logarithm
from hypdist.kernels.stream import Inputs, Walk, stream
from hypdist.kernels.tile import Planes
from hypdist.kernels.verdicts import Verdict
from hypdist.manifolds import unit

MOST = Shape(2**13, 2**17)
"""More work than this only repeats the same blocks."""

TOLERANCE: dict[Precision, float] = {"highest": 1e-4, "bfloat16x3": 1e-3, "bfloat16": 1e-2}
"""On a result's relative error as a whole."""

ROW_TOLERANCE = 0.1
"""On that of any one row. It is wide, since rounding may put a product on either side of the clamp's jump."""

ROUNDS = 5


def rounded(job: Job) -> Job:
    """The job that is tried in its stead. Sizes go up to a power of two, less one so that no tile is full."""
    sizes = (min(1 << (size - 1).bit_length(), most) for size, most in zip(job.work, MOST, strict=True))
    return job._replace(work=Shape(*(max(1, size - 1) for size in sizes)))


def trial(job: Job, kernel: Backend, baseline: Backend) -> Verdict:
    """Runs both passes of each. Call it outside any trace or mesh."""
    name = f"the {type(kernel).__name__} kernel"
    with jax.default_device(job.device.present()), jax.enable_x64(job.dtype == jnp.float64):
        arrays = _arrays(job)
        expected = (theirs := _program(job, baseline))(*arrays)
        try:
            found = jax.block_until_ready((ours := _program(job, kernel))(*arrays))
        except Exception as error:  # Compilers raise what they like.
            cause = str(error).strip().partition("\n")[0][:200]
            return Verdict(False, f"{name} failed to compile or run: {type(error).__name__}: {cause}")
        whole, worst = np.max([*map(_errors, *map(jax.tree.leaves, (found, expected)))], axis=0)
        if not (whole <= TOLERANCE[job.formula.precision] and worst <= ROW_TOLERANCE):
            return Verdict(
                False, f"{name} disagrees with XLA, by {whole:.1e} in all and {worst:.1e} in a row"
            )
        ratio = statistics.median(_seconds(ours, arrays) / _seconds(theirs, arrays) for _ in range(ROUNDS))
    if ratio >= 1:
        return Verdict(False, f"{name} is right but slower: it takes {ratio:.2f} of XLA's time")
    return Verdict(True, f"{name} agrees with XLA to {whole:.0e}, and takes {ratio:.2f} of its time")


def _arrays(job: Job) -> tuple[Array, Rows, Array, Array]:
    """Tangent vectors, planes, labels and row weights."""
    rng, (rows, classes) = np.random.default_rng(0), job.work

    def vectors(count: int) -> np.ndarray:
        return (
            rng.standard_normal((count, job.dim), np.float32) * rng.uniform(0, 2, (count, 1)) / job.dim**0.5
        )

    # A class is a point, so that each product is a cosh, which every link takes; or else either sign of it.
    space = vectors(classes)
    signs = 1 if isinstance(job.formula.link, Logarithm | Acosh) else rng.choice([-1, 1], classes)
    time = signs * np.sqrt(1 + np.sum(space**2, axis=1))
    planes = Planes(time, space, -rng.uniform(0.5, 1.5, classes), rng.normal(size=classes) / 2)  # type: ignore[arg-type]
    x, table, weights = jax.tree.map(
        lambda array: jnp.asarray(array, job.dtype),
        (vectors(rows), planes._asdict(), rng.uniform(0.5, 1, rows)),
    )
    return x, table, jnp.asarray(rng.integers(classes, size=rows), jnp.int32), weights


def _program(job: Job, backend: Backend) -> Callable[..., object]:
    classes, formula = job.work.classes, job.formula
    dims = dict.fromkeys(Planes._fields, 0)
    table = Table(lambda rows, _: Planes(**rows), dims, classes, classes, backend.block.classes)

    def loss(points: unit.Points, shard: Rows, labels: Array, weights: Array) -> tuple[Array, Array]:
        inputs = Inputs(formula.queries(points, labels), labels, None, jnp.int32(0))
        (peak, mass, total), _ = stream(Walk(backend, formula, table), inputs, shard)
        losses = total / classes + (0 if formula.binary else jax.lax.stop_gradient(peak) + jnp.log(mass))
        return jnp.sum(weights * losses), losses

    return jax.jit(lambda x, *rest: jax.grad(loss, (0, 1), has_aux=True)(unit.from_tangent(x), *rest))


def _errors(found: Array, expected: Array) -> tuple[float, float]:
    """Relative: of the whole, and of the worst row. NaN, if there is one."""
    wanted = np.asarray(expected).reshape(len(expected), -1)
    misses, sizes = (
        np.linalg.norm(rows, axis=1) for rows in (np.reshape(found, wanted.shape) - wanted, wanted)
    )
    typical = np.sqrt(np.mean(sizes**2)) + 1e-30
    return np.sqrt(np.mean(misses**2)) / typical, np.max(misses / (sizes + typical))


def _seconds(program: Callable[..., object], arrays: tuple[object, ...]) -> float:
    started = time.perf_counter()
    jax.block_until_ready(program(*arrays))
    return time.perf_counter() - started
