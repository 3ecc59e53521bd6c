"""StableHLO, through jax.export."""

from __future__ import annotations

from pathlib import Path

import jax
import jaxlib
import numpy as np
import safetensors.numpy

from hypdist.errors import require_extra
from hypdist.inference.portable.function import Function


def requirements() -> list[str]:
    """What opens the program. An older JAX may not know the version of StableHLO that this one writes."""
    return [f"jax>={jax.__version__}", f"jaxlib>={jaxlib.__version__}", "flatbuffers", "safetensors"]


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
    (folder / "requirements.txt").write_text("".join(f"{line}\n" for line in requirements()))
