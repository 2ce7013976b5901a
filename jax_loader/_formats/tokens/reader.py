"""Files of token numbers: windows of a fixed length, or whole documents."""

import itertools
from collections.abc import Mapping
from typing import Any, Literal, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from jax_loader._base.checks import one_of, whole_number
from jax_loader._base.columns import Column, Columns, Indices, Kind, Wanted, empty_aligned
from jax_loader._base.errors import BadRecord, escaping_errors
from jax_loader._formats.shards import PagedReader
from jax_loader._formats.tokens.layout import Layout, layouts_of, megatron_index, token_files
from jax_loader._nodes.leaves.reader import Reader, ReaderTraits
from jax_loader._source import Source, source_of
from jax_loader._state.cursor import Identity, digest
from jax_loader._storage.arrays import bounds_of, locate
from jax_loader._storage.files import refuse_oversized
from jax_loader._storage.listing import Options, Path, Paths, with_index


@escaping_errors()
def read_tokens(
    paths: Paths,
    length: int | None,
    *,
    dtype: DTypeLike | None = None,
    overlap: int = 0,
    tail: Literal["drop", "pad"] = "drop",
    pad_value: int = 0,
    index: Path | None = None,
    storage_options: Options = None,
) -> Source:
    """Reads flat token files, `.npy` files or Megatron `.bin` and `.idx` pairs, as records with a `tokens` field.

    Args:
        paths: A file, folder, glob, brace pattern or list of them, local or an fsspec URL. A Megatron pair may be
            named by either file, or by the path without the extension.
        length: The tokens in each record, as int32. A window never spans two files. `None` gives the whole documents
            of a Megatron pair, or the rows of a 2-D `.npy`.
        dtype: How a file without a header or index stores its tokens, such as `"uint16"`.
        overlap: How many tokens each window shares with the next. With `length=n + 1, overlap=1`, `tokens[:-1]` and
            `tokens[1:]` are `n` inputs and their targets, and no target is skipped.
        tail: `"drop"` leaves out each file's last partial window. `"pad"` fills it with `pad_value`, and adds a
            `loss_mask` field that is true once for every token: it is false on padding, and on tokens that the
            window before had too.
        pad_value: The token that pads a tail.
        index: The folder or URL that `jax-loader index --index` wrote to, if the index is not beside the data.
        storage_options: Passed to the fsspec file system.

    Example:
        >>> np.arange(7, dtype="uint16").tofile("tokens.bin")
        >>> [row["tokens"].tolist() for row in jl.read_tokens("tokens.bin", 4, dtype="uint16", overlap=1)]
        [[0, 1, 2, 3], [3, 4, 5, 6]]
    """
    storage_options = with_index(storage_options, index, paths)
    padded = one_of("tail", tail, ("drop", "pad")) == "pad"
    if padded and length is None:
        raise ValueError("tail='pad' is for windows, and length=None gives whole documents. Use .pad or .pack on those")
    if pad_value != 0 and not padded:
        raise ValueError("pad_value has no effect unless tails are padded. Pass tail='pad' too")
    padding = whole_number("pad_value", pad_value, -(2**31), 2**31 - 1) if padded else None
    return source_of(TokenReader(paths, length, dtype, overlap, storage_options, padding))


class TokenReader(PagedReader):
    kind = "read_tokens"

    def __init__(
        self, paths: Paths, length: int | None, dtype: Any, overlap: int, options: Options, padding: int | None = None
    ) -> None:
        """With `padding`, that token fills each file's last partial window."""
        self._padding = padding
        self._length = None if length is None else whole_number("length", length, 1)
        self._overlap = whole_number("overlap", overlap, 0, (self._length or 1) - 1)
        told = _checked_dtype(dtype)
        files, indexes = token_files(paths, options)
        super().__init__(files)
        paired = np.flatnonzero(indexes.sizes >= 0).tolist()
        self._indexes, self._paired = indexes.subset(paired), np.array(paired, np.int64)
        index = megatron_index(files.subset(paired), self._indexes) if paired else None
        indexed = dict(zip(paired, index["dtypes"], strict=True)) if index else {}
        found = layouts_of(files, indexed, told)
        # Files with no tokens are ignored in choosing the dtype and the width of rows.
        usual = next((it for it in found if it and it.tokens), None) or found[0] or Layout(np.dtype(np.int32), 0, 0)
        layouts = [it or usual._replace(tokens=0) for it in found]
        self._dtypes = [(layout if layout.tokens else usual).dtype for layout in layouts]
        self._distinct = set(self._dtypes)
        self._offsets, self._widths, tokens = np.array([(it.offset, it.dtype.itemsize, it.tokens) for it in layouts]).T
        # Documents are views of the file where it holds them in one dtype that JAX keeps.
        self._as_stored = len(self._distinct) == 1 and self._dtypes[0].isnative and _fits(self._dtypes[0])

        self._documents = index if length is None and len(paired) == len(files) else None
        if self._documents is not None:
            self.bounds = bounds_of(self._documents["counts"])
            return
        if self._length is None:
            if flat := [at for at, it in enumerate(layouts) if not (it.row or (usual.row and not it.tokens))]:
                raise ValueError(
                    f"length=None asks for whole documents, but {files.path(flat[-1] if paired else flat[0])} and the "
                    "other files are not all Megatron pairs or all 2-D .npy files. Pass a length to read windows"
                )
            self._spans = np.array([layout.row or usual.row for layout in layouts])
        else:
            self._spans = np.full(len(files), self._length)
        self._tokens, fresh, stride = tokens, np.maximum(tokens - self._overlap, 0), self._spans - self._overlap
        whole, with_tails = fresh // stride, np.maximum(-(fresh // -stride), tokens > 0)
        self.bounds = bounds_of(whole if padding is None else with_tails)
        self._traits = ReaderTraits(overlaps=self._overlap > 0, left_out=int(with_tails.sum()) - len(self))
        if length is not None and not len(self):
            raise ValueError(f"length={length}, but the longest file in {self.location} has {tokens.max():,} tokens")

    def identity(self) -> Identity:
        records, names, sizes = super().identity()
        return Identity(records, names, digest(sizes, self._length or 0, self._overlap, self._widths))

    def _first_records(self, count: int) -> Reader | None:
        if reader := cast(TokenReader | None, super()._first_records(count)):
            files = len(reader.files)
            reader._widths, reader._dtypes = self._widths[:files], self._dtypes[:files]
            reader._indexes = self._indexes.subset(np.flatnonzero(self._paired < files))
        return reader

    def fields(self) -> Mapping[str, Kind]:
        return {"tokens": "number"} if self._padding is None else {"tokens": "number", "loss_mask": "number"}

    def key(self, index: int) -> str:
        numbers, starts, stops = self._places(np.array([index]))
        return f"{self.files.path(int(numbers[0]))}, tokens {starts[0]} to {stops[0]}"

    def lengths(self, indices: Indices, field: str) -> Indices | None:
        if field not in self.fields():
            return None
        _, starts, stops = self._places(indices)
        return stops - starts if self._length is None else np.full(len(indices), self._length)

    def read(self, indices: Indices, wanted: Wanted) -> Columns:
        columns = {"tokens": self._read_tokens(indices)} if wanted is None or "tokens" in wanted else {}
        if self._padding is not None and (wanted is None or "loss_mask" in wanted):
            _, starts, stops = self._places(indices)
            places, repeated = np.arange(self._length or 0), self._overlap * (starts > 0)
            columns["loss_mask"] = (repeated[:, None] <= places) & (places < (stops - starts)[:, None])
        return columns

    def _read_tokens(self, indices: Indices) -> Column:
        numbers, starts, stops = self._extents(indices)
        refuse_oversized(stops - starts)
        if len(self._distinct) == 1 and not self._pages:
            rows = self.files.read_arrays(numbers, starts, stops, self._dtypes[0])
        else:
            fetch = self.files.read_ranges
            stored = self._pages.read(indices, self._extents, fetch) if self._pages else fetch(numbers, starts, stops)
            rows = list(map(np.frombuffer, stored, map(self._dtypes.__getitem__, numbers.tolist())))
        if self._length is None and self._as_stored:
            return rows
        counts = (stops - starts) // self._widths[numbers]
        joined = _as_int32(rows, int(counts.sum()), all(map(_fits, self._distinct)))
        if self._length is None:
            return [joined[start:stop] for start, stop in itertools.pairwise(bounds_of(counts).tolist())]
        if len(joined) == len(rows) * self._length:
            return joined.reshape(len(rows), self._length)
        padded = empty_aligned((len(rows), self._length), np.int32)
        padded[...] = self._padding
        padded[np.arange(self._length) < counts[:, None]] = joined
        return padded

    def _depends_on(self) -> tuple[Any, ...]:
        dtypes = [dtype.str for dtype in self._dtypes]
        return (self.files, self._indexes, dtypes, self._length, self._overlap, self._padding)

    def _sequence_starts(self) -> Indices:
        return self.bounds[:-1]

    def _extents(self, indices: Indices) -> tuple[Indices, Indices, Indices]:
        """As `_places`, in bytes."""
        numbers, starts, stops = self._places(indices)
        offsets, widths = self._offsets[numbers], self._widths[numbers]
        return numbers, offsets + starts * widths, offsets + stops * widths

    def _places(self, indices: Indices) -> tuple[Indices, Indices, Indices]:
        """Each record's file, first token and end."""
        numbers = locate(self.bounds, indices)
        if self._documents is not None:
            self._documents.fetch(numbers)
            bounds, at = self._documents["bounds"], indices + numbers  # Each file has one more bound than documents.
            return numbers, bounds[at], bounds[at + 1]
        starts = (indices - self.bounds[numbers]) * (self._spans[numbers] - self._overlap)
        return numbers, starts, np.minimum(starts + self._spans[numbers], self._tokens[numbers])


def _fits(dtype: np.dtype[Any]) -> bool:
    return bool(np.can_cast(dtype, np.int32))


def _as_int32(rows: list[np.ndarray], count: int, safe: bool) -> NDArray[np.int32]:
    joined = empty_aligned((count,), np.int32)
    if safe:
        return np.concatenate(rows, out=joined)
    wide = np.concatenate(rows)
    if count and not -(2**31) <= wide.min() <= wide.max() < 2**31:
        worst = max(int(wide.min()), int(wide.max()), key=abs)
        raise BadRecord(
            f"it has the token {worst:,}, which is past int32. Check that dtype is how the file was written"
        )
    joined[:] = wide
    return joined


def _checked_dtype(dtype: DTypeLike | None) -> np.dtype[Any] | None:
    try:
        if dtype is None or np.dtype(dtype).kind in "iu":
            return None if dtype is None else np.dtype(dtype)
    except TypeError:
        pass
    raise ValueError(f"dtype must be an integer type such as 'uint16' or 'uint32', not {dtype!r}")
