import runpy
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("name", ["language_model_nnx", "classifier_linen", "classifier_equinox"])
def test_an_example_learns_on_a_mesh(name):
    found = runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))
    assert 0 < found["loss"] < 0.5
    states = getattr(found.get("optimizer"), "opt_state", None) or found["state"]
    assert any(leaf.manifold for leaf in states.leaves) == name.startswith("classifier")
