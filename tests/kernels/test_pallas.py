"""What can be shown of the kernels without their hardware, beyond the contract."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.experimental.pallas import tpu
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

import hypdist
from hypdist.kernels import selection
from hypdist.kernels.blocks import Shape
from hypdist.kernels.links import Logarithm
from hypdist.kernels.tile import Formula
from hypdist.kernels.workload import Device, Workload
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


@pytest.mark.parametrize(
    "name, dim, options",
    [(name, 64, {"precision": "bfloat16"}) for name in ALL]
    + [
        ("linear", 256, {"softcap": 30.0, "precision": "bfloat16"}),
        ("pv", 17, {"label_smoothing": 0.1, "tile": (128, 128)}),
        ("poincare-busemann", 512, {"precision": "bfloat16x3", "tile": (128, 128)}),
    ],
)
@pytest.mark.slow
def test_both_passes_lower_for_a_tpu(name, dim, options):
    text = lowered(TPU, name, dim, implementation="pallas", **options)
    assert sum("tpu_custom_call" in line for line in text.splitlines()) == 2


@pytest.mark.parametrize("device", [A100, TPU])
def test_auto_takes_no_kernel_that_has_not_run(device):
    text = lowered(device, "pv", 64, precision="bfloat16")
    assert "mosaic_gpu" not in text and "tpu_custom_call" not in text


def chosen(implementation, kind, dim=64, precision="bfloat16", dtype="float32", tile=None, **task):
    device = Device("cpu" if kind == "cpu" else "tpu" if "TPU" in kind else "gpu", kind)
    job = Workload(device, WORK, dim, Formula(Logarithm(), precision), jnp.dtype(dtype), **task)
    return selection.select(implementation, job, tile)


needs_gpu_kernels = pytest.mark.skipif(
    jax.__version_info__ < selection.GPU_KERNELS_SINCE, reason="this JAX has no GPU kernels"
)


@needs_gpu_kernels
@pytest.mark.slow
def test_each_card_gets_its_kernel():
    for kind in ("NVIDIA H100 PCIe", "NVIDIA H200", "NVIDIA GH200 480GB"):
        assert chosen("pallas", kind).name == chosen("pallas-gpu", kind).name == "pallas-hopper"
    for kind in ("NVIDIA A100", "NVIDIA L4", "NVIDIA GeForce RTX 4090", "NVIDIA B200"):
        assert chosen("pallas", kind).name == chosen("pallas-gpu", kind, 768, "highest").name == "pallas-gpu"
    assert chosen("pallas", "TPU v4").name == "pallas-tpu"
    with pytest.raises(ValueError, match="the Hopper kernel"):
        chosen("pallas-hopper", "NVIDIA A100")


@needs_gpu_kernels
@pytest.mark.slow
def test_a_gpu_kernel_takes_the_nearest_tile_that_it_has():
    assert chosen("pallas-gpu", "NVIDIA A100", tile=(32, 32)).tile == (64, 64)
    assert chosen("pallas", "NVIDIA H200", 768, tile=(128, 512)).tile == (128, 256)


@pytest.mark.parametrize(
    "kind, options, reason",
    [
        ("TPU v4", {"k": 5}, "no kernel for top_k"),
        ("TPU v4", {"ranked": 1}, "no kernel for label_ranks"),
        *(
            pytest.param(*case, marks=[needs_gpu_kernels, pytest.mark.slow])
            for case in [
                ("Tesla T4", {}, "from Ampere on"),
                ("NVIDIA A100", {"dtype": "float64"}, "compute in float32"),
                ("NVIDIA H200", {"k": 65}, "up to 64 classes"),
                ("NVIDIA H200", {"ranked": 17}, "up to 16 labels and excluded classes"),
            ]
        ),
    ],
)
def test_where_there_is_no_kernel_xla_takes_over(kind, options, reason):
    with pytest.warns(UserWarning, match=f"{reason}.*runs on XLA"):
        assert chosen("pallas", kind, **options).name == "xla"


def test_so_it_does_on_an_old_jax(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    with pytest.warns(UserWarning, match="need jax 0.11.2"):
        assert chosen("pallas-gpu", "NVIDIA A100").name == "xla"


def test_and_on_one_that_cannot_interpret_the_kernel(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))
    with pytest.warns(UserWarning, match="need jax 0.12 or newer to be interpreted"):
        assert chosen("pallas-gpu", "cpu").name == "xla"


def adjust_backend(monkeypatch, **changes):
    monkeypatch.setattr(plan, "select", lambda *args: dataclasses.replace(selection.select(*args), **changes))


@pytest.mark.slow
def test_many_blocks_of_many_tiles(monkeypatch):
    adjust_backend(monkeypatch, block=Shape(2 * 128, 3 * 128))
    case = Case("fgg", batch=3 * 128 + 1, classes=7 * 128 + 3)
    assert_close(case.streamed(implementation="pallas-tpu", tile=(128, 128)), case.dense(), 1e-4)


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
        ({"implementation": "pallas-tpu", "tile": (64, 128)}, "multiples of 128"),
    ],
)
def test_bad_choices(options, message):
    with pytest.raises(ValueError, match=message):
        hypdist.cross_entropy(new_head("linear", 1, 2), jnp.ones((1, 1)), [0], **options)
