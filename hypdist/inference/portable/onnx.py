"""ONNX, through jax2onnx."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import jax
import numpy as np

from hypdist.errors import require_extra
from hypdist.inference.portable.function import OUTPUTS, Function

MOST_INSIDE = 2**31 - 2**26
"""Bytes of weights that a protocol buffer can hold, beside the graph."""

_OPSET, _ALIGNMENT = 21, 2**16


def write(function: Function, folder: Path) -> None:
    """Writes model.onnx, and model.onnx.data if the weights do not fit inside it.

    The weights are traced as further inputs, which are then replaced by initializers of the same names.
    """
    converter, onnx = require_extra("jax2onnx", "onnx"), require_extra("onnx", "onnx")
    weights, count = function.weights, len(function.inputs)

    def flat(*arrays: jax.Array) -> tuple[jax.Array, jax.Array]:
        return function(dict(zip(weights, arrays[count:], strict=True)), *arrays[:count])

    given: list[Any] = [*function.inputs.values(), *weights.values()]
    model = converter.to_onnx(
        flat,
        [jax.ShapeDtypeStruct(one.shape, one.dtype) for one in given],
        model_name="hypdist",
        opset=_OPSET,
        input_names=[*function.inputs, *weights],
        output_names=OUTPUTS,
    )
    del model.graph.input[count:]
    outside = sum(array.nbytes for array in weights.values()) > MOST_INSIDE
    with (data := folder / "model.onnx.data").open("wb") as file:
        for name, array in weights.items():
            if not outside or array.nbytes < _ALIGNMENT:
                model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
                continue
            kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            tensor = model.graph.initializer.add(
                name=name, dims=array.shape, data_type=kind, data_location=onnx.TensorProto.EXTERNAL
            )
            padding = -file.tell() % _ALIGNMENT  # Each array starts at a multiple of the alignment.
            offset = file.seek(file.tell() + padding)
            for key, value in {"location": data.name, "offset": offset, "length": array.nbytes}.items():
                tensor.external_data.add(key=key, value=str(value))
            array.tofile(file)
    if not data.stat().st_size:
        data.unlink()
    onnx.save(model, folder / "model.onnx")
