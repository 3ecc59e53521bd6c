"""The jitted ranking of one batch, and the parts of its arguments that are computed once for all batches."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike

from hypdist.data.features import EncoderInput, Features
from hypdist.heads.prepared import PreparedHead, all_planes
from hypdist.inference.rescoring import Rescorer
from hypdist.kernels.tile import Planes
from hypdist.losses.ranking import normalized_top_k
from hypdist.model.module import Model

_MOST_PREPARED = 2**27
"""The largest head (classes × dim, on each device) whose `Planes` are kept. They double its memory."""


@dataclasses.dataclass(frozen=True)
class Structure:
    """A model without its arrays, as a static argument of `jax.jit`.

    Its hash is cached, as walking the graph for each call would take as long as a small query.
    """

    graph: nnx.GraphDef
    tree: Any

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.graph, self.tree))

    def __hash__(self) -> int:
        return self._hash

    def model(self, arrays: list[Array]) -> Model:
        return nnx.merge(self.graph, jax.tree.unflatten(self.tree, arrays))


class Snapshot:
    """A model in eval mode, split into its `structure` and its `arrays`, with what is precomputed from them.

    It serves until the model's weights are replaced; see `is_current`.
    """

    def __init__(self, model: Model) -> None:
        model.eval()
        graph, state = nnx.split(model)
        self.arrays, tree = jax.tree.flatten(state)
        self.structure, self._model = Structure(graph, tree), model
        self._variables = [node for _, node in nnx.iter_graph(model) if isinstance(node, nnx.Variable)]
        self._held = self._now()

    def _now(self) -> list[object]:
        return [self._model.encoder, self._model.head, *(one.get_raw_value() for one in self._variables)]

    @property
    def is_current(self) -> bool:
        """Whether the model still has the same modules and arrays. The user may replace them at any time."""
        return all(map(operator.is_, self._held, self._now()))

    @functools.cached_property
    def planes(self) -> Planes | None:
        """Each class's terms in the logit's formula, precomputed. None if they would be too large."""
        head = self._model.head
        small = head.padded_classes * head.dim <= _MOST_PREPARED * head.layout().class_shards
        return _planes(self.structure, self.arrays) if small else None

    @functools.cached_property
    def on_host(self) -> Callable[[Features], Features]:
        """The part of the encoder that runs on the host, such as summing a bag's embeddings."""
        return self._model.spec.encoder.on_host(self._model.encoder)

    @functools.cached_property
    def rescorer(self) -> Rescorer | None:
        """For the model's class terms, if it has any."""
        if (table := self._model.class_terms) is None:
            return None
        factors = np.asarray(table.factors[...])
        if jax.process_count() > 1:  # No host has the whole table.
            return Rescorer(table.read, factors, table.num_features)
        return Rescorer.of_arrays([*map(np.asarray, table.table().values())], factors, table.num_features)


@functools.partial(jax.jit, static_argnums=0)
def _planes(structure: Structure, arrays: list[Array]) -> Planes:
    model = structure.model(arrays)
    return jax.lax.with_sharding_constraint(
        all_planes(model.head, model.c()), model.head.layout().class_spec(0)
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def rank_batch(
    structure: Structure,
    k: int,
    sharpness: ArrayLike,
    arrays: list[Array],
    planes: Planes | None,
    features: EncoderInput,
    excluded: Array | None,
) -> tuple[Array, Array, Array]:
    """The first three fields of `Ranked`."""
    model = structure.model(arrays)
    head = model.head if planes is None else PreparedHead(model.head, planes)
    x = model.lifted(model.embedded(features)).x
    found = normalized_top_k(head, x, k, model.c(), excluded, sharpness * model.spec.loss.logit_scale)
    return jax.lax.with_sharding_constraint(found, P())
