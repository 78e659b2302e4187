"""Read the records of a TFRecord file, without TensorFlow."""

import struct
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import google_crc32c
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError

from keras_ensemblekit.data.sources.features import Features, pop_image
from keras_ensemblekit.data.sources.records import RecordLocation
from keras_ensemblekit.errors import InputError

_HEADER = struct.Struct("<8sI")  # A record's length, and the checksum of the length.
_FOOTER = struct.Struct("<I")  # The checksum of the record.
_CHECKSUM_MASK = 0xA282EAD8
_EXAMPLE_SCHEMA = """
    name: "example.proto"  syntax: "proto3"
    message_type { name: "Example"  field { name: "features" number: 1 type_name: "Features" } }
    message_type { name: "Features"
        field { name: "feature" number: 1 type_name: "Named" label: LABEL_REPEATED } }
    message_type { name: "Named"
        field { name: "key" number: 1 type: TYPE_STRING }
        field { name: "value" number: 2 type_name: "Feature" } }
    message_type { name: "Feature"
        field { name: "bytes" number: 1 type_name: "Bytes" }
        field { name: "floats" number: 2 type_name: "Floats" }
        field { name: "integers" number: 3 type_name: "Integers" } }
    message_type { name: "Bytes"
        field { name: "value" number: 1 type: TYPE_BYTES label: LABEL_REPEATED } }
    message_type { name: "Floats"
        field { name: "value" number: 1 type: TYPE_FLOAT label: LABEL_REPEATED } }
    message_type { name: "Integers"
        field { name: "value" number: 1 type: TYPE_INT64 label: LABEL_REPEATED } }
"""


def read_records(path: Path) -> Iterator[tuple[RecordLocation, Features]]:
    """Yield the location of each record's image within `path`, and its other features."""
    for index, (offset, record) in enumerate(_read_raw_records(path)):
        features = _parse_example(path, index, record)
        image = pop_image(features, f"{path}, record {index}")
        yield RecordLocation(index, offset + record.find(image), len(image)), features


def _read_raw_records(path: Path) -> Iterator[tuple[int, bytes]]:
    """Yield the offset and the bytes of each record, after verifying its checksums."""
    file_size = path.stat().st_size
    index = 0
    with path.open("rb") as file:
        while file.tell() < file_size:
            header = file.read(_HEADER.size).ljust(_HEADER.size, b"\0")
            length_bytes, checksum = _HEADER.unpack(header)
            offset, length = file.tell(), int.from_bytes(length_bytes, "little")
            is_truncated = offset + length + _FOOTER.size > file_size
            if checksum != _compute_checksum(length_bytes) or is_truncated:
                raise _create_corruption_error(path, index)
            record = file.read(length)
            if _FOOTER.unpack(file.read(_FOOTER.size))[0] != _compute_checksum(record):
                raise _create_corruption_error(path, index)
            yield offset, record
            index += 1


def _compute_checksum(data: bytes) -> int:
    """Return the CRC-32C of `data`, rotated and offset as the format prescribes."""
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + _CHECKSUM_MASK) % 2**32


def _create_corruption_error(path: Path, index: int) -> InputError:
    return InputError(
        f"{path} is corrupt or truncated at record {index} (counted from 0), or is compressed. "
        "Download or write it again, uncompressed."
    )


@cache
def _get_example_class() -> Any:
    """Return the equivalent of `tf.train.Example`, built from its schema."""
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_EXAMPLE_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def _parse_example(path: Path, index: int, record: bytes) -> Features:
    try:
        example = _get_example_class().FromString(record)
    except DecodeError as error:
        raise _create_corruption_error(path, index) from error
    features: Features = {}
    for feature in example.features.feature:
        items = [item for _, values in feature.value.ListFields() for item in values.value]
        features[feature.key] = items[0] if len(items) == 1 else items or None
    return features
