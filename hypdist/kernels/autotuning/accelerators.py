"""Checks and times backends on made-up rows, on the GPU or TPU that would run them."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hypdist.choices import Precision
from hypdist.kernels.autotuning.choices import Choice
from hypdist.kernels.autotuning.clock import seconds
from hypdist.kernels.backend import Backend
from hypdist.kernels.blocks import Rows, Shape, Table
from hypdist.kernels.counting import Counter, Shard
from hypdist.kernels.links import Acosh, Logarithm
from hypdist.kernels.ranking import shard_top_k
from hypdist.kernels.stream import ShardInputs, Walk, stream
from hypdist.kernels.tile import Planes, Ranked
from hypdist.kernels.workload import Workload
from hypdist.manifolds import unit

MOST = Shape(2**13, 2**17)
"""The largest workload that is timed. A larger one only repeats the same blocks."""

TOLERANCE: dict[Precision, float] = {"highest": 1e-4, "bfloat16x3": 1e-3, "bfloat16": 1e-2}
"""The largest relative error that a whole result may have, against XLA's."""

ROW_TOLERANCE = 0.1
"""The same for any one row. It is wide because a clamped `Asinh` jumps at its limit, and rounding may put a
product on either side of that."""

ROUNDS = 5


def stand_in(workload: Workload) -> Workload:
    """The workload that is timed in place of this one, so that similar sizes share a measurement.

    Each size is rounded up to a power of two, at most `MOST`, and then reduced by one, so that the check of
    the results covers a partly filled tile.
    """
    sizes = (min(1 << (size - 1).bit_length(), most) for size, most in zip(workload.size, MOST, strict=True))
    ranked = workload.ranked and 1 << (workload.ranked - 1).bit_length()
    return workload._replace(size=Shape(*(max(1, size - 1) for size in sizes)), ranked=ranked)


def best_backend(workload: Workload, baseline: Backend, others: list[Backend]) -> Choice:
    """The baseline, or the fastest that beats it and agrees with it. Call it outside any trace or mesh."""
    ratios, faults = {baseline: 1.0}, []
    with jax.default_device(workload.device.present()), jax.enable_x64(workload.dtype == jnp.float64):
        arrays = _arrays(workload)
        run_baseline = functools.partial(_program(workload, baseline), *arrays)
        expected = jax.block_until_ready(run_baseline())
        for backend in others:
            run_backend = functools.partial(_program(workload, backend), *arrays)
            if fault := _fault(workload, run_backend, expected):
                faults.append(
                    f"{backend.name} in tiles of {backend.tile.rows} × {backend.tile.classes} {fault}"
                )
            else:
                rounds = [seconds(run_backend) / seconds(run_baseline) for _ in range(ROUNDS)]
                ratios[backend] = statistics.median(rounds)
    best = min(ratios, key=ratios.__getitem__)
    findings = ["nothing else is faster"]
    if best != baseline:
        findings = [f"that takes {ratios[best]:.2f} of the time of XLA's default, and agrees with it"]
    if best.name == "xla" and (kernels := [ratio for one, ratio in ratios.items() if one.name != "xla"]):
        findings.append(f"the kernel is right but slower: it takes {min(kernels):.2f} of that default's time")
    return Choice(best.name, best.tile, "; ".join(findings + faults[:1]))


def _fault(workload: Workload, call: Callable[[], object], expected: object) -> str | None:
    """Why a backend cannot be used, in words for the user, or None if `call` gives the expected result."""
    try:
        found = jax.block_until_ready(call())
    except Exception as error:  # Compilers raise what they like.
        cause = str(error).strip().partition("\n")[0][:200]
        return f"failed to compile or run: {type(error).__name__}: {cause}"
    pairs = zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True)
    whole, worst = np.max([_errors(*pair) for pair in pairs], axis=0)
    if whole <= TOLERANCE[workload.formula.precision] and worst <= ROW_TOLERANCE:
        return None
    return f"disagrees with XLA, by {whole:.1e} in all and {worst:.1e} in a row"


def _arrays(workload: Workload) -> tuple[Array, Rows, Array, Array]:
    """Tangent vectors, planes, labels and row weights."""
    rng, (rows, classes) = np.random.default_rng(0), workload.size

    def vectors(count: int) -> np.ndarray:
        return (
            rng.standard_normal((count, workload.dim), np.float32)
            * rng.uniform(0, 2, (count, 1))
            / workload.dim**0.5
        )

    # Each class is a point on the hyperboloid, so X · W is a cosh: at least 1, and in every link's domain.
    # For links that also take negative products, the time coordinates get random signs.
    space = vectors(classes)
    signs = 1 if isinstance(workload.formula.link, Logarithm | Acosh) else rng.choice([-1, 1], classes)
    time = signs * np.sqrt(1 + np.sum(space**2, axis=1))
    planes = Planes(time, space, -rng.uniform(0.5, 1.5, classes), rng.normal(size=classes) / 2)  # type: ignore[arg-type]
    x, table, weights = jax.tree.map(
        lambda array: jnp.asarray(array, workload.dtype),
        (vectors(rows), planes._asdict(), rng.uniform(0.5, 1, rows)),
    )
    return x, table, jnp.asarray(rng.integers(classes, size=rows), jnp.int32), weights


def _program(workload: Workload, backend: Backend) -> Callable[..., object]:
    """The jitted function that is checked and timed: a ranking, or a loss with gradients, of `_arrays`."""
    classes, formula = workload.size.classes, backend.spelled(workload.formula)
    dims = dict.fromkeys(Planes._fields, 0)
    table = Table(lambda rows, _: Planes(**rows), dims, classes, classes, backend.block.classes)

    def loss(points: unit.Points, shard: Rows, labels: Array, weights: Array) -> tuple[Array, Array]:
        inputs = ShardInputs(formula.queries(points, labels), labels, None, jnp.int32(0))
        (peak, mass, total), _ = stream(Walk(backend, formula, table), inputs, shard)
        losses = total / classes + (0 if formula.binary else jax.lax.stop_gradient(peak) + jnp.log(mass))
        return jnp.sum(weights * losses), losses

    def top_k(points: unit.Points, shard: Rows, labels: Array, _: Array) -> tuple[Array, ...]:
        """Rounding may swap near ties, so the ids are judged by their logits."""
        queries, k = formula.queries(points, labels), min(workload.k, classes - 1)
        (scores, ids), summary = shard_top_k(
            backend, formula, table, k, queries, shard, None, jnp.int32(0), True
        )
        assert summary is not None
        of_ids = formula.paired_logits(queries, Planes(**{name: rows[ids] for name, rows in shard.items()}))
        return scores, of_ids, summary.peak + jnp.log(summary.mass)

    def label_ranks(points: unit.Points, shard: Rows, labels: Array, _: Array) -> tuple[Array, ...]:
        """Rounding may swap near ties. So all classes are copies of two, which lie far apart."""
        is_odd = jnp.arange(classes) % 2
        shard = {name: rows[is_odd] for name, rows in shard.items()}
        copies = Shard(shard | {"offset": shard["offset"] - 30 * is_odd}, None, jnp.int32(0))
        counter, queries = Counter(backend, formula, table), formula.queries(points, labels)
        ids = labels[:, None] + jnp.arange(workload.ranked, dtype=jnp.int32)
        ids = jnp.where(ids < classes, ids, -1)
        logits = counter.label_logits(queries, ids[:, :1], copies)
        ranked = Ranked(ids[:, :1], logits, ids[:, 1:] if workload.ranked > 1 else None)
        return logits, counter.count_ahead(queries, ranked, copies).astype(logits.dtype)

    ranking = top_k if workload.k else label_ranks
    function = jax.grad(loss, (0, 1), has_aux=True) if workload.is_loss else ranking
    return jax.jit(lambda x, *rest: function(unit.from_tangent(x), *rest))


def _errors(found: Array, expected: Array) -> tuple[float, float]:
    """The relative error of the whole array, and that of its worst row. A NaN in it makes both NaN."""
    wanted = np.asarray(expected).reshape(len(expected), -1)
    misses, sizes = (
        np.linalg.norm(rows, axis=1) for rows in (np.reshape(found, wanted.shape) - wanted, wanted)
    )
    typical = np.sqrt(np.mean(sizes**2)) + 1e-30
    return np.sqrt(np.mean(misses**2)) / typical, np.max(misses / (sizes + typical))
