"""All that the choice of a backend depends on."""

from __future__ import annotations

import re
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import AbstractMesh

from hypdist import cores
from hypdist.kernels.blocks import Shape
from hypdist.kernels.tile import Formula

_CAPABILITIES = {
    r"\bA[18]00\b": (8, 0),
    r"\bA[14]0G?\b|RTX 30": (8, 6),
    r"\bL40?S?\b|RTX 40": (8, 9),
    r"\bG?H\d{2,3}": (9, 0),
    r"\bG?B200": (10, 0),
    r"RTX 50": (12, 0),
}


class Device(NamedTuple):
    platform: str  # "cpu", "gpu" or "tpu"
    kind: str

    @classmethod
    def of(cls, mesh: AbstractMesh) -> Device:
        """The mesh's kind of device, which need not be present; without a mesh, JAX's default one."""
        device = mesh.abstract_device or jax.devices()[0]
        return cls("gpu" if device.platform in ("cuda", "rocm") else device.platform, device.device_kind)

    def present(self) -> jax.Device | None:
        """One of this process's devices of that kind, or None."""
        return next((device for device in jax.local_devices() if device.device_kind == self.kind), None)

    @property
    def capability(self) -> tuple[int, int] | None:
        """An NVIDIA card's compute capability. An absent one has only its name to go by."""
        if self.platform != "gpu":
            return None
        if device := self.present():
            version = re.fullmatch(r"(\d+)\.(\d+)", getattr(device, "compute_capability", ""))
            return (int(version[1]), int(version[2])) if version else None  # AMD's are named otherwise.
        return next((found for name, found in _CAPABILITIES.items() if re.search(name, self.kind)), None)

    def working_at_once(self, mesh_size: int) -> int:
        """How many of a mesh's devices compete for this process's cores and caches."""
        if self.platform != "cpu":
            return 1
        return max(1, min(mesh_size, jax.local_device_count(), cores.usable_cores()))

    @property
    def model(self) -> str:
        """The hardware's name in the autotuning cache. `kind` will not do for CPUs, which all have "cpu"."""
        return f"{cores.processor()}, {cores.usable_cores()} cores" if self.platform == "cpu" else self.kind


class Workload(NamedTuple):
    """One device's part in a loss, `top_k` or `label_ranks`."""

    device: Device
    size: Shape
    """The rows and classes that it scores."""
    dim: int
    formula: Formula
    dtype: np.dtype
    shared: bool = False
    """Whether the mesh spans several processes."""
    k: int = 0
    """How many classes `top_k` finds, or else 0."""
    devices: int = 1
    """How many devices compete for this process's cores: see `Device.working_at_once`."""
    ranked: int = 0
    """How many ids `label_ranks` has for a row, labels and excluded classes together, or else 0."""

    @property
    def is_loss(self) -> bool:
        return not (self.k or self.ranked)

    @property
    def name(self) -> str:
        if self.is_loss:
            return "the loss"
        return "top_k" if self.k else "label_ranks"
