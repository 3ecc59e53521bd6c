import numpy as np
import pytest
from flax import nnx

from hypdist.kernels import polynomials
from hypdist.manifolds.unit import clamp_limit
from hypdist.model.kinds import HEADS, build_head
from tools import accuracy, benchmark


@pytest.mark.slow
def test_the_tables_and_the_plot_are_made(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(benchmark, "HEADS", {"pv": HEADS["pv"]})
    monkeypatch.setattr(benchmark, "SCALED", ["pv"])
    monkeypatch.setattr(benchmark, "PEERS", ["poincare-busemann"])
    monkeypatch.setattr(benchmark, "TILES", {("cpu", "xla"): [(2, 16)]})
    options = "--batch 4 --classes 32 --dim 4 --rounds 2 --only"
    options += " heads precision small step tiles scaling top-k label-ranks optimizer peers busemann"
    assert benchmark.main([*options.split(), "--plot", str(tmp_path / "plot.png")]) == 0
    printed = capsys.readouterr().out
    for row in (
        "dense",
        "three bare products",
        "pv, clamp on",
        "xla 2 × 16",
        "pv | 320",
        "label_ranks, 200 excluded",
        "optax.adam",
        "dense, bfloat16, 8 devices",
        "fused, 8 devices",
        "dense, 8 devices",
        "8",
    ):
        assert f"| {row} |" in printed
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_nothing_starts_after_the_deadline(capsys):
    benchmark.main(["--minutes", "0", "--only", "heads"])
    assert "Left out, for lack of time: heads" in capsys.readouterr().out


def test_the_check_leaves_out_only_rows_that_rounding_could_put_on_either_side_of_the_clamp():
    head = build_head("pv", 2, 1, rngs=nnx.Rngs(0), clamping_factor=accuracy.CLAMP)
    head.set_weights({"kernel": np.array([[1.0, 0]]), "bias": np.array([[0.5]])})
    products = clamp_limit(accuracy.CLAMP, np.float32) * np.array([1, -1, 0.9999, 1.0001, 5])
    x = np.column_stack([0.5 + np.arcsinh(products), np.zeros(5)])
    assert accuracy.at_the_clamp("pv", head, x).tolist() == [True, True, False, False, False]


@pytest.mark.parametrize("dim, fault, failed", [(8, 1.0, set()), (9, 1.01, {"xla"})])
@pytest.mark.slow
def test_the_check_finds_a_wrong_backend(monkeypatch, dim, fault, failed):
    log = polynomials.log
    monkeypatch.setattr(polynomials, "log", lambda x: fault * log(x))
    monkeypatch.setattr(accuracy, "HEADS", ["poincare"])
    assert accuracy.check_backends({"xla": "xla", "pallas-tpu": "tpu"}, dim) == failed
