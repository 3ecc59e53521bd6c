"""Compiles the loss for GPUs that are not there, and prints what their compiler says, as Markdown.

    JAX_PLATFORMS=cpu python -m tools.cards

It needs JAX's CUDA plugin, and nvidia-cuda-nvdisasm, but no card and no driver. Nothing here runs, so
nothing is a timing.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import multiprocessing
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

import hypdist
from hypdist.choices import CardName
from hypdist.losses.ranking import normalized_top_k
from hypdist.model.kinds import build_head
from hypdist.sharding.cards import CARDS, compile_only_devices
from hypdist.sharding.mesh import with_auto_axes
from tools import machine_code
from tools.compiled import temporary_bytes
from tools.contenders import Problem
from tools.memory_traffic import bytes_moved
from tools.timing import print_table

BATCH, CLASSES = 4096, 1_000_000
DEFAULT, HYPERPLANE = "hyperboloid-busemann", "hyperboloid"
DIMS = (64, 128, 768, 2048)
ONE_OF_EACH_LINK = (DEFAULT, HYPERPLANE, "distance", "linear")
K = 10
_KERNEL = {"precision": "bfloat16", "implementation": "pallas"}

Program = Callable[[Any, Any, Any], Any]
"""Of a head, its input and labels."""


class Kernel(NamedTuple):
    registers: int
    spilled: int
    """Bytes."""
    shared: int
    """Bytes."""
    report: str
    """All that ptxas said."""
    listing: str
    """Its machine code."""


@contextlib.contextmanager
def on(card: CardName) -> Iterator[None]:
    devices = compile_only_devices(card, 1)
    assert devices is not None
    # Mosaic takes its architecture from the default device.
    with (
        jax.default_device(devices[0]),
        jax.set_mesh(with_auto_axes(hypdist.make_mesh(1, 1, devices=devices))),
    ):
        yield


def arguments(name: str, dim: int, **options: Any) -> tuple[Any, Any, Any]:
    """The shapes of a head, its input and labels."""
    head = jax.eval_shape(lambda: build_head(name, dim, CLASSES, rngs=nnx.Rngs(0), **options))
    x = jax.ShapeDtypeStruct((BATCH, head.in_dim), jnp.float32)
    return head, x, jax.ShapeDtypeStruct((BATCH,), jnp.int32)


def loss(**options: Any) -> Program:
    """With its gradients. The options are those of `cross_entropy`, or with `binary` of its sibling."""
    return functools.partial(_loss, _KERNEL | options)


def _loss(options: dict[str, Any], head: Any, x: Any, labels: Any) -> Any:
    options = dict(options)
    function: Any = hypdist.binary_cross_entropy if options.pop("binary", False) else hypdist.cross_entropy
    return jax.value_and_grad(lambda head, x: function(head, x, labels, **options).mean(), (0, 1))(head, x)


def top_k(k: int = K, **options: Any) -> Program:
    """With the log-sum-exp, as `predict` runs it."""
    return functools.partial(_top_k, k, _KERNEL | options)


def _top_k(k: int, options: dict[str, Any], head: Any, x: Any, _: Any) -> Any:
    return normalized_top_k(head, x, k, None, None, **options)


def label_ranks(excluded: int = 0) -> Program:
    """Each row leaves out the `excluded` classes after its label."""
    return functools.partial(_label_ranks, excluded)


def _label_ranks(excluded: int, head: Any, x: Any, labels: Any) -> Any:
    options: dict[str, Any] = dict(_KERNEL)
    if excluded:
        options["exclude"] = labels[:, None] + jnp.arange(1, excluded + 1)
    return hypdist.label_ranks(head, x, labels, **options)


def dense(head: Any, x: Any, labels: Any) -> Any:
    """The benchmark's dense head, with the weights of the head "linear"."""
    return Problem(BATCH, CLASSES, head.dim, "bfloat16").dense_loss()(head.table(), x, labels)


def kernels(card: CardName, name: str, dim: int, program: Program, **head_options: Any) -> list[Kernel]:
    """In a new process, as Mosaic keeps to the first card that it meets, and reports a kernel once."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_kernels, card, name, dim, program, head_options).result()


def _kernels(
    card: CardName, name: str, dim: int, program: Program, head_options: dict[str, Any]
) -> list[Kernel]:
    importlib.import_module("jax.experimental.mosaic.gpu")  # It sets a variable that is changed below.
    jax.config.update("jax_enable_compilation_cache", False)
    jax.config.update("jax_disable_most_optimizations", False)
    with tempfile.TemporaryDirectory() as folder, on(card):
        os.environ.update({f"MOSAIC_GPU_DUMP_{kind}": "1" for kind in ("PTXAS", "SASS")})
        os.environ.update(MOSAIC_GPU_DUMP_TO=folder, MOSAIC_GPU_CUDA_ROOT=str(_toolkit()))
        jax.jit(program).lower(*arguments(name, dim, **head_options)).compile()
        dumped = (sorted(Path(folder).glob(f"*.{kind}")) for kind in ("ptxas", "resources.txt", "sass_ctrl"))
        return [_kernel(*paths) for paths in zip(*dumped, strict=True)]


def _toolkit() -> Path:
    """The folder in which Mosaic finds bin/nvdisasm."""
    package = importlib.metadata.distribution("nvidia-cuda-nvdisasm")
    (program,) = (file for file in package.files or () if file.name == "nvdisasm")
    return Path(program.locate()).parents[1]


def _kernel(report: Path, resources: Path, listing: Path) -> Kernel:
    said = report.read_text()
    registers, spilled = (
        re.findall(rf"(\d+) {what}", said)[-1] for what in ("registers", "bytes spill stores")
    )
    shared = re.findall(r"smem_scratch_bytes=(\d+)", resources.read_text())[0]
    return Kernel(int(registers), int(spilled), int(shared), said, listing.read_text())


def instructions_a_logit(launches: list[Kernel], only: str | None = None) -> float:
    """Over all launches, of a narrow loss. A warpgroup's 128 threads share each tile of 64 × 64."""
    names = [name for kernel in launches for name in machine_code.tile_instructions(kernel.listing)]
    return (names.count(only) if only else len(names)) * 128 / 64**2


def traffic(name: str, dim: int, program: Program) -> tuple[float, float]:
    """The bytes a logit through an H100's memory, and the temporaries in MiB."""
    with on("h100"):
        compiled: Any = jax.jit(program).lower(*arguments(name, dim)).compile()
    return bytes_moved(compiled.as_text()) / (BATCH * CLASSES), temporary_bytes(compiled) / 2**20


def main() -> None:
    if compile_only_devices("h100", 1) is None:
        sys.exit("this needs JAX's CUDA plugin: hypdist's extra cuda12 or cuda13")
    title = f"Batch {BATCH:,}, {CLASSES:,} classes, bfloat16 products"
    compiled = functools.cache(lambda card, name, dim: kernels(card, name, dim, loss()))

    def counts(card: CardName, name: str) -> str:
        launches = compiled(card, name, 64)
        return f"{instructions_a_logit(launches):.1f} ({instructions_a_logit(launches, 'MUFU'):.1f})"

    def most(card: CardName, name: str, dim: int) -> str:
        registers, spilled, shared, *_ = map(max, zip(*compiled(card, name, dim), strict=True))
        return f"{registers}, {spilled}, {shared / 1024:.0f}"

    rows = ([name, *(counts(card, name) for card in CARDS)] for name in ONE_OF_EACH_LINK)
    print_table(f"{title}. Instructions a logit at dim 64 (special functions)", ["", *CARDS], rows)

    rows = ([card, *(most(card, DEFAULT, dim) for dim in DIMS)] for card in CARDS)
    header = ["", *(f"dim {dim}" for dim in DIMS)]
    print_table(f"{title}. The most of any launch: registers, bytes spilled, KiB shared", header, rows)

    def moved(dim: int) -> dict[str, tuple[float, float]]:
        return {
            "dense": traffic("linear", dim, dense),
            "loss, XLA": traffic(DEFAULT, dim, loss(implementation="xla")),
            "loss, kernel": traffic(DEFAULT, dim, loss()),
            "top_k, XLA": traffic(DEFAULT, dim, top_k(implementation="xla")),
            "top_k, kernel": traffic(DEFAULT, dim, top_k()),
        }

    columns = [moved(dim) for dim in DIMS[:3]]
    rows = ([name, *("{:.1f} ({:,.0f})".format(*column[name]) for column in columns)] for name in columns[0])
    print_table(f"{title}. Bytes a logit on an H100 (temporaries, MiB)", header[:4], rows)


if __name__ == "__main__":
    main()
