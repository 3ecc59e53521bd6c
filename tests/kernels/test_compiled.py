"""What the GPUs' own compiler makes of the kernels. No card is needed, but JAX's CUDA plugin is."""

import json
import re

import jax
import pytest

import hypdist
from hypdist.cli import main
from hypdist.config.resolution import planned
from hypdist.config.settings import Architecture
from hypdist.diagnosis import planning
from hypdist.sharding.cards import absent_devices
from hypdist.sharding.traffic import collective_bytes
from tests.cases import ALL
from tools import cards

pytestmark = [pytest.mark.slow, pytest.mark.cuda]


@pytest.fixture(autouse=True)
def _with_the_plugin(optimized):
    if absent_devices("h100", 1) is None:
        pytest.skip("JAX's CUDA plugin is not installed")


@pytest.mark.parametrize("name", [cards.DEFAULT, cards.HYPERPLANE])
@pytest.mark.parametrize("dim", cards.DIMS)
def test_the_hopper_kernel_uses_wgmma_spills_nothing_and_fits(name, dim):
    kernels = cards.hopper_kernels(name, dim, "bfloat16")
    assert len(kernels) == (3 if dim <= 128 else 2)
    for kernel in kernels:
        assert "wgmma.mma_async" in kernel.ptx and "cp.async.bulk.tensor" in kernel.ptx
        assert kernel.spilled == 0 and 0 < kernel.shared <= 227 * 2**10


@pytest.mark.parametrize(
    "name, dim, precision", [("distance", 8, "bfloat16x3"), ("poincare", 1024, "highest")]
)
def test_so_it_does_with_split_products_at_the_extreme_dims(name, dim, precision):
    kernels = cards.hopper_kernels(name, dim, precision)
    assert {kernel.spilled for kernel in kernels} == {0}


@pytest.mark.parametrize("name", ALL)
def test_every_head_lowers_with_each_loss(name):
    def loss(head, x, labels):
        options = {"implementation": "pallas", "precision": "bfloat16"}
        if ALL.index(name) % 2:
            return hypdist.binary_cross_entropy(head, x, labels, **options).sum()
        return hypdist.cross_entropy(head, x, labels, label_smoothing=0.1, **options).sum()

    with cards.on("h100"):
        shapes = cards.arguments(name, 24, clamping_factor=1.0)
        assert jax.jit(jax.grad(loss, (0, 1))).lower(*shapes).as_text().count("mosaic_gpu_v2") == 3


@pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")
def test_the_triton_kernel_spills_nothing_where_it_is_used():
    assert [kernel.spilled for kernel in cards.triton_kernels(cards.DEFAULT, 128, "bfloat16")] == [0, 0]


def test_the_kernel_moves_few_bytes_where_xla_moves_many(monkeypatch):
    monkeypatch.setattr(cards, "BATCH", 4096 - 64)  # Or it would compile another test's kernels first.
    kernel, xla = (
        cards.traffic(cards.DEFAULT, 64, implementation)[0] for implementation in ("pallas", "xla")
    )
    assert 0.2 < kernel <= 2 and xla > 20


def test_a_whole_step_compiles_for_eight_cards_with_no_collective_like_the_table():
    record = planning.abstract_run(planned(Architecture(dim=64, batch_size=2048), "gpu"), 8_000_000, 1000)
    mesh = hypdist.make_mesh(1, 8, devices=absent_devices("h100", 8))
    compiled, _ = planning.compile_step(record, mesh, "pallas")
    assert len(re.findall('custom_call_target="mosaic_gpu', compiled.as_text())) == 3
    assert 0 < collective_bytes(compiled) < 4 * 64 * 1_000_000 / 50


@pytest.mark.parametrize("card", ["h100", "a100"])
def test_plan_asks_the_cards_compiler(card, capsys):
    main(f"plan --classes 100000 --dim 16 --batch-size 64 --mesh 1x2 --device {card} --json".split())
    answer = json.loads(capsys.readouterr().out)
    assert card.upper() in answer["device"] and not answer["estimate"] and answer["temporaries_bytes"] > 0
