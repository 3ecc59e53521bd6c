"""The files of a run, and the rule for which commands may resume it."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import json
from pathlib import Path
from typing import Any

from hypdist import __version__
from hypdist.data.features import Vocabulary
from hypdist.errors import UsageError
from hypdist.training.checkpoints import saved_steps
from hypdist.training.config import Config

FORMAT = 1

_LIBRARIES = ("jax", "flax", "optax", "orbax-checkpoint", "grain", "scikit-learn")

_FREE = {"train", "valid", "out", "mesh", "simulate", "implementation", "checkpoint_every", "log_every"}
"""Settings that leave the result as it is. The training file is compared by its content."""

_SCHEDULE = {"epochs", "steps", "learning_rate"}
"""Settings that may change as long as steps remain."""


@dataclasses.dataclass(frozen=True)
class Record:
    """All that a run knows besides its weights."""

    config: Config
    labels: list[str]
    vocabulary: Vocabulary | None
    """None where the user's own function makes the features."""
    own_encoder: bool
    data_digest: str
    total_steps: int


def write_text(path: Path, text: str) -> None:
    """Replaces the file in one step, so that a crash leaves the old one."""
    partial = path.with_name(path.name + ".partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


class RunFolder:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        self.checkpoints = self.path / "checkpoints"
        self.metrics = self.path / "metrics.jsonl"
        self.events = self.path / "tensorboard"

    def latest_step(self) -> int:
        """The step of the newest checkpoint, or 0."""
        return max(saved_steps(self.checkpoints), default=0)

    def _read_json(self, name: str) -> Any:
        try:
            return json.loads((self.path / name).read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            raise UsageError(
                f"{self.path} is not a whole hypdist run: cannot read its {name} ({error})"
            ) from None

    def read(self) -> Record:
        header = self._read_json("config.json")
        version = header.get("hypdist_format") if isinstance(header, dict) else None
        if version is None:
            raise UsageError(f"{self.path} is not a hypdist run: its config.json is another program's")
        if version != FORMAT:
            raise UsageError(
                f"{self.path} has format {version} and this hypdist reads {FORMAT}; upgrade hypdist"
            )
        fields, features = header["config"], self._read_json("features.json")
        paths = {name: Path(fields[name]) for name in ("train", "valid", "out") if fields[name]}
        return Record(
            Config(**(fields | paths)),
            self._read_json("labels.json"),
            features and Vocabulary(**features),
            header["own_encoder"],
            header["data_digest"],
            header["total_steps"],
        )

    def write(self, record: Record) -> None:
        header = {
            "hypdist_format": FORMAT,
            "config": dataclasses.asdict(record.config),
            "total_steps": record.total_steps,
            "own_encoder": record.own_encoder,
            "data_digest": record.data_digest,
            "versions": {"hypdist": __version__}
            | {name: importlib.metadata.version(name) for name in _LIBRARIES},
        }
        features = record.vocabulary and dataclasses.asdict(record.vocabulary)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            for name, content in (("config", header), ("labels", record.labels), ("features", features)):
                write_text(
                    self.path / f"{name}.json", json.dumps(content, indent=1, ensure_ascii=False, default=str)
                )
        except OSError as error:
            raise UsageError(f"cannot write the run folder {self.path}: {error.strerror}") from None

    def resume_step(self, record: Record) -> int:
        """The step from which `record`'s run goes on here. Raises if the folder holds anything else."""
        step = self.latest_step()
        if not step:
            names = ("config.json", "labels.json", "features.json", self.metrics.name, self.checkpoints.name)
            taken = [name for name in names if (self.path / name).exists()]
            if taken and not ("config.json" in taken and "hypdist_format" in self._read_json("config.json")):
                raise UsageError(f"{self.path} has a {taken[0]} that is not hypdist's; choose another --out")
            return 0
        saved = self.read()
        old, new = dataclasses.asdict(saved.config), dataclasses.asdict(record.config)
        free = _FREE | (_SCHEDULE if step < record.total_steps else {"epochs", "steps"})
        changes = [
            f"{name} {old[name]}, not {new[name]}"
            for name in new
            if name not in free and old[name] != new[name]
        ]
        if saved.data_digest != record.data_digest:
            changes.append(f"other rows than {record.config.train} has")
        if (saved.own_encoder, saved.vocabulary is None) != (record.own_encoder, record.vocabulary is None):
            changes.append("another encoder or featurize function")
        if step > record.total_steps:
            changes.append(f"{step} steps already, more than {record.total_steps}")
        if changes:
            raise UsageError(
                f"{self.path} holds a run with {'; '.join(changes)}. Repeat its settings to resume, "
                "or choose another --out"
            )
        return step
