"""Real processes, joined over loopback."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import hypdist
from hypdist.cli import main
from hypdist.runs.folder import RunFolder
from tests.cases import assert_close
from tests.small_run import logged, tensorboard, weights, write_rows
from tools import kills, launch

pytestmark = pytest.mark.slow

HYPDIST = [sys.executable, "-m", "hypdist"]
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
STEPS = 40


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("processes")
    write_rows(folder / "train.tsv")
    write_rows(folder / "valid.tsv", 9, seed=1)
    with pytest.MonkeyPatch.context() as patch:  # With jax 0.12, a cached step would hang the second run.
        patch.setenv("JAX_COMPILATION_CACHE_DIR", str(folder / "compiled"))
        yield folder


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


@pytest.fixture(scope="module")
def alone(folder):
    main(training(folder, "alone", "--mesh", "1x1"))
    return folder / "alone"


def assert_like(run, alone):
    for name in ("loss", "valid/p@1"):
        np.testing.assert_allclose(logged(run, name), logged(alone, name), rtol=1e-3, atol=1e-5)
    assert tensorboard(run, "loss") == list(range(1, STEPS + 1))
    assert_close(weights(hypdist.load(run)), weights(hypdist.load(alone)), 1e-4)


def test_two_processes_found_by_slurm_follow_one(folder, alone):
    port = str(launch.free_port())
    cluster = {"SLURM_JOB_ID": "7", "SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_NTASKS": "2"}
    cluster |= {"JAX_COORDINATOR_PORT": port, "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}"}
    command = HYPDIST + training(folder, "two", "--simulate", "2", "--mesh", "2x2", "--cluster", "slurm")
    leader, other = succeed(
        [
            subprocess.Popen(
                command, env=os.environ | cluster | {"SLURM_PROCID": i, "SLURM_LOCALID": i}, **PIPES
            )
            for i in "01"
        ]
    )
    assert "finished" in leader[2] and "step" not in other[2]
    assert_like(folder / "two", alone)


def test_a_run_stopped_on_two_processes_resumes_on_four_and_on_one(folder, alone):
    run = folder / "moved"
    processes = launch.start(2, HYPDIST + training(folder, "moved", "--simulate", "2"), **PIPES)
    wait_for_a_step(run, processes)
    processes[1].send_signal(signal.SIGTERM)  # Only one is told.
    assert [status for status, *_ in ended(processes)] == [143, 143]
    assert 0 < RunFolder(run).latest_step() == logged(run, "loss")[-1][0] < STEPS
    shutil.copytree(run, folder / "moved-too")

    succeed(launch.start(4, HYPDIST + training(folder, "moved", "--simulate", "1"), **PIPES))
    main(training(folder, "moved-too", "--mesh", "1x3"))
    assert_like(run, alone)
    assert_like(folder / "moved-too", alone)


@pytest.mark.parametrize("count", [9, 1])
def test_an_uneven_file_is_counted_exactly(folder, alone, count, capsys):
    args = ["eval", str(alone), str(write_rows(folder / f"{count}.tsv", count, seed=2)), "--json"]
    leader, other = succeed(launch.start(2, [*HYPDIST, *args, "--simulate", "1"], **PIPES))
    main(args)
    assert json.loads(leader[1]) == json.loads(capsys.readouterr().out) and other[1] == ""
    assert json.loads(leader[1])["examples"] == count


def test_the_launcher_predicts_each_row_once(folder, alone):
    args = [
        sys.executable,
        launch.__file__,
        "2",
        *HYPDIST,
        "predict",
        alone,
        folder / "valid.tsv",
        "--simulate",
        "2",
    ]
    ((_, output, _),) = succeed([subprocess.Popen(args, **PIPES)])
    expected = hypdist.load(alone).predict(
        [line.split("\t")[1] for line in (folder / "valid.tsv").read_text(encoding="utf-8").splitlines()[1:]]
    )
    assert [json.loads(line)["labels"] for line in output.splitlines()] == [one.labels for one in expected]


@pytest.mark.parametrize("victim, number", [(0, signal.SIGKILL), (1, signal.SIGSTOP)])
def test_when_one_dies_or_freezes_the_other_exits(folder, victim, number):
    options = training(folder, f"dies{victim}", "--simulate", "2", "--peer-timeout", "10", "--steps", "99999")
    processes = launch.start(2, HYPDIST + options, **PIPES)
    try:
        wait_for_a_step(folder / f"dies{victim}", processes)
        processes[victim].send_signal(number)
        ((status, *_),) = ended([processes[1 - victim]], timeout=50)  # The default would take 60.
    finally:
        processes[victim].kill()
        processes[victim].communicate()
    assert status < 0 or status > 128  # What tools/slurm.sbatch requeues.


def test_killed_runs_end_as_if_left_alone(capsys):
    assert kills.main(["--kills", "3", "--processes", "1"]) == 0
    assert "3 kills" in capsys.readouterr().out
