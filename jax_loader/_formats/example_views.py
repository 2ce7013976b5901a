"""Lifts large byte strings out of a `tf.Example` as views. Protobuf would copy each twice."""

from __future__ import annotations

from jax_loader._storage.store import Data

LARGE = 16 << 10  # Below this, the copies cost less than the search.
_FIRST, _SECOND = 0x0A, 0x12  # The tags of fields 1 and 2, where they hold a length and bytes.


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
