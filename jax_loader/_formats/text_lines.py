"""Random access to the lines of text files, through a stored index."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._base.errors import BadRecord, LoaderError
from jax_loader._formats.text_encoding import HEAD_BYTES, Encoding, encoding_of, scan_lines
from jax_loader._storage.files import FileSet, refuse_oversized
from jax_loader._storage.index import Found, shard_index
from jax_loader._storage.listing import Options, Paths, find_files
from jax_loader._storage.rows import locate
from jax_loader._storage.strings import Strings
from jax_loader._storage.unpack import Unpacked

_CHUNK_BYTES = 4 << 20
_NOT_TEXT = {
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard. Unpack it, or compress it with gzip, bzip2 or xz",
    b"PK\x03\x04": "a zip archive or an .xlsx workbook. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an .xls workbook. Save it as CSV",
    b"PAR1\x15": "a Parquet file. Read it with jl.read_parquet",
}


def suffix_of(name: str) -> str:
    """The extension under any compression."""
    found = re.search(r"(\.\w+?)?(\.(gz|bz2|xz))?$", name.lower())
    return (found and found[1]) or ""


def find_preferring(paths: Paths, options: Options, choices: Sequence[Sequence[str] | None], what: str) -> FileSet:
    """The files with the first choice of extensions that any file has. `None` stands for any extension."""
    paths = list(paths) if hasattr(paths, "__next__") else paths  # type: ignore[arg-type]
    suffixes, *others = choices
    try:
        return find_files(paths, options, keep=lambda name: suffixes is None or suffix_of(name) in suffixes, what=what)
    except FileNotFoundError:
        if not others:
            raise
    return find_preferring(paths, options, others, what)


def sniff(data: Unpacked, number: int, declared: str | None) -> tuple[Encoding, str]:
    """A file's encoding, and the start of its text."""
    head = data.read(number, 0, HEAD_BYTES)
    for magic, what in _NOT_TEXT.items():
        if head.startswith(magic):
            raise LoaderError(f"{data.files.path(number)} is not text: it is {what}")
    encoding = encoding_of(head, declared)
    return encoding, head[encoding.mark_bytes :].decode(encoding.name, "replace")


class Lines:
    def __init__(self, data: Unpacked, encoding: str | None, skip_blank: bool) -> None:
        self._data = data
        scan = functools.partial(_scan, data, encoding, skip_blank)
        self._index = shard_index(f"lines {encoding} {skip_blank}", 1, data.files, scan)
        self._encodings = list(self._index["encoding"])
        self._skips = skip_blank
        self._first_offset = np.array(self._index.bounds("offsets"))
        # Each file has one more offset than lines.
        every_line = self._first_offset - np.arange(len(self._first_offset))
        self.bounds: Indices = np.array(self._index.bounds("kept")) if skip_blank else every_line

    def __len__(self) -> int:
        return int(self.bounds[-1])

    def key(self, index: int) -> str:
        numbers, lines = self._places(np.array([index]))
        return f"{self._data.files.path(int(numbers[0]))}, line {lines[0] + 1}"

    def read(self, indices: Indices) -> list[str]:
        """These lines, without their line ends."""
        numbers, lines = self._places(indices)
        at = self._first_offset[numbers] + lines
        starts, stops = self._index["offsets"][at], self._index["offsets"][at + 1]
        refuse_oversized(stops - starts, "The line's size in bytes")
        texts = []
        for number, data in zip(numbers.tolist(), self._data.read_ranges(numbers, starts, stops), strict=True):
            try:
                texts.append(str(data, self._encodings[number]).rstrip("\r\n"))
            except UnicodeDecodeError as error:
                raise BadRecord(Encoding(self._encodings[number], 0).complaint(error)) from None
        return texts

    def _places(self, indices: Indices) -> tuple[Indices, Indices]:
        numbers = locate(self.bounds, indices)
        return numbers, self._index["kept"][indices] if self._skips else indices - self.bounds[numbers]


def _scan(data: Unpacked, declared: str | None, skip_blank: bool, files: FileSet, number: int) -> Found:
    encoding, _ = sniff(data, number, declared)
    starts = range(encoding.mark_bytes, data.size(number), _CHUNK_BYTES)
    offsets, filled = scan_lines((data.read(number, start, start + _CHUNK_BYTES) for start in starts), encoding)
    kept = np.flatnonzero(filled) if skip_blank else np.zeros(0, np.int64)
    return {"encoding": Strings.of([encoding.name]), "offsets": offsets, "kept": kept}
