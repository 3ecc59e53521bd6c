"""Where a run reports: metrics.jsonl, TensorBoard and the terminal. Only the leader opens them."""

from __future__ import annotations

import contextlib
import json
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary

from hypdist.choices import Json
from hypdist.runs.folder import ROWS, RunFolder
from hypdist.runs.places import make_folder, names_in, replace
from hypdist.terminal import console, progress

_SHOWN = ("p@1", "p@3", "p@5", "r@5", "ndcg@5", "tree_distance", "examples", "unseen_labels", "unlabelled")


class Logs(contextlib.ExitStack):
    """A run's open logs, as a context manager. `start` is the step that it resumes from, of `total` steps.

    Opening them drops what an interrupted run logged after `start`, and rebuilds TensorBoard's events from
    the lines that remain. A bucket's files cannot be appended to, so there the logs are kept on the local
    disk, and copied by `publish`.
    """

    def __init__(
        self, folder: RunFolder, start: int, total: int, callbacks: Sequence[Callable[[Json], object]] = ()
    ) -> None:
        super().__init__()
        self._folder, self._total, self._callbacks = folder, total, callbacks
        kept = [line for line in folder.logged() if line["step"] <= start]
        text = "".join(json.dumps(line) + "\n" for line in kept).encode()
        with folder.writing():
            replace(folder.metrics, text)
            make_folder(folder.events)
            for name in names_in(folder.events):
                if name.startswith("events.out."):
                    (folder.events / name).unlink()
            if folder.local:
                self._local = folder
            else:
                self._local = RunFolder(self.enter_context(tempfile.TemporaryDirectory()))
                self._local.metrics.write_bytes(text)
                self._local.events.mkdir()
                self.callback(self.publish)
            # tensorboardX's SummaryWriter hangs on a full disk, and reads a leading "name:" as a scheme.
            self._events = EventsWriter(str(Path(self._local.events).resolve() / "events"))
            self.callback(self._close_events)
            self._events.write_event(Event(step=0, session_log=SessionLog(status=SessionLog.START)))
            for line in kept:
                self._write_event(line)
            self._events.flush()
        self._report = self.enter_context(progress(total, start, at_once=True))

    def _close_events(self) -> None:
        with contextlib.suppress(OSError):  # Every write was flushed, so any fault has been reported.
            self._events.close()

    def _write_event(self, line: dict[str, Json]) -> None:
        values = [
            Summary.Value(tag=name, simple_value=value)
            for name, value in line.items()
            if name not in ("step", "time", ROWS)
        ]
        event = Event(
            step=int(line["step"]), wall_time=line.get("time", time.time()), summary=Summary(value=values)
        )
        self._events.write_event(event)

    def _write(self, step: int, metrics: dict[str, Json]) -> None:
        line = {"step": step} | metrics | {"time": round(time.time(), 3)}
        with self._folder.writing():
            with Path(self._local.metrics).open("a", encoding="utf-8") as file:
                print(json.dumps(line), file=file)
            self._write_event(line)
            self._events.flush()
        for callback in self._callbacks:
            callback(dict(line))

    def publish(self) -> None:
        if not self._folder.local:
            with self._folder.writing():
                replace(self._folder.metrics, self._local.metrics.read_bytes())
                for path in self._local.events.iterdir():
                    (self._folder.events / path.name).write_bytes(path.read_bytes())

    def since_best(self) -> int:
        """How many evaluations have come after the first that reached the best p@1."""
        scores = [line["valid/p@1"] for line in self._local.comparable() if "valid/p@1" in line]
        return len(scores) - 1 - scores.index(max(scores))

    def training(self, step: int, metrics: dict[str, float]) -> None:
        self._write(step, metrics)
        speed = f"{metrics['examples_per_second']:,.0f} examples/s"
        self._report(step, f"step {step}/{self._total}  loss {metrics['loss']:.4f}  {speed}")

    def validation(self, step: int, metrics: dict[str, float], rows: str) -> None:
        self._write(step, {**{f"valid/{name}": value for name, value in metrics.items()}, ROWS: rows})
        shown = "  ".join(f"{name} {round(metrics[name], 4)}" for name in _SHOWN if name in metrics)
        console().print(f"step {step}  valid: {shown}")
