"""The model that the trainer trains: an encoder, then a head."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import PartitionSpec as P

from hypdist.data.features import Bag
from hypdist.errors import UsageError
from hypdist.heads import lift
from hypdist.heads.euclidean import EuclideanHead
from hypdist.heads.registry import build_head
from hypdist.manifolds.parameters import LearnableCurvature
from hypdist.manifolds.vectors import MAX_RADIUS, norm
from hypdist.training.config import Settings


class BagEncoder(nnx.Module):
    """The weighted sum of a text's feature embeddings."""

    def __init__(self, num_features: int, dim: int, dropout: float, *, rngs: nnx.Rngs) -> None:
        self.embedding = nnx.Param(0.1 * jax.random.normal(rngs.params(), (num_features, dim)))
        self.dropout = nnx.Dropout(dropout, rngs=rngs)

    def __call__(self, bag: Bag) -> Array:
        weights = self.dropout(bag.weights)
        return jnp.einsum(
            "bw,bwd->bd", weights / norm(weights), self.embedding[...][bag.ids], precision="highest"
        )


class Model(nnx.Module):
    """Build it under a mesh with Auto axes, so that an encoder needs to know nothing of sharding."""

    def __init__(
        self, settings: Settings, num_classes: int, num_features: int, encoder: nnx.Module | None
    ) -> None:
        rngs = nnx.Rngs(settings.seed)
        self.input_scale, self.max_norm, self.logit_scale = (
            settings.input_scale,
            settings.max_norm,
            settings.logit_scale,
        )
        self.curvature = (
            LearnableCurvature(settings.curvature) if settings.learn_curvature else settings.curvature
        )
        self.head = build_head(
            settings.head,
            settings.dim,
            num_classes,
            rngs=rngs,
            curvature=self.curvature,
            clamping_factor=settings.clamping_factor,
        )
        if encoder is None:
            encoder = BagEncoder(num_features, settings.dim, settings.feature_dropout, rngs=rngs)
        # Copied, because the step donates its arrays and the caller's module must keep its own.
        graph, state = nnx.split(encoder)
        self.encoder: Any = nnx.merge(graph, jax.tree.map(jnp.copy, jax.device_put(state, P())))

    def c(self) -> Any:
        return self.curvature() if callable(self.curvature) else self.curvature

    def encode(self, features: Any) -> tuple[Array, Array]:
        """The head's input, and whether each row hit a cap on its distance from the origin."""
        h = self.encoder(features)
        if h.shape[1:] != (self.head.dim,):
            raise UsageError(
                f"the encoder gives shape {h.shape}, not (batch, {self.head.dim}); set dim to its width"
            )
        distance = self.input_scale * norm(h.astype(jnp.float32))[:, 0]
        capped = distance > (self.max_norm or jnp.inf)
        if not isinstance(self.head, EuclideanHead):
            capped |= distance * jnp.sqrt(self.c()) > MAX_RADIUS
        return lift(self.head, h, c=self.c(), scale=self.input_scale, max_norm=self.max_norm), capped
