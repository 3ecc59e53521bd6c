import runpy
from pathlib import Path

import numpy as np
import pytest


@pytest.mark.slow
@pytest.mark.parametrize("name", ["language_model_nnx", "classifier_linen", "classifier_equinox"])
def test_an_example_learns_on_a_mesh(name):
    found = runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))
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
