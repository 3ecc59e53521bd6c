"""ArrayRecord files of tf.train.Example, as TensorFlow Datasets writes them, read without TensorFlow."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from hypdist.data.rows import Label, Locator, as_label
from hypdist.errors import UsageError, require_extra

_IMAGE, _LABEL = (b"image", b"image/encoded"), (b"label", b"labels", b"image/class/label")
_BYTES, _INTEGERS = 1, 3


@functools.lru_cache(maxsize=256)
def _reader(path: str) -> Any:
    module = require_extra("array_record.python.array_record_module", "images")
    return module.ArrayRecordReader(path, "readahead_buffer_size:0")


def count(path: str) -> int:
    _reader.cache_clear()  # The file may be a new one.
    if not (reader := _reader(path)).ok():
        raise UsageError(f"cannot read {path} as an ArrayRecord file")
    return reader.num_records()


def read(locator: Locator) -> tuple[bytes, list[Label]]:
    """A record's encoded image, and its labels."""
    try:
        (record,) = _reader(locator.path).read([locator.record])
        entries = (dict(_fields(entry)) for _, features in _fields(record) for _, entry in _fields(features))
        found = {entry[1]: entry[2] for entry in entries}
        (image,) = next(_values(found[key]) for key in _IMAGE if key in found)
        labels = next((_values(found[key]) for key in _LABEL if key in found), [])
        return memoryview(image).tobytes(), [
            as_label(one.decode()) if isinstance(one, bytes) else one for one in labels if one != -1
        ]
    except (RuntimeError, ValueError, LookupError, TypeError, StopIteration):
        raise UsageError(f"{locator} is not a tf.train.Example with an encoded image and a label") from None


def example(image: bytes, label: str) -> bytes:
    """The record that `read` takes."""

    def field(number: int, content: bytes) -> bytes:
        size, head = len(content), [number << 3 | 2]
        while size > 127:
            head.append(size & 127 | 128)
            size >>= 7
        return bytes([*head, size]) + content

    features = {_IMAGE[0]: image, _LABEL[0]: label.encode()}
    entries = (field(1, key) + field(2, field(_BYTES, field(1, value))) for key, value in features.items())
    return field(1, b"".join(field(1, entry) for entry in entries))


def _values(feature: bytes) -> list[Any]:
    ((kind, content),) = _fields(feature)
    values = [value for _, value in _fields(content)]
    if kind == _INTEGERS and values and isinstance(packed := values[0], bytes):
        values, at = [], 0
        while at < len(packed):
            value, at = _varint(packed, at)
            values.append(value)
    elif kind not in (_BYTES, _INTEGERS):
        raise ValueError
    return values


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """A protocol buffer's integers and strings, with their fields' numbers."""
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        value, at = _varint(message, at)
        if tag & 7 not in (0, 2) or (tag & 7 and not 0 <= value <= len(message) - at):
            raise ValueError
        yield tag >> 3, message[at : (at := at + value)] if tag & 7 else value


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        value |= (data[at + index] & 127) << 7 * index
        if data[at + index] < 128:
            return value - (value >> 63 << 64), at + index + 1
    raise ValueError
