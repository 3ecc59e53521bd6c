"""Start-up: the devices that a command takes, and the programs that it compiles."""

import collections
import os
import re
import subprocess
import sys

import jax
import pytest

import hypdist
from hypdist import cores
from hypdist.config.resolution import planned
from hypdist.config.settings import Architecture
from hypdist.diagnosis import planning
from hypdist.training.programs import keep_programs


def python(*args, **variables):
    clean = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("JAX_COMPILATION", "JAX_PERSISTENT"))
    }
    result = subprocess.run([sys.executable, *args], env=clean | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout + result.stderr


@pytest.mark.slow
def test_a_command_takes_every_core_compiles_each_program_once_and_then_reuses_it(tmp_path):
    # Sorted by length, with a short last batch: neither may call for a shape of its own.
    lines = (f"__label__{i % 5} " + " ".join(f"w{j}" for j in range(i // 4)) + "\n" for i in range(601))
    (rows := tmp_path / "rows.txt").write_text("".join(lines))

    flags = "--dim 4 --batch-size 100 --steps 14 --checkpoint-every 7 --char-ngrams 0"

    def train(out):
        places = "--valid", rows, "--out", tmp_path / out, "--cache", tmp_path / "cache"
        return python("-m", "hypdist", "train", rows, *places, *flags.split(), JAX_LOG_COMPILES="1")

    first, second = train("first"), train("second")
    assert f"mesh 1x{min(cores.usable_cores(), 8)}" in first
    compiled = collections.Counter(re.findall(r"Finished XLA compilation of jit\((\w+)\)", first))
    assert (compiled["step"], compiled["rank_batch"], compiled["make"]) == (1, 1, 2)
    assert compiled["_inspect"] == 1
    assert "cache hit for 'jit_step'" in second and "cache hit" not in first


@pytest.mark.parametrize(
    "program, variables, expected",
    [
        ("mesh.usable_cores = lambda: 64", {}, 8),
        ("mesh.usable_cores = lambda: 3", {}, 3),
        ("", {"JAX_NUM_CPU_DEVICES": "5"}, 5),
        ("", {"XLA_FLAGS": "--xla_force_host_platform_device_count=5"}, 5),
    ],
)
@pytest.mark.slow
def test_a_device_for_each_core_up_to_a_cap_unless_the_user_chose(program, variables, expected):
    lines = "from hypdist.sharding import mesh", program, "mesh.use_cpu_cores(); print(mesh.make_mesh().size)"
    assert python("-c", "\n".join(lines), **variables).split()[0] == str(expected)


@pytest.mark.slow
def test_importing_the_trainer_leaves_the_garbage_collector_on():
    lines = "import gc", "from hypdist.cli.startup import import_trainer", "import_trainer()"
    output = python("-c", "; ".join([*lines, "print(gc.isenabled(), gc.get_freeze_count() > 10_000)"]))
    assert output.split()[:2] == ["True", "True"]


@pytest.mark.parametrize("quota, most", [("50000 100000", 1), ("250000 100000", 3), ("max 100000", 16)])
def test_a_containers_quota_counts(tmp_path, monkeypatch, quota, most):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr(cores, "QUOTA", tmp_path / "cpu.max")
    cores.QUOTA.write_text(quota)
    assert cores.usable_cores() == most


def test_programs_are_kept_only_where_nobody_else_can_write(tmp_path, monkeypatch):
    settings = {}
    monkeypatch.setattr(type(jax.config), "values", {"jax_compilation_cache_dir": None})
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    (folder := tmp_path / f"programs-{os.getuid()}").mkdir()
    folder.chmod(0o777)
    keep_programs(tmp_path)
    assert not settings
    folder.chmod(0o700)
    keep_programs(tmp_path)
    assert settings["jax_compilation_cache_dir"] == str(folder)


def test_a_trainers_step_holds_no_gradient_of_a_table():
    run = planning.abstract_run(planned(Architecture(dim=64, batch_size=64)), classes=2**22, features=2**22)
    assert planning.cost(run, hypdist.make_mesh(1, 2)).temporaries < 0.1 * 2**21 * 64 * 4
