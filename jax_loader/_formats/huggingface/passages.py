"""Text files as a card may ask for them: by paragraph, by document, or by lines that keep their ends."""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jax_loader._base.columns import Columns, Indices, Kind, Wanted
from jax_loader._base.errors import BadRecord, LoaderError
from jax_loader._formats.text_encoding import Encoding, sniff
from jax_loader._nodes.leaves.reader import FileReader
from jax_loader._storage.arrays import Strings, locate
from jax_loader._storage.files import FileSet, refuse_oversized
from jax_loader._storage.index import Found, shard_index
from jax_loader._storage.unpack import Unpacked

_LINE_END = rb"(?>\r\n|\r|\n)"
SEPARATORS = {"line": re.compile(_LINE_END), "paragraph": re.compile(_LINE_END * 2), "document": None}
_CHUNK_BYTES = 16 << 20


class PassageReader(FileReader):
    kind = "read_text"

    def __init__(self, files: FileSet, encoding: str | None, unit: str) -> None:
        super().__init__(files)
        self._data, self._settings = Unpacked(files), (encoding, unit)
        scan = functools.partial(_scan, self._data, encoding, unit)
        self._index = shard_index(f"passages {encoding} {unit}", 1, files, scan)
        self.bounds = np.array(self._index.bounds("spans"))

    def _depends_on(self) -> tuple[Any, ...]:
        return self.files, self._settings

    def fields(self) -> Mapping[str, Kind]:
        return {"text": "text"}

    def read(self, indices: Indices, wanted: Wanted) -> Columns:
        numbers, (starts, stops) = locate(self.bounds, indices), self._index["spans"][indices].T
        refuse_oversized(stops - starts)
        texts = []
        for name, data in zip(
            self._index["encoding"].take(numbers), self._data.read_ranges(numbers, starts, stops), strict=True
        ):
            try:
                texts.append(str(data, name).replace("\r\n", "\n").replace("\r", "\n"))
            except UnicodeDecodeError as error:
                raise BadRecord(Encoding(name, 0).complaint(error)) from None
        return {"text": texts}


def _scan(data: Unpacked, declared: str | None, unit: str, files: FileSet, number: int) -> Found:
    encoding, _ = sniff(data, number, declared)
    start, size, spans = encoding.mark_bytes, data.size(number), []
    if separator := SEPARATORS[unit]:
        if encoding.unit.itemsize > 1:
            raise LoaderError(f"{files.path(number)} is {encoding.name} text. To read it by {unit}, save it as UTF-8")
        for first, end in _matches(data, number, separator, start):
            if (stop := end if unit == "line" else first) > start:
                spans.append((start, stop))
            start = end
    if start < size or not separator:
        spans.append((start, size))
    return {"spans": np.array(spans, np.int64).reshape(-1, 2), "encoding": Strings.of([encoding.name])}


def _matches(data: Unpacked, number: int, separator: re.Pattern[bytes], start: int) -> Iterator[tuple[int, int]]:
    size = data.size(number)
    while start < size:
        chunk = data.read(number, start, min(start + _CHUNK_BYTES, size))
        # Line ends at a chunk's end may go on in the next one.
        whole = chunk if start + len(chunk) == size else chunk.rstrip(b"\r\n") or chunk
        yield from ((start + found.start(), start + found.end()) for found in separator.finditer(whole))
        start += len(whole)
