"""Grain worker processes that share their parent's arrays, take no accelerator, and end with it."""

from __future__ import annotations

import contextlib
import itertools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Generator, Iterator
from typing import TypeVar

import jax

from hypdist.data import mapped
from hypdist.data.cache import Cache

Result = TypeVar("Result")


def in_workers(
    function: Callable[[int], Result], steps: range, workers: int, cache: Cache
) -> Generator[Result]:
    """`map(function, steps)`, with the workers taking the steps in turn. Closing it ends them."""
    import grain  # Predicting does without it.

    with contextlib.ExitStack() as running:
        with cache.scratch() as folder, _children_on_cpu():
            with cache.writing():
                shared = mapped.share(function, folder / "arrays")
            made = grain.MapDataset.range(steps.start, steps.stop).map(shared)
            no_threads = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
            stream = made.to_iter_dataset(no_threads).mp_prefetch(
                grain.MultiprocessingOptions(workers, per_worker_buffer_size=2), worker_init_fn=_set_up
            )
            iterator = running.enter_context(contextlib.closing(iter(stream)))
            # A worker that has given a result has mapped the arrays, which outlive their file's name.
            first = list(itertools.islice(iterator, workers))
        while first:
            yield first.pop(0)
        yield from iterator


@contextlib.contextmanager
def _children_on_cpu() -> Iterator[None]:
    """A worker imports the user's script, which may use JAX, before any code of ours runs in it."""
    before = os.environ.get("JAX_PLATFORMS")
    os.environ["JAX_PLATFORMS"] = "cpu"
    try:
        yield
    finally:
        if before is None:
            del os.environ["JAX_PLATFORMS"]
        else:
            os.environ["JAX_PLATFORMS"] = before


def _set_up(*_: int) -> None:
    """Runs first in each worker: keeps it on the CPU, and makes it exit when its parent does.

    Ctrl-C or SIGTERM may reach the whole process group. A worker ignores both, so that its parent still gets
    batches until it has saved the run.
    """
    jax.config.update("jax_platforms", "cpu")  # The user's script may have named another.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)

    def watch() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
