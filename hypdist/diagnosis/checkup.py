"""The checks of `hypdist doctor`.

Every process runs every check. If a check fails on any process, all of them report it as failed.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from hypdist import __version__
from hypdist.diagnosis import probes
from hypdist.diagnosis.planning import abstract_run
from hypdist.errors import UsageError
from hypdist.kernels.autotuning.choices import Autotuner
from hypdist.runs import checkpoints
from hypdist.runs.folder import RunFolder, versions
from hypdist.runs.places import make_folder
from hypdist.runs.spec import RunSpec
from hypdist.sharding.mesh import with_auto_axes
from hypdist.sharding.peers import all_gather, is_leader, on_leader
from hypdist.sharding.processes import BatchShare, to_devices
from hypdist.training.state import training_blueprint


class Check(NamedTuple):
    name: str
    ok: bool
    detail: str
    remedy: str | None = None


def examine(
    make_mesh: Callable[[], Mesh], simulated: bool, spec: RunSpec, out: Path, cache: Path | None
) -> Iterator[Check]:
    """Runs the checks in turn and yields each result. If there is no usable mesh, it stops at that.

    Nothing is trained. The checkpoint check saves the initial state of `spec` and reads it back. On an
    accelerator, the kernel and speed checks use the default precision of the head in `spec`.

    Args:
        make_mesh: Makes the mesh to check. It is called here, so that its errors are reported as a check.
        simulated: Whether the user asked for simulated CPU devices, so that running on a CPU is no fault.
        spec: A small run. Its head sets the precision on an accelerator, and its state is the checkpoint.
        out: The folder under which that checkpoint is written.
        cache: Where autotuning stores its choice, if not in the user's cache folder.
    """
    try:
        mesh = with_auto_axes(make_mesh())
        BatchShare.on(mesh)  # Raises if the mesh leaves out a process.
    except (UsageError, RuntimeError) as error:
        yield Check("devices", False, str(error), "check the placement options, and JAX's installation")
        return
    platform = mesh.devices.flat[0].platform
    precision = spec.model.head.fast_precision if platform != "cpu" else "highest"

    def speed() -> str:
        with Autotuner(cache, afresh=True).active() as autotuner:
            timing = probes.speed(mesh, precision)  # Tracing the loss sets `autotuner.choice`.
            return f"{timing}; the loss {autotuner.choice}"  # A choice prints as "runs on XLA: <reason>".

    report_it = "report it, with this output; until then "
    # Each is (name, check, remedy). A check returns a line that says what it found, or raises if it fails.
    checks: list[tuple[str, Callable[[], str], str]] = [
        (
            "devices",
            lambda: _devices(mesh, simulated),
            "install hypdist's extra cuda12 or cuda13, as suits the driver",
        ),
        ("versions", _versions, "install the same versions for every process"),
        ("collective", lambda: _collective(mesh), "check the network; on GPUs, NCCL_DEBUG=INFO says more"),
        ("xla", lambda: probes.agreement(mesh, "xla", "highest"), report_it + "try another version of JAX"),
    ]
    if platform != "cpu":
        kernel = functools.partial(probes.agreement, mesh, "pallas", precision)
        checks.append(("kernel", kernel, report_it + "pass --implementation xla"))
    checks += [
        (
            "checkpoint",
            lambda: _round_trip(mesh, spec, out),
            "name an --out that every process can read and write",
        ),
        ("speed", speed, "free the devices' memory, and run this again"),
    ]
    for name, check, remedy in checks:
        try:
            with jax.set_mesh(mesh):
                ok, detail = True, check()
        except Exception as error:  # A faulty driver may raise anything, and that is what to report.
            first_line = str(error).strip().partition("\n")[0]
            ok, detail = False, first_line[:300] or type(error).__name__
        failed_processes = [process for process, passed in enumerate(all_gather(ok)) if not passed]
        if ok and failed_processes:
            ok, detail = False, f"it failed on the processes {failed_processes}"
        yield Check(name, ok, detail, None if ok else remedy)


def _devices(mesh: Mesh, simulated: bool) -> str:
    kinds = collections.Counter(device.device_kind for device in mesh.devices.flat)
    found = ", ".join(f"{count} × {kind}" for kind, count in kinds.items())
    wants_cpu = simulated or os.environ.get("JAX_PLATFORMS") == "cpu"
    if jax.default_backend() == "cpu" and shutil.which("nvidia-smi") and not wants_cpu:
        raise UsageError(f"this machine has NVIDIA's driver, and JAX sees only {found}")
    return f"{found}; processes: {jax.process_count()}; mesh {'x'.join(map(str, mesh.axis_sizes))}"


def _versions() -> str:
    found = {"hypdist": __version__, "jaxlib": jax.lib.__version__} | versions()
    text = ", ".join(f"{name} {version}" for name, version in found.items())
    if len(set(all_gather(text))) > 1:
        raise UsageError(f"the processes have different versions; this one has {text}")
    return text


def _collective(mesh: Mesh) -> str:
    """Checks a `psum` over all devices, in which the mesh's i-th device holds the vector `numbers + i`."""
    numbers = np.arange(2**18, dtype=np.int32) % 1000  # 1 MiB.
    local_positions = BatchShare.on(mesh).parts  # Where this process's devices are in the mesh.
    local_rows = np.stack([numbers + position for position in local_positions])
    expected = mesh.size * numbers + sum(range(mesh.size))
    summed = jax.shard_map(lambda x: lax.psum(x, mesh.axis_names), in_specs=P(mesh.axis_names), out_specs=P())
    for shard in jax.jit(summed)(to_devices(mesh, local_rows)).addressable_shards:
        if (np.asarray(shard.data) != expected).any():
            raise UsageError(f"a sum over the mesh is wrong on {shard.device}")
    return "a sum over the mesh is right on every device"


def _round_trip(mesh: Mesh, spec: RunSpec, out: Path) -> str:
    """Writes a checkpoint under `out` and reads it back. Then it removes it, and any folders made for it."""
    out_folder = RunFolder(out)
    root = out_folder.path
    # The folders that writing will create, innermost first. Only a local disk has any to remove.
    root_and_parents = (root, *root.parents) if out_folder.local else ()
    new_folders = [path for path in root_and_parents if not path.exists()]
    folder = RunFolder(str(root / on_leader(lambda: f"doctor-{uuid.uuid4().hex[:8]}")))
    # The + 1 makes the classes split unevenly over the head's shards, so that padding is checked too.
    record = abstract_run(spec, classes=1000 * mesh.size + 1, features=1)
    blueprint = training_blueprint(record, mesh)

    def create() -> None:
        with folder.writing():
            make_folder(folder.path)

    on_leader(create)
    try:
        saver = checkpoints.Saver(folder, blueprint, keep=1)
        saver.save(1, blueprint.initial())
        saver.wait()
        checkpoints.restore(folder, 1, blueprint)  # It compares every array's checksum.
    finally:
        if is_leader():
            folder.path.rmtree(missing_ok=True)
            for path in new_folders:
                with contextlib.suppress(OSError):
                    path.rmdir()
    return f"written to {root}, and read back the same"
