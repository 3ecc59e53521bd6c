"""Sending an object to other processes so that they map its arrays, and hold no copy of them."""

from __future__ import annotations

import dataclasses
import functools
import io
import mmap
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import cloudpickle
import jax
import numpy as np

_LEAST_BYTES = 256
"""A smaller array takes no more room than a reference to it."""
_LEAST_JAX_BYTES = 2**16
"""A JAX array of this size or more is shared as a NumPy array is. A smaller one is pickled as usual."""
_ALIGNMENT = 64
"""Arrays start at a multiple of this many bytes, so that JAX can use their memory without a copy."""


@dataclasses.dataclass(frozen=True)
class Shared:
    """A function, pickled with references to files in place of its arrays.

    Grain pickles this to send it to a worker. `__reduce__` makes it arrive there as the function itself.
    """

    pickled: bytes = dataclasses.field(repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.pickled,)

    def __call__(self, *arguments: Any) -> Any:
        return pickle.loads(self.pickled)(*arguments)


def share(function: Callable[..., Any], path: Path) -> Shared:
    """Writes the arrays that `function` holds to `path`, except those that are mapped from a file already."""
    with path.open("wb") as file:
        _Pickler(pickled := io.BytesIO(), file).dump(function)
    return Shared(pickled.getvalue())


class _Place(NamedTuple):
    """Where an array's values are."""

    path: str
    offset: int
    strides: tuple[int, ...] | None
    writable: bool
    """Whether a process may change them. It then sees its own changes alone."""


class _Pickler(cloudpickle.Pickler):
    def __init__(self, pickled: BinaryIO, arrays: BinaryIO) -> None:
        super().__init__(pickled)
        self._arrays = arrays

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, jax.Array) and isinstance(value.dtype, np.dtype):  # Random keys are not.
            if value.nbytes >= _LEAST_JAX_BYTES:
                return jax.device_put, (np.asarray(value),)
        elif type(value) in (np.ndarray, np.memmap) and value.size and not value.dtype.hasobject:
            place = _place_in_its_file(value)
            if place is None and value.nbytes >= _LEAST_BYTES:
                place = self._written(value)
            if place is not None:
                return _array_at, (place, value.shape, value.dtype)
        return super().reducer_override(value)

    def _written(self, array: np.ndarray) -> _Place:
        self._arrays.write(bytes(-self._arrays.tell() % _ALIGNMENT))
        place = _Place(self._arrays.name, self._arrays.tell(), None, array.flags.writeable)
        self._arrays.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return place


def _place_in_its_file(array: np.ndarray) -> _Place | None:
    """For any view of a `np.memmap` whose file still has its name and its values."""
    whole = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if not (isinstance(whole, np.memmap) and isinstance(whole.base, mmap.mmap)):
        return None
    # A copy-on-write map ("c") may have changes that its file lacks.
    if whole.mode == "c" or not Path(whole.filename or "").is_file():
        return None
    offset = whole.offset + array.ctypes.data - whole.ctypes.data
    return _Place(str(whole.filename), offset, array.strides, array.flags.writeable)


def _array_at(place: _Place, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return np.ndarray(shape, dtype, _mapped_file(place.path, place.writable), place.offset, place.strides)


@functools.cache
def _mapped_file(path: str, writable: bool) -> np.memmap:
    """One map serves all the arrays in a file, which may be millions."""
    return np.memmap(path, np.uint8, "c" if writable else "r")
