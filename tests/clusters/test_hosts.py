import subprocess

import pytest

from hypdist.runs.folder import RunFolder
from tests.processes import HYPDIST, PIPES, STEPS, assert_like, ended, eventually, succeed, training

pytestmark = pytest.mark.slow

# The steps take no time, so the run is held after its first checkpoint until the link has been cut.
HELD = """
import pathlib, sys, time
from hypdist.cli import main
from hypdist.runs.checkpoints import Saver
save = Saver.save
def held(self, step, state):
    save(self, step, state)
    self.wait()
    pathlib.Path(sys.argv[1], f"saved{sys.argv[-1]}").touch()
    while not pathlib.Path(sys.argv[1], "cut").exists():
        time.sleep(0.05)
Saver.save = held
main(sys.argv[2:])
"""


def joining(hosts, index):
    return ["--coordinator", f"{hosts[0].address}:7000", "--num-processes", 2, "--process-id", index]


def test_two_hosts_train_lose_their_link_and_one_resumes(hosts, folder, alone, tmp_path):
    options = [
        training(folder, "hosts", "--simulate", "2", "--cache", tmp_path / host.address) for host in hosts
    ]
    processes = [
        subprocess.Popen(
            host.command(
                HYPDIST[0], "-c", HELD, tmp_path, *options[i], "--peer-timeout", 10, *joining(hosts, i)
            ),
            **PIPES,
        )
        for i, host in enumerate(hosts)
    ]
    eventually(lambda: len([*tmp_path.glob("saved*")]) == 2, lambda: ended(processes, 1))
    hosts[1].cut_off()
    (tmp_path / "cut").touch()
    assert all(status for status, *_ in ended(processes, 50))
    assert RunFolder(folder / "hosts").latest_step() == 20 < STEPS

    ((_, _, said),) = succeed([subprocess.Popen(hosts[1].command(*HYPDIST, *options[1]), **PIPES)])
    assert "resuming at step 20" in said
    assert_like(folder / "hosts", alone)


def test_a_folder_that_each_host_has_its_own_of_is_refused(hosts, folder, tmp_path):
    private = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', tmp_path]
    command = [*private, *HYPDIST, *training(folder, tmp_path / "run")]
    processes = [
        subprocess.Popen(host.command(*command, *joining(hosts, i)), **PIPES) for i, host in enumerate(hosts)
    ]
    for status, _, said in ended(processes):
        assert status == 2 and "all hosts must share --out" in said
