"""An encoder that the user passes to `train`, or names as module:factory."""

from __future__ import annotations

import dataclasses
import inspect
import pkgutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from flax import nnx

from hypdist.data.cache import Cache
from hypdist.data.corpus import Corpus
from hypdist.data.features import Arrays, EncoderInput, Features
from hypdist.data.featurizers import Featurizer
from hypdist.data.pictures import Pictures, suited_size, usual_side
from hypdist.encoders.spec import EncoderSpec, FeaturesSpec
from hypdist.errors import UsageError

Featurize = Callable[[Sequence[str]], EncoderInput]
"""Maps texts to a pytree of arrays with one row a text."""


class OwnCode(NamedTuple):
    encoder: nnx.Module | None = None
    featurize: Featurize | None = None

    @property
    def kind(self) -> str | None:
        """The name of its spec."""
        return None if self.encoder is None else "own" if self.featurize is None else "own-featurized"

    @classmethod
    def from_factory(cls, name: str, dim: int, max_features: int, seed: int) -> OwnCode:
        """Only a name that the user gives comes here, and never one from a file."""
        sys.path.insert(0, str(Path.cwd()))  # As for python -m, which the installed command is not.
        try:
            factory = pkgutil.resolve_name(name)
        except (ImportError, AttributeError) as error:
            raise UsageError(f"cannot import the encoder {name}: {error}") from None
        finally:
            sys.path.remove(str(Path.cwd()))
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class OwnSpec(FeaturesSpec):
    """It gets hypdist's features of texts and sparse rows, an image's pixels, and anything else as it is."""

    adapts = False
    arguments = ("encoder",)

    def fit(self, cache: Cache, corpus: Corpus) -> Featurizer | None:
        if corpus.kind == "image":
            return Pictures(self.image_size or suited_size(usual_side(corpus)))
        return None if corpus.kind == "dense" else super().fit(cache, corpus)

    def features(self, cache: Cache, corpus: Corpus, featurizer: Featurizer | None) -> Features:
        if isinstance(featurizer, Pictures):
            return dataclasses.replace(featurizer.features(corpus), bare=True)
        if featurizer is None and corpus.kind == "dense":
            return Arrays(corpus.content.values.reshape(len(corpus), -1))
        return super().features(cache, corpus, featurizer)


@dataclasses.dataclass(frozen=True, kw_only=True)
class OwnFeaturizedSpec(EncoderSpec):
    """It gets what the user's `featurize` makes of texts."""

    adapts = False
    arguments = ("encoder", "featurize")
