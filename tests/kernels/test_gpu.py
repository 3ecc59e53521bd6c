"""The GPU kernels in the interpreter, beyond the contract."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

import hypdist
from hypdist.kernels import selection
from hypdist.kernels.blocks import Shape
from hypdist.losses import plan
from hypdist.losses.ranking import normalized_top_k
from tests.cases import Case, assert_close, linear_head_with_logits, on_mesh

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("gpu_interpreter")]

HOPPER, OTHERS = "pallas-hopper", "pallas-gpu"


def in_blocks(monkeypatch, rows, classes):
    def select(*args):
        return dataclasses.replace(selection.select(*args), block=Shape(rows, classes))

    monkeypatch.setattr(plan, "select", select)


@pytest.mark.parametrize(
    "implementation, dim, precision, smoothing",
    [
        (HOPPER, 128, "bfloat16x3", 0),
        (HOPPER, 200, "highest", 0.1),
        (HOPPER, 1024, "bfloat16", 0),
        (OTHERS, 200, "bfloat16x3", 0.1),
    ],
)
@pytest.mark.sweep_beyond(2)
def test_wide_operands(implementation, dim, precision, smoothing):
    case = Case("hyperboloid-busemann", dim=dim, batch=9, classes=70)
    found = case.streamed(precision=precision, implementation=implementation, label_smoothing=smoothing)
    assert_close(found, case.dense(smoothing), 2e-2 if precision == "bfloat16" else 1e-4)


@pytest.mark.parametrize(
    "implementation, dim, tile",
    [
        (HOPPER, 8, (64, 64)),
        (HOPPER, 8, (192, 64)),
        (HOPPER, 130, (128, 256)),
        (OTHERS, 8, (64, 64)),
        (OTHERS, 130, (128, 128)),
    ],
)
@pytest.mark.sweep_beyond(2)
def test_several_blocks_shares_and_turns_of_the_ring(monkeypatch, implementation, dim, tile):
    """With so few rows, most tiles have no label and take the way without a mask."""
    in_blocks(monkeypatch, 4, 900)
    case = Case("pv", dim=dim, batch=5 if dim == 8 else 3, classes=910)
    found = case.streamed(tile=tile, precision="bfloat16", implementation=implementation)
    assert_close(found, case.streamed(precision="bfloat16", implementation="xla"), 5e-3)


@pytest.mark.parametrize("implementation", [HOPPER, OTHERS])
@pytest.mark.sweep_beyond(1)
def test_many_rows_stream_past_a_class(implementation):
    case = Case("distance", batch=600, classes=130)
    case.labels[:] = np.where(np.arange(600) < 100, 129, 3)  # Most tiles have no label.
    assert_close(case.streamed(implementation=implementation), case.dense(), 1e-4)


@pytest.mark.parametrize(
    "loss, implementation, dim",
    [("binary", HOPPER, 5), ("binary", OTHERS, 130), ("sampled", HOPPER, 5), ("margin", OTHERS, 5)],
)
@pytest.mark.sweep_beyond(2)
def test_the_other_losses_equal_xlas(loss, implementation, dim):
    case = Case("poincare-busemann", dim=dim, batch=5, classes=200)
    labels = np.array([[0, 199], [3, -1], [-1, -1], [64, 63], [7, 8]])

    def total(head, x, **options):
        if loss == "binary":
            return hypdist.binary_cross_entropy(head, x, labels, logit_bias=-2.0, **options).sum()
        if loss == "margin":
            return hypdist.cross_entropy(head, x, labels[:, 0], margin=0.3, **options).sum()
        sample = hypdist.sample_classes(jax.random.key(0), labels, 200, 70)
        return hypdist.cross_entropy(head, x, labels, sample=sample, **options).sum()

    program = jax.jit(jax.value_and_grad(total, (0, 1)), static_argnames="implementation")
    found, expected = (program(case.head, case.x, implementation=name) for name in (implementation, "xla"))
    assert_close(found, expected, 1e-5)


def test_a_kernel_that_does_not_wait_for_its_copies_is_caught(monkeypatch):
    monkeypatch.setattr("jax.experimental.pallas.mosaic_gpu.barrier_wait", lambda barrier: None)
    case = Case("linear", dim=11, batch=3, classes=5)
    with pytest.raises(Exception, match="RACE DETECTED"):
        jax.block_until_ready(hypdist.cross_entropy(case.head, case.x, case.labels, implementation=HOPPER))


@pytest.mark.parametrize(
    "implementation, name, dim, mesh",
    [(HOPPER, "hyperboloid-busemann", 5, (2, 2)), (HOPPER, "pv", 130, None), (OTHERS, "distance", 5, None)],
)
def test_top_k_and_its_probabilities_equal_those_of_dense_logits(
    monkeypatch, implementation, name, dim, mesh
):
    in_blocks(monkeypatch, 64, 520)
    with on_mesh(mesh):
        case = Case(name, dim=dim, classes=1100)
        logits = np.array(case.head(case.x, case.c))
        exclude = np.argsort(-logits, axis=1)[:, [0, 2]]
        found = normalized_top_k(case.head, case.x, 11, case.c, exclude, 2.0, implementation=implementation)
    np.put_along_axis(logits, exclude, -np.inf, axis=1)
    scores, ids = jax.lax.top_k(jax.nn.log_softmax(2 * logits), 11)
    np.testing.assert_array_equal(found[1], ids)
    assert_close(found[0], scores, 1e-5)


@pytest.mark.parametrize(
    "logits",
    [np.random.default_rng(0).integers(-20, 0, 1100), np.zeros(1100), np.arange(1100)],
    ids=["some equal", "all equal", "ever better"],
)
def test_top_k_is_exact_and_ties_go_to_the_lower_id(monkeypatch, logits):
    in_blocks(monkeypatch, 64, 520)
    scores, ids = hypdist.top_k(linear_head_with_logits(logits), np.zeros(1), 8, implementation=HOPPER)
    np.testing.assert_array_equal(ids, np.argsort(-logits, kind="stable")[:8])
    np.testing.assert_array_equal(scores, logits[ids])


def test_top_k_fills_a_short_ranking_and_hides_no_nan():
    head, x = linear_head_with_logits([1.0, 3.0, 2.0]), np.array([[0], [np.nan]])
    scores, ids = hypdist.top_k(head, x, 3, exclude=[1, -1], implementation=HOPPER)
    np.testing.assert_array_equal(scores, [[2, 1, -np.inf], [np.nan] * 3])
    np.testing.assert_array_equal(ids[0], [2, 0, -1])


@pytest.mark.parametrize(
    "implementation, name, dim, distinct",
    [(HOPPER, "linear", 130, 11), (OTHERS, "linear", 5, 11), (HOPPER, "hyperboloid-busemann", 5, 300)],
)
@pytest.mark.sweep_beyond(1)
def test_label_ranks_equal_xlas_among_copies_and_exclusions(monkeypatch, implementation, name, dim, distinct):
    """Only linear classes have copies: the interpreter rounds other logits differently in a masked tile.

    On a card they round alike, which `test_compiled.py` checks in the machine code.
    """
    case = Case(name, dim=dim, batch=3, classes=300)
    case.head.set_weights({key: value[np.arange(300) % distinct] for key, value in case.weights.items()})
    labels, exclude = np.array([[299, 0], [-1, 150], [7, 7]]), np.array([[2, 288], [150, 139], [-1, 200]])
    ranks = functools.partial(hypdist.label_ranks, case.head, case.x, labels, case.c, exclude=exclude)
    expected = ranks(implementation="xla")
    in_blocks(monkeypatch, 64, 200)
    np.testing.assert_array_equal(ranks(implementation=implementation), expected)


@pytest.mark.parametrize("stages, steps", [(1, 4), (2, 1), (3, 2), (3, 8)])
def test_a_ring_of_cp_async_waits_for_just_its_own_step(monkeypatch, stages, steps):
    """The interpreter has no cp.async. Here a copy ruins its target at once, and lands as late as it may."""
    from hypdist.kernels.gpu import rings

    memory, in_flight, read = {}, [], []

    def copy(source, target, oob_mode):
        assert 0 <= source < steps
        memory[target] = None
        in_flight.append((source, target))

    def wait(allowed):
        while len(in_flight) > allowed:
            source, target = in_flight.pop(0)
            memory[target] = source

    def copies(step, slot):
        return [rings.Copy(int(step), (int(slot), operand)) for operand in "ab"]

    def compute(_):
        for step in np.arange(steps, dtype=np.int32):
            ring.acquire(step)
            read.append(([memory[int(ring.slot(step)), operand] for operand in "ab"], len(in_flight)))
            ring.release(step)

    monkeypatch.setattr(rings.plgpu, "copy_gmem_to_smem", copy)
    monkeypatch.setattr(rings.plgpu, "wait_gmem_to_smem", wait)
    ring = rings.CpAsyncRing(stages, steps, copies, [], 1)
    with jax.disable_jit():
        ring.run(compute)
    assert read == [([step, step], 2 * (stages - 1)) for step in range(steps)] and not in_flight
