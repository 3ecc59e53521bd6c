"""`hypdist plan`."""

from __future__ import annotations

import dataclasses
import json
import math

from hypdist.choices import CardName, Json
from hypdist.cli.arguments import Flag
from hypdist.config.settings import Architecture
from hypdist.errors import UsageError, mesh_shape, require_positive
from hypdist.model.kinds import ENCODERS, encoder_settings, is_factory

_COLUMNS = ("parameters", "optimizer_state", "temporaries", "total", "communicated")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan(Architecture):
    """Find a step's memory and traffic on each device, without the devices or the data."""

    classes: int
    """How many classes there are."""
    batch_size: int = 512
    """Examples a step, over all devices."""
    features: int = 1
    """How many input features a bag encoder embeds. With 1, it adds next to nothing to the head's figures."""
    tokens: int = 32
    """How many tokens a text has on average, for a pretrained encoder."""
    mesh: str | None = None
    """DATAxMODEL: how many ways to split the batch and the classes."""
    devices: int | None = None
    """Compare all meshes of this many devices, instead."""
    device: CardName | None = None
    """Compile for this GPU model, which this machine need not have. Needs JAX's CUDA plugin."""
    memory: float | None = None
    """GiB on each device, to suggest a mesh that fits. Default: that of --device."""
    json: Flag = False
    """Print one JSON object, in bytes."""

    def run(self) -> None:
        require_positive(
            classes=self.classes,
            features=self.features,
            tokens=self.tokens,
            devices=self.devices,
            memory=self.memory,
        )
        if self.mesh and self.devices not in (None, math.prod(mesh_shape(self.mesh))):
            raise UsageError(f"mesh {self.mesh} does not have {self.devices} devices; give one of the two")
        if self.mesh:
            shapes = [mesh_shape(self.mesh)]
            count = math.prod(shapes[0])
        else:
            count = self.devices or 1
            shapes = [(n, count // n) for n in range(1, count + 1) if count % n == 0]

        from hypdist.config.resolution import planned
        from hypdist.diagnosis import planning
        from hypdist.sharding import cards
        from hypdist.sharding.mesh import make_mesh, real_or_simulated_devices

        devices = cards.compile_only_devices(self.device, count) if self.device else None
        if not devices:  # No card was named, or JAX's CUDA plugin is missing.
            devices = real_or_simulated_devices(count)
        platform = "gpu" if self.device else devices[0].platform
        if is_factory(self.encoder):
            raise UsageError(
                "plan cannot know the input of your own encoder; leave --encoder out for the head's part"
            )
        encoder = ENCODERS.spec(encoder_settings(self.encoder))
        if featurizer := encoder.given_featurizer():  # Such as a pretrained encoder's tokenizer.
            spec = planned(self, platform, featurizer.takes, featurizer.output_width)
        else:
            spec = planned(self, platform, encoder.usual_rows, classes=self.classes)
        record = planning.abstract_run(spec, self.classes, self.features)
        costs = [
            planning.cost(record, make_mesh(*shape, devices=devices), self.implementation, self.tokens)
            for shape in shapes
        ]
        memory = self.memory or (self.device and cards.CARDS[self.device].memory_gib)
        best = planning.suggest(costs, (memory or math.inf) * 2**30)
        meshes = [
            {"mesh": cost.mesh} | {f"{name}_bytes": getattr(cost, name) for name in _COLUMNS}
            for cost in costs
        ]
        # Without the CUDA plugin, the step was compiled for some other device than --device.
        on_another_card = bool(self.device and devices[0].device_kind != cards.CARDS[self.device].kind)
        only_mesh = meshes[0] if len(meshes) == 1 else {}  # Its figures are repeated at the top level.
        answer = only_mesh | {
            "platform": devices[0].platform,
            "device": devices[0].device_kind,
            "estimate": devices[0].platform == "cpu" or on_another_card,
            "meshes": meshes,
            "suggested": best and best.mesh,
        }
        print(json.dumps(answer) if self.json else self._text(answer, memory))

    def _text(self, answer: dict[str, Json], memory: float | None) -> str:
        from rich.filesize import decimal

        lines = [f"{'each device':12}" + "".join(f"{name.replace('_', ' '):>17}" for name in _COLUMNS)]
        for mesh in answer["meshes"]:
            sizes = (decimal(mesh[f"{name}_bytes"]) for name in _COLUMNS)
            lines.append(f"{mesh['mesh']:12}" + "".join(f"{size:>17}" for size in sizes))
        if answer["estimate"] and self.device:
            lines.append(
                f"These are estimates, compiled for {answer['device']}. For the {self.device}'s own "
                "compiler, install JAX's CUDA plugin: hypdist's extra cuda12 or cuda13."
            )
        elif answer["estimate"]:
            lines.append(
                "Compiled for CPUs. On GPUs or TPUs these are estimates, the temporaries most of all."
            )
        else:
            lines.append(f"Compiled for {answer['device']}.")
        if not answer["suggested"]:
            lines.append(
                f"None fits in {memory:g} GiB; try --table-dtype bfloat16, --negatives, "
                "--optimizer adagrad or more devices."
            )
        elif memory or len(answer["meshes"]) > 1:
            lines.append(f"Suggested: --mesh {answer['suggested']}, which sends the least of those that fit.")
        return "\n".join(lines)
