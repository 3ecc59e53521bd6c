"""A pretrained transformer, with a projection to the head's dim."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from flax import nnx
from jax import Array

from hypdist.data.features import Outputs, unit_rows
from hypdist.encoders.images.pictures import Pictures, Pixels
from hypdist.encoders.pretrained.tokens import Tokenizer, Tokens
from hypdist.encoders.pretrained.transformer import TextShape, Transformer
from hypdist.encoders.pretrained.vision import VisionShape, VisionTransformer
from hypdist.manifolds.vectors import norm
from hypdist.sharding import weights
from hypdist.sharding.gathering import from_host, on_host

_FITTED_ROWS = 2**15
"""The outputs are stored in a random order, so the first ones are a fair sample."""


class PretrainedEncoder(nnx.Module):
    """Its output has length 1."""

    def __init__(self, model: Tokenizer | Pictures, dim: int, rngs: nnx.Rngs) -> None:
        network = model.network
        assert network is not None
        self.body = (
            VisionTransformer(VisionShape(**network), model.size, rngs)
            if isinstance(model, Pictures)
            else Transformer(TextShape(**network), rngs)
        )
        self.projection = nnx.Linear(network["width"], dim, rngs=rngs)
        weights.annotate(self)

    def __call__(self, features: Tokens | Pixels) -> Array:
        return self.projected(self.body(features))  # type: ignore[arg-type]

    def projected(self, pooled: Array) -> Array:
        h = weights.gathered(self.projection)(pooled / norm(pooled))
        return h / norm(h)


def fit_projection(
    encoder: PretrainedEncoder, outputs: Outputs, fresh: bool
) -> Callable[[np.ndarray], np.ndarray]:
    """Sets a `fresh` encoder's projection. Gives the function from rows' numbers to their projected outputs.

    The projection takes off the mean, which is most of some models' outputs, and keeps the principal axes.
    """
    kernel, bias = encoder.projection.kernel, encoder.projection.bias
    assert bias is not None
    if fresh:
        sample = unit_rows(outputs.values[:_FITTED_ROWS].astype(np.float64))
        # Shrunk a little, so that the outputs are not left at zero if all the rows are alike.
        mean = sample.mean(axis=0) * len(sample) / (len(sample) + 1)
        axes = _principal_axes(sample - mean, kernel.shape[1])
        for parameter, value in (kernel, axes), (bias, -mean @ axes):
            parameter.set_value(from_host(value.astype(np.float32), parameter[...].sharding))
    matrix, shift = on_host(kernel[...]), on_host(bias[...])
    return lambda rows: unit_rows(outputs.values[outputs.places[rows]]) @ matrix + shift


def _principal_axes(centred: np.ndarray, dim: int) -> np.ndarray:
    """(width, dim), scaled so that the projected rows have a length of about 1."""
    width = centred.shape[1]
    axes = np.eye(width, dim)
    if dim < width:
        axes = np.linalg.svd(centred.T @ centred, hermitian=True)[0][:, :dim]
        axes *= np.sign(axes[np.abs(axes).argmax(axis=0), np.arange(dim)])  # The same on any machine.
    return axes / max(np.sqrt(np.mean(np.sum((centred @ axes) ** 2, axis=1))), 1e-6)
