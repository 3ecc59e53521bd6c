"""The files of a run or an export. Like Orbax, it uses etils.epath, so it may be in a bucket."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.metadata
import json
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from etils import epath

from hypdist import __version__
from hypdist.choices import Json
from hypdist.data import featurizers
from hypdist.data.classes import Classes
from hypdist.data.corpus import restored_names, stored_names
from hypdist.data.hierarchy import Hierarchy
from hypdist.data.rows import Reading
from hypdist.errors import UsageError
from hypdist.runs.migrations import FORMAT, upgraded
from hypdist.runs.record import Origin, Record
from hypdist.runs.spec import RunSpec, joined

_LIBRARIES = ("jax", "flax", "optax", "orbax-checkpoint", "grain")


class RunFolder:
    def __init__(self, path: Path | str) -> None:
        # pathlib makes gs:/bucket of gs://bucket.
        name = re.sub(r"^(gs|s3|az):/+", r"\1://", str(path))
        self.local = not re.match(r"\w+://", name)
        self.path = epath.Path(name)
        self.checkpoints = self.path / "checkpoints"
        self.metrics = self.path / "metrics.jsonl"
        self.repeat = self.path / "repeat.toml"
        self.events = self.path / "tensorboard"
        self.weights = self.path / "model.safetensors"
        """Of an export, which has no checkpoints."""

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UsageError(
                f"cannot write the run folder {self.path}: {error.strerror or error}; {self.what_is_kept()}"
            ) from None

    def what_is_kept(self) -> str:
        step = self.latest_step()
        return f"the checkpoint of step {step} is kept" if step else "no checkpoint was saved"

    def steps(self) -> list[int]:
        """Those with a whole checkpoint. Orbax renames a local one when it is whole, and marks any other."""
        found = self.checkpoints.iterdir() if self.checkpoints.is_dir() else []
        whole = (path for path in found if self.local or (path / "commit_success.txt").exists())
        return sorted(int(path.name) for path in whole if path.name.isdecimal())

    def latest_step(self) -> int:
        """The step of the newest checkpoint, or 0."""
        return max(self.steps(), default=0)

    def logged(self) -> list[dict[str, float]]:
        """The lines of metrics.jsonl, but for any that a crash cut short."""
        lines = []
        for line in self.metrics.read_bytes().splitlines() if self.metrics.exists() else []:
            with contextlib.suppress(ValueError):
                lines.append(json.loads(line))
        return lines

    def validation(self, step: int) -> dict[str, float]:
        """The scores that were last logged for this step, if any."""
        lines = [line for line in self.logged() if line["step"] == step and "valid/p@1" in line]
        last = lines[-1] if lines else {}
        return {name.removeprefix("valid/"): value for name, value in last.items() if "/" in name}

    def scores(self) -> dict[int, float]:
        """Each checkpoint's validation p@1, or without validation minus its loss."""
        steps = set(self.steps())
        lines = [line for line in self.logged() if line["step"] in steps]
        validated = {int(line["step"]): line["valid/p@1"] for line in lines if "valid/p@1" in line}
        return validated or {int(line["step"]): -line["loss"] for line in lines if "loss" in line}

    def best_step(self) -> int:
        scores = self.scores()
        return max(scores, key=lambda step: (scores[step], step), default=self.latest_step())

    def _read_json(self, name: str, optional: bool = False) -> Json:
        if optional and not (self.path / name).exists():
            return None
        try:
            return json.loads((self.path / name).read_bytes())
        except (OSError, ValueError) as error:
            raise UsageError(
                f"{self.path} is not a whole hypdist run: cannot read its {name} ({error})"
            ) from None

    def read(self) -> Record:
        header = self._read_json("config.json")
        version = header.get("hypdist_format") if isinstance(header, dict) else None
        if version is None:
            raise UsageError(f"{self.path} is not a hypdist run: its config.json is another program's")
        if version not in range(1, FORMAT + 1):
            raise UsageError(
                f"{self.path} has format {version} and this hypdist reads up to {FORMAT}; upgrade hypdist"
            )
        features = self._read_json("features.json")
        counts, edges = (self._read_json(f"{name}.json", optional=True) for name in ("counts", "hierarchy"))
        try:
            header = upgraded(header, features)
            spec = RunSpec.of(joined(header["spec"]))
            origin = Origin(**header["origin"] | {"reading": Reading(**header["origin"]["reading"])})
        except (KeyError, TypeError) as error:
            raise UsageError(f"{self.path} has a damaged config.json ({error!r})") from None
        classes = Classes(
            restored_names(self._read_json("labels.json")),
            counts and np.array(counts["classes"]),
            counts["rows"] if counts else 0,
        )
        featurizer, hierarchy = features and featurizers.restored(features), edges and Hierarchy.of(edges)
        return Record(spec, classes, featurizer, hierarchy, origin, header.get("backend"))

    def write(self, record: Record, repeat: str | None = None) -> None:
        """`repeat` is kept only by a run that has had such a file from its first step."""
        classes = record.classes
        header = {
            "hypdist_format": FORMAT,
            "spec": record.spec.sections(),
            "origin": dataclasses.asdict(record.origin),
            "backend": record.backend,
            "versions": {"hypdist": __version__} | versions(),
        }
        files: dict[str, Json] = {
            "config": header,
            "labels": stored_names(classes.labels),
            "features": record.featurizer and featurizers.stored(record.featurizer),
            "counts": None
            if classes.counts is None
            else {"rows": classes.rows, "classes": classes.counts.tolist()},
            "hierarchy": record.hierarchy and record.hierarchy.edges(),
        }
        with self.writing():
            self.path.mkdir(parents=True, exist_ok=True)
            for name, content in files.items():
                text = json.dumps(content, indent=1 if name == "config" else None, ensure_ascii=False)
                replace(self.path / f"{name}.json", text.encode(errors="backslashreplace"))
            if repeat and (self.repeat.exists() or not self.latest_step()):
                replace(self.repeat, repeat.encode(errors="backslashreplace"))

    def saved(self) -> Record | None:
        """The run that can be resumed here, if any. Raises if the folder holds something else."""
        if self.latest_step():
            return self.read()
        if self.weights.exists():
            raise UsageError(f"{self.path} holds an exported model; choose another --out")
        names = [f"{name}.json" for name in ("config", "labels", "features", "counts", "hierarchy")]
        names += [self.metrics.name, self.checkpoints.name, self.events.name, self.repeat.name]
        taken = [name for name in names if (self.path / name).exists()]
        if taken and not ("config.json" in taken and "hypdist_format" in self._read_json("config.json")):
            raise UsageError(f"{self.path} has a {taken[0]} that is not hypdist's; choose another --out")
        return None


def replace(path: epath.Path | Path, content: bytes) -> None:
    """Replaces the file in one step, so that a crash leaves the old one."""
    partial = path.with_name(path.name + ".partial")
    partial.write_bytes(content)
    partial.replace(path)


def versions() -> dict[str, str]:
    versions = {}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions
