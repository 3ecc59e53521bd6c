"""Helpers for tests with real processes."""

import subprocess
import sys
import time

import numpy as np

import hypdist
from hypdist.runs.folder import RunFolder
from tests.cases import assert_close
from tests.small_run import logged, tensorboard, weights

HYPDIST = [sys.executable, "-m", "hypdist"]
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
STEPS = 40


def training(folder, out, *more):
    options = f"--dim 4 --batch-size 8 --steps {STEPS} --log-every 1 --checkpoint-every 20 --negatives 4"
    files = [
        "train",
        str(folder / "train.tsv"),
        "--valid",
        str(folder / "valid.tsv"),
        "--out",
        str(folder / out),
    ]
    return [*files, *options.split(), *more]


def ended(processes, timeout=240):
    """Each process's (status, output, errors)."""
    try:
        streams = [process.communicate(timeout=timeout) for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [(process.returncode, *texts) for process, texts in zip(processes, streams, strict=True)]


def succeed(processes):
    results = ended(processes)
    assert not any(status for status, *_ in results), results
    return results


def wait_for_a_step(run, processes):
    deadline = time.monotonic() + 240
    while not RunFolder(run).logged():
        assert time.monotonic() < deadline and processes[0].poll() is None, ended(processes, 1)
        time.sleep(0.01)


def assert_like(run, alone):
    for name in ("loss", "valid/p@1"):
        np.testing.assert_allclose(logged(run, name), logged(alone, name), rtol=1e-3, atol=1e-5)
    assert tensorboard(run, "loss") == list(range(1, STEPS + 1))
    assert_close(weights(hypdist.load(run)), weights(hypdist.load(alone)), 1e-4)


def eventually(condition, explain=lambda: None, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.05)
    return found
