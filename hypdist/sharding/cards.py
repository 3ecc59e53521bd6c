"""Compiling for GPUs that this machine lacks. It needs JAX's CUDA plugin, but no GPU or driver."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from jax import Device
from jax.experimental import topologies

from hypdist.choices import CardName
from hypdist.errors import require_choice, require_positive


class Card(NamedTuple):
    """The specifications of one GPU model, as far as XLA's compiler needs them."""

    kind: str
    """The model's name, as `Device.device_kind` gives it."""
    capability: tuple[int, int]
    """The CUDA compute capability: (major, minor)."""
    multiprocessors: int
    lanes: int
    """float32 units in a multiprocessor."""
    shared_kib: int
    """Shared memory in a multiprocessor."""
    cache_mib: int
    """The L2 cache."""
    bytes_per_second: int
    """Memory bandwidth."""
    gigahertz: float
    memory_gib: float

    def description(self) -> str:
        """The card as the text of XLA's GpuTargetConfigProto.

        A thread block may use all of a multiprocessor's shared memory but 1 KiB, which CUDA reserves.
        """
        facts = {
            "threads_per_warp": 32,
            "threads_per_block_limit": 1024,
            "threads_per_core_limit": 2048,
            "registers_per_core_limit": 2**16,
            "registers_per_block_limit": 2**16,
            "block_dim_limit_x": 2**31 - 1,
            "block_dim_limit_y": 2**16 - 1,
            "block_dim_limit_z": 2**16 - 1,
            "shared_memory_per_block": 48 * 2**10,
            "shared_memory_per_block_optin": (self.shared_kib - 1) * 2**10,
            "shared_memory_per_core": self.shared_kib * 2**10,
            "core_count": self.multiprocessors,
            "fpus_per_core": self.lanes,
            "l2_cache_size": self.cache_mib * 2**20,
            "memory_bandwidth": self.bytes_per_second,
            "clock_rate_ghz": self.gigahertz,
            "device_memory_size": int(self.memory_gib * 2**30),
            "cuda_compute_capability": f"{{ major: {self.capability[0]} minor: {self.capability[1]} }}",
        }
        return (
            f"gpu_device_info {{ {' '.join(f'{name}: {value}' for name, value in facts.items())} }} "
            f'platform_name: "CUDA" device_description_str: "{self.kind}" '
            "dnn_version_info { major: 9 minor: 7 } runtime_version { major: 12 minor: 9 }"
        )


CARDS: dict[CardName, Card] = {
    "h100": Card("NVIDIA H100 80GB HBM3", (9, 0), 132, 128, 228, 50, 3_352 * 10**9, 1.98, 79),
    "a100": Card("NVIDIA A100-SXM4-80GB", (8, 0), 108, 64, 164, 40, 2_039 * 10**9, 1.41, 79),
    "l4": Card("NVIDIA L4", (8, 9), 58, 128, 100, 48, 300 * 10**9, 2.04, 22),
    "b200": Card("NVIDIA B200", (10, 0), 148, 128, 228, 126, 8_000 * 10**9, 1.97, 178),
}


def compile_only_devices(name: CardName, count: int) -> Sequence[Device] | None:
    """Makes GPUs that you can compile for but not run on, to find out how much memory a program needs there.

    This takes JAX's CUDA plugin (the extra `cuda12` or `cuda13`), but no card and no driver. Compile under a
    mesh of the devices, and with the first as `jax.default_device`, which the GPU kernels are built for.

    Args:
        name: The card: "h100", "a100", "l4" or "b200".
        count: How many devices to make.

    Returns:
        The devices, or None if the plugin is not installed.

    Raises:
        ValueError: If the card is unknown, or `count` is not positive.

    Example:
        >>> import hypdist
        >>> gpus = hypdist.testing.compile_only_devices("h100", 8)
        >>> hypdist.make_mesh(data=2, devices=gpus or hypdist.testing.simulate_devices(8)).axis_sizes
        (2, 4)
    """
    require_choice("name", name, CARDS)
    require_positive(count=count)
    try:
        described = topologies.get_topology_desc(
            platform="cuda", target_config=CARDS[name].description(), topology=f"1x1x{count}"
        )
    except (RuntimeError, NotImplementedError):
        return None
    return described.devices
