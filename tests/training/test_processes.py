"""Real processes, joined over loopback."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

import hypdist
from hypdist.cli import main
from hypdist.runs.folder import RunFolder
from tests.processes import HYPDIST, PIPES, STEPS, assert_like, ended, succeed, training, wait_for_a_step
from tests.small_run import logged, write_rows
from tools import kills, launch

pytestmark = pytest.mark.slow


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
    found, expected = json.loads(leader[1]), json.loads(capsys.readouterr().out)
    assert found.pop("calibration_error") == pytest.approx(expected.pop("calibration_error"), abs=1e-6)
    assert found == expected and other[1] == ""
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
@pytest.mark.sweep_beyond(1)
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
    assert status < 0 or status > 128


@pytest.mark.sweep
def test_killed_runs_end_as_if_left_alone(capsys):
    assert kills.main(["--kills", "3", "--processes", "1"]) == 0
    assert "3 kills" in capsys.readouterr().out
