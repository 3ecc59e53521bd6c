"""All that a run knows besides its weights, and when two records are the same run."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from hypdist.data.cache import digest
from hypdist.data.classes import Classes
from hypdist.data.featurizers import Featurizer
from hypdist.data.hierarchy import Hierarchy
from hypdist.data.rows import Reading
from hypdist.training.config import Config, Placement, values_of

_FREE = {
    *(field.name for kind in (Placement, Reading) for field in dataclasses.fields(kind)),
    *("train", "valid", "hierarchy", "out", "cache", "implementation"),
    *("checkpoint_every", "keep_checkpoints", "log_every", "profile"),
}
"""Settings that leave the result as it is. The training data is compared by its content."""

_SCHEDULE = {"epochs", "steps", "learning_rate"}
"""Settings that may change as long as steps remain."""

_DENSE_ENTRIES = 2**21


@dataclasses.dataclass(frozen=True)
class Record:
    config: Config
    classes: Classes
    featurizer: Featurizer | None
    """None where the user's own code makes the features."""
    own_encoder: bool
    data_digest: str
    total_steps: int
    chosen: Sequence[str] = ()
    """The settings that the user left open."""
    hierarchy: Hierarchy | None = None
    own_featurize: bool = False
    padded_bags: bool = False
    """For runs begun in format 1, whose dropout and dense updates must go on as they were."""

    backend: dict[str, str] | None = None
    """What "auto" chose: its `implementation`, for a `device` kind and a version of `jax`."""

    @property
    def packed(self) -> bool:
        return not (self.own_encoder or self.padded_bags)

    @property
    def num_features(self) -> int:
        return len(self.featurizer.terms) if self.featurizer else 0

    @property
    def sparse_embedding(self) -> bool:
        """Whether the encoder's table is sharded, and only a batch's rows of it are updated."""
        large = self.num_features * self.config.dim > _DENSE_ENTRIES
        bags = self.packed and self.featurizer is not None and not self.featurizer.centred
        return bags and (large or self.config.negatives is not None)

    @property
    def fused(self) -> bool:
        """Whether each block of the head is updated as its gradient is made."""
        return not (self.config.negatives or self.config.moves_points)

    def digest(self) -> str:
        """Of the data and of every setting that the result depends on."""
        settings = values_of(Config, self.config)
        kept = [str(value) for name, value in settings.items() if name not in _FREE | {"init_from"}]
        return digest([self.data_digest, self.total_steps, self.num_features, kept])

    def differences(self, saved: Record, step: int) -> list[str]:
        """Why this run cannot go on from `saved`'s checkpoint of `step`."""
        old, new = values_of(Config, saved.config), values_of(Config, self.config)
        free = _FREE | (_SCHEDULE if step < self.total_steps else {"epochs", "steps"})
        changes = [
            f"{name} {old[name]}, not {new[name]}"
            for name in new
            if name not in free and old[name] != new[name] and str(old[name]) != str(new[name])
        ]
        if saved.data_digest != self.data_digest:
            changes.append(f"other rows than {self.config.train} has")
        if (saved.own_encoder, saved.own_featurize) != (self.own_encoder, self.own_featurize):
            changes.append("another encoder or featurize function")
        if step > self.total_steps:
            changes.append(f"{step} steps already, more than {self.total_steps}")
        return changes
