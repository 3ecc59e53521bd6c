"""What the GPUs' own compiler makes of the kernels. No card is needed, but JAX's CUDA plugin is."""

import functools
import json
import re

import jax
import pytest

import hypdist
from hypdist.cli import main
from hypdist.config.resolution import planned
from hypdist.config.settings import Architecture
from hypdist.diagnosis import planning
from hypdist.sharding.cards import CARDS, compile_only_devices
from hypdist.sharding.traffic import collective_bytes
from tests.cases import ALL
from tools import cards

pytestmark = [pytest.mark.slow, pytest.mark.cuda]


@pytest.fixture(autouse=True)
def _with_the_plugin(optimized):
    if compile_only_devices("h100", 1) is None:
        pytest.skip("JAX's CUDA plugin is not installed")


SWEEP = pytest.mark.sweep
compiled = functools.cache(lambda card, name, dim: cards.kernels(card, name, dim, cards.loss()))


def assert_sound(card, kernels):
    for kernel in kernels:
        assert kernel.spilled == 0 and 0 < kernel.shared <= (CARDS[card].shared_kib - 1) * 2**10
        assert ("HGMMA" if card == "h100" else "HMMA") in kernel.listing
        assert ("UTMALDG" if CARDS[card].capability >= (9, 0) else "LDGSTS") in kernel.listing
        assert "Potential Performance Loss" not in kernel.report  # Such as wgmmas that wait for each other.


@pytest.mark.parametrize(
    "card, name, budget",
    [
        ("h100", cards.DEFAULT, 40),
        ("a100", cards.DEFAULT, 55),
        *(("h100", name, 55) for name in cards.ONE_OF_EACH_LINK[1:]),
        *(pytest.param("h100", name, 55, marks=SWEEP) for name in ALL if name not in cards.ONE_OF_EACH_LINK),
    ],
)
@pytest.mark.sweep_beyond(2)
def test_instructions_a_logit(card, name, budget):
    kernels = compiled(card, name, 64)
    assert 20 < cards.instructions_a_logit(kernels) <= budget
    assert cards.instructions_a_logit(kernels, "MUFU") >= (2 if name in ("linear", "cosine") else 4)
    assert_sound(card, kernels)


@pytest.mark.parametrize("dim", cards.DIMS)
@pytest.mark.parametrize(
    "card, name",
    [
        ("h100", cards.DEFAULT),
        ("a100", cards.DEFAULT),
        *(pytest.param(card, cards.HYPERPLANE, marks=SWEEP) for card in ("h100", "a100")),
    ],
)
@pytest.mark.sweep_beyond(3)
def test_the_loss_takes_two_launches_that_spill_nothing_and_fit(card, name, dim):
    kernels = compiled(card, name, dim)
    assert len(kernels) == 2
    assert_sound(card, kernels)


@pytest.mark.parametrize(
    "card, name, dim, program",
    [
        ("h100", cards.DEFAULT, 128, cards.top_k()),
        ("l4", cards.DEFAULT, 128, cards.loss()),
        ("b200", cards.DEFAULT, 64, cards.loss()),
        *(
            pytest.param(*case, marks=SWEEP)
            for case in [
                ("h100", "distance", 8, cards.loss(precision="bfloat16x3")),
                ("h100", "poincare", 1024, cards.loss(precision="highest")),
                ("h100", "pv", 128, cards.loss(label_smoothing=0.1)),
                ("h100", "pv", 128, cards.loss(binary=True)),
                ("h100", "pv", 768, cards.top_k(64, precision="highest")),
                ("l4", "linear", 768, cards.loss(precision="highest")),
                ("a100", "pv", 64, cards.top_k()),
                ("h100", "linear", 2048, cards.loss(softcap=30.0)),
                ("h100", cards.DEFAULT, 64, cards.loss(softcap=30.0)),
                ("a100", "linear", 2048, cards.loss(softcap=30.0)),
                ("h100", "linear", 768, cards.label_ranks(excluded=15)),
                ("a100", "pv", 64, cards.label_ranks()),
            ]
        ),
    ],
)
@pytest.mark.sweep_beyond(1)
def test_so_do_the_other_programs_and_cards(card, name, dim, program):
    kernels = cards.kernels(card, name, dim, program)
    assert kernels
    assert_sound(card, kernels)


def test_no_wgmma_reads_the_held_rows_from_registers():
    """ptxas 13.0 would overwrite them after the first tile. Only the second product has an operand there."""
    for kernel in compiled("h100", cards.DEFAULT, 64):
        operands = re.findall(r"HGMMA\S* R\d+, (R|gdesc)", kernel.listing)
        assert operands == ["gdesc"] * 4 + ["R"] * 4


@SWEEP
def test_both_launches_of_label_ranks_round_a_logit_alike():
    """Each multiplication is fused with its addition, masked or not, so copies of a class tie."""
    kernels = cards.kernels("h100", cards.DEFAULT, 64, cards.label_ranks())
    assert_sound("h100", kernels)
    picking, counting = (re.findall(r"\b(FFMA|FMUL)\b", kernel.listing) for kernel in kernels)
    assert picking == counting and set(picking) == {"FFMA"}


@pytest.mark.parametrize("program", [cards.label_ranks(excluded=2), cards.loss(softcap=30.0)])
def test_label_ranks_and_a_soft_cap_lower(program):
    with cards.on("h100"):
        assert jax.jit(program).lower(*cards.arguments("linear", 64)).as_text().count("mosaic_gpu_v2") == 2


@pytest.mark.parametrize("name", ALL)
@pytest.mark.sweep_beyond(4)
def test_every_head_lowers_with_each_loss(name):
    def loss(head, x, labels):
        options = {"implementation": "pallas", "precision": "bfloat16"}
        if ALL.index(name) % 2:
            return hypdist.binary_cross_entropy(head, x, labels, **options).sum()
        return hypdist.cross_entropy(head, x, labels, label_smoothing=0.1, **options).sum()

    with cards.on("h100"):
        shapes = cards.arguments(name, 24, clamping_factor=1.0)
        assert jax.jit(jax.grad(loss, (0, 1))).lower(*shapes).as_text().count("mosaic_gpu_v2") == 2


def test_bytes_a_logit():
    def moved(program, name=cards.DEFAULT, dim=128):
        return cards.traffic(name, dim, program)[0]

    assert 0.2 < moved(cards.loss(), dim=64) <= 2
    assert 0.2 < moved(cards.top_k()) <= 1
    assert 20 < moved(cards.loss(implementation="xla")) <= moved(cards.dense, "linear") <= 24.5


def test_a_whole_step_compiles_for_eight_cards_with_no_collective_like_the_table():
    record = planning.abstract_run(planned(Architecture(dim=64, batch_size=2048), "gpu"), 8_000_000, 1000)
    mesh = hypdist.make_mesh(1, 8, devices=compile_only_devices("h100", 8))
    compiled, _ = planning.compile_step(record, mesh, "pallas")
    assert len(re.findall('custom_call_target="mosaic_gpu', compiled.as_text())) == 2
    assert 0 < collective_bytes(compiled) < 4 * 64 * 1_000_000 / 50


@pytest.mark.parametrize("card", ["h100", "a100"])
@pytest.mark.sweep_beyond(1)
def test_plan_asks_the_cards_compiler(card, capsys):
    main(f"plan --classes 100000 --dim 16 --batch-size 64 --mesh 1x2 --device {card} --json".split())
    answer = json.loads(capsys.readouterr().out)
    assert card.upper() in answer["device"] and not answer["estimate"] and answer["temporaries_bytes"] > 0
