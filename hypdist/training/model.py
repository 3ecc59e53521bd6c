"""The model that the trainer trains: an encoder, then a head."""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from hypdist.errors import UsageError
from hypdist.heads import lift
from hypdist.heads.euclidean import EuclideanHead
from hypdist.heads.registry import build_head
from hypdist.manifolds.parameters import LearnableCurvature
from hypdist.manifolds.vectors import MAX_RADIUS, norm
from hypdist.training.encoders import BagEncoder
from hypdist.training.record import Record


class Model(nnx.Module):
    """Build it under a mesh with Auto axes, so that an encoder needs to know nothing of sharding."""

    def __init__(self, record: Record, encoder: nnx.Module | None) -> None:
        config, rngs = record.config, nnx.Rngs(record.config.seed)
        self.input_scale, self.max_norm = config.input_scale, config.max_norm
        self.logit_scale = config.logit_scale
        self.logit_bias = -math.log(len(record.classes)) if config.loss == "binary" else None
        """Of the binary loss, so that every class starts unlikely. None for softmax."""
        self.curvature = LearnableCurvature(config.curvature) if config.learn_curvature else config.curvature
        self.head = build_head(
            config.head,
            config.dim,
            len(record.classes),
            rngs=rngs,
            curvature=self.curvature,
            clamping_factor=config.clamping_factor,
            init_scale=config.init_scale,
        )
        if config.table_dtype != "float32":  # A class's few scalars, and any point, stay as they are.
            self.head.kernel.set_value(self.head.kernel[...].astype(config.table_dtype))
        if encoder is None:
            encoder = BagEncoder(
                record.num_features, config.dim, config.feature_dropout, record.sparse_embedding, rngs=rngs
            )
        self.encoder: Any = encoder

    def c(self) -> Any:
        return self.curvature() if callable(self.curvature) else self.curvature

    def encode(self, features: Any) -> tuple[Array, Array]:
        """The head's input, and whether each row hit a cap on its distance from the origin."""
        x, _, capped = self.lifted(self.encoder(features))
        return x, capped

    def lifted(self, h: Array) -> tuple[Array, Array, Array]:
        """For the encoder's output: `encode`, with each row's distance from the origin between the two."""
        if h.shape[1:] != (self.head.dim,):
            raise UsageError(
                f"the encoder gives shape {h.shape}, not (batch, {self.head.dim}); set dim to its width"
            )
        distance = self.input_scale * norm(h.astype(jnp.float32))[:, 0]
        cap: Any = self.max_norm or jnp.inf
        if not isinstance(self.head, EuclideanHead):
            cap = jnp.minimum(cap, MAX_RADIUS / jnp.sqrt(self.c()))
        x = lift(self.head, h, c=self.c(), scale=self.input_scale, max_norm=self.max_norm)
        return x, jnp.minimum(distance, cap), distance > cap
