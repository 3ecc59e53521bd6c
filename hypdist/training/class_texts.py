"""Class rows that follow their texts.

The head always holds whole rows, so the losses, checkpoints and exports know nothing of texts. Beside it, the
table `texts` has the part of each row that its text gave when it was last encoded. Encoding the text again
moves the row by the difference.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from hypdist.data.batches import Chosen
from hypdist.data.class_texts import WithTexts
from hypdist.heads.base import Head
from hypdist.model.blueprint import Blueprint
from hypdist.model.module import Model
from hypdist.model.placing import place_by_text
from hypdist.sharding.layout import round_up
from hypdist.sharding.processes import Share, to_devices
from hypdist.sharding.table import Embedding
from hypdist.terminal import progress


class Named(NamedTuple):
    """Some classes with texts, and the part of their rows that those gave. −1 is no class."""

    ids: Array
    parts: Array

    @classmethod
    def of(cls, chosen: Chosen, texts: Embedding) -> Named:
        ids = lax.with_sharding_constraint(jnp.where(chosen.has_text, chosen.ids, -1), P())
        return cls(ids, texts(ids))

    def moved(self, model: Model, parts: Array) -> tuple[Head, Array]:
        """A copy of the head with these new parts, and the parts as it holds them.

        What a narrow table loses of the move is so made good the next time.
        """
        head, spec = jax.tree.map(lambda leaf: leaf, model.head), model.spec.head
        before = spec.vectors(head, head.classes_first(self.ids), c := lax.stop_gradient(model.c()))
        rows = spec.of_vectors(head, before + (parts - self.parts), c)
        head.put(self.ids, rows)
        if spec.table_dtype != "float32":
            parts = self.parts + lax.reduce_precision(spec.vectors(head, rows, c), 8, 7) - before
        return head, parts

    def keep(self, model: Model, texts: Embedding, head: Head, parts: Array) -> None:
        """What `moved` gave."""
        for name in head.class_dims:
            getattr(model.head, name).set_value(getattr(head, name)[...])
        texts.put(self.ids, {"embedding": parts})


@dataclasses.dataclass(frozen=True)
class Refresher:
    """Encodes every class's text."""

    blueprint: Blueprint
    source: WithTexts
    size: int

    def __call__(self, state: nnx.State, pull: np.ndarray | None = None) -> nnx.State:
        """At the start, each row goes its share `pull` of the way to its text, and the rest is its own."""
        mesh, ids = self.blueprint.mesh, np.flatnonzero(self.source.classes.has_text)
        share, blocks = Share.on(mesh), np.split(ids, range(self.size, len(ids), self.size))
        source = dataclasses.replace(self.source, texts=self.source.texts.for_batches(blocks))
        size = round_up(len(blocks[0]), share.devices)
        with progress(len(blocks)) as report:
            for done, block in enumerate(blocks, 1):
                shares = None if pull is None else share.of(np.resize(pull[block], size).astype(np.float32))
                state = self._step(state, *to_devices(mesh, (source.chosen(block, size, share), shares)))
                jax.block_until_ready(state)
                report(done, f"encoding the class texts: {done / len(blocks):.0%}")
        return state

    @functools.cached_property
    def _step(self) -> jax.stages.Wrapped:
        def refresh(state: nnx.State, chosen: Chosen, pull: Array | None) -> nnx.State:
            parts = nnx.merge(self.blueprint.graph, state)
            model, named = parts["model"], Named.of(chosen, parts["texts"])
            new = model.embedded(chosen.features)
            if pull is not None:
                rows = model.spec.head.vectors(model.head, model.head.classes_first(named.ids), model.c())
                named = named._replace(parts=new - pull[:, None] * (new - rows))
            named.keep(model, parts["texts"], *named.moved(model, new))
            return nnx.state(parts)

        return jax.jit(refresh, donate_argnums=0, out_shardings=self.blueprint.shardings)

    def finish(self, state: nnx.State) -> nnx.State:
        """A class with no training row was only ever a rival, so it loses what it has learned of its own."""
        parts, classes = nnx.merge(self.blueprint.graph, self(state)), self.source.classes
        if len(ids := classes.untrained):
            place_by_text(parts["model"], classes, ids, self.source.texts, ids, self.blueprint.mesh)
        return jax.device_put(nnx.state(parts), self.blueprint.shardings)
