"""Random access to the items of JSON files, through a stored index. A file holds one array, or a run of objects."""

import functools
import re
from typing import Any

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._base.errors import BadRecord, LoaderError
from jax_loader._formats.text_encoding import HEAD_BYTES, Encoding, text_encoding
from jax_loader._formats.text_scan import Excerpt, Survey
from jax_loader._storage.arrays import Strings, locate
from jax_loader._storage.blocks import Pages
from jax_loader._storage.files import FileSet, refuse_oversized
from jax_loader._storage.index import Found, shard_index
from jax_loader._storage.unpack import Unpacked

_CHUNK_BYTES = 4 << 20
_READ_ONCE = 64 << 20  # What lies beyond is read to find the items, and again to survey them.
_ESCAPE = re.compile(rb"\\.", re.DOTALL)


class ArrayItems:
    """Gives each item's text, as `Lines` gives each line's."""

    def __init__(self, data: Unpacked, encoding: str | None, survey: Survey) -> None:
        self._data = data
        scan = functools.partial(_scan, data, encoding, survey)
        self.index = shard_index(survey.kind, 2, data.files, scan, by_record=("items", *survey.by_record))
        self._encodings, self.bounds = list(self.index["encoding"]), np.array(self.index.bounds("items"))

    def __len__(self) -> int:
        return int(self.bounds[-1])

    def key(self, index: int) -> str:
        number = int(locate(self.bounds, np.array(index)))
        self.index.fetch(np.array([number]))
        line = self.index["items"][index, 2]
        return f"{self._data.files.path(number)}, line {line}, item {index - self.bounds[number] + 1}"

    def read(self, indices: Indices, pages: Pages | None = None) -> list[str]:
        numbers, starts, stops = self._extents(indices)
        refuse_oversized(stops - starts, "The item's size in bytes")
        fetch = self._data.read_ranges
        stored = pages.read(indices, self._extents, fetch) if pages else fetch(numbers, starts, stops)
        ranges = zip(numbers.tolist(), stored, strict=True)
        try:
            return [str(data, (encoding := self._encodings[number])) for number, data in ranges]
        except UnicodeDecodeError as error:
            raise BadRecord(Encoding(encoding, 0).complaint(error)) from None

    def _extents(self, indices: Indices) -> tuple[Indices, Indices, Indices]:
        self.index.fetch(numbers := locate(self.bounds, indices))
        starts, stops, _ = self.index["items"][indices].T
        return numbers, starts, stops


def _scan(data: Unpacked, declared: str | None, survey: Survey, files: FileSet, number: int) -> Found:
    """Each item's first byte, its end and its line. Only brackets, commas and quotes are looked at."""
    (file := Excerpt(data, number)).keep(0, _READ_ONCE)
    encoding = text_encoding(file.read(0, HEAD_BYTES), declared, files.path(number))
    unit, marks = _unit_of(encoding.name), [np.zeros((0, 4), np.int64)]
    depth, line, quoted, escaped, after_mark = 0, 1, False, False, False
    for start in range(encoding.mark_bytes, file.size, _CHUNK_BYTES):
        piece = file.read(start, start + _CHUNK_BYTES)
        raw = np.frombuffer(piece, unit, len(piece) // unit.itemsize).clip(max=127).astype(np.uint8).tobytes()
        plain = _ESCAPE.sub(b"__", b"\\" * escaped + raw)[escaped:]
        codes, escaped = np.frombuffer(plain, np.uint8), plain.endswith(b"\\")
        if not len(at := np.flatnonzero(codes > 32)):
            line += plain.count(b"\n")
            continue
        lines, codes = line + np.flatnonzero(codes == 10).searchsorted(at), codes[at]
        inside = np.logical_xor.accumulate(codes == ord('"')) ^ quoted
        steps = (np.isin(codes, list(b"[{")).view(np.int8) - np.isin(codes, list(b"]}"))) * ~inside
        depths = depth + steps.cumsum(dtype=np.int32)
        is_mark = (depths < 1) | (depths - steps < 1) | ((depths == 1) & (codes == ord(",")) & ~inside)
        kept = is_mark | np.append(after_mark, is_mark[:-1])  # The marks between items, and each item's start.
        marks.append(np.column_stack([start + at[kept] * unit.itemsize, lines[kept], is_mark[kept], codes[kept]]))
        depth, quoted, after_mark, line = int(depths[-1]), inside[-1], is_mark[-1], line + plain.count(b"\n")
    offsets, lines, is_mark, codes = np.concatenate(marks).T
    outer = (is_mark > 0) & (codes != ord(","))
    brackets = bytes(codes[outer].astype(np.uint8))
    if brackets not in (b"[]", b"{}" * (len(brackets) // 2)):
        cause = "it stops before its closing bracket" if depth > 0 else "it has something else outside its brackets"
        raise LoaderError(f"{files.path(number)} is not valid JSON: {cause}. Copy it again, or save JSON Lines")
    if brackets == b"[]":
        first = np.flatnonzero(is_mark == 0)
        items = np.column_stack([offsets[first], offsets[first + 1], lines[first]])
    else:
        first, last = np.flatnonzero(outer).reshape(-1, 2).T
        items = np.column_stack([offsets[first], offsets[last] + unit.itemsize, lines[first]])
    more = survey.examine(file.texts(items[:, 0], items[:, 1], encoding))
    return {"encoding": Strings.of([encoding.name]), "items": items, **more}


def _unit_of(encoding: str) -> np.dtype[Any]:
    bracket = "[[".encode(encoding)[len("[".encode(encoding)) :]
    return np.dtype(f"{'<' if bracket[0] else '>'}u{len(bracket)}")
