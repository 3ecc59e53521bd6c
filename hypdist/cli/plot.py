"""`hypdist plot`."""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from hypdist.cli.arguments import WithHierarchy
from hypdist.cli.reporting import write_result
from hypdist.errors import UsageError
from hypdist.terminal import console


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
        from hypdist.plots import curves, disk
        from hypdist.plots.saving import rendered
        from hypdist.sharding.processes import on_leader
        from hypdist.training.run_folder import RunFolder, replace

        folder = RunFolder(self.run_dir)
        folder.read()  # Names what is wrong with a folder that is no run.
        pictures: dict[str, Callable[[], Any]] = {}
        if lines := folder.logged():
            pictures["curves"] = functools.partial(curves.draw, lines)
        if lines and not folder.latest_step():
            console().print(f"{folder.path} has no checkpoint yet, so its classes are not drawn")
        else:
            pictures["classes"] = functools.partial(disk.draw, self.load(head_only=True))

        out = folder.path / "plots" if self.out is None else RunFolder(self.out).path

        def write(name: str, content: bytes) -> None:
            try:
                out.mkdir(parents=True, exist_ok=True)
                replace(out / name, content)
            except OSError as error:
                raise UsageError(
                    f"cannot write {out / name}: {error.strerror}; choose another --out"
                ) from None

        for name, draw in pictures.items():
            on_leader(functools.partial(write, f"{name}.{self.format}", rendered(draw, self.format)))
            write_result(str(out / f"{name}.{self.format}"))
