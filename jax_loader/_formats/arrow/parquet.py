"""Parquet files, a row group at a time."""

import bisect
import re
import urllib.parse
from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_loader._base.columns import Column, Columns, Indices, Kind, Wanted, pick
from jax_loader._base.errors import LoaderError, escaping_errors
from jax_loader._base.limits import beyond_limit, limits
from jax_loader._formats.arrow.schema import Field, pa, parquet
from jax_loader._formats.arrow.table import DEFAULTS, TableReader, TableSettings, describe, naming_the_file
from jax_loader._formats.finding.data_files import find_data, starting_with
from jax_loader._source import Source, source_of
from jax_loader._storage.arrays import locate
from jax_loader._storage.files import FileSet, RangeFile
from jax_loader._storage.index import Found
from jax_loader._storage.listing import Options, Path, Paths, with_index
from jax_loader._storage.store import Data

_NAME = re.compile(r".*\.(parquet|parq|pq)([-_]\d[^.]*)?|part-[^.]*|\d+_\d+", re.IGNORECASE)
_PARTITION = re.compile(r"([^/=]+)=([^/]*)/")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_DATE_PART = re.compile(r"(^|_)(year|month|week|day|hour|minute|second|[ymdh]{1,2})$", re.IGNORECASE)
_CHUNK_BYTES = 256 << 20  # pyarrow cannot decode 2 GiB of a nested column at once.
_FOOTERS_KEPT = 64
_USUAL_FOOTER_BYTES = 4096


@escaping_errors()
def read_parquet(
    paths: Paths,
    *,
    python_values: bool = True,
    trust_paths: bool = False,
    index: Path | None = None,
    storage_options: Options = None,
) -> Source:
    """Reads the rows of Parquet files, with a field for each column.

    Structs become `a/b` fields, and Hugging Face images and audio arrive as encoded bytes. A null is `None`. Only the
    columns in use are read. For data larger than memory, shuffle with `shuffle(block=...)`.

    Args:
        paths: A file, folder, glob, brace pattern or list of them, local or an fsspec URL.
        python_values: Gives Hugging Face `Json` features, decimals of over 15 digits, and structs that flat names
            cannot describe as Python values. If false, they are text, float64 and flat fields.
        trust_paths: Follows media paths that lead outside the folder.
        index: The folder or URL that `jax-loader index --index` wrote to, if the index is not beside the data.
        storage_options: Passed to the fsspec file system.

    Example:
        >>> jl.read_parquet("data/reviews.parquet").select("text")[0]
        {'text': 'Loved it'}
    """
    storage_options = with_index(storage_options, index, paths)
    return source_of(ParquetReader(paths, storage_options, TableSettings(python_values, trust_paths)))


class ParquetReader(TableReader):
    kind = "read_parquet"
    format = "Parquet"
    counts_in_footer = True

    def __init__(self, paths: Paths, storage_options: Options = None, settings: TableSettings = DEFAULTS) -> None:
        files = find_data(
            paths, storage_options, keep=is_parquet, what="Parquet files", lookalike=starting_with(b"PAR1")
        )
        self._footers: dict[int, Any] = {}
        super().__init__(files, _scan, storage_options, settings)
        stored = super().fields()
        self._partitions = {name: values for name, values in _partitions(self.files).items() if name not in stored}

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_footers": {}}

    def fields(self) -> Mapping[str, Kind]:
        kinds: dict[str, Kind] = {
            name: "text" if any(isinstance(value, str) for value in values) else "number"
            for name, values in self._partitions.items()
        }
        return {**super().fields(), **kinds}

    def read(self, indices: Indices, wanted: Wanted) -> Columns:
        columns = super().read(indices, wanted)
        for name, values in self._partitions.items():
            if wanted is None or name in wanted:
                columns[name] = pick(values, locate(self.bounds, indices))
        return columns

    def may_lack_bytes(self, number: int, block: int, field: Field) -> bool:
        chunks = map(self._footer(number).row_group(block).column, field.leaves)
        known = next(chunk.statistics for chunk in chunks if chunk.path_in_schema.endswith(".bytes"))
        return known is None or known.null_count != 0

    def _footer(self, number: int) -> Any:
        if (footer := self._footers.get(number)) is None:
            if len(self._footers) >= _FOOTERS_KEPT:
                self._footers.clear()
            footer = self._footers[number] = _with_footer(self.files, number).metadata
        return footer

    def decode(self, number: int, block: int, fields: list[Field]) -> tuple[list[Any], int]:
        group = (footer := self._footer(number)).row_group(block)
        chunks = [group.column(leaf) for field in fields for leaf in field.leaves]
        size = sum(chunk.total_uncompressed_size for chunk in chunks)
        if size > limits.unpacked_shard_bytes:
            raise LoaderError(
                beyond_limit("unpacked_shard_bytes", f"Row group {block} of {self.files.path(number)}", size)
            )
        file = _open(_prefetched(self.files, number, chunks), footer)
        rows = max(1, min(group.num_rows, group.num_rows * _CHUNK_BYTES // max(size, 1)))
        columns = [chunk.path_in_schema for chunk in chunks]
        batches = list(file.iter_batches(rows, [block], columns, use_threads=False))
        return batches, sum(batch.get_total_buffer_size() for batch in batches)


def is_parquet(name: str) -> bool:
    *folders, base = name.split("/")
    unfinished = any(part.startswith("_") and "=" not in part for part in folders)  # Such as Spark's _temporary.
    return not unfinished and _NAME.fullmatch(base) is not None


def _open(file: Any, footer: Any = None) -> Any:
    # Arrow's own pool hands freed pages back, and getting them again takes a twelfth of the time for photos.
    pool = {"memory_pool": pa.system_memory_pool()} if int(pa.load().__version__.partition(".")[0]) >= 27 else {}
    # No read-ahead: pyarrow's own threads would call back into Python, which is unsafe at exit and after a fork.
    return parquet.ParquetFile(file, metadata=footer, pre_buffer=False, page_checksum_verification=True, **pool)


def _with_footer(files: FileSet, number: int) -> Any:
    """The file, to read only its metadata. pyarrow would fetch its last 64 KB, however short the footer."""
    size = files.size(number)
    tail = files.read(number, max(size - _USUAL_FOOTER_BYTES, 0))
    if tail.endswith(b"PAR1") and len(tail) < (length := int.from_bytes(tail[-8:-4], "little") + 8) <= size:
        tail = files.read(number, size - length, size - len(tail)) + tail
    return _open(pa.BufferReader(tail))


def _scan(files: FileSet, number: int) -> Found:
    with naming_the_file(files, number, "Parquet"):
        file = _with_footer(files, number)
        footer = file.metadata
        return describe(file.schema_arrow, [footer.row_group(at).num_rows for at in range(footer.num_row_groups)])


def _prefetched(files: FileSet, number: int, chunks: list[Any]) -> RangeFile:
    """The file, with these column chunks fetched in one go."""
    spans = sorted((start := _start(chunk), start + chunk.total_compressed_size) for chunk in chunks)
    starts, stops = np.array(spans, np.int64).T
    held = files.read_ranges(np.full(len(spans), number), starts, stops)

    def fetch(start: int, stop: int) -> Any:
        at = bisect.bisect_right(spans, start, key=lambda span: span[0]) - 1
        if at < 0 or stop > spans[at][1]:
            return files.read(number, start, stop)
        data: Data = memoryview(held[at])[start - spans[at][0] : stop - spans[at][0]]
        return data

    return RangeFile(fetch, files.size(number))


def _start(chunk: Any) -> int:
    dictionary = chunk.dictionary_page_offset
    return int(dictionary if dictionary and dictionary < chunk.data_page_offset else chunk.data_page_offset)


def _partitions(files: FileSet) -> dict[str, Column]:
    """The columns that Hive-style folders such as `year=2024/` stand for, with a value for each file."""
    unquote = urllib.parse.unquote
    found = [{unquote(key): unquote(value) for key, value in _PARTITION.findall(name)} for name in files.names]
    columns: dict[str, Column] = {}
    for name in found[0]:
        if all(name in pairs for pairs in found):
            values: list[Any] = [None if pairs[name] == _NULL_PARTITION else pairs[name] for pairs in found]
            # Leading zeros make an identifier, which a number would not keep, unless it is part of a date.
            number = "-?[0-9]{1,18}" if _DATE_PART.search(name) else "0|-?[1-9][0-9]{0,17}"
            if all(re.fullmatch(number, value) for value in values if value is not None):
                values = [value and np.int64(value) for value in values]
            columns[name] = np.array(values) if all(isinstance(value, np.int64) for value in values) else values
    return columns
