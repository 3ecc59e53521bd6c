"""The model that the trainer trains: an encoder, then a head."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from hypdist.data.features import Encoded, EncoderInput
from hypdist.encoders.featurizer import Featurizer
from hypdist.errors import UsageError
from hypdist.heads import lift
from hypdist.heads.euclidean import EuclideanHead
from hypdist.manifolds.vectors import MAX_RADIUS, norm
from hypdist.model.class_terms import ClassTerms
from hypdist.model.spec import ModelSpec


class Lifted(NamedTuple):
    x: Array
    """The head's input."""
    radius: Array
    """Each row's distance from the origin."""
    capped: Array
    """Whether the row hit a cap on that distance."""


def exact_products() -> AbstractContextManager[None]:
    """Keeps products of float32 in float32. By default a GPU rounds to TF32, and a TPU to bfloat16."""
    return jax.default_matmul_precision("highest")


class Model(nnx.Module):
    """An encoder, a head and their curvature; and for a bag of sparse features, any `class_terms`.

    An encoder is a `body`, which may be followed by more layers, such as a projection. Each method below
    gives the output of one stage:

        stage                               in training     outside training
        the body                            `encoded`       `inferred`
        the whole encoder, (batch, dim)     `activations`   `embedded`

    `lifted` then turns the whole encoder's output into the head's input.

    Build it under a mesh with Auto axes, so that an encoder needs to know nothing of sharding.
    """

    def __init__(
        self, spec: ModelSpec, classes: int, featurizer: Featurizer | None, seed: int, own: nnx.Module | None
    ) -> None:
        """`own` is the user's own encoder. If it is None, the spec builds one."""
        self.spec, rngs = spec, nnx.Rngs(seed)
        self.curvature = spec.head.new_curvature()
        self.head = spec.head.build(classes, self.curvature, rngs)
        self.encoder = spec.encoder.build(spec.site(featurizer), rngs) if own is None else own
        shape = spec.encoder.class_terms_shape(featurizer)
        self.class_terms = ClassTerms(classes, *shape) if shape else None

    def c(self) -> ArrayLike:
        """The current value of c, whether it is fixed or learned. The curvature is −c."""
        return self.curvature() if callable(self.curvature) else self.curvature

    @property
    def body(self) -> nnx.Module:
        """The part of the encoder that can be frozen or have its own learning rate. It may be all of it."""
        return self.spec.encoder.body(self.encoder)

    def encoded(self, features: EncoderInput, parts: int = 1) -> Array:
        """The body's output. With `parts` above 1, the batch runs in that many pieces to save memory."""
        if isinstance(features, Encoded):  # A frozen body's output, computed earlier.
            return jnp.asarray(features.output)
        with exact_products():
            return self.spec.encoder.encode(self.body, features, parts)

    def activations(self, features: EncoderInput, parts: int = 1) -> Array:
        """The whole encoder's output, (batch, dim)."""
        with exact_products():
            return self.spec.encoder.finish(self.encoder, self.encoded(features, parts))

    def inferred(self, features: EncoderInput) -> Array:
        """Like `encoded`, for when no gradient is needed. Some encoders then have a faster path."""
        if isinstance(features, Encoded):
            return self.encoded(features)
        with exact_products():
            return self.spec.encoder.infer(self.body, features)

    def embedded(self, features: EncoderInput) -> Array:
        """`activations` as they are outside training, whatever mode this model is in."""
        model = nnx.merge(*nnx.split(self), copy=True)
        model.eval()
        with exact_products():
            return model.spec.encoder.finish(model.encoder, model.inferred(features))

    def lifted(self, h: Array) -> Lifted:
        """Turns the activations `h` into the head's input, and reports how far from the origin they land."""
        if h.shape[1:] != (self.head.dim,):
            raise UsageError(
                f"the encoder gives shape {h.shape}, not (batch, {self.head.dim}); set dim to its width"
            )
        scale, max_norm = self.spec.head.input_scale, self.spec.head.max_norm
        distance = scale * norm(h.astype(jnp.float32))[:, 0]
        # The cap here is only for the report. Besides `max_norm`, hyperbolic heads have float32's limit.
        cap: ArrayLike = max_norm or jnp.inf
        if not isinstance(self.head, EuclideanHead):
            cap = jnp.minimum(cap, MAX_RADIUS / jnp.sqrt(self.c()))
        x = lift(self.head, h, c=self.c(), scale=scale, max_norm=max_norm)
        return Lifted(x, jnp.minimum(distance, cap), distance > cap)
