"""Compiles the loss for GPUs that are not there, and prints what their compiler says, as Markdown.

    JAX_PLATFORMS=cpu python -m tools.cards

It needs JAX's CUDA plugin and ptxas, but no card and no driver. Nothing here runs, so nothing is a timing.
"""

from __future__ import annotations

import contextlib
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
from flax import nnx

import hypdist
from hypdist.choices import CardName, Precision
from hypdist.model.kinds import build_head
from hypdist.sharding.cards import CARDS, absent_devices
from hypdist.sharding.mesh import with_auto_axes
from tools.compiled import loss_and_gradients, temporary_bytes
from tools.contenders import Problem
from tools.memory_traffic import bytes_moved
from tools.timing import print_table

BATCH, CLASSES = 4096, 1_000_000
DEFAULT, HYPERPLANE = "hyperboloid-busemann", "hyperboloid"
DIMS = (64, 128, 384, 768)


class Kernel(NamedTuple):
    registers: int
    spilled: int
    """Bytes."""
    shared: int | None
    """Bytes, for a Mosaic kernel."""
    ptx: str


@contextlib.contextmanager
def on(card: CardName) -> Iterator[None]:
    with jax.set_mesh(with_auto_axes(hypdist.make_mesh(1, 1, devices=absent_devices(card, 1)))):
        yield


def arguments(name: str, dim: int, **options: Any) -> tuple[Any, Any, Any]:
    """The shapes of a head, its input and labels."""
    head = jax.eval_shape(lambda: build_head(name, dim, CLASSES, rngs=nnx.Rngs(0), **options))
    x = jax.ShapeDtypeStruct((BATCH, head.in_dim), jnp.float32)
    return head, x, jax.ShapeDtypeStruct((BATCH,), jnp.int32)


def lowered(name: str, dim: int, precision: Precision, implementation: str = "pallas") -> Any:
    """The loss and its gradients. The implementation "dense" is the benchmark's dense head."""
    head, x, labels = arguments(name, dim)
    if implementation == "dense":
        table = jax.eval_shape(lambda head: head.table(), head)
        return jax.jit(Problem(BATCH, CLASSES, dim, precision).dense_loss()).lower(table, x, labels)
    return jax.jit(loss_and_gradients(precision=precision, implementation=implementation)).lower(
        head, x, labels
    )


def _kernel(report: str, shared: int | None, ptx: str) -> Kernel:
    registers, spilled = (
        re.findall(rf"(\d+) {what}", report)[-1] for what in ("registers", "bytes spill stores")
    )
    return Kernel(int(registers), int(spilled), shared, ptx)


def hopper_kernels(name: str, dim: int, precision: Precision) -> list[Kernel]:
    """A process compiles each kernel once, so call this before anything else that has the same."""
    with tempfile.TemporaryDirectory() as folder, on("h100"):
        dumps = {"MOSAIC_GPU_DUMP_PTXAS": "1", "MOSAIC_GPU_DUMP_PTX": "1", "MOSAIC_GPU_DUMP_TO": folder}
        with mock.patch.dict(os.environ, dumps):
            lowered(name, dim, precision).compile()
        dumped = (
            [path.read_text() for path in sorted(Path(folder).glob(f"*.{kind}"))]
            for kind in ("ptxas", "resources.txt", "ptx")
        )
        return [
            _kernel(report, int(re.findall(r"smem_scratch_bytes=(\d+)", resources)[0]), ptx)
            for report, resources, ptx in zip(*dumped, strict=True)
        ]


def triton_kernels(name: str, dim: int, precision: Precision) -> list[Kernel]:
    """On an A100."""
    ptxas = Path(*importlib.import_module("nvidia.cuda_nvcc").__path__) / "bin/ptxas"
    with tempfile.TemporaryDirectory() as folder, on("a100"):
        lowered(name, dim, precision).compile({"xla_dump_to": folder, "xla_dump_emitter_re": "ptx"})
        kernels = []
        for path in sorted(Path(folder).glob("*.ptx")):
            if "mma.sync" in (ptx := path.read_text()):  # XLA's own kernels here multiply no matrices.
                command: list[str | Path] = [
                    ptxas,
                    "-v",
                    "-arch=sm_80",
                    path,
                    "-o",
                    path.with_suffix(".cubin"),
                ]
                report = subprocess.run(command, check=True, capture_output=True, text=True).stderr
                kernels.append(_kernel(report, None, ptx))
        return kernels


def traffic(name: str, dim: int, implementation: str) -> tuple[float, float]:
    """The bytes a logit through an H100's memory, and the temporaries in MiB, with bfloat16 products."""
    with on("h100"):
        compiled = lowered(name, dim, "bfloat16", implementation).compile()
    return bytes_moved(compiled.as_text()) / (BATCH * CLASSES), temporary_bytes(compiled) / 2**20


def main() -> None:
    if absent_devices("h100", 1) is None:
        sys.exit("this needs JAX's CUDA plugin: hypdist's extra cuda12 or cuda13")
    title = f"Compiled for an {CARDS['h100'].kind}: batch {BATCH:,}, {CLASSES:,} classes"

    def most(name: str, dim: int, precision: Precision) -> str:
        registers, spilled, shared, _ = map(max, zip(*hopper_kernels(name, dim, precision), strict=True))
        return f"{registers}, {spilled}, {shared / 1024:.0f}"

    precisions: tuple[Precision, ...] = ("bfloat16", "bfloat16x3", "highest")
    rows = (
        [f"{name}, {precision}", *(most(name, dim, precision) for dim in DIMS)]
        for name in (DEFAULT, HYPERPLANE)
        for precision in precisions
    )
    header = ["", *(f"dim {dim}" for dim in DIMS)]
    print_table(f"{title}. The most of any launch: registers, bytes spilled, KiB shared", header, rows)

    paths = {"dense": ("linear", "dense"), "XLA": (DEFAULT, "xla"), "kernel": (DEFAULT, "pallas")}
    rows = (
        [f"{label}, dim {dim}", *(f"{count:,.1f}" for count in traffic(name, dim, implementation))]
        for dim in (64, 128, 768)
        for label, (name, implementation) in paths.items()
    )
    print_table(f"{title}, bfloat16 products", ["", "bytes a logit, counted", "temporaries, MiB"], rows)


if __name__ == "__main__":
    main()
