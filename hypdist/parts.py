"""What the specs of encoders, heads and losses have in common."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import ClassVar, Self

from hypdist.choices import RowKind

Value = int | float | str | None
Values = dict[str, Value]
"""Settings, by the names of their options."""

MAX_FEATURES = 200_000
"""How many features are kept, where no rule says otherwise."""


@dataclasses.dataclass(frozen=True)
class Statistics:
    """All that a default may know of the training data."""

    kind: RowKind | None
    """None for a Grain data set that goes to the user's encoder as it is."""
    rows: int
    row_size: float = 0.0
    """The mean count of a text's bytes, or of a row's features; or an image's usual side."""
    width: int | None = None
    """Of a pretrained encoder's output."""
    classes: int = 0
    labels_per_row: float = 1.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Part:
    """A spec: a frozen dataclass whose fields take the options of the same names, and hold no open value."""

    inherited: ClassVar[tuple[str, ...]] = ()
    """The settings that a run takes over from the one that it starts from, where the user left them open."""

    @classmethod
    def of(cls, settings: Mapping[str, object]) -> Self:
        """From those of the settings that are its fields."""
        names = {field.name for field in dataclasses.fields(cls)}
        return cls(**{name: value for name, value in settings.items() if name in names})

    def settings(self) -> Values:
        return dataclasses.asdict(self)

    def defaults(self, data: Statistics) -> Values:
        """What suits this data, for the settings that the user left open."""
        return {}

    def unused(self, data: Statistics) -> dict[str, str]:
        """Those of its fields that have no effect here, each with the reason."""
        return {}
