"""What a run is told. The fields and their docstrings are also the options of `hypdist train`."""

from __future__ import annotations

import dataclasses
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, get_args

import tyro

from hypdist.choices import (
    Activations,
    Augmentation,
    Decay,
    Format,
    MarginKind,
    Optimizer,
    Precision,
    Sampler,
    TableType,
)
from hypdist.config import files
from hypdist.data.rows import ReadingOptions
from hypdist.errors import UsageError, mesh_shape, require_choice, require_fraction, require_positive
from hypdist.folders import require_disk
from hypdist.model.kinds import ENCODERS, HEADS, IMPLIED_ENCODERS, LOSSES
from hypdist.parts import Value, Values

Implementation = Literal["auto", "xla", "pallas"]
Cluster = Literal["slurm", "ompi", "k8s", "auto"]

if TYPE_CHECKING:
    from jax.sharding import Mesh

    HeadName = str
    LossName = str
else:
    HeadName, LossName = Literal[*HEADS], Literal[*LOSSES]


def _default(words: str, **options: Any) -> object:
    """For --help: what an open setting becomes."""
    return tyro.conf.arg(help_behavior_hint=f"(default: {words})", **options)


_NAMED_ENCODERS = [name for name in ENCODERS if name not in IMPLIED_ENCODERS]
_ENCODER = _default(
    "bag, or resnet for images", metavar="|".join([*_NAMED_ENCODERS, "MODEL", "MODULE:FACTORY"])
)
_ADAPTS = _default("suited to the data and the head")
_BY_DEVICE = _default("suited to the head and the device")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Placement:
    """Where to run. Results do not depend on it, beyond rounding."""

    mesh: str | None = None
    """DATAxMODEL: how many ways to split the batch and the classes. Default: 1 x all devices (CPU: cores)."""
    simulate: int | None = None
    """Run on this many simulated CPU devices in each process."""
    coordinator: str | None = None
    """HOST:PORT of process 0, to start several processes by hand."""
    num_processes: int | None = None
    """How many processes there are."""
    process_id: int | None = None
    """Which of them this is, from 0."""
    cluster: Cluster | None = None
    """Let JAX find the processes of this kind of cluster. auto tries every kind, TPU pods too."""
    peer_timeout: int = 60
    """Seconds after which a silent process counts as dead, and the others exit."""

    def join(self) -> None:
        """Joins the other processes, if there are any. Call it before any JAX operation."""
        require_positive(peer_timeout=self.peer_timeout, num_processes=self.num_processes)
        require_choice("cluster", self.cluster, (None, *get_args(Cluster)))
        by_hand = self.coordinator, self.num_processes, self.process_id
        if not self.cluster and 0 < by_hand.count(None) < 3:
            raise UsageError("give all of --coordinator, --num-processes and --process-id, or --cluster")
        if self.coordinator is not None and not re.fullmatch(r".+:\d+", self.coordinator):
            raise UsageError(f"coordinator must look like HOST:PORT, not {self.coordinator!r}")
        if self.cluster or self.coordinator:
            from hypdist.sharding import processes

            processes.start(*by_hand, self.cluster, self.peer_timeout)

    def make_mesh(self) -> Mesh:
        """Makes the mesh of devices. It first joins the other processes: call it before any JAX operation."""
        from hypdist.sharding import mesh, peers, processes

        self.join()
        shape = () if self.mesh is None else mesh_shape(self.mesh)
        peers.require_same({"mesh": "x".join(map(str, shape)) or None, "simulate": self.simulate})
        devices = None if self.simulate is None else mesh.simulate_devices(self.simulate)
        made = mesh.make_mesh(*shape, devices=devices)
        processes.avoid_cached_programs()
        return made


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    """What decides the shapes in a step."""

    encoder: Annotated[str | None, _ENCODER] = None
    """bag sums features' embeddings, and resnet is for images. Or a pretrained MODEL[@REV], or your code."""
    image_size: int | None = None
    """The side of the square that the encoder sees. Default: a pretrained model's, or suited to the data."""
    max_tokens: int | None = None
    """Where a pretrained encoder cuts a text off. Default: the model's own limit."""
    freeze_encoder: bool = False
    """Train only the head and a pretrained encoder's projection. Each example is then encoded only once."""
    activations: Activations = "float32"
    """The type that the encoder computes in. Its weights stay float32."""
    remat: bool = False
    """Recompute the encoder's activations for the backward pass, which saves their memory."""
    accumulate: int = 1
    """Take one step for this many batches. To save memory, the encoder runs on one batch at a time."""
    clip_norm: float | None = None
    """Clip the gradient to this global norm. That takes memory, as the head's whole gradient is stored."""
    head: Annotated[HeadName | None, _default("hyperboloid-busemann")] = None
    """The classifier head."""
    dim: Annotated[int | None, _ADAPTS] = None
    """The spatial dimension of the head's input."""
    batch_size: Annotated[int | None, _ADAPTS] = None
    """Examples a step, over all devices."""
    negatives: int | None = None
    """Score the batch's labels and this many sampled classes, and update only their rows. Default: all."""
    class_terms: Annotated[int | None, _default("suited to the classes and dim")] = None
    """Each class keeps this many sparse features, with which the best classes are scored again."""
    optimizer: Optimizer = "adam"
    """adagrad stores one number per row of a table, where adam stores two per weight."""
    table_dtype: TableType = "float32"
    """bfloat16 halves the class rows and their moments, and rounds them stochastically."""
    precision: Annotated[Precision | None, _BY_DEVICE] = None
    """The precision of the batch x classes matrix products in training."""
    implementation: Implementation = "auto"
    """The loss's backend. auto times several on this device, and takes the fastest that is right."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(Placement, Architecture):
    """Everything about a run but its data files, which a recipe supplies."""

    out: Path
    """The run folder. If it holds this run already, training resumes."""
    init_from: Path | None = None
    """Start from this run's weights, classes, features, class texts and hierarchy. Old rows are optional."""
    forget: bool = False
    """With init_from, take only its weights, and train them all. Classes that the rows lack are dropped."""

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
    logit_scale: Annotated[float | None, _ADAPTS] = None
    """A factor on the logits."""
    init_scale: Annotated[float | None, _default("1")] = None
    """A factor on the head's initial class rows."""

    ngrams: Annotated[int | None, _ADAPTS] = None
    """Features are runs of up to this many words."""
    char_ngrams: Annotated[int | None, _ADAPTS] = None
    """Runs of 2 up to this many characters of a word are features too; 0 for none."""
    opening_words: Annotated[int | None, _default("0")] = None
    """This many of a text's first words count a second time, as features of their own."""
    max_features: Annotated[int | None, _ADAPTS] = None
    """Keep this many of the commonest features."""
    feature_dropout: Annotated[float | None, _ADAPTS] = None
    """The share of an example's features that each training step leaves out."""
    augment: Augmentation = "warp"
    """For images. warp shifts, scales, turns and shears a little. crop takes a part, and mirrors half."""

    loss: Annotated[LossName | None, _default("softmax")] = None
    """binary scores each class on its own, with a sigmoid."""
    margin: Annotated[float | None, _default("0.3 with resnet, else 0")] = None
    """In training, lower the logit of each example's own class by this margin; see margin_kind."""
    margin_kind: MarginKind = "angular"
    """angular adds the margin to the angle (ArcFace). additive shifts the cosine (CosFace) or distance."""
    sampler: Sampler = "uniform"
    """How the negatives are drawn. popularity draws a class in proportion to its training examples."""
    exclude_own_class: bool = False
    """For each example, leave out any class whose text equals the example's, in training and prediction."""
    raw_scores: bool = False
    """Neither calibrate the scores nor use class terms, and so set no rows aside to fit them."""

    epochs: int | None = None
    """Passes over the training rows. Default: suited to the data, unless steps is given."""
    steps: int | None = None
    """Steps to train for, instead of epochs."""
    learning_rate: Annotated[float | None, _ADAPTS] = None
    """The peak learning rate."""
    encoder_rate: float | None = None
    """The encoder's own peak learning rate. Default: suited to a pretrained one, or else the same."""
    warmup: int | None = None
    """Steps of rising learning rates. Default: 1/20 of all steps for resnet or a pretrained model, else 0."""
    schedule: Decay = "linear"
    """How the learning rates then fall to zero, if they do."""
    patience: int | None = None
    """Stop after this many evaluations that do not beat the best, and end with that one's weights."""
    weight_decay: float = 0.0
    """Decoupled decay toward the origin, of all but biases and norms."""
    label_smoothing: Annotated[float | None, _default("0")] = None
    """The share of the target that is spread over all classes."""
    seed: int = 0
    """Sets the initial weights, the order of examples, the dropout and the sampled classes."""

    checkpoint_every: int = 500
    """Steps between checkpoints, and between evaluations."""
    keep_checkpoints: int = 3
    """Keep this many of the newest checkpoints, and the best one."""
    log_every: int = 20
    """Steps between lines of metrics.jsonl."""
    profile: str | None = None
    """FIRST:LAST: trace these steps with jax.profiler, into the run folder."""
    workers: int = 0
    """Grain worker processes that make batches, for each training process. With 0, one thread makes them."""
    cache: Path | None = None
    """Where prepared data and compiled programs are kept. Default: hypdist, in your user's cache folder."""

    presets: tyro.conf.Suppress[Values] = dataclasses.field(default_factory=dict, hash=False)
    """Values for settings that are left open, which come before hypdist's own rules. Recipes have them."""

    def __post_init__(self) -> None:
        if isinstance(self.encoder, os.PathLike):
            object.__setattr__(self, "encoder", os.fspath(self.encoder))

    def check(self) -> None:
        """Raises for a setting out of range."""
        for name, choices in _CHOICES.items():
            is_open = name in ("head", "loss", "precision") and getattr(self, name) is None
            if not is_open:
                require_choice(name, getattr(self, name), get_args(choices))
        require_positive(**{name: getattr(self, name) for name in _POSITIVE.split()})
        require_fraction(feature_dropout=self.feature_dropout or 0, label_smoothing=self.label_smoothing or 0)
        if not 0 <= self.weight_decay < float("inf"):
            raise UsageError(f"weight_decay must be 0 or more, not {self.weight_decay}")
        if not 0 <= self.seed < 2**32:
            raise UsageError(f"seed must be from 0 to {2**32 - 1}, not {self.seed}")
        if self.char_ngrams not in (None, 0, *range(2, 11)):
            raise UsageError(f"char_ngrams must be 0, or from 2 to 10, not {self.char_ngrams}")
        for name in ("opening_words", "class_terms", "warmup", "workers"):
            if (getattr(self, name) or 0) < 0:
                raise UsageError(f"{name} must be 0 or more, not {getattr(self, name)}")
        if self.epochs is not None and self.steps is not None:
            raise UsageError("give epochs or steps, not both")
        require_disk(self.cache, "--cache")
        self.profiled_steps()

    def profiled_steps(self) -> range:
        """The steps that `profile` names, or an empty range. Raises if it is malformed."""
        window = re.fullmatch(r"(\d+):(\d+)", self.profile or "")
        if self.profile is not None and not (window and 0 < int(window[1]) <= int(window[2])):
            raise UsageError(f"profile must look like 10:20 (the first and last step), not {self.profile!r}")
        return range(int(window[1]), int(window[2]) + 1) if window else range(0)


_CHOICES = {
    "head": HeadName,
    "precision": Precision,
    "table_dtype": TableType,
    "implementation": Implementation,
    "optimizer": Optimizer,
    "loss": LossName,
    "activations": Activations,
    "schedule": Decay,
    "augment": Augmentation,
    "margin_kind": MarginKind,
    "sampler": Sampler,
}

_POSITIVE = """dim curvature clamping_factor input_scale max_norm logit_scale init_scale ngrams max_features
    batch_size epochs steps learning_rate checkpoint_every keep_checkpoints log_every negatives
    max_tokens accumulate clip_norm encoder_rate patience image_size"""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(ReadingOptions, Settings):
    """A whole training run. It has a field for each option of `hypdist train`.

    A setting such as `dim` or `learning_rate` is open if it is left as None: `train` gives it a value that
    suits the data, and stores that in the run. For others, such as `negatives` or `valid`, None means off.

    Example:
        >>> import hypdist
        >>> config = hypdist.Config(train="rows.tsv", out="runs/first", head="fgg")
        >>> config.head, config.dim
        ('fgg', None)
    """

    train: Path
    """The training file, a glob of them, or a folder of images. In Python, also a Grain data set."""
    valid: Path | None = None
    """Data like it, to evaluate on at each checkpoint."""
    hierarchy: Path | None = None
    """A table of the labels' child and parent, to measure how far off the mistakes are."""
    class_texts: Path | None = None
    """A table of each class's label and text. A class's row is its encoded text plus a learned offset."""

    @classmethod
    def from_file(cls, path: Path | str, **overrides: object) -> Self:
        """From a TOML file, as `--config` reads it."""
        values = files.read(Path(path), cls, overrides)
        if missing := {"train", "out"} - values.keys() - overrides.keys():
            raise UsageError(f"{path} has no {min(missing)}; add it there, or pass it")
        return cls(**values | overrides)  # type: ignore[arg-type]

    def check(self) -> None:
        super().check()
        require_choice("format", self.format, (None, *get_args(Format)))


def presets(**values: Value) -> Any:
    """A recipe's default for `Settings.presets`."""
    return dataclasses.field(default_factory=values.copy, hash=False)


def values_of(kind: type, source: object) -> dict[str, Any]:
    """`source`'s value for each field of the dataclass `kind`."""
    return {field.name: getattr(source, field.name) for field in dataclasses.fields(kind)}
