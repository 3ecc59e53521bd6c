"""Prints the bytes in the collectives of a head's step. Its eight devices need their own process."""

from __future__ import annotations

import functools

import jax
from flax import nnx

import hypdist
from hypdist.model.kinds import HEADS, build_head
from hypdist.sharding.traffic import collective_bytes
from tools.compiled import compile_abstract, train_step
from tools.timing import print_table

COUNTS = (100_000, 10_000_000)


def traffic(name: str, classes: int) -> str:
    build = functools.partial(build_head, name, 64, classes)
    return f"{collective_bytes(compile_abstract(train_step, lambda: build(rngs=nnx.Rngs(0)), 256)):,}"


if __name__ == "__main__":
    with jax.set_mesh(hypdist.make_mesh(1, 8, devices=hypdist.testing.simulate_devices(8))):
        print_table(
            "Bytes in all collectives of loss, gradients and Adam: batch 256, dim 64, simulated 1×8 mesh",
            ["", *(f"{count:,} classes" for count in COUNTS)],
            ([name, *(traffic(name, count) for count in COUNTS)] for name in HEADS),
        )
