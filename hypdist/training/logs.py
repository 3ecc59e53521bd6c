"""Where a run reports: metrics.jsonl, TensorBoard and the terminal."""

from __future__ import annotations

import json
import time
from types import TracebackType

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from tensorboardX import SummaryWriter

from hypdist.training.run_folder import RunFolder, write_text

_PLAIN_LINE_SECONDS = 10


def console() -> Console:
    """Standard error, printing text as it is."""
    return Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def format_metrics(metrics: dict[str, float]) -> str:
    return "  ".join(
        f"{name} {value:{'d' if isinstance(value, int) else '.4f'}}" for name, value in metrics.items()
    )


class Logs:
    """Opening them at step `start` drops what an interrupted run logged after its last checkpoint."""

    def __init__(self, folder: RunFolder, start: int, total: int) -> None:
        text = folder.metrics.read_text(encoding="utf-8") if folder.metrics.exists() else ""
        whole_lines = text.split("\n")[:-1]
        write_text(
            folder.metrics,
            "".join(f"{line}\n" for line in whole_lines if line and json.loads(line)["step"] <= start),
        )
        self._lines = folder.metrics.open("a", encoding="utf-8")
        # An absolute path, because tensorboardX reads "name:" at the start of one as a cloud scheme.
        self._events = SummaryWriter(str(folder.events.resolve()), purge_step=start + 1)
        self._console = console()
        self._progress = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.description}"),
            TimeRemainingColumn(),
            console=self._console,
            disable=not self._console.is_terminal,
            refresh_per_second=2,
        )
        self._task = self._progress.add_task("compiling", total=total, completed=start)
        self._total, self._printed = total, -float("inf")

    def __enter__(self) -> Logs:
        self._progress.start()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._console.is_terminal:
            self._progress.stop()
        self._events.close()
        self._lines.close()

    def _write(self, step: int, metrics: dict[str, float]) -> None:
        print(json.dumps({"step": step} | metrics), file=self._lines, flush=True)
        for name, value in metrics.items():
            self._events.add_scalar(name, value, step)
        self._events.flush()

    def training(self, step: int, metrics: dict[str, float]) -> None:
        self._write(step, metrics)
        status = f"loss {metrics['loss']:.4f}  {metrics['examples_per_second']:,.0f} examples/s"
        self._progress.update(self._task, completed=step, description=status)
        if not self._console.is_terminal and time.monotonic() - self._printed > _PLAIN_LINE_SECONDS:
            left = self._progress.tasks[0].time_remaining
            self._console.print(
                f"step {step}/{self._total}  {status}" + (f"  {left:.0f} s left" if left else "")
            )
            self._printed = time.monotonic()

    def validation(self, step: int, metrics: dict[str, float]) -> None:
        self._write(step, {f"valid/{name}": value for name, value in metrics.items()})
        self._console.print(f"step {step}  valid: {format_metrics(metrics)}")
