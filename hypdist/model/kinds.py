"""The encoders, heads and losses, by the names that the options take. A new one needs a line here.

A spec's module is imported on first use, so that `--help` can list the names without JAX.
"""

from __future__ import annotations

import os
import pkgutil
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from hypdist.choices import RowKind
from hypdist.errors import require_choice
from hypdist.parts import Part, Values

if TYPE_CHECKING:
    from flax import nnx

    from hypdist.encoders.spec import EncoderSpec
    from hypdist.heads.base import Head
    from hypdist.heads.spec import HeadSpec
    from hypdist.model.objectives import LossSpec

Spec = TypeVar("Spec", bound=Part)


class Kinds(Mapping[str, type[Spec]]):
    """Maps the values of one option, such as --head, to spec classes.

    `places` says where to import each class from, as "module:Class".
    """

    def __init__(self, option: str, places: dict[str, str]) -> None:
        self.option, self.places = option, places

    def __getitem__(self, name: str) -> type[Spec]:
        return pkgutil.resolve_name(self.places[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self.places)

    def __contains__(self, name: object) -> bool:
        return name in self.places

    def __len__(self) -> int:
        return len(self.places)

    def spec(self, settings: Mapping[str, object]) -> Spec:
        """Builds the spec that `settings[option]` names, from those settings that are its fields."""
        name = str(settings[self.option])
        require_choice(self.option, name, self.places)
        return self[name].of(settings)

    def name_of(self, spec: Spec) -> str:
        place = f"{type(spec).__module__}:{type(spec).__name__}"
        return next(name for name in self if self.places[name] == place)


ENCODERS: Kinds[EncoderSpec] = Kinds(
    "encoder",
    {
        "bag": "hypdist.encoders.bag.spec:BagSpec",
        "resnet": "hypdist.encoders.images.spec:ResNetSpec",
        "pretrained": "hypdist.encoders.pretrained.spec:PretrainedSpec",
        "own": "hypdist.encoders.custom.spec:OwnSpec",
        "own-featurized": "hypdist.encoders.custom.spec:OwnFeaturizedSpec",
    },
)

IMPLIED_ENCODERS = ("pretrained", "own", "own-featurized")
"""The kinds that --encoder cannot name. They follow from a pretrained model's name, or the user's code."""


def is_factory(encoder: str | None) -> bool:
    """Whether this value of --encoder names the user's code, as module:factory."""
    return bool(encoder and re.fullmatch(r"\w[\w.]*:\w[\w.]*", encoder))


def is_model(encoder: str | None) -> bool:
    """Whether this value of --encoder names a pretrained model.

    Every value counts as one, except module:factory and the kinds that the option can name, such as "bag".
    The `IMPLIED_ENCODERS` are not reserved: `--encoder own` looks for a pretrained model called "own".
    """
    if encoder is None or is_factory(encoder):
        return False
    return encoder not in ENCODERS or encoder in IMPLIED_ENCODERS


def encoder_settings(encoder: str | None, rows: RowKind | None = None) -> Values:
    """Turns a value of --encoder, other than module:factory, into the settings for `ENCODERS.spec`.

    `rows` is the kind of training data, which picks the default when `encoder` is None.
    """
    if encoder is None:
        return {"encoder": "resnet" if rows == "image" else "bag"}
    if is_model(encoder):
        source = os.path.abspath(encoder) if Path(encoder).is_dir() else encoder  # noqa: PTH100
        return {"encoder": "pretrained", "source": source}
    return {"encoder": encoder}


HEADS: Kinds[HeadSpec] = Kinds(
    "head",
    {
        "poincare": "hypdist.heads.ganea:GaneaSpec",
        "poincare-pp": "hypdist.heads.hyperplane:PoincarePPSpec",
        "hyperboloid": "hypdist.heads.hyperplane:HyperboloidSpec",
        "pv": "hypdist.heads.hyperplane:PVSpec",
        "fgg": "hypdist.heads.fgg:FGGSpec",
        "poincare-busemann": "hypdist.heads.busemann:PoincareBusemannSpec",
        "hyperboloid-busemann": "hypdist.heads.busemann:HyperboloidBusemannSpec",
        "distance": "hypdist.heads.distance:DistanceSpec",
        "linear": "hypdist.heads.euclidean:LinearSpec",
        "cosine": "hypdist.heads.euclidean:CosineSpec",
    },
)

LOSSES: Kinds[LossSpec] = Kinds(
    "loss",
    {
        "softmax": "hypdist.model.objectives:SoftmaxSpec",
        "binary": "hypdist.model.objectives:BinarySpec",
    },
)

PARTS = ENCODERS, HEADS, LOSSES


def build_head(name: str, dim: int, classes: int, *, rngs: nnx.Rngs, **settings: object) -> Head:
    """Builds the named head as the trainer would. Settings that its spec lacks are ignored."""
    spec = HEADS.spec({"head": name, "dim": dim, **settings})
    return spec.build(classes, spec.new_curvature(), rngs)
