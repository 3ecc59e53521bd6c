"""What a run is told. The fields and their docstrings are also the options of `hypdist train`."""

from __future__ import annotations

import dataclasses
import re
from pathlib import Path
from typing import Literal, get_args

from jax.sharding import Mesh

from hypdist.choices import Precision
from hypdist.errors import UsageError, require_choice, require_fraction, require_positive
from hypdist.heads.registry import HeadName
from hypdist.sharding.mesh import make_mesh, simulate_devices

DEFAULT_EPOCHS = 10

Implementation = Literal["auto", "xla", "pallas"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Placement:
    """Where to run. Results do not depend on it, beyond rounding."""

    mesh: str | None = None
    """DATAxMODEL: how many ways to split the batch and the classes. Default: 1 x all devices."""
    simulate: int | None = None
    """Run on this many simulated CPU devices."""

    def make_mesh(self) -> Mesh:
        shape = re.fullmatch(r"(\d+)[xX×](\d+)", self.mesh or "")
        if self.mesh is not None and not shape:
            raise UsageError(f"mesh must look like 2x4 (data x model), not {self.mesh!r}")
        devices = None if self.simulate is None else simulate_devices(self.simulate)
        return make_mesh(*map(int, shape.groups() if shape else ()), devices=devices)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(Placement):
    """Everything about a run but its data files, which a recipe supplies."""

    out: Path
    """The run folder. If it holds this run already, training resumes."""

    head: HeadName = "hyperboloid-busemann"
    """The classifier head."""
    dim: int = 64
    """The spatial dimension of the head's input."""
    curvature: float = 1.0
    """c, where the curvature is -c."""
    learn_curvature: bool = False
    """Train c too, from that value."""
    clamping_factor: float | None = None
    """The hyperplane heads' smooth clamp. Default: off."""
    input_scale: float = 1.0
    """A factor on the encoder's output."""
    max_norm: float | None = 8.0
    """The cap on the input's distance from the origin."""
    logit_scale: float = 1.0
    """A factor on the logits."""

    ngrams: int = 1
    """Features are runs of up to this many words."""
    max_features: int = 200_000
    """Keep this many of the commonest features."""
    feature_dropout: float = 0.1
    """The share of a text's features that each training step leaves out."""

    batch_size: int = 512
    """Examples a step, over all devices."""
    epochs: int | None = None
    """Passes over the training file. Default: 10, unless steps is given."""
    steps: int | None = None
    """Steps to train for, instead of epochs."""
    learning_rate: float = 0.02
    """Riemannian Adam's first rate. It falls linearly to zero."""
    weight_decay: float = 0.0
    """Decoupled decay toward the origin."""
    label_smoothing: float = 0.0
    """The share of the target that is spread over all classes."""
    seed: int = 0
    """Sets the initial weights, the order of examples and the dropout."""

    precision: Precision = "highest"
    """Of the batch x classes products in training."""
    implementation: Implementation = "auto"
    """The loss's back end."""
    checkpoint_every: int = 500
    """Steps between checkpoints, and between evaluations."""
    log_every: int = 20
    """Steps between lines of metrics.jsonl."""

    def check(self) -> None:
        """Raises for a setting out of range."""
        for name, choices in (
            ("head", HeadName),
            ("precision", Precision),
            ("implementation", Implementation),
        ):
            require_choice(name, getattr(self, name), get_args(choices))
        require_positive(**{name: getattr(self, name) for name in _POSITIVE})
        require_fraction(feature_dropout=self.feature_dropout, label_smoothing=self.label_smoothing)
        if not 0 <= self.weight_decay < float("inf"):
            raise UsageError(f"weight_decay must be 0 or more, not {self.weight_decay}")
        if not 0 <= self.seed < 2**32:
            raise UsageError(f"seed must be from 0 to {2**32 - 1}, not {self.seed}")
        if self.epochs is not None and self.steps is not None:
            raise UsageError("give epochs or steps, not both")


_POSITIVE = (
    *(
        "dim",
        "curvature",
        "clamping_factor",
        "input_scale",
        "max_norm",
        "logit_scale",
        "ngrams",
        "max_features",
    ),
    *("batch_size", "epochs", "steps", "learning_rate", "checkpoint_every", "log_every"),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(Settings):
    """A whole training run."""

    train: Path
    """A tab-separated file with `label` and `text` columns."""
    valid: Path | None = None
    """A file like it, to evaluate on at each checkpoint."""

    def total_steps(self, steps_per_epoch: int) -> int:
        return self.steps or (self.epochs or DEFAULT_EPOCHS) * steps_per_epoch
