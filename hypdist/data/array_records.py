"""ArrayRecord files of tf.train.Example, as TensorFlow Datasets writes them, read without TensorFlow."""

from __future__ import annotations

import functools
from typing import Any

from hypdist.data.rows import Label, Locator, as_label
from hypdist.errors import UsageError, require_extra

_IMAGE, _LABEL = ("image", "image/encoded"), ("label", "labels", "image/class/label")

_SCHEMA = """
name: "example.proto"
message_type {
  name: "Example"
  field { name: "features" number: 1 type: TYPE_MESSAGE type_name: "Features" }
}
message_type {
  name: "Features"
  field { name: "feature" number: 1 type: TYPE_MESSAGE type_name: "FeatureEntry" label: LABEL_REPEATED }
  nested_type {
    name: "FeatureEntry"
    options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING }
    field { name: "value" number: 2 type: TYPE_MESSAGE type_name: "Feature" }
  }
}
message_type {
  name: "Feature"
  field { name: "bytes_list" number: 1 type: TYPE_MESSAGE type_name: "Bytes" }
  field { name: "int64_list" number: 3 type: TYPE_MESSAGE type_name: "Integers" }
}
message_type { name: "Bytes" field { name: "value" number: 1 type: TYPE_BYTES label: LABEL_REPEATED } }
message_type { name: "Integers" field { name: "value" number: 1 type: TYPE_INT64 label: LABEL_REPEATED } }
"""
"""As much of tf.train.Example as images and labels need."""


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
    message = _example_class()
    from google.protobuf.message import DecodeError

    try:
        (record,) = _reader(locator.path).read([locator.record])
        features = message.FromString(record).features.feature
        (image,) = next(features[key] for key in _IMAGE if key in features).bytes_list.value
        labels = next((_labels(features[key]) for key in _LABEL if key in features), [])
    except (RuntimeError, ValueError, StopIteration, DecodeError):
        raise UsageError(f"{locator} is not a tf.train.Example with an encoded image and a label") from None
    return image, labels


def _labels(feature: Any) -> list[Label]:
    """A record's labels. TensorFlow Datasets writes −1 for an example that has none."""
    if feature.HasField("bytes_list"):
        return [as_label(text.decode()) for text in feature.bytes_list.value]
    if feature.HasField("int64_list"):
        return [number for number in feature.int64_list.value if number != -1]
    raise ValueError("labels are texts or integers")


def example(image: bytes, label: str) -> bytes:
    """The record that `read` takes."""
    message = _example_class()()
    for key, value in (_IMAGE[0], image), (_LABEL[0], label.encode()):
        message.features.feature[key].bytes_list.value.append(value)
    return message.SerializeToString(deterministic=True)


@functools.cache
def _example_class() -> Any:
    require_extra("google.protobuf", "images")
    from google.protobuf import descriptor_pb2, message_factory, text_format

    schema = text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto())
    return message_factory.GetMessages([schema])["Example"]
