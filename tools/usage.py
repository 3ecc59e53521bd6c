"""What a whole command costs. The memory is read from /proc, so it needs Linux."""

from __future__ import annotations

import os
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple


class Usage(NamedTuple):
    seconds: float
    cpu_seconds: float
    mebibytes: float
    output: str


def measured(command: Sequence[str | Path], folder: Path, variables: Mapping[str, str] = {}) -> Usage:
    """Runs it in `folder`, with these further environment variables."""
    started, before, most = time.perf_counter(), os.times(), 0
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            command, cwd=folder, env={**os.environ, **variables}, stdout=output, stderr=log
        )
        status = Path(f"/proc/{process.pid}/status")
        while process.poll() is None:  # The system's own figure for a child starts from its parent's.
            most = int((status.read_text().partition("VmHWM:")[2].split() or [str(most)])[0])
            time.sleep(0.05)
        seconds, after = time.perf_counter() - started, os.times()
        for file in (output, log):
            file.seek(0)
        if process.returncode:
            raise SystemExit(f"{' '.join(map(str, command))} failed:\n{log.read()}")
        cpu = after.children_user + after.children_system - before.children_user - before.children_system
        return Usage(seconds, cpu, most / 2**10, output.read())
