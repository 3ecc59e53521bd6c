"""`hypdist plot`."""

from __future__ import annotations

import dataclasses
import importlib.util
from pathlib import Path
from typing import Literal

from hypdist.cli.arguments import WithHierarchy
from hypdist.cli.reporting import write_result
from hypdist.errors import UsageError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plot(WithHierarchy):
    """Draw a run's learning curves, and its classes on the Poincaré disk."""

    out: Path | None = None
    """The folder for the pictures. Default: plots, in the run folder."""
    format: Literal["png", "svg", "pdf"] = "png"
    """The pictures' file type."""

    def run(self) -> None:
        if importlib.util.find_spec("matplotlib") is None:
            raise UsageError("plot needs matplotlib: pip install matplotlib")
        from hypdist.plots.saving import save_pictures

        for path in save_pictures(self.run_dir, lambda: self.load(head_only=True), self.out, self.format):
            write_result(str(path))
