"""The metrics of the steps since the last line of the log."""

from __future__ import annotations

import time
from collections.abc import Iterator

import jax
import numpy as np

from hypdist.data.batches import Batch
from hypdist.errors import DivergedError
from hypdist.training.step import Report


class Window:
    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self.reports: list[Report] = []
        self._since = time.perf_counter()
        self._waited = 0.0

    def timed(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """The same batches, noting how long each is waited for."""
        asked = time.perf_counter()
        for batch in batches:
            self._waited += time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()

    def spread(self) -> float:
        return max(float(report.spread) for report in self.reports)

    def metrics(self, step: int) -> dict[str, float]:
        """The log's metrics for this window, which ends at `step`. Raises if a loss was not finite."""
        columns = np.array(jax.device_get(self.reports), np.float64).T
        steps = dict(zip(Report._fields, columns, strict=True))  # For each field, its value at each step.
        finite = np.isfinite(steps["loss"])
        if not finite.all():
            first_step = step + 1 - len(finite)
            raise DivergedError(f"the loss is not finite at step {first_step + finite.argmin()}")
        seconds = time.perf_counter() - self._since
        examples = steps["examples"].sum()
        return {name: steps[name].sum() / examples for name in ("loss", "radius", "capped")} | {
            "gradient_norm": steps["gradient_norm"].mean(),
            "c": steps["c"][-1],
            "examples_per_second": examples / seconds,
            "data_wait": self._waited / seconds,
        }
