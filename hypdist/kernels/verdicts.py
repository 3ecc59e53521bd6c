"""What the trials of "auto" found: kept in the cache, shared by a job's processes, and reported."""

from __future__ import annotations

import contextlib
import contextvars
import hashlib
import json
import logging
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax

from hypdist import __version__
from hypdist.folders import default_cache
from hypdist.kernels.job import Job
from hypdist.sharding import peers


class Verdict(NamedTuple):
    kernel: bool
    reason: str

    def __str__(self) -> str:
        return f"the loss runs on {'the fused kernel' if self.kernel else 'XLA'}: {self.reason}"


class _Listener(NamedTuple):
    cache: Path | None
    afresh: bool
    heard: list[Verdict]


_listener: contextvars.ContextVar[_Listener | None] = contextvars.ContextVar("listener", default=None)
_known: dict[Job, Verdict] = {}
_logged: set[Verdict] = set()

_CRASHED = Verdict(
    False, "a process began this kernel's trial and has not finished; hypdist doctor tries again"
)


@contextlib.contextmanager
def listening(cache: Path | None = None, *, afresh: bool = False) -> Iterator[list[Verdict]]:
    """Gives the verdicts that are used inside the block, in place of logging them."""
    token = _listener.set(listener := _Listener(cache, afresh, []))
    try:
        yield listener.heard
    finally:
        _listener.reset(token)


def noted(verdict: Verdict) -> Verdict:
    if listener := _listener.get():
        listener.heard.append(verdict)
    elif verdict not in _logged:
        _logged.add(verdict)
        logging.getLogger("hypdist").info("%s", verdict)
    return verdict


def reached(job: Job, trial: Callable[[], Verdict]) -> Verdict:
    """This process's earlier verdict, or the cache's, or else the trial's. The leader's holds for all."""
    cache, afresh, _ = _listener.get() or (None, False, None)

    def decide() -> Verdict:
        return _through_cache(job, trial, cache, afresh)

    if job.shared and peers.count() == 1:
        return noted(
            Verdict(False, "the processes can agree on a trial only after jax.distributed.initialize")
        )
    if afresh or job not in _known:
        # The caller is being traced, perhaps under a mesh. Neither reaches a new thread.
        with ThreadPoolExecutor(1) as thread:
            _known[job] = Verdict(
                *(thread.submit(peers.on_leader, decide) if job.shared else thread.submit(decide)).result()
            )
    return noted(_known[job])


def _through_cache(job: Job, trial: Callable[[], Verdict], cache: Path | None, afresh: bool) -> Verdict:
    question = repr((__version__, jax.__version__, jax.lib.__version__, *job._replace(shared=False)))
    try:
        path = (
            (cache or default_cache())
            / "verdicts"
            / f"{hashlib.sha256(question.encode()).hexdigest()[:32]}.json"
        )
    except ImportError:
        return trial()
    if afresh:  # Whatever crashed may have been mended since.
        for other in path.parent.glob("*.json"):
            if _read(other) == _CRASHED:
                other.unlink(missing_ok=True)
    elif kept := _read(path):
        return kept
    # A kernel can take the whole process down, and must not do so at every start.
    _write(path, question, _CRASHED)
    try:
        _write(path, question, verdict := trial())
    except BaseException:
        with contextlib.suppress(OSError):
            path.unlink()
        raise
    return verdict


def _read(path: Path) -> Verdict | None:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # Absent or damaged.
        kept = json.loads(path.read_bytes())
        return Verdict(kept["kernel"] is True, str(kept["reason"]))
    return None


def _write(path: Path, question: str, verdict: Verdict) -> None:
    with contextlib.suppress(OSError):  # The next process then holds its own trial.
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{uuid.uuid4().hex}")
        partial.write_text(json.dumps({"job": question} | verdict._asdict()))
        partial.replace(path)
