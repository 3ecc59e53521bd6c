"""What `export` does: it writes the model, with or without an index, or a program for another runtime."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import jax

from hypdist.choices import Runtime
from hypdist.data.batches import Dataset
from hypdist.errors import UsageError
from hypdist.inference.index import building
from hypdist.inference.ranker import Ranker
from hypdist.runs import exports
from hypdist.sharding import peers


def export(
    ranker: Ranker,
    out: Path | str,
    to: Runtime | None,
    top_k: int,
    index: bool,
    queries: Iterable[Dataset] | None,
) -> None:
    """The arguments are those of `Classifier.export`."""
    if index and to is not None:
        raise UsageError(
            f"a program for {to} scores every class, and cannot have an index; choose one of them"
        )
    if queries is not None and not index:
        raise UsageError("queries have no effect without an index; ask for one, or leave them out")
    with peers.fail_together():
        if to is not None:
            from hypdist.inference import portable

            return portable.export(ranker, out, to, top_k)
        peers.on_leader(lambda: exports.require_vacant(out))  # Before the index, which may take minutes.
        built = building.build(ranker, queries) if index else None
        with jax.set_mesh(ranker.mesh):
            exports.write(out, ranker.record, ranker.model, built)
