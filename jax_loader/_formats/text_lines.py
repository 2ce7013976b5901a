"""Random access to the lines of text files, through a stored index."""

import functools

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._base.errors import BadRecord
from jax_loader._formats.text_encoding import Encoding
from jax_loader._formats.text_scan import Survey, joined_scans, scan_file
from jax_loader._storage.arrays import locate
from jax_loader._storage.blocks import Pages
from jax_loader._storage.files import refuse_oversized
from jax_loader._storage.index import shard_index
from jax_loader._storage.indexing.migrations import earlier_surveyed_lines
from jax_loader._storage.scanning import Spans
from jax_loader._storage.unpack import Unpacked


class Lines:
    def __init__(self, data: Unpacked, encoding: str | None, skip_blank: bool, survey: Survey | None = None) -> None:
        self._data = data
        plain = f"lines {encoding} {skip_blank}", 1, data.files
        self.index = shard_index(
            *((survey.kind, 2, data.files) if survey else plain),
            functools.partial(scan_file, data, encoding, skip_blank, survey),
            by_record=("offsets", "kept", *(survey.by_record if survey else ())),
            spans=Spans(data.is_plain, joined_scans),
            released=earlier_surveyed_lines(plain, survey.kind) if survey else [],
        )
        self._encodings = list(self.index["encoding"])
        self._skips = skip_blank
        self._first_offset = np.array(self.index.bounds("offsets"))
        # Each file has one more offset than lines.
        every_line = self._first_offset - np.arange(len(self._first_offset))
        self.bounds: Indices = np.array(self.index.bounds("kept")) if skip_blank else every_line

    def __len__(self) -> int:
        return int(self.bounds[-1])

    def key(self, index: int) -> str:
        numbers, lines = self._places(np.array([index]))
        return f"{self._data.files.path(int(numbers[0]))}, line {lines[0] + 1}"

    def read(self, indices: Indices, pages: Pages | None = None) -> list[str]:
        """These lines, without their line ends."""
        numbers, starts, stops = self._extents(indices)
        refuse_oversized(stops - starts, "The line's size in bytes")
        fetch = self._data.read_ranges
        stored = pages.read(indices, self._extents, fetch) if pages else fetch(numbers, starts, stops)
        texts = []
        for number, data in zip(numbers.tolist(), stored, strict=True):
            try:
                texts.append(str(data, self._encodings[number]).rstrip("\r\n"))
            except UnicodeDecodeError as error:
                raise BadRecord(Encoding(self._encodings[number], 0).complaint(error)) from None
        return texts

    def end_in_file(self, index: int) -> int | None:
        """The offset behind this line's end, unless its file is compressed."""
        numbers, _, stops = self._extents(np.array([index]))
        return int(stops[0]) if self._data.is_plain(int(numbers[0])) else None

    def _extents(self, indices: Indices) -> tuple[Indices, Indices, Indices]:
        numbers, lines = self._places(indices)
        at = self._first_offset[numbers] + lines
        return numbers, self.index["offsets"][at], self.index["offsets"][at + 1]

    def _places(self, indices: Indices) -> tuple[Indices, Indices]:
        numbers = locate(self.bounds, indices)
        self.index.fetch(numbers)
        return numbers, self.index["kept"][indices] if self._skips else indices - self.bounds[numbers]
