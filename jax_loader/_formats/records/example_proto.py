"""The protobuf message of `tf.train.SequenceExample`, without TensorFlow. It parses `tf.train.Example` too."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jax_loader._base.checks import require
from jax_loader._base.errors import BadRecord
from jax_loader._storage.store import Data

# Each message's fields as (name, type, repeated), numbered from 1.
_MESSAGES = {
    "BytesList": [("value", "bytes", True)],
    "FloatList": [("value", "float", True)],
    "Int64List": [("value", "int64", True)],
    "Feature": [("bytes", "BytesList", False), ("float32", "FloatList", False), ("int64", "Int64List", False)],
    "NamedFeature": [("name", "string", False), ("feature", "Feature", False)],
    "Features": [("entries", "NamedFeature", True)],
    "Steps": [("steps", "Feature", True)],
    "NamedSteps": [("name", "string", False), ("feature", "Steps", False)],
    "Sequences": [("entries", "NamedSteps", True)],
    "Example": [("context", "Features", False), ("sequences", "Sequences", False)],
}
LARGE = 16 << 10  # Below this, the copies cost less than the search.
_FIRST, _SECOND = 0x0A, 0x12  # The tags of fields 1 and 2, where they hold a length and bytes.


@functools.cache
def parsers() -> tuple[Callable[[Data], Any], ...]:
    """Of `Example`, `Features` and `Feature`."""
    protobuf = require("google.protobuf.descriptor_pb2", extra="tfrecord", purpose="Parsing tf.Example")
    from google.protobuf import descriptor_pool, message_factory

    file = protobuf.FileDescriptorProto(name="example.proto", package="example", syntax="proto3")
    constants = protobuf.FieldDescriptorProto
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, (field_name, kind, repeated) in enumerate(fields, 1):
            label = constants.LABEL_REPEATED if repeated else constants.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=number, label=label)
            if kind in _MESSAGES:
                field.type, field.type_name = constants.TYPE_MESSAGE, f".example.{kind}"
            else:
                field.type = getattr(constants, f"TYPE_{kind.upper()}")
            if name == "Feature":
                field.oneof_index = 0
        if name == "Feature":
            message.oneof_decl.add(name="kind")
    pool = descriptor_pool.DescriptorPool()  # Our own, so that nothing clashes with TensorFlow's.
    pool.Add(file)
    found = map(pool.FindMessageTypeByName, ("example.Example", "example.Features", "example.Feature"))
    return tuple(message_factory.GetMessageClass(descriptor).FromString for descriptor in found)


def parse_example(data: Data) -> tuple[dict[str, Any], dict[str, Any]]:
    """The features by name, and the feature lists by name. `contents` opens a feature."""
    example, features, _ = parsers()
    try:
        if len(data) >= LARGE and (parts := lift_large_values(data)):
            named = [*((entry.name, entry.feature) for entry in features(parts[0]).entries), *parts[1]]
            if len(found := dict(named)) == len(named):  # Where a name comes twice, their order matters.
                return found, {}
        message = example(data)
    except Exception:  # Each of protobuf's backends has errors of its own.
        raise BadRecord("It is not a valid tf.Example. Pass raw=True to get records as bytes") from None
    found = {entry.name: entry.feature for entry in message.context.entries}
    if not message.HasField("sequences"):
        return found, {}
    return found, {entry.name: entry.feature.steps for entry in message.sequences.entries}


def contents(feature: Any) -> tuple[str | None, Sequence[Any]]:
    """The type and the values. A large byte string is a view of its record."""
    if type(feature) is memoryview:
        return "bytes", (feature,)
    dtype = feature.WhichOneof("kind")
    return dtype, getattr(feature, dtype).value if dtype else ()


class ExampleView:
    """The features of a `tf.Example`, each parsed only if it is asked for. Raises `BadRecord`."""

    def __init__(self, record: Data) -> None:
        self._view = view = memoryview(record)
        self.features: dict[str, tuple[int, int]] = {}  # Where each one's message lies.
        try:
            for start, stop in _repeated(view, *_field(view, 0, len(view), _FIRST)) if view else ():
                name_start, name_stop = _field(view, start, stop, _FIRST)
                self.features[str(view[name_start:name_stop], "utf-8")] = _field(view, name_stop, stop, _SECOND)
        except (ValueError, IndexError):
            raise BadRecord("It is not a valid tf.Example") from None

    def spans(self, name: str) -> list[tuple[int, int]]:
        """Where each byte string lies in the record."""
        start, stop = self._feature(name)
        try:
            return _repeated(self._view, _filling(self._view, start, stop, _FIRST), stop) if start < stop else []
        except (ValueError, IndexError):
            raise BadRecord(f"Its feature {name!r} does not hold byte strings") from None

    def strings(self, name: str) -> list[memoryview]:
        return [self._view[start:stop] for start, stop in self.spans(name)]

    def numbers(self, name: str) -> np.ndarray:
        """A flat array of float32 or int64, which may be a view."""
        view, (start, stop) = self._view, self._feature(name)
        try:  # Packed floats are an array as they stand.
            return np.frombuffer(view[_filling(view, _filling(view, start, stop, _SECOND), stop, _FIRST) : stop], "<f4")
        except (ValueError, IndexError):
            pass
        try:
            dtype, values = contents(parsers()[2](view[start:stop]))
            return np.array(values, {"float32": np.float32, "int64": np.int64, None: np.int64}[dtype])
        except Exception:  # Each of protobuf's backends has errors of its own.
            raise BadRecord(f"Its feature {name!r} does not hold numbers") from None

    def _feature(self, name: str) -> tuple[int, int]:
        if name not in self.features:
            raise BadRecord(f"It has no feature {name!r}")
        return self.features[name]


def lift_large_values(record: Data) -> tuple[bytes, list[tuple[str, memoryview]]] | None:
    """A `Features` message of all the other features, and the name and value of each that is one large byte string.

    It is `None` if there are none, or if the record is not laid out as protobuf's own writers do it.
    """
    view, others, lifted = memoryview(record), [], []
    try:
        kept = at = _filling(view, 0, len(view), _FIRST)
        while at < len(view):
            start, stop = _field(view, at, len(view), _FIRST)
            if stop - start >= LARGE and (found := _lone_string(view, start, stop)):
                others.append(view[kept:at])
                lifted.append(found)
                kept = stop
            at = stop
    except (ValueError, IndexError):
        return None
    return (b"".join([*others, view[kept:]]), lifted) if lifted else None


def _lone_string(view: memoryview, start: int, stop: int) -> tuple[str, memoryview] | None:
    try:
        name_start, name_stop = _field(view, start, stop, _FIRST)
        feature = _filling(view, name_stop, stop, _SECOND)
        value = _filling(view, _filling(view, feature, stop, _FIRST), stop, _FIRST)
    except ValueError:
        return None
    return str(view[name_start:name_stop], "utf-8"), view[value:stop]


def _repeated(view: memoryview, at: int, end: int) -> list[tuple[int, int]]:
    """Where the bytes start and stop of each element of a message's only field."""
    spans = []
    while at < end:
        spans.append(span := _field(view, at, end, _FIRST))
        at = span[1]
    return spans


def _filling(view: memoryview, at: int, end: int, tag: int) -> int:
    """Where the bytes start of a field that reaches to `end`."""
    start, stop = _field(view, at, end, tag)
    if stop != end:
        raise ValueError
    return start


def _field(view: memoryview, at: int, end: int, tag: int) -> tuple[int, int]:
    """Where the bytes of the field at `at` start and stop."""
    if view[at] == tag:
        length = 0
        for shift in 0, 7, 14, 21, 28:
            at += 1
            length |= (view[at] & 0x7F) << shift
            if view[at] < 0x80:
                if at + length < end:
                    return at + 1, at + 1 + length
                break
    raise ValueError
