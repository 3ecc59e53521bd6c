"""The files of a run or an export."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.metadata
import json
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from hypdist import __version__
from hypdist.choices import Json
from hypdist.data.cache import digest
from hypdist.data.classes import Classes
from hypdist.data.corpus import restored_names, stored_names
from hypdist.data.hierarchy import Hierarchy
from hypdist.data.rows import Reading
from hypdist.errors import UsageError
from hypdist.model.scores import Calibration
from hypdist.runs import checksums
from hypdist.runs.migrations import FORMAT, upgraded
from hypdist.runs.places import is_local, make_folder, names_in, place, replace, require_usable_by_orbax
from hypdist.runs.record import Origin, Record
from hypdist.runs.spec import RunSpec, joined

_LIBRARIES = ("jax", "flax", "optax", "orbax-checkpoint", "grain")

ROWS = "valid_rows"
"""The key, in a validation line of metrics.jsonl, whose value identifies the rows that were scored."""


class RunFolder:
    """Reads and writes the folder of a run or an export, on a disk (`local`) or in a bucket."""

    def __init__(self, path: Path | str) -> None:
        self.path = place(path)
        self.local = is_local(self.path)
        self.require_claim: Callable[[], None] = lambda: None
        """Raises if another run has taken the folder over. It does nothing outside `lock.locked`."""
        self.checkpoints = self.path / "checkpoints"
        self.metrics = self.path / "metrics.jsonl"
        self.repeat = self.path / "repeat.toml"
        self.events = self.path / "tensorboard"
        self.weights = self.path / "model.safetensors"
        """The file that an export has in place of checkpoints."""
        self.index = self.path / "index.json"
        """The settings of an export's index, if it has one."""

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Wraps a write: checks that no other run has taken over, and makes an `OSError` a `UsageError`."""
        try:
            self.require_claim()
            yield
        except OSError as error:
            raise UsageError(
                f"cannot write the run folder {self.path}: {error.strerror or error}; {self.what_is_kept()}"
            ) from None

    def what_is_kept(self) -> str:
        step = self.latest_step()
        return f"the checkpoint of step {step} is kept" if step else "no checkpoint was saved"

    def steps(self) -> list[int]:
        """The steps that have a whole checkpoint, in order.

        On a disk, Orbax names a checkpoint by its step only once it is whole. In a bucket, it adds a marker.
        """
        names = filter(str.isdecimal, names_in(self.checkpoints))
        return sorted(
            int(n) for n in names if self.local or (self.checkpoints / n / "commit_success.txt").exists()
        )

    @property
    def is_export(self) -> bool:
        return self.weights.exists() and not self.steps()

    def latest_step(self) -> int:
        """The step of the newest checkpoint, or 0."""
        return max(self.steps(), default=0)

    def logged(self) -> list[dict[str, Json]]:
        """The lines of metrics.jsonl, but for any that a crash cut short."""
        lines = []
        for number, text in enumerate(
            self.metrics.read_bytes().splitlines() if self.metrics.exists() else [], 1
        ):
            try:
                line = json.loads(text)
            except ValueError:
                continue
            is_numeric = isinstance(line, dict) and all(
                isinstance(value, int | float) for name, value in line.items() if name != ROWS
            )
            if not is_numeric or "step" not in line:
                raise UsageError(
                    f"{self.metrics}, line {number}: expected a step, and numbers; remove this line"
                )
            lines.append(line)
        return lines

    def comparable(self) -> list[dict[str, Json]]:
        """The logged lines in order of step. Validations count only if they used the latest one's rows.

        A run may resume with another `--valid`, and scores on different rows cannot be compared.
        """
        lines = self.logged()
        rows = next((line.get(ROWS) for line in reversed(lines) if "valid/p@1" in line), None)
        kept = (line for line in lines if "valid/p@1" not in line or line.get(ROWS) == rows)
        return sorted(kept, key=lambda line: line["step"])

    def validation(self, step: int, rows: str | None = None) -> dict[str, float]:
        """The validation metrics that were last logged for this step, or {} if there are none.

        If `rows` is given, only lines that have this value under `ROWS` count.
        """
        lines = [line for line in self.logged() if line["step"] == step and "valid/p@1" in line]
        last = next((line for line in reversed(lines) if rows in (None, line.get(ROWS))), {})
        return {name.removeprefix("valid/"): value for name, value in last.items() if "/" in name}

    def scores(self) -> dict[int, float]:
        """Maps checkpoints' steps to scores that rank them, where higher is better.

        The score is validation p@1, or the negated training loss if no checkpoint was validated.
        """
        steps = set(self.steps())
        lines = [line for line in self.comparable() if line["step"] in steps]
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
        # Only an export has "weights_sha256". From format 4 on, every export must have a SHA256SUMS too.
        if version > 3 and "weights_sha256" in header and not (self.path / checksums.NAME).exists():
            raise UsageError(f"{self.path} is not a whole export: it lacks its {checksums.NAME}")
        checksums.verify(self.path, skip=[self.weights.name])  # `exports.read` checks the weights.
        features, labels = (self._read_json(f"{name}.json") for name in ("features", "labels"))
        if "labels_digest" in header and header["labels_digest"] != digest(labels):
            raise UsageError(f"{self.path / 'labels.json'} is not what training wrote; restore it")
        counts, edges = (self._read_json(f"{name}.json", optional=True) for name in ("counts", "hierarchy"))
        try:
            header = upgraded(header, features)
            spec = RunSpec.of(joined(header["spec"]))
            origin = Origin(**header["origin"] | {"reading": Reading(**header["origin"]["reading"])})
        except (KeyError, TypeError) as error:
            raise UsageError(f"{self.path} has a damaged config.json ({error!r})") from None
        has_texts = header.get("class_texts")
        classes = Classes(
            restored_names(labels),
            counts and np.array(counts["classes"]),
            counts["rows"] if counts else 0,
            self._read_json("texts.json") if has_texts else None,
        )
        featurizer = features and spec.model.encoder.restore_featurizer(features)
        hierarchy = edges and Hierarchy.of(edges).direct()
        return Record(
            spec,
            classes,
            featurizer,
            hierarchy,
            origin,
            header.get("backend"),
            header.get("stopped"),
            header.get("scores"),
            header.get("step"),
            self.calibration(),
        )

    def write(self, record: Record, repeat: str | None = None) -> None:
        """Writes a run's JSON files, and `repeat`, the options that repeat the run, as repeat.toml.

        A run that already has checkpoints and no repeat.toml does not get one. Such are the runs of formats
        1 and 2, which have settings that no option gives, such as `decays_all`.
        """
        with self.writing():
            make_folder(self.path)
            self.write_description(record)
            if repeat and (self.repeat.exists() or not self.latest_step()):
                replace(self.repeat, repeat.encode(errors="backslashreplace"))

    def write_description(self, record: Record, checksum: str | None = None) -> None:
        """Writes the JSON files that `read` reads, except calibration.json. Only exports pass `checksum`."""
        classes = record.classes
        header = {
            "hypdist_format": FORMAT,
            "spec": record.spec.sections(),
            "origin": dataclasses.asdict(record.origin),
            "backend": record.backend,
            "stopped": record.stopped,
            "class_texts": classes.texts is not None,
            "labels_digest": digest(stored_names(classes.labels)),
            "step": record.step,
            "versions": versions(),
        }
        if checksum:
            header |= {"weights_sha256": checksum, "scores": record.scores}
        counts = None
        if classes.counts is not None:
            counts = {"rows": classes.rows, "classes": classes.counts.tolist()}
        files: dict[str, Json] = {
            "config": header,
            "labels": stored_names(classes.labels),
            "features": record.featurizer and record.featurizer.stored(),
            "counts": counts,
            "hierarchy": record.hierarchy and record.hierarchy.edges(),
        }
        if classes.texts:
            files["texts"] = classes.texts
        for name, content in files.items():
            text = json.dumps(content, indent=1 if name == "config" else None, ensure_ascii=False)
            replace(self.path / f"{name}.json", text.encode(errors="backslashreplace"))

    def calibration(self) -> Calibration | None:
        stored = self._read_json("calibration.json", optional=True)
        try:
            return stored and Calibration.from_json(stored)
        except (KeyError, TypeError) as error:
            raise UsageError(f"{self.path} has a damaged calibration.json ({error!r})") from None

    def write_calibration(self, calibration: Calibration | None) -> None:
        path = self.path / "calibration.json"
        if calibration is None:
            path.unlink(missing_ok=True)
        else:
            replace(path, json.dumps(dataclasses.asdict(calibration), indent=1).encode())

    def write_hierarchy(self, hierarchy: Hierarchy) -> None:
        replace(self.path / "hierarchy.json", json.dumps(hierarchy.edges()).encode())

    def checksum(self) -> str | None:
        return self._read_json("config.json").get("weights_sha256")

    def saved(self) -> Record | None:
        """The run that can be resumed here, if any. Raises if the folder holds something else."""
        require_usable_by_orbax(self.path)
        if self.latest_step():
            self.logged()  # Raises now if metrics.jsonl is malformed.
            return self.read()
        if self.weights.exists():
            raise UsageError(f"{self.path} holds an exported model; choose another --out")
        names = [f"{name}.json" for name in ("config", "labels", "features", "counts", "hierarchy", "texts")]
        names += [
            "calibration.json",
            self.metrics.name,
            self.checkpoints.name,
            self.events.name,
            self.repeat.name,
        ]
        taken = [name for name in names if (self.path / name).exists()]
        header = self._read_json("config.json", optional=True)
        if taken and not (isinstance(header, dict) and "hypdist_format" in header):
            raise UsageError(f"{self.path} has a {taken[0]} that is not hypdist's; choose another --out")
        return None


def versions() -> dict[str, str]:
    versions = {"hypdist": __version__}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions
