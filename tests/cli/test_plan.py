import json
import subprocess
import sys

import jax
import pytest

import hypdist
from hypdist.cli import main
from hypdist.training import loop
from tests.small_run import config


def plan(capsys, options):
    main(["plan", *options.split()])
    return capsys.readouterr().out


@pytest.mark.parametrize(
    "options",
    [{"head": "poincare"}, {"negatives": 3, "optimizer": "adagrad"}],
)
@pytest.mark.slow
def test_the_bytes_are_those_of_a_real_run(tmp_path, capsys, monkeypatch, options):
    held = {}

    def measure(self, *_):
        for owner in ("model", "optimizer"):
            arrays = [leaf for leaf in jax.tree.leaves(self.state[owner]) if leaf.size > 2]
            held[owner] = sum(array.addressable_shards[0].data.nbytes for array in arrays)
        return True

    monkeypatch.setattr(loop.Loop, "run", measure)
    hypdist.train(config(tmp_path, mesh="2x4", valid=tmp_path / "train.tsv", **options))  # With class terms.
    given = " ".join(f"--{name} {value}" for name, value in options.items())
    answer = json.loads(
        plan(capsys, f"--classes 10 --features 19 --dim 4 --batch-size 22 --mesh 2x4 --json {given}")
    )
    assert (answer["parameters_bytes"], answer["optimizer_state_bytes"]) == (held["model"], held["optimizer"])
    assert answer["estimate"] and answer["temporaries_bytes"] > 0 < answer["communicated_bytes"]


@pytest.mark.slow
def test_it_compares_meshes_and_counts_the_gradient_of_a_replicated_table(capsys):
    options = "--classes 1000000 --dim 16 --batch-size 64 --head linear --devices 2"
    answer = json.loads(plan(capsys, f"{options} --memory 1 --json"))
    split, replicated = answer["meshes"]
    assert (split["mesh"], replicated["mesh"], answer["suggested"]) == ("1x2", "2x1", "1x2")
    assert split["communicated_bytes"] < 2**16 and replicated["communicated_bytes"] == pytest.approx(
        68e6, rel=0.02
    )
    text = plan(capsys, f"{options} --memory 0.01")
    assert "None fits" in text and "estimates" in text


@pytest.mark.slow
def test_without_the_cards_compiler_it_says_that_it_estimates(capsys, monkeypatch):
    monkeypatch.setattr("hypdist.sharding.cards.compile_only_devices", lambda *_: None)
    text = plan(capsys, "--classes 100 --dim 4 --batch-size 8 --device h100")
    assert "These are estimates" in text and "cuda12" in text and "Suggested" in text


@pytest.mark.slow
def test_a_hundred_million_classes_allocate_nothing():
    args = "plan --classes 100000000 --dim 128 --batch-size 4096 --mesh 1x64 --json".split()  # noqa: SIM905
    program = f"from hypdist.cli import main; main({args}); "
    program += "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    answer, peak = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()
    assert (
        json.loads(answer)["parameters_bytes"] == 4 * (130 * 100_000_000 // 64 + 128)
        and int(peak) < 2 * 2**20
    )
