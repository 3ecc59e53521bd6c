"""The loss's two passes over a tile in registers: what `Formula` defines, in fewer instructions."""

from __future__ import annotations

import dataclasses

import jax.numpy as jnp
from jax import Array

from hypdist.kernels.gpu.interface import Pass, Sums, Tile, Visited
from hypdist.kernels.gpu.links import LOG2E, Linked, soft_cap, spelling
from hypdist.kernels.gpu.tensor_cores import TensorCores
from hypdist.kernels.tile import NO_LOGIT, Formula


def logits_of(formula: Formula, tile: Tile) -> tuple[Array, Linked, Array | None]:
    """The tile's logits, with −∞ for those that do not count, the link's result, and any soft cap's slope."""
    argument = tile.products + tile.rows["time"] * tile.classes["time"]
    linked = spelling(formula.link).apply(argument, tile.rows["floor"])
    logits, cap_slope = tile.classes["scale"] * linked.value + tile.classes["offset"], None
    if formula.softcap is not None:
        logits, cap_slope = soft_cap(logits, formula.softcap)
        if "log_weight" in tile.classes:
            logits += tile.classes["log_weight"]
    return tile.masked(logits, -jnp.inf), linked, cap_slope


@dataclasses.dataclass(frozen=True)
class Forward(Pass):
    """Computes each row's `Summary`, and with `linearize` also the gradients of its sums for that row.

    The gradient for the row's `time` is the sum "d_mass" or "d_total". That for its `space` is a weighted sum
    of the classes' vectors, which builds up as flash attention's output does.
    """

    formula: Formula
    linearize: bool

    holds_rows = True

    @property
    def summed(self) -> list[str]:
        """The fields of the `Summary` that this loss adds to."""
        if self.formula.binary:
            return ["total"]
        return ["mass", "total"] if self.formula.smoothing else ["mass"]

    @property
    def gradients(self) -> int:
        return len(self.summed) if self.linearize else 0

    def start(self, cores: TensorCores, held: dict[str, Array]) -> Sums:
        names = self.summed + [f"d_{name}" for name in self.summed if self.linearize]
        return {"peak": cores.full(NO_LOGIT)} | {name: cores.full(0) for name in names}

    def visit(self, cores: TensorCores, tile: Tile, sums: Sums) -> Visited:
        formula, sums, weights = self.formula, dict(sums), {}
        logits, linked, cap_slope = logits_of(formula, tile)

        def add(name: str, summands: Array, slopes: Array) -> None:
            """Adds to one sum. The summands' derivative for X · W is `slopes` × scale × the cap's slope."""
            sums[name] += summands.sum(axis=1)
            if self.linearize:
                slopes = slopes if cap_slope is None else slopes * cap_slope
                weights[name] = slopes * tile.classes["scale"]
                sums[f"d_{name}"] += (weights[name] * tile.classes["time"]).sum(axis=1)

        decay = None
        if formula.binary:
            add("total", formula.softplus(logits), formula.sigmoid(logits) * linked.slope)
        else:
            if formula.smoothing:
                add("total", tile.masked(logits, 0.0), tile.masked(linked.slope, 0.0))
            peak = jnp.maximum(sums["peak"], logits.max(axis=1))
            decay = jnp.exp2((sums["peak"] - peak) * LOG2E)
            sums |= {"peak": peak} | {name: sums[name] * decay for name in ("mass", "d_mass") if name in sums}
            add("mass", *linked.exp(logits - cores.spread(peak, 0)))
        if not self.linearize:
            return Visited(sums)
        return Visited(sums, tuple(weights[name] for name in self.summed), decay)


@dataclasses.dataclass(frozen=True)
class Backward(Pass):
    """Sums each class's gradient over the rows.

    The sum "time" leaves out the factor of the class's scale, which the caller applies once at the end.
    """

    formula: Formula
    scaled: bool
    """Whether `Visited.weights` include the class's scale, and so are the gradient of X · W."""

    holds_rows = False

    @property
    def gradients(self) -> int:
        return 1

    def start(self, cores: TensorCores, held: dict[str, Array]) -> Sums:
        return {name: cores.full(0) for name in ("time", "scale", "offset")}

    def visit(self, cores: TensorCores, tile: Tile, sums: Sums) -> Visited:
        formula, rows = self.formula, tile.rows
        logits, linked, cap_slope = logits_of(formula, tile)
        if formula.binary:
            d_logits = formula.sigmoid(logits) * rows["d_total"]
            sloped = d_logits * linked.slope
        else:
            d_logits, sloped = linked.exp(logits - rows["peak"], rows["d_mass"])
        if formula.smoothing:  # Only the softmax has it.
            uniform = tile.masked(rows["d_total"], 0.0)
            d_logits, sloped = d_logits + uniform, sloped + uniform * linked.slope
        if cap_slope is not None:
            d_logits, sloped = d_logits * cap_slope, sloped * cap_slope
        summands = {"time": sloped * rows["time"], "scale": d_logits * linked.value, "offset": d_logits}
        sums = {name: sums[name] + values.sum(axis=1) for name, values in summands.items()}
        return Visited(sums, (sloped * tile.classes["scale"] if self.scaled else sloped,))
