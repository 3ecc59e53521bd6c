import re
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest

import hypdist

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["language_model_nnx", "classifier_linen", "classifier_equinox"])
def test_an_example_learns_on_a_mesh(name):
    found = runpy.run_path(str(EXAMPLES / f"{name}.py"))
    assert 0 < found["loss"] < 0.5
    states = getattr(found.get("optimizer"), "opt_state", None) or found["state"]
    assert any(leaf.manifold for leaf in states.leaves) == name.startswith("classifier")


@pytest.mark.slow
@pytest.mark.parametrize("head", ["cosine", "hyperbolic"])
@pytest.mark.sweep_beyond(1)
def test_the_recommender_resumes_on_another_mesh_and_beats_popularity(head, tmp_path, monkeypatch, capsys):
    # Each user sees 12 of 301 items in a row. The log is in no order.
    events = [f"u{user}\t{(user + time) % 301}\t{time}\n" for user in range(301) for time in range(12)]
    (tmp_path / "log").write_text(
        "user\titem\ttime\n" + "".join(np.random.default_rng(0).permutation(events))
    )

    def run(*options):
        monkeypatch.setattr(
            "sys.argv", ["", f"{tmp_path}/log", "--out", f"{tmp_path}/run", "--head", head, *options]
        )
        return runpy.run_path(str(Path(__file__).parents[1] / "examples/recommender.py"))

    run("--epochs", "2")
    found = run("--epochs", "4", "--mesh", "2x2")
    assert capsys.readouterr().out.count("epoch") == 4 and found["optimizer"].step[...] == 4 * 12
    assert found["ours"]["recall@10"] > 0.8 and found["baseline"]["recall@10"] < 0.1


def large_vocabulary(monkeypatch, command):
    monkeypatch.setattr("sys.argv", ["large_vocabulary.py", *command.split()])
    return runpy.run_path(str(EXAMPLES / "large_vocabulary.py"), run_name="__main__")


@pytest.mark.slow
def test_the_large_vocabulary_learns_and_its_dense_head_has_the_same_loss(monkeypatch, capsys):
    found = large_vocabulary(monkeypatch, "train --vocabulary 1000 --dim 32 --batch 2 --length 16")
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert losses[0] == pytest.approx(np.log(1000), abs=0.1) and 0 < losses[-1] < 0.5
    with jax.set_mesh(found["mesh_of"](jax.devices())):
        words, targets = found["Model"](1000, 32).words, np.arange(8).reshape(2, 4)
        x = 20 * np.random.default_rng(0).normal(size=(2, 4, 32)).astype(np.float32)  # Past the cap.
        streamed, dense = (jax.jit(found[name])(words, x, targets) for name in ("streamed", "dense"))
    np.testing.assert_allclose(streamed, dense, atol=0.2)  # The dense head rounds its logits to bfloat16.


@pytest.mark.slow
@pytest.mark.cuda
@pytest.mark.sweep
def test_on_eight_h100s_the_large_vocabulary_takes_an_eighth_of_a_dense_heads_temporaries(
    optimized, monkeypatch, capsys
):
    if hypdist.testing.compile_only_devices("h100", 1) is None:
        pytest.skip("JAX's CUDA plugin is not installed")
    large_vocabulary(monkeypatch, "plan")
    printed = capsys.readouterr().out.replace(",", "")
    dense, xla, kernel = map(int, re.findall(r"(\d+) MiB of temporaries", printed))
    assert 0 < max(xla, kernel) < dense / 8
