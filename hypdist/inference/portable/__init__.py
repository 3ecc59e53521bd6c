"""A trained model as a program for other runtimes: features in, and the best classes out."""

from __future__ import annotations

import functools
from pathlib import Path

import jax

from hypdist.choices import Runtime
from hypdist.errors import require_choice, require_positive
from hypdist.inference.portable import onnx, stablehlo
from hypdist.inference.portable.function import OUTPUTS, Function
from hypdist.inference.ranker import Ranker
from hypdist.runs import exports
from hypdist.sharding.peers import on_leader

_WRITERS = {"onnx": onnx.write, "stablehlo": stablehlo.write}


def export(ranker: Ranker, out: Path | str, to: Runtime, k: int) -> None:
    require_choice("to", to, _WRITERS)
    require_positive(top_k=k)
    on_leader(lambda: exports.require_vacant(out))
    function = Function.of(ranker, k)
    inputs = [
        f"`{name}`, {dtype} ({', '.join(map(str, shape))})"
        for name, (dtype, shape) in function.inputs.items()
    ]
    if to == "stablehlo":
        inputs.insert(0, "the arrays of `weights.safetensors`")
    usage = (
        f"`model.{to}` takes {'; '.join(inputs)}. "
        f"It gives `{'` and `'.join(OUTPUTS)}`, (batch, {function.k}) each. A class is a position in "
        "`labels.json`. hypdist's docs/serving.md says how to make the inputs from `features.json`."
    )
    if to == "stablehlo":
        usage += f" Opening it needs `{'`, `'.join(stablehlo.requirements())}`, as `requirements.txt` says."
    with jax.set_mesh(None):
        exports.write_program(out, ranker.record, usage, functools.partial(_WRITERS[to], function))
