"""`hypdist doctor`."""

from __future__ import annotations

import dataclasses
import json
import sys
from pathlib import Path

from hypdist.cli.arguments import Flag
from hypdist.cli.reporting import reserve_standard_output, write_result
from hypdist.cli.startup import start
from hypdist.config.settings import Architecture, Placement


@dataclasses.dataclass(frozen=True, kw_only=True)
class Doctor(Placement):
    """Check the devices, the mesh, the kernels and the disk, before a long run. Exits with 1 on a fault."""

    out: Path = Path()
    """Where runs will go. A checkpoint is written there, read back and removed."""
    cache: Path | None = None
    """As for train."""
    json: Flag = False
    """Print one JSON object, with ok and a list of checks."""

    def run(self) -> None:
        from absl import logging

        from hypdist.config.resolution import planned
        from hypdist.diagnosis.checkup import examine

        logging.set_verbosity(logging.FATAL)  # Orbax logs tracebacks for faults that are reported anyway.
        # `main` does not run this verb inside `joined`. `examine` joins the processes by calling `make_mesh`.
        if self.coordinator or self.cluster:
            reserve_standard_output()
        start(self, self.cache)
        small_run = planned(Architecture(dim=8))  # Its state serves as the test checkpoint.
        checks = []
        for check in examine(self.make_mesh, bool(self.simulate), small_run, self.out, self.cache):
            checks.append(check)
            if not self.json:
                remedy = "" if check.ok else f"\n{'':21}Remedy: {check.remedy}"
                write_result(f"{'ok' if check.ok else 'FAILED':7}{check.name:14}{check.detail}{remedy}")
        ok = all(check.ok for check in checks)
        if self.json:
            write_result(json.dumps({"ok": ok, "checks": [check._asdict() for check in checks]}))
        if not ok:
            sys.exit(1)
