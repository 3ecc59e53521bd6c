"""What can be shown of the kernels without their hardware, beyond the contract."""

import dataclasses
import sys

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.experimental.pallas import tpu
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

import hypdist
from hypdist.kernels import selection
from hypdist.kernels.blocks import Shape
from hypdist.kernels.job import Device, Job
from hypdist.kernels.links import Logarithm
from hypdist.kernels.tile import Formula
from hypdist.losses import plan
from tests.cases import ALL, Case, assert_close, new_head, on_mesh

A100 = AbstractDevice("NVIDIA A100-SXM4-80GB", None, "cuda")
TPU = AbstractDevice("TPU v5 lite", 1, "tpu")
WORK = Shape(4096, 1_000_000)


def lowered(device, name, dim, **options):
    mesh = AbstractMesh((2, 4), ("data", "model"), (AxisType.Explicit,) * 2, abstract_device=device)
    with jax.sharding.use_abstract_mesh(mesh):
        head = jax.eval_shape(lambda: new_head(name, dim, 1_000_003, clamp=1.0, rngs=nnx.Rngs(0)))
        inputs = (
            jax.ShapeDtypeStruct((1000, head.in_dim), jnp.float32),
            jax.ShapeDtypeStruct((1000,), jnp.int32),
        )
        loss = jax.grad(lambda head, x, y: hypdist.cross_entropy(head, x, y, **options).mean(), (0, 1))
        return jax.jit(loss).trace(head, *inputs).lower(lowering_platforms=(device.platform,)).as_text()


@pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")
@pytest.mark.parametrize("device, call", [(A100, "triton"), (TPU, "tpu_custom_call")], ids=["cuda", "tpu"])
@pytest.mark.parametrize(
    "name, dim, options",
    [(name, 64, {"precision": "bfloat16"}) for name in ALL]
    + [
        ("pv", 17, {"label_smoothing": 0.1, "tile": (128, 128)}),
        ("poincare-busemann", 512, {"precision": "bfloat16x3", "tile": (128, 128)}),
    ],
)
@pytest.mark.slow
def test_both_passes_lower(device, call, name, dim, options):
    text = lowered(device, name, dim, implementation="pallas", **options)
    assert sum("custom_call" in line and call in line for line in text.splitlines()) == 2


@pytest.mark.parametrize("device", [A100, TPU])
def test_auto_takes_no_kernel_that_has_not_run(device):
    text = lowered(device, "pv", 64, precision="bfloat16")
    assert "triton" not in text and "tpu_custom_call" not in text


def chosen(implementation, kind, dim=64, precision="bfloat16", dtype="float32"):
    device = Device("tpu" if "TPU" in kind else "gpu", kind)
    job = Job(device, WORK, dim, Formula(Logarithm(), precision), jnp.dtype(dtype))
    return type(selection.select(implementation, job, None)).__name__


def test_each_card_gets_its_kernel():
    hopper = "Hopper" if jax.__version_info__ >= (0, 11, 2) else "Triton"
    for kind in ("NVIDIA H100 PCIe", "NVIDIA H200", "NVIDIA GH200 480GB"):
        assert chosen("pallas", kind) == chosen("pallas-gpu", kind) == hopper
    assert chosen("pallas", "NVIDIA A100") == chosen("pallas-gpu", "NVIDIA B200") == "Triton"
    assert chosen("pallas", "TPU v4") == "Mosaic"
    with pytest.raises(ValueError, match="the Hopper kernel"):
        chosen("pallas-hopper", "NVIDIA A100")


@pytest.mark.parametrize("options", [{"dim": 129}, {"precision": "highest"}])
def test_triton_is_kept_from_shapes_that_spill(options):
    with pytest.warns(UserWarning, match="spills registers.*runs on XLA"):
        assert chosen("pallas", "NVIDIA A100", **options) == "Xla"


def test_a_jax_without_triton_falls_back_to_xla(monkeypatch):
    monkeypatch.setitem(sys.modules, "hypdist.kernels.pallas_gpu", None)
    with pytest.warns(UserWarning, match="no Pallas Triton"):
        assert chosen("pallas", "NVIDIA A100") == "Xla"


def adjust_backend(monkeypatch, **changes):
    monkeypatch.setattr(plan, "select", lambda *args: dataclasses.replace(selection.select(*args), **changes))


@pytest.mark.parametrize("implementation, tile", [("pallas-gpu", (16, 16)), ("pallas-tpu", (128, 128))])
@pytest.mark.slow
def test_many_blocks_of_many_tiles(monkeypatch, implementation, tile):
    adjust_backend(monkeypatch, block=Shape(2 * tile[0], 3 * tile[1]))
    monkeypatch.setattr("hypdist.kernels.pallas_gpu.PROGRAMS", 4)
    case = Case("fgg", batch=3 * tile[0] + 1, classes=7 * tile[1] + 3)
    assert_close(case.streamed(implementation=implementation, tile=tile), case.dense(), 1e-4)


@pytest.mark.slow
def test_the_tpu_kernel_under_simulated_memory(monkeypatch):
    """This interpreter fills fresh memory with NaN, checks bounds, and runs under `check_vma`."""
    adjust_backend(monkeypatch, interpret=tpu.InterpretParams())
    with on_mesh((1, 2)):
        case = Case("poincare-busemann", batch=130, classes=300)
        assert_close(case.streamed(implementation="pallas-tpu", tile=(128, 128)), case.dense(), 1e-4)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"implementation": "cuda"}, "implementation must be one of"),
        ({"tile": 128}, "two positive integers"),
        ({"implementation": "pallas-gpu", "tile": (48, 64)}, "powers of two"),
        ({"implementation": "pallas-tpu", "tile": (64, 128)}, "multiples of 128"),
    ],
)
def test_bad_choices(options, message):
    with pytest.raises(ValueError, match=message):
        hypdist.cross_entropy(new_head("linear", 1, 2), jnp.ones((1, 1)), [0], **options)
