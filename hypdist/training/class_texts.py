"""Training with a text, such as a name or a description, for each class.

Here a "row" is a class's vector in the head. It "follows" its text if it is the sum of a learned part and the
encoder's output for that text. The head stores the sum, so the losses, checkpoints and exports know nothing
of texts. Beside it, the table `texts` has each row's text part as it was last encoded. Encoding the text
again moves the row by the difference.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike

from hypdist.data.batches import ClassTexts
from hypdist.data.class_texts import WithTexts
from hypdist.heads.base import Head
from hypdist.manifolds.vectors import norm
from hypdist.model.blueprint import Blueprint
from hypdist.model.module import Model
from hypdist.model.placing import place_at
from hypdist.sharding.layout import round_up
from hypdist.sharding.processes import BatchShare, to_devices
from hypdist.sharding.table import Embedding
from hypdist.terminal import progress

TEXTS_WORTH = 5
"""How many examples a class's text counts for in `Refresher.finish`.

For a class with n examples, it mixes the directions of the text and of the learned row with the weights
`TEXTS_WORTH` and n + 2.
"""


class TextParts(NamedTuple):
    """Some class ids, and the part of each one's row that its text gave.

    The id −1 stands for padding, or for a class without a text.
    """

    ids: Array
    parts: Array

    @classmethod
    def of(cls, chosen: ClassTexts, texts: Embedding) -> TextParts:
        ids = lax.with_sharding_constraint(jnp.where(chosen.has_text, chosen.ids, -1), P())
        return cls(ids, texts(ids))

    def moved(self, model: Model, parts: Array) -> tuple[Head, Array]:
        """A copy of the head whose rows have moved by `parts - self.parts`, and the parts to store.

        A bfloat16 table rounds the move. The parts to store then count only the move that took place, so
        that the next one makes up the rest.
        """
        head = jax.tree.map(lambda leaf: leaf, model.head)  # A new module with the same arrays.
        spec, c = model.spec.head, lax.stop_gradient(model.c())
        before = spec.vectors(head, head.classes_first(self.ids), c)
        rows = spec.rows_of_vectors(head, before + (parts - self.parts), c)
        head.put(self.ids, rows)
        if spec.table_dtype != "float32":
            bfloat16 = jnp.finfo(jnp.bfloat16)
            stored = lax.reduce_precision(spec.vectors(head, rows, c), bfloat16.nexp, bfloat16.nmant)
            parts = self.parts + stored - before
        return head, parts

    def keep(self, model: Model, texts: Embedding, head: Head, parts: Array) -> None:
        """Writes the head and the parts that `moved` returned into `model` and `texts`."""
        for name in head.class_dims:
            getattr(model.head, name).set_value(getattr(head, name)[...])
        texts.put(self.ids, {"embedding": parts})


@dataclasses.dataclass(frozen=True)
class Refresher:
    """Encodes every class's text. Unless the rows `follow` them in training, that happens only at the end."""

    blueprint: Blueprint
    source: WithTexts
    size: int
    """How many texts are encoded at a time."""
    follow: bool
    """As `RunSpec.rows_follow_texts`: whether training steps encode texts too, and move the rows to match."""
    finishes: np.ndarray | bool = True
    """For each class, whether `finish` changes it. An update leaves the earlier run's classes alone."""

    def __call__(self, state: nnx.State, pull: ArrayLike | None = None, lean: ArrayLike = 0) -> nnx.State:
        """Encodes the texts again, and moves each class's row by the change in its text's encoding.

        `pull` and `lean` are each a number, or one for each class. `pull` is for initialisation: the row
        instead goes that share of the way to its text's encoding. `lean` is for the end of training: the row
        then also turns towards its text, whose direction has that weight against 1 for the row's own.
        """
        mesh, classes = self.blueprint.mesh, self.source.classes
        ids, share = np.flatnonzero(classes.has_text), BatchShare.on(mesh)
        blocks = np.split(ids, range(self.size, len(ids), self.size))
        source = dataclasses.replace(self.source, texts=self.source.texts.for_batches(blocks))
        size = round_up(len(blocks[0]), share.devices)
        pull_or_nan = np.nan if pull is None else pull  # An array either way, so one program serves both.
        factors = [np.broadcast_to(one, len(classes)) for one in (pull_or_nan, lean)]
        with progress(len(blocks)) as report:
            for done, block in enumerate(blocks, 1):
                mine = [share.of(np.resize(one[block], size).astype(np.float32)) for one in factors]
                state = self._step(state, *to_devices(mesh, (source.chosen(block, size, share), *mine)))
                jax.block_until_ready(state)
                report(done, f"encoding the class texts: {done / len(blocks):.0%}")
        return state

    @functools.cached_property
    def _step(self) -> jax.stages.Wrapped:
        def refresh(state: nnx.State, chosen: ClassTexts, pull: Array, lean: Array) -> nnx.State:
            modules = nnx.merge(self.blueprint.graph, state)
            model, old = modules["model"], TextParts.of(chosen, modules["texts"])
            text, pull, lean = model.embedded(chosen.features), pull[:, None], lean[:, None]
            rows = model.spec.head.vectors(model.head, model.head.classes_first(old.ids), model.c())
            new = text if self.follow else jnp.zeros_like(text)
            # A row moves by new − old, so a pull sets the old part that takes it that far to its text.
            has_pull = ~jnp.isnan(pull)
            old = old._replace(parts=jnp.where(has_pull, new - pull * (new - rows), old.parts))
            rows += new - old.parts
            # Leaning turns a row towards its text, and keeps its length.
            leaning = rows / norm(rows) + lean * text / norm(text)
            new += jnp.where(lean > 0, norm(rows) * leaning / norm(leaning) - rows, 0)
            old.keep(model, modules["texts"], *old.moved(model, new))
            return nnx.state(modules)

        return jax.jit(refresh, donate_argnums=0, out_shardings=self.blueprint.shardings)

    def finish(self, state: nnx.State, counts: np.ndarray | None = None) -> nnx.State:
        """Turns each row towards its text after the last step, the more so the fewer examples its class has.

        A class with no example was only ever a negative, so its row is replaced by one from its text alone.
        `counts` stands in for the classes' own counts of examples.
        """
        classes = self.source.classes
        classes = classes if counts is None else dataclasses.replace(classes, counts=counts)
        assert classes.counts is not None
        lean = self.finishes * TEXTS_WORTH / (classes.counts + 2)
        parts = nnx.merge(self.blueprint.graph, self(state, lean=lean))
        may_change = np.broadcast_to(self.finishes, len(classes))
        ids = classes.untrained[may_change[classes.untrained]]
        if len(ids):
            place_at(parts["model"], classes, ids, self.source.texts, ids, self.blueprint.mesh)
        return jax.device_put(nnx.state(parts), self.blueprint.shardings)

    def preview(
        self, state: nnx.State, counts: np.ndarray, use: Callable[[nnx.State], nnx.State]
    ) -> nnx.State:
        """Applies `use` to the state as `finish` would leave it, and then undoes `finish`."""
        parts = nnx.merge(self.blueprint.graph, state)
        kept = jax.tree.map(jnp.copy, nnx.state((parts["model"].head, parts["texts"])))
        parts = nnx.merge(self.blueprint.graph, use(self.finish(state, counts)))
        nnx.update((parts["model"].head, parts["texts"]), kept)
        return jax.device_put(nnx.state(parts), self.blueprint.shardings)
