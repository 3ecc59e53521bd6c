"""`hypdist launch slurm`."""

from __future__ import annotations

import dataclasses
import importlib.resources
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import tyro

from hypdist.cli.arguments import Flag
from hypdist.cli.parsing import parse
from hypdist.cli.reporting import write_result
from hypdist.cli.train import Train
from hypdist.data import files
from hypdist.errors import UsageError, require_positive
from hypdist.folders import require_disk
from hypdist.terminal import warn


@dataclasses.dataclass(frozen=True, kw_only=True)
class Launch:
    """Write or submit a script for SLURM: hypdist launch slurm [these options] [those of train]."""

    nodes: str = "1"
    """How many, or a range such as 1-4. A requeued job resumes on those that it gets."""
    gpus: int = 0
    """On each node."""
    tasks: int | None = None
    """Processes on each node, which share its GPUs evenly. Default: one for each GPU, or one."""
    cpus: int = 4
    """For each process."""
    memory: str | None = None
    """On each node, such as 64G. Default: the cluster's."""
    time: str = "4:00:00"
    """The job's time limit, as sbatch takes it. A run that needs longer is requeued, with a fresh limit."""
    save_seconds: int = 300
    """How long before that limit the run saves and stops."""
    partition: str | None = None
    account: str | None = None
    script: Path | None = None
    """Write the script to this file. Default: print it, unless it is submitted."""
    submit: Flag = False
    """Pass it to sbatch."""
    training: tyro.conf.Suppress[Sequence[str]] = ()
    """The arguments for `hypdist train`. This is not a flag: `parse_launch` fills it in."""

    def run(self) -> None:
        text = self._text()
        if self.script:
            require_disk(self.script, "--script")
            try:
                self.script.write_text(text, encoding="utf-8")
            except OSError as error:
                raise UsageError(f"cannot write {self.script}: {error.strerror}") from None
        if self.submit:
            try:
                done = subprocess.run(["sbatch"], input=text, encoding="utf-8", capture_output=True)
            except OSError as error:
                raise UsageError(f"cannot start sbatch: {error.strerror}; submit from a login node") from None
            if done.returncode:
                raise UsageError(" ".join(done.stderr.split()))
            write_result(done.stdout.strip())
        elif not self.script:
            write_result(text.rstrip())

    def _text(self) -> str:
        tasks = self.tasks or self.gpus or 1
        require_positive(tasks=self.tasks, cpus=self.cpus, save_seconds=self.save_seconds)
        if self.gpus < 0 or self.gpus % tasks:
            raise UsageError(f"{self.gpus} GPUs do not split evenly over {tasks} tasks")
        for name, (pattern, example) in _FORMATS.items():
            if (value := getattr(self, name)) is not None and not re.fullmatch(pattern, value):
                raise UsageError(f"{name} must look like {example}, not {value!r}")
        if _seconds(self.time) <= self.save_seconds + 60:  # SLURM may signal a minute early.
            raise UsageError(f"time {self.time} leaves none to train in; raise it, or lower --save-seconds")
        directives = {
            "job-name": "hypdist",
            "nodes": self.nodes,
            "ntasks-per-node": tasks,
            "gpus-per-node": self.gpus,
            "cpus-per-task": self.cpus,
            "mem": self.memory,
            "time": self.time,
            "partition": self.partition,
            "account": self.account,
            "open-mode": "append",
            "signal": f"B:USR1@{self.save_seconds}",  # Warns the batch shell (B) before the time limit.
        }
        lines = [f"#SBATCH --{name}={value}" for name, value in directives.items() if value]
        command = shlex.join([sys.executable, "-m", "hypdist", "train", *self.training])
        folder = f"cd {shlex.quote(str(Path.cwd()))} || exit 2"
        return "\n".join(["#!/bin/bash", *lines, "#SBATCH --requeue", "", folder, _body(command)])


def _body(command: str) -> str:
    """The part of slurm.sbatch after its #SBATCH lines, with `command` in place of the script's arguments."""
    script = importlib.resources.files("hypdist.cli").joinpath("slurm.sbatch").read_text(encoding="utf-8")
    return script.partition("#SBATCH --requeue\n\n")[2].replace('"$@"', command)


_FORMATS = {
    "nodes": (r"[1-9]\d*(-[1-9]\d*)?", "2 or 1-4"),
    "memory": (r"\d+[KMGTkmgt]?B?", "64G"),
    "time": (r"(\d+-)?\d+(:\d+){0,2}", "4:00:00"),
    "partition": (r"[\w.,+-]+", "gpu"),
    "account": (r"[\w.@+-]+", "my-group"),
}
"""For each option that goes into the script as text: a pattern that it must match, and an example."""


def _seconds(limit: str) -> int:
    """Converts a SLURM time limit (M, M:S, H:M:S, D-H, D-H:M or D-H:M:S) to seconds."""
    days, _, rest = limit.rpartition("-")
    parts = list(map(int, rest.split(":")))
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return 86400 * int(days or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))


def parse_launch(args: Sequence[str]) -> Launch:
    """Parses the arguments after `hypdist launch`.

    Those that `Launch` does not know are for `train`. They are checked now, not after a wait in the queue.
    """
    if args[:1] not in (["slurm"], ["-h"], ["--help"]):
        raise UsageError("name the scheduler: hypdist launch slurm …")
    if args[0] == "slurm":
        args = args[1:]
    launch, rest = tyro.cli(Launch, args=args, prog="hypdist launch slurm", return_unknown_args=True)
    if rest[:1] == ["train"] and not Path("train").is_file():
        rest = rest[1:]  # The user pasted in a train command with its verb.
    train = parse(Train, rest, prog="hypdist launch slurm")
    train.check()
    if train.cluster not in (None, "slurm") or train.coordinator:
        raise UsageError(
            "the script finds its processes through SLURM; leave out --cluster and --coordinator"
        )
    for path in (train.train, train.valid, train.hierarchy):
        if path and not files.expand(path)[0].exists():
            warn(f"{path} is not on this machine; every node must have it")
    return dataclasses.replace(launch, training=rest)
