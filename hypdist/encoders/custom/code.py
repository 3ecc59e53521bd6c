"""The user's code, which a run folder never holds."""

from __future__ import annotations

import inspect
import pkgutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from flax import nnx

from hypdist.data.features import EncoderInput
from hypdist.errors import UsageError

Featurize = Callable[[Sequence[str]], EncoderInput]
"""Maps texts to a pytree of arrays with one row a text."""


class OwnCode(NamedTuple):
    encoder: nnx.Module | None = None
    featurize: Featurize | None = None

    @property
    def kind(self) -> str | None:
        """The name of the encoder's spec: "own" for `OwnSpec`, "own-featurized" for `OwnFeaturizedSpec`."""
        return None if self.encoder is None else "own" if self.featurize is None else "own-featurized"

    @classmethod
    def from_factory(cls, name: str, dim: int, max_features: int, seed: int) -> OwnCode:
        """Imports and calls the factory `name`, which is written module:factory.

        That runs arbitrary code, so the name must come from the user, and never from a run folder.
        """
        # `python -m` can import from the working directory. The installed command needs this to do the same.
        sys.path.insert(0, str(Path.cwd()))
        try:
            return cls._made_by(name, dim, max_features, seed)
        finally:
            sys.path.remove(str(Path.cwd()))

    @classmethod
    def _made_by(cls, name: str, dim: int, max_features: int, seed: int) -> OwnCode:
        try:
            factory = pkgutil.resolve_name(name)
        except (ImportError, AttributeError) as error:
            raise UsageError(f"cannot import the encoder {name}: {error}") from None
        offered = {"dim": dim, "max_features": max_features, "rngs": nnx.Rngs(seed)}
        try:
            signature = inspect.signature(factory)
            arguments = signature.bind(
                **{key: offered[key] for key in offered if key in signature.parameters}
            )
        except (TypeError, ValueError) as error:
            raise UsageError(f"{name} must take only some of {', '.join(offered)}: {error}") from None
        made = factory(*arguments.args, **arguments.kwargs)
        parts = made if isinstance(made, tuple) else (made,)
        if not (0 < len(parts) < 3 and isinstance(parts[0], nnx.Module) and callable(parts[-1])):
            raise UsageError(f"{name} must return an nnx module, or (module, featurize), not {made!r:.80}")
        return cls(*parts)
