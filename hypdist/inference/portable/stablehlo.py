"""StableHLO, through jax.export."""

from __future__ import annotations

from pathlib import Path

import jax
import numpy as np
import safetensors.numpy

from hypdist.errors import require_extra
from hypdist.inference.portable.function import Function


def write(function: Function, folder: Path) -> None:
    require_extra("flatbuffers", "stablehlo")
    scope = jax.export.SymbolicScope()
    inputs = [
        jax.ShapeDtypeStruct(jax.export.symbolic_shape(",".join(map(str, shape)), scope=scope), dtype)
        for dtype, shape in function.inputs.values()
    ]
    weights = {name: np.asarray(array, order="C") for name, array in function.weights.items()}
    program = jax.jit(function.__call__, keep_unused=True)
    exported = jax.export.export(program, platforms=("cpu", "cuda", "tpu"))(weights, *inputs)
    (folder / "model.stablehlo").write_bytes(exported.serialize())
    safetensors.numpy.save_file(weights, folder / "weights.safetensors")
