from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_loader as jl
from jax_loader._base.errors import BadRecord
from jax_loader._formats.records import example_proto
from jax_loader._formats.records import example_proto as example_views
from jax_loader._formats.records.example_proto import contents, parse_example
from tests.formats.shard_files import example, write_tfrecord

PHOTO = np.random.default_rng(0).bytes(example_views.LARGE)


def parsed(record, large):
    with mock.patch.object(example_proto, "LARGE", large), mock.patch.object(example_views, "LARGE", large):
        try:
            features, sequences = parse_example(record)
        except BadRecord:
            return None
    opened = {name: contents(feature) for name, feature in features.items()}
    return {name: (dtype, list(values)) for name, (dtype, values) in opened.items()}, set(sequences)


def nest(number, payload):
    return bytes([number << 3 | 2, len(payload) & 0x7F | 0x80, len(payload) >> 7]) + payload


def entry(name, kind, values):
    return nest(1, nest(1, name) + nest(2, nest(kind, b"".join(nest(1, value) for value in values))))


def test_a_large_value_is_a_view_of_its_record():
    record = example(a=1, photo=PHOTO, small=b"s", z=PHOTO[::-1])
    features = parse_example(record)[0]
    assert [name for name, feature in sorted(features.items()) if type(feature) is memoryview] == ["photo", "z"]
    assert features["photo"].obj is record
    assert parsed(record, example_views.LARGE) == parsed(record, 10**9)


@settings(max_examples=600, deadline=None, derandomize=True, database=None)
@given(
    st.lists(
        st.builds(
            entry,
            st.sampled_from([b"a", b"b", b"c", b"", "é".encode(), b"\xff"]),
            st.sampled_from([1, 1, 1, 3]),
            st.lists(st.binary(max_size=4), max_size=2),
        ),
        max_size=4,
    ),
    st.sampled_from([b"", b"", b"", nest(2, nest(1, nest(1, b"steps"))), nest(1, entry(b"a", 1, [b"late"])), b"\n"]),
    st.lists(st.tuples(st.integers(0, 80), st.sampled_from([0, 1, 0x0A, 0x12, 0x80, 0xFF])), max_size=1),
)
def test_any_record_parses_as_protobuf_alone_parses_it(entries, after, harms):
    record = bytearray(nest(1, b"".join(entries)) + after)
    for place, byte in harms:
        record[place % len(record)] = byte
    assert parsed(bytes(record), 0) == parsed(bytes(record), 10**9)


@pytest.mark.parametrize("others", [[], [b"second"]])
def test_users_get_bytes(tmp_path, others):
    from tfrecord import TFRecordWriter

    second = TFRecordWriter.serialize_tf_example({"photo": ([b"first", *others], "byte")})
    source = jl.read_tfrecord(write_tfrecord(tmp_path / "x", [example(photo=PHOTO), second]))
    for value in source[0]["photo"], source.map(lambda record: record)[0]["photo"]:
        (value,) = value if others else [value]
        assert type(value) is bytes and value == PHOTO
