"""Kills a run at random moments, resumes it, and compares where it ends with a run that was left alone.

    python -m tools.kills [--kills 30] [--processes 2]

Half of the kills fall at any time, and half are timed to hit a save. Most runs are killed several times
before they end. Those on one mesh must end bit for bit the same; every third ends on one process and another
mesh, and must be the same to rounding.
"""

from __future__ import annotations

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import hypdist
from hypdist.runs.folder import RunFolder
from hypdist.sharding.table import tables_in
from tools import launch

STEPS = 60
OPTIONS = f"--steps {STEPS} --checkpoint-every 5 --log-every 1"
OPTIONS += " --dim 8 --batch-size 16 --negatives 16 --head poincare"
KILLS_A_RUN = 5


class Trial:
    def __init__(self, folder: Path, processes: int) -> None:
        self.folder, self.processes = folder, processes
        rng = random.Random(0)
        rows = (
            f"__label__{i % 53} w{i % 53} w{rng.randrange(99)} w{rng.randrange(99)}\n" for i in range(500)
        )
        (folder / "train.txt").write_text("".join(rows))

    def start(self, name: str, alone: bool = False) -> list[subprocess.Popen[Any]]:
        command = [sys.executable, "-m", "hypdist", "train", "train.txt", "--out", name, "--cache", "cache"]
        command += [*OPTIONS.split(), "--simulate", "3" if alone else "2"]
        env = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(self.folder / "compiled")}
        with (self.folder / "log").open("a") as log:
            options: dict[str, Any] = {"cwd": self.folder, "env": env, "stdout": log, "stderr": log}
            if alone or self.processes == 1:
                return [subprocess.Popen(command, **options)]
            return launch.start(self.processes, command, **options)

    def finish(self, name: str, alone: bool = False) -> None:
        if any([process.wait() for process in self.start(name, alone)]):  # noqa: C419
            raise SystemExit(f"{name} failed:\n{(self.folder / 'log').read_text()[-3000:]}")

    def kill(self, name: str, seconds: float, in_save: bool) -> bool:
        """Kills `seconds` after the start, or after a save begins. Whether the run was still going."""
        checkpoints = self.folder / name / "checkpoints"
        earlier = RunFolder(self.folder / name).latest_step()
        stale = {(path.name, path.stat().st_ctime_ns) for path in checkpoints.glob("*tmp*")}
        processes = self.start(name)
        try:
            while in_save and processes[0].poll() is None and not _saving(checkpoints, stale, earlier):
                time.sleep(0.002)
            processes[0].wait(seconds)
        except subprocess.TimeoutExpired:
            return True
        finally:
            for process in processes:
                process.kill()
                process.wait()
        if processes[0].returncode:
            raise SystemExit(f"{name} failed:\n{(self.folder / 'log').read_text()[-3000:]}")
        return False

    def weights(self, name: str) -> np.ndarray:
        model = hypdist.load(self.folder / name).model
        arrays = [array for table in tables_in(model).values() for array in table.get_weights().values()]
        return np.concatenate([array.ravel() for array in arrays])


def _saving(checkpoints: Path, stale: set[tuple[str, int]], earlier: int) -> bool:
    try:
        found = {(path.name, path.stat().st_ctime_ns) for path in checkpoints.glob("*tmp*")}
    except FileNotFoundError:
        return False
    return any(int(name.partition(".")[0]) > earlier for name, _ in found - stale)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    rng, kills, runs, failures = random.Random(args.seed), 0, 0, 0
    with tempfile.TemporaryDirectory() as scratch:
        trial = Trial(Path(scratch), args.processes)
        trial.finish("first")  # Fills the caches, so that the next takes as long as the rest will.
        started = time.monotonic()
        trial.finish("whole")
        duration, expected = time.monotonic() - started, trial.weights("whole")
        while kills < args.kills:
            runs += 1
            name, moved = f"run{runs}", runs % 3 == 0
            notes: list[str] = []
            folder = RunFolder(trial.folder / name)
            while len(notes) < KILLS_A_RUN and kills < args.kills:
                in_save = kills % 2 == 0
                if not trial.kill(name, rng.uniform(0, 0.3 if in_save else 0.8 * duration), in_save):
                    break
                unfinished = any(Path(folder.checkpoints).glob("*tmp*"))
                notes.append(f"{folder.latest_step()}{'+' * unfinished}")
                kills += 1
            trial.finish(name, alone=moved)
            found = trial.weights(name)
            once = [line["step"] for line in folder.logged()] == list(range(1, STEPS + 1))
            same = (
                np.allclose(found, expected, rtol=0, atol=1e-4)
                if moved
                else found.tobytes() == expected.tobytes()
            )
            failures += not (same and once)
            print(
                f"{name}: killed with checkpoints {' '.join(notes)};",
                f"ended on {'another' if moved else 'the same'} mesh,",
                f"at most {np.abs(found - expected).max():.1e} away{'' if once else ', with a wrong log'}",
                flush=True,
            )
    print(f"{kills} kills in {runs} runs (+ marks a half-written checkpoint); {failures} failed")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
