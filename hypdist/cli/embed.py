"""`hypdist embed`."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Annotated

import tyro

from hypdist.choices import Json
from hypdist.cli.arguments import Answering, Flag
from hypdist.errors import UsageError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Embed(Answering):
    """Write each row's point on the head's manifold, as a row of a NumPy array."""

    out: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="OUT")]
    """A new .npy file. The rows' ids, if they have any, go beside it in a .ids.json."""
    tangent: Flag = False
    """Write the tangent vector at the origin that leads to the point, instead."""

    def run(self) -> None:
        import numpy as np

        from hypdist.inference.embedding import embedded
        from hypdist.sharding.peers import on_leader

        ids_file = self.out.with_name(f"{self.out.stem}.ids.json")

        def require_new_files() -> None:
            if (
                self.out.suffix != ".npy"
                or self.out.exists()
                or ids_file.exists()
                or not self.out.parent.is_dir()
            ):
                raise UsageError(
                    f"{self.out} must be a new .npy file in a folder that exists, with no {ids_file.name}"
                )

        on_leader(require_new_files)
        ranker = self.load()
        parts: list[np.ndarray] = []
        ids: list[Json] = []
        width = ranker.model.head.dim if self.tangent else ranker.model.head.in_dim
        for rows, dataset in self.inputs(ranker).parts_of(self.file, labelled=False):
            points = np.full((len(rows), width), np.nan, np.float32)  # Blank rows stay NaN.
            if dataset is not None:
                is_filled = [row.content is not None for row in rows]
                points[is_filled] = np.concatenate([*embedded(ranker, dataset, self.tangent)])
            parts.append(points)
            ids += (row.id for row in rows)
        if not parts:
            raise UsageError(f"{self.file} has no rows")

        def write() -> None:
            try:
                np.save(self.out, np.concatenate(parts))
                if any(one is not None for one in ids):
                    ids_file.write_text(json.dumps(ids, default=str))
            except OSError as error:
                self.out.unlink(missing_ok=True)
                ids_file.unlink(missing_ok=True)
                raise UsageError(f"cannot write {self.out}: {error.strerror or error}") from None

        on_leader(write)
