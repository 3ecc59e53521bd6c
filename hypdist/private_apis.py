"""Every private name of another library that hypdist uses. Each has a test in tests/test_private_apis.py.

When a new version of JAX or etils breaks one, this is the file to change.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from hypdist.errors import UsageError


def distributed_state() -> Any:
    """What `jax.distributed.initialize` has set up: its `client`, `num_processes` and `process_id`.

    The client is the only way to the coordinator's key-value store. Orbax takes it too.
    """
    return importlib.import_module("jax._src.distributed").global_state


def wrap_gpu_interpreter(on_start: Callable[[Any, Any], None], on_end: Callable[[Any], None]) -> None:
    """Has the Mosaic GPU interpreter call these as each device starts and ends a kernel.

    `on_start` gets the launch's interpreter parameters and its shared memory, and `on_end` that memory.
    """
    callbacks: Any = importlib.import_module("jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks")
    start, end = callbacks._initialize_shared_memory, callbacks._clean_up_shared_memory

    def started(**arguments: Any) -> Any:
        token = start(**arguments)
        on_start(arguments["interpret_params"], callbacks._get_shared_memory())
        return token

    def ended(token: Any) -> Any:
        on_end(callbacks._get_shared_memory())
        return end(token)

    callbacks._initialize_shared_memory, callbacks._clean_up_shared_memory = started, ended


class UncachedListings:
    """Mixed into an etils path, it stops fsspec from remembering what a bucket's folder held."""

    @property
    def _backend(self) -> Any:
        backend = super()._backend  # type: ignore[misc]
        try:
            if hasattr(backend, "fs"):
                backend.fs(str(self)).dircache.use_listings_cache = False
        except ImportError as error:
            raise UsageError(f"cannot use {self}: {error}") from None
        return backend
