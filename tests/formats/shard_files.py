"""Shards written by their formats' own libraries, and ways to look at what a reader gives."""

import contextlib
import io
import tarfile
from unittest import mock

import numpy as np
import pytest

from jax_loader._base.columns import to_records


def write_tar(path, members, mode="w", **options):
    with tarfile.open(path, mode, **options) as tar:
        for name, data in members.items() if isinstance(members, dict) else members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return path


def example(**features):
    from tfrecord import TFRecordWriter

    kinds = {bytes: "byte", int: "int", float: "float"}
    return TFRecordWriter.serialize_tf_example({name: (value, kinds[type(value)]) for name, value in features.items()})


def write_tfrecord(path, records):
    from tfrecord import TFRecordWriter

    with (
        contextlib.closing(TFRecordWriter(str(path))) as writer,
        mock.patch.object(TFRecordWriter, "serialize_tf_example", bytes),
    ):
        for record in records:
            writer.write(record)
    return path


def array_record_library():
    return pytest.importorskip("array_record.python.array_record_module")


def write_array_record(path, records, options="group_size:1"):
    writer = array_record_library().ArrayRecordWriter(str(path), options)
    for record in records:
        writer.write(record)
    writer.close()
    return path


def plain(value):
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def records(reader, indices=None, wanted=None):
    indices = np.arange(len(reader)) if indices is None else np.array(indices)
    found = to_records(reader.read(indices, wanted), len(indices))
    return [{name: plain(value) for name, value in record.items()} for record in found]


def flip_byte(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0xFF
    path.write_bytes(data)


def assert_examples_match(reader, serialized):
    """Compares with the protobuf classes that were generated from TensorFlow's own definitions."""
    from tfrecord.example_pb2 import SequenceExample

    def values(feature):
        return list(getattr(feature, kind).value) if (kind := feature.WhichOneof("kind")) else []

    def listed(value):
        return value if isinstance(value, list) else [] if value is None else [value]

    assert len(reader) == len(serialized) > 0
    for record, data in zip(records(reader), serialized, strict=True):
        message = SequenceExample.FromString(data)
        for name, feature in message.context.feature.items():
            assert listed(record.pop(name)) == values(feature)
        for name, steps in message.feature_lists.feature_list.items():
            assert [listed(step) for step in record.pop(name)] == [values(step) for step in steps.feature]
        assert not any(record.values())
