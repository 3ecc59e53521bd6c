"""Several processes on one mesh: starting them, and the share of a batch that each takes."""

from __future__ import annotations

import importlib.util
import os
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from hypdist.errors import UsageError
from hypdist.sharding.layout import Tree
from hypdist.sharding.visible import own_gpus


def start(
    coordinator: str | None, count: int | None, index: int | None, cluster: str | None, timeout: int
) -> None:
    """Connects this process to the others of its job, unless it is connected already.

    Args:
        coordinator: The host:port of process 0.
        count: The number of processes.
        index: This process's number.
        cluster: The launcher from which JAX detects the three above, or "auto" for any. None detects nothing.
        timeout: The seconds to wait for another process's heartbeat, or for it to shut down.
    """
    if jax.distributed.is_initialized():
        return
    if cluster == "k8s" and importlib.util.find_spec("kubernetes") is None:
        raise UsageError("--cluster k8s needs Kubernetes' client; install hypdist's extra k8s")
    # JAX's own service would swallow SIGTERM, which the trainer handles along with Ctrl-C.
    jax.config.update("jax_enable_preemption_service", False)
    # By default the coordinator listens on every interface, even if it was given a loopback address.
    is_loopback = coordinator is not None and coordinator.startswith(("127.", "localhost:", "[::1]:"))
    # To JAX, None means "try every launcher", and "deactivate" means "try none".
    detection = None if cluster == "auto" else (cluster or "deactivate")
    try:
        jax.distributed.initialize(
            coordinator,
            count,
            index,
            cluster_detection_method=detection,
            coordinator_bind_address=coordinator if is_loopback else None,
            heartbeat_timeout_seconds=timeout,
            shutdown_timeout_seconds=timeout,
        )
    except (ValueError, KeyError, RuntimeError) as error:
        how = f"--cluster {cluster}" if cluster else f"--coordinator {coordinator}"
        raise UsageError(f"cannot join the other processes with {how}: {error!r:.300}") from None
    # Under a launcher, `initialize` has just limited this process to one GPU. Give it its whole share.
    if cluster and (gpus := own_gpus(os.environ)):
        for platform in ("cuda", "rocm"):
            jax.config.update(f"jax_{platform}_visible_devices", gpus)


def avoid_cached_programs() -> None:
    """Turns off JAX's persistent compilation cache in a job of several processes.

    Only the leader writes to it, so on a node's own disk some processes find a program and others compile
    it. GPUs autotune together, and those that compile would wait for ever. On CPUs the first step hangs.
    """
    if jax.process_count() > 1:
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()  # JAX reads that option once, at a process's first compilation.


class BatchShare(NamedTuple):
    """This process's share of a batch, which is cut into one part for each device of the mesh."""

    parts: tuple[int, ...] = (0,)
    """The positions of this process's devices in the mesh."""
    devices: int = 1
    """The number of devices in the mesh."""

    @classmethod
    def on(cls, mesh: Mesh) -> BatchShare:
        owners = [device.process_index for device in mesh.devices.flat]
        if len(set(owners)) < jax.process_count():
            raise UsageError(
                f"a mesh of {mesh.size} devices leaves out some of the {jax.process_count()} processes; "
                f"make --mesh cover all {jax.device_count()} devices"
            )
        return cls(tuple(i for i, owner in enumerate(owners) if owner == jax.process_index()), len(owners))

    def of(self, array: np.ndarray) -> np.ndarray:
        """Selects this process's entries from a vector that has one entry for each row of the batch."""
        if len(self.parts) == self.devices:
            return array
        by_device = array.reshape(self.devices, -1)
        return by_device[list(self.parts)].ravel()


def to_devices(mesh: Mesh, share: Tree) -> Tree:
    """Builds global arrays, split over every device of the mesh, from each process's share of the rows."""
    sharding = NamedSharding(mesh, P(mesh.axis_names))
    if jax.process_count() == 1:
        return jax.device_put(share, sharding)
    return jax.tree.map(lambda leaf: jax.make_array_from_process_local_data(sharding, leaf), share)
