import json
import subprocess
import sys

import jax
import pytest

from hypdist.cli import main
from hypdist.diagnosis import checkup, probes
from hypdist.kernels import polynomials
from tools import launch

NAMES = ["devices", "versions", "collective", "xla", "checkpoint", "speed"]


@pytest.mark.slow
def test_two_healthy_processes_give_one_report_and_leave_nothing(tmp_path):
    options = ["doctor", "--json", "--simulate", "1", "--out", tmp_path / "new/runs"]
    started = launch.start(2, [sys.executable, "-m", "hypdist", *options], stdout=subprocess.PIPE, text=True)
    try:
        leader, other = (process.communicate(timeout=240)[0] for process in started)
    finally:
        for process in started:
            process.kill()
    report = json.loads(leader)
    assert report["ok"] and [check["name"] for check in report["checks"] if check["ok"]] == NAMES
    assert "processes: 2" in leader and "of a dense head's time" in leader and other == ""
    assert [process.returncode for process in started] == [0, 0] and not [*tmp_path.iterdir()]


@pytest.mark.slow
def test_each_fault_is_found_and_has_a_remedy(tmp_path, capsys, monkeypatch):
    log, psum = polynomials.log, jax.lax.psum
    monkeypatch.setattr(polynomials, "log", lambda x: 1.01 * log(x))
    monkeypatch.setattr(checkup, "lax", type("Lossy", (), {"psum": lambda x, axes: psum(x // 2, axes)}))
    monkeypatch.setattr(probes, "speed", lambda *_: "not timed")
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit) as ended:
        main(["doctor", "--mesh", "1x2", "--out", str(tmp_path / "file")])
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[1] for line in lines if line.startswith("FAILED")] == NAMES[2:5]
    assert ended.value.code == 1 and sum("Remedy: " in line for line in lines) == 3


def test_a_mesh_that_cannot_be_made_is_a_finding(capsys):
    with pytest.raises(SystemExit) as ended:
        main(["doctor", "--json", "--mesh", "3x5"])
    report = json.loads(capsys.readouterr().out)
    (check,) = report["checks"]
    assert ended.value.code == 1 and not report["ok"] and "15" in check["detail"] and check["remedy"]
