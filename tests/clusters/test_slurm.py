"""A real SLURM, with one node whose GPUs are stand-ins."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from hypdist.cli import main
from hypdist.runs.folder import RunFolder
from tests.processes import HYPDIST, assert_like, eventually, training
from tests.small_run import logged

TEMPLATE = Path(__file__).parents[2] / "tools/slurm.sbatch"

CONFIGURATION = """
ClusterName=test
SlurmctldHost={address}(127.0.0.1)
AuthInfo=socket={root}/munge.socket,cred_expire=5
StateSaveLocation={root}
SlurmdSpoolDir={root}
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
GresTypes=gpu
NodeName=localhost NodeHostname={address} NodeAddr=127.0.0.1 CPUs=8 RealMemory=16000 Gres=gpu:4
PartitionName=main Nodes=ALL Default=YES GraceTime=60
PartitionName=urgent Nodes=ALL PriorityTier=9
"""


class Slurm:
    def __init__(self, host, root):
        self.host, self.root = host, root

    def __call__(self, *command, check=True):
        settings = {"SLURM_CONF": str(self.root / "slurm.conf"), "JAX_PLATFORMS": "cpu"}
        done = subprocess.run(
            self.host.command(*command),
            env=os.environ | settings,
            cwd=self.root,
            capture_output=True,
            text=True,
        )
        assert not (check and done.returncode), done.stderr
        return done.stdout

    def submit(self, *command):
        return re.search(r"\d+", self(*command))[0]

    def template(self, *command):
        return self.submit(
            "sbatch", "--nodes=1", "--ntasks-per-node=2", "--gpus-per-node=4", TEMPLATE, *command
        )

    def output(self, job):
        path = self.root / f"slurm-{job}.out"
        return path.read_text() if path.exists() else ""

    def says(self, job, text):
        eventually(lambda: text in self.output(job), lambda: self.output(job))

    def end(self, job):
        """Its state, status and count of restarts."""
        pattern = r"JobState=(COMPLETED|FAILED|CANCELLED|PREEMPTED|TIMEOUT).*Restarts=(\d+).* ExitCode=(\d+)"
        found = eventually(
            lambda: re.search(pattern, self("scontrol", "-o", "show", "job", job)), lambda: self.output(job)
        )
        return found[1], int(found[3]), int(found[2])


@pytest.fixture(scope="module")
def slurm(request, tmp_path_factory):
    if not all(map(shutil.which, ["munged", "slurmctld", "slurmd", "sbatch"])):
        pytest.skip("needs SLURM and MUNGE")
    slurm = Slurm(host := request.getfixturevalue("host"), root := tmp_path_factory.mktemp("slurm"))
    (root / "slurm.conf").write_text(CONFIGURATION.format(root=root, address=host.address))
    (root / "gres.conf").write_text("Name=gpu File=/dev/null,/dev/zero,/dev/full,/dev/random\n")
    (root / "cgroup.conf").write_text(
        "CgroupPlugin=cgroup/v1\n"
    )  # None is used, and v2 would ask for systemd.
    (root / "munge.key").write_bytes(os.urandom(128))
    slurm(
        "munged",
        "-f",
        *(f"--{name}-file={root}/munge.{name}" for name in ("key", "log", "pid", "seed")),
        f"--socket={root}/munge.socket",
    )
    slurm("slurmctld", "-L", root / "slurmctld.log")
    slurm("slurmd", "-N", "localhost", "-L", root / "slurmd.log")
    eventually(lambda: "idle" in slurm("sinfo", check=False), (root / "slurmd.log").read_text, 60)
    return slurm


ENDLESS = ("--steps", "999999", "--checkpoint-every", "999999")


@pytest.mark.slow
def test_a_launched_job_goes_on_after_its_time_limit_and_stays_cancelled(slurm, folder):
    options = training(folder, "launched [1] $x", *ENDLESS)
    job = slurm.submit(
        *HYPDIST, "launch", "slurm", "--tasks", 2, "--cpus", 2, "--memory", "8G", "--submit", *options
    )
    slurm.says(job, "step 1/")
    slurm("scancel", "--batch", "--signal=USR1", job)  # The warning before the limit.
    slurm.says(job, "resuming at step")
    run = RunFolder(folder / "launched [1] $x")
    stopped = run.latest_step()
    eventually(lambda: run.logged()[-1]["step"] > stopped)
    slurm("scancel", job)
    state, _, restarts = slurm.end(job)
    assert (state, restarts) == ("CANCELLED", 1) and "mesh 1x2" in slurm.output(job)
    assert [step for step, _ in logged(Path(run.path), "loss")] == list(range(1, run.latest_step() + 1))
    assert run.latest_step() > stopped


@pytest.mark.slow
@pytest.mark.sweep
def test_the_template_trains_on_two_tasks(slurm, folder, alone):
    job = slurm.template(*HYPDIST, *training(folder, "template", "--simulate", "2", "--mesh", "2x2"))
    assert slurm.end(job) == ("COMPLETED", 0, 0), slurm.output(job)
    assert_like(folder / "template", alone)


@pytest.mark.slow
def test_a_job_that_fails_is_not_requeued(slurm, folder):
    job = slurm.template(*HYPDIST, "train", folder / "absent.tsv", "--out", folder / "failed")
    assert slurm.end(job) == ("FAILED", 2, 0) and "absent.tsv: No such file" in slurm.output(job)
    job = slurm.template("bash", "-c", "((SLURM_PROCID)) && kill -KILL $$; exit 143")
    assert slurm.end(job)[::2] == ("FAILED", 0)


@pytest.mark.slow
def test_a_preempted_job_is_requeued(slurm):
    job = slurm.template("bash", "-c", "echo started; ((SLURM_RESTART_COUNT)) || exec sleep 200")
    slurm.says(job, "started")
    slurm.submit("sbatch", "--partition=urgent", "--exclusive", "--wrap=true")
    eventually(lambda: slurm.output(job).count("started") == 4, lambda: slurm.output(job))
    assert slurm.end(job) == ("COMPLETED", 0, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options, expected",
    [
        ("-n1 --gpus-per-node=4", ["all"]),
        ("-n2 --gpus-per-node=4", ["0,1", "2,3"]),
        ("-n2 --gpus-per-task=2", ["all"] * 2),
    ],
)
def test_each_task_takes_its_share_of_the_gpus(slurm, options, expected):
    code = "import hypdist, jax; hypdist.Config(train='', out='', cluster='slurm').join(); "
    code += "print(jax.config.values['jax_cuda_visible_devices'])"
    assert sorted(slurm("srun", "-N1", *options.split(), sys.executable, "-c", code).split()) == expected


def test_the_script_has_what_was_asked_for(folder, capsys):
    main(
        [
            "launch",
            "slurm",
            *training(folder, "a b"),
            *["--nodes", "1-4", "--gpus", "8", "--cpus", "6", "--memory", "64G"],
        ]
    )
    script = capsys.readouterr().out
    asked = ["nodes=1-4", "ntasks-per-node=8", "gpus-per-node=8", "cpus-per-task=6", "mem=64G"]
    assert all(f"#SBATCH --{one}\n" in script for one in asked) and f"--out '{folder}/a b' --dim 4" in script
    assert script.endswith(TEMPLATE.read_text().partition('"$@"')[2]) and "\ntrap " in script


@pytest.mark.parametrize(
    "options, message",
    [
        ("--gpus 8 --tasks 3", "do not split evenly"),
        ("--time 5", "leaves none to train in"),
        ("--memory lots", "memory must look like 64G"),
        ("--seed -1", "seed must be"),
        ("--nodez 2", "--nodez"),
    ],
)
def test_a_bad_option_is_found_before_the_queue(folder, capsys, options, message):
    with pytest.raises(SystemExit, match="2"):
        main(["launch", "slurm", *training(folder, "run"), *options.split()])
    assert message in capsys.readouterr().err
