"""Choices are measured once: a process keeps its own, and the cache folder keeps them for later ones."""

from __future__ import annotations

import contextlib
import hashlib
import json
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax

from hypdist import __version__
from hypdist.folders import default_cache
from hypdist.kernels.autotuning.choices import Autotuner, Choice
from hypdist.kernels.workload import Workload
from hypdist.sharding import peers

_known: dict[Workload, Choice] = {}

_CRASHED = Choice(
    "xla", None, "a process began to autotune this and has not finished; hypdist doctor tries again"
)
"""Is stored before an accelerator is timed and replaced afterwards, so it remains if the process dies."""


def remembered(workload: Workload, measure: Callable[[], Choice], autotuner: Autotuner) -> Choice:
    """This process's earlier choice, or the cache folder's, or else the one that `measure` makes.

    If the mesh spans several processes, the first one decides, and all take its choice.
    """

    def decide() -> str:
        return _encoded(_through_cache(workload, measure, autotuner))

    if workload.shared and peers.count() == 1:
        return Choice(
            "xla", None, "the processes can autotune together only after jax.distributed.initialize"
        )
    if autotuner.afresh or workload not in _known:
        # The caller is being traced, perhaps under a mesh. Neither reaches a new thread.
        with ThreadPoolExecutor(1) as thread:
            future = thread.submit(peers.on_leader, decide) if workload.shared else thread.submit(decide)
            _known[workload] = _decoded(future.result())
    return _known[workload]


def _through_cache(workload: Workload, measure: Callable[[], Choice], autotuner: Autotuner) -> Choice:
    versions = __version__, jax.__version__, jax.lib.__version__
    key = hashlib.sha256(
        repr((*versions, workload.device.model, workload._replace(shared=False))).encode()
    ).hexdigest()
    try:
        path = (autotuner.cache or default_cache()) / "autotuning" / f"{key[:32]}.json"
    except ImportError:  # The library runs without platformdirs.
        return measure()
    if autotuner.afresh:  # Whatever crashed may have been fixed since.
        for other in path.parent.glob("*.json"):
            if _read(other) == _CRASHED:
                other.unlink(missing_ok=True)
    elif choice := _read(path):
        return choice
    autotuner.settle()
    # A kernel can take the process down, and must not do so at every start.
    if workload.device.platform != "cpu":
        _write(path, _CRASHED)
    try:
        choice = measure()
    except BaseException:
        with contextlib.suppress(OSError):
            path.unlink()
        raise
    _write(path, choice)
    return choice


def _encoded(choice: Choice) -> str:
    return json.dumps(choice.to_json() | {"reason": choice.reason, "seconds_a_logit": choice.seconds_a_logit})


def _decoded(text: str) -> Choice:
    stored = json.loads(text)
    return Choice.from_json(stored, str(stored["reason"]))._replace(seconds_a_logit=stored["seconds_a_logit"])


def _read(path: Path) -> Choice | None:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # Absent or damaged.
        return _decoded(path.read_text())
    return None


def _write(path: Path, choice: Choice) -> None:
    with contextlib.suppress(OSError):  # The next process then measures for itself.
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{uuid.uuid4().hex}")
        partial.write_text(_encoded(choice))
        partial.replace(path)
