"""The checks of `hypdist doctor`. Every process runs all of them, and one that fails on any fails on all."""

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
    """`spec` is a small run, whose head and checkpoint stand for the user's."""
    try:
        mesh = with_auto_axes(make_mesh())
        BatchShare.on(mesh)
    except (UsageError, RuntimeError) as error:
        yield Check("devices", False, str(error), "check the placement options, and JAX's installation")
        return
    platform = mesh.devices.flat[0].platform
    precision = spec.model.head.fast_precision if platform != "cpu" else "highest"

    def speed() -> str:
        with Autotuner(cache, afresh=True).active() as autotuner:
            return f"{probes.speed(mesh, precision)}; the loss {autotuner.choice}"

    wrong = "report it, with this output; until then "
    checks: list[tuple[str, Callable[[], str], str]] = [
        (
            "devices",
            lambda: _devices(mesh, simulated),
            "install hypdist's extra cuda12 or cuda13, as suits the driver",
        ),
        ("versions", _versions, "install the same versions for every process"),
        ("collective", lambda: _collective(mesh), "check the network; on GPUs, NCCL_DEBUG=INFO says more"),
        ("xla", lambda: probes.agreement(mesh, "xla", "highest"), wrong + "try another version of JAX"),
    ]
    if platform != "cpu":
        kernel = functools.partial(probes.agreement, mesh, "pallas", precision)
        checks.append(("kernel", kernel, wrong + "pass --implementation xla"))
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
        except Exception as error:  # Whatever a driver raises is the finding.
            ok, detail = False, str(error).strip().partition("\n")[0][:300] or type(error).__name__
        if not all(each := all_gather(ok)) and ok:
            ok, detail = False, f"it failed on the processes {np.flatnonzero(np.logical_not(each)).tolist()}"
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
    """Each device sends 1 MiB of numbers of its own."""
    numbers = np.arange(2**18, dtype=np.int32) % 1000
    own = np.stack([numbers + part for part in BatchShare.on(mesh).parts])
    summed = jax.shard_map(lambda x: lax.psum(x, mesh.axis_names), in_specs=P(mesh.axis_names), out_specs=P())
    for shard in jax.jit(summed)(to_devices(mesh, own)).addressable_shards:
        if (np.asarray(shard.data) != mesh.size * numbers + sum(range(mesh.size))).any():
            raise UsageError(f"a sum over the mesh is wrong on {shard.device}")
    return "a sum over the mesh is right on every device"


def _round_trip(mesh: Mesh, spec: RunSpec, out: Path) -> str:
    root = RunFolder(out).path
    made = [path for path in (root, *root.parents) if RunFolder(out).local and not path.exists()]
    folder = RunFolder(str(root / on_leader(lambda: f"doctor-{uuid.uuid4().hex[:8]}")))
    blueprint = training_blueprint(abstract_run(spec, 1000 * mesh.size + 1, 1), mesh)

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
            for path in made:
                with contextlib.suppress(OSError):
                    path.rmdir()
    return f"written to {root}, and read back the same"
