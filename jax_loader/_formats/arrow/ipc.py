"""Arrow IPC files and streams, and the folders that Hugging Face `save_to_disk` writes.

A stream has no table of contents. pyarrow does not say where a message lies or which dictionary it replaces, so those
few header fields are read here.
"""

from __future__ import annotations

import contextlib
import io
import posixpath
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jax_loader._base.errors import LoaderError, escaping_errors
from jax_loader._base.limits import beyond_limit, limits
from jax_loader._formats.arrow.schema import Field, pa
from jax_loader._formats.arrow.table import DEFAULTS, TableReader, TableSettings, describe, naming_the_file
from jax_loader._formats.finding.data_files import find_data, starting_with
from jax_loader._source import Source, source_of
from jax_loader._storage.files import FileSet
from jax_loader._storage.index import Found
from jax_loader._storage.json_values import parse_json
from jax_loader._storage.listing import Options, Path, Paths, with_index

_SUFFIXES = (".arrow", ".arrows", ".feather", ".ipc")
_LOOKALIKE = starting_with(rb"ARROW1|\xff\xff\xff\xff")
_MAPPED_BLOCK_BYTES = 64 << 10  # What a mapped batch is charged, which also bounds the mappings that the cache holds.
SCHEMA, DICTIONARY, BATCH = 1, 2, 3
# For a dictionary, `value` is its id. For a batch, it is the number of rows.
MESSAGE = np.dtype([("kind", "<i8"), ("start", "<i8"), ("stop", "<i8"), ("value", "<i8"), ("delta", "<i8")])


@escaping_errors()
def read_arrow(
    paths: Paths,
    *,
    python_values: bool = True,
    trust_paths: bool = False,
    index: Path | None = None,
    storage_options: Options = None,
) -> Source:
    """Reads the rows of Arrow files or streams, Feather files, or a Hugging Face `save_to_disk` folder.

    Fields are as in `read_parquet`. Local files are memory-mapped, so a full shuffle is cheap unless they are
    compressed.

    Args:
        paths: A file, folder, glob, brace pattern or list of them, local or an fsspec URL.
        python_values: Gives Hugging Face `Json` features, decimals of over 15 digits, and structs that flat names
            cannot describe as Python values. If false, they are text, float64 and flat fields.
        trust_paths: Follows media paths that lead outside the folder.
        index: The folder or URL that `jax-loader index --index` wrote to, if the index is not beside the data.
        storage_options: Passed to the fsspec file system.
    """
    storage_options = with_index(storage_options, index, paths)
    return source_of(ArrowReader(paths, storage_options, TableSettings(python_values, trust_paths)))


class ArrowReader(TableReader):
    kind = "read_arrow"
    format = "Arrow"

    def __init__(self, paths: Paths, storage_options: Options = None, settings: TableSettings = DEFAULTS) -> None:
        files = find_data(paths, storage_options, keep=_is_wanted, what="Arrow files", lookalike=_LOOKALIKE)
        super().__init__(_data_files(files), _scan, storage_options, settings)

    def guard(self, number: int) -> contextlib.AbstractContextManager[Any]:
        return self.files.mapped(number) if self.files.local else contextlib.nullcontext()

    def decode(self, number: int, block: int, fields: list[Field]) -> tuple[list[Any], int]:
        options = _options(sorted({field.column for field in fields}))
        messages = self.index["messages"][slice(*self.index.bounds("messages")[number : number + 2])]
        with self.guard(number) as view:
            if not len(messages):
                batch = pa.ipc.open_file(_source(self.files, number, view), options=options).get_batch(block)
            else:
                spans = needed_for(messages.view(MESSAGE)[:, 0], block)
                if view is None:
                    parts = self.files.read_ranges(np.full(len(spans), number), *np.array(spans).T)
                else:
                    parts = [view[start:stop] for start, stop in spans]
                batch = pa.ipc.open_stream(Spliced(parts), options=options).read_next_batch()
                if view is None:  # The batch points into the download, and keeps all of it.
                    return [batch], max(sum(map(len, parts)), batch.get_total_buffer_size())
            return [batch], batch.get_total_buffer_size() if view is None else _memory(batch, view)


def _memory(batch: Any, view: memoryview) -> int:
    start = pa.py_buffer(view).address
    buffers = [buffer for column in batch.columns for buffer in column.buffers() if buffer]
    if all(start <= buffer.address < start + len(view) for buffer in buffers):
        return int(_MAPPED_BLOCK_BYTES + batch.num_rows * batch.num_columns)
    return int(batch.get_total_buffer_size())


def _options(columns: list[int]) -> Any:
    return pa.ipc.IpcReadOptions(included_fields=columns, use_threads=False)


def _source(files: FileSet, number: int, view: memoryview | None) -> Any:
    return files.open(number) if view is None else pa.py_buffer(view)


def _scan(files: FileSet, number: int) -> Found:
    mapped = files.mapped(number) if files.local else contextlib.nullcontext()
    with naming_the_file(files, number, "Arrow"), mapped as view:
        head = files.read(number, 0, 6)
        if head.startswith(b"PAR1"):
            raise LoaderError(f"{files.path(number)} is a Parquet file. Read it with jl.read_parquet")
        if head == b"ARROW1":
            schema = pa.ipc.open_file(_source(files, number, view)).schema
            rows, messages = list(_batch_rows(_source(files, number, view), schema)), np.zeros(0, MESSAGE)
        else:
            messages = scan_messages(files.window(number).at, files.size(number))
            schema = pa.ipc.read_schema(pa.py_buffer(files.read(number, 0, int(messages["stop"][0]))))
            rows = messages["value"][messages["kind"] == BATCH].tolist()
        return {**describe(schema, rows), "messages": messages.view(np.int64).reshape(-1, MESSAGE.itemsize // 8)}


def _batch_rows(source: Any, schema: Any) -> Iterator[int]:
    """pyarrow counts a batch only by reading a column of it, so this picks one of fixed width if there is any."""
    narrow = [at for at, column in enumerate(schema) if pa.types.is_primitive(column.type)]
    file = pa.ipc.open_file(source, options=_options(narrow[:1] or [0][: len(schema)]))
    return (file.get_batch(at).num_rows for at in range(file.num_record_batches))


def _is_wanted(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES) or posixpath.basename(name) in ("state.json", "dataset_dict.json")


def _data_files(files: FileSet) -> FileSet:
    """In a Hugging Face folder only the listed shards are data. The others are results of `Dataset.map`."""
    numbers = {name: number for number, name in enumerate(files.names)}
    data = dict(numbers)
    for name, number in numbers.items():
        folder, base = posixpath.split(name)
        if base == "dataset_dict.json":
            splits = sorted(posixpath.dirname(other) for other in numbers if other.endswith("/state.json"))
            raise ValueError(f"{files.location} holds several splits. Pass the folder of one: {', '.join(splits)}")
        if base == "state.json":
            del data[name]
            if listed := _listed_shards(files.read(number), folder):
                if lost := sorted(listed - numbers.keys()):
                    raise FileNotFoundError(f"{files.path(number)} lists {lost[0]}, which is missing. Copy it again")
                unlisted = {other for other in data if posixpath.dirname(other) == folder} - listed
                data = {other: at for other, at in data.items() if other not in unlisted}
    if not data:
        raise FileNotFoundError(f"Found no Arrow files in {files.location}")
    return files.subset(list(data.values()))


def _listed_shards(state: bytes, folder: str) -> set[str]:
    try:
        return {posixpath.join(folder, entry["filename"]) for entry in parse_json(state)["_data_files"]}
    except (ValueError, KeyError, TypeError):  # Some other program's state.json.
        return set()


def scan_messages(read: Callable[[int, int], bytes], size: int) -> np.ndarray:
    """Every message of a stream. `read(start, count)` gives its bytes. Raises `ValueError` if it is damaged."""
    messages: list[tuple[int, ...]] = []
    at = 0
    while at < size:
        prefix = read(at, min(8, size - at))
        skip = 8 if prefix[:4] == b"\xff\xff\xff\xff" else 4  # Streams from before Arrow 0.15 have no marker.
        length = int.from_bytes(prefix[skip - 4 : skip], "little")
        if at + skip + length > size:
            raise ValueError(f"it is truncated, in the message at byte {at:,}" if at else "it has no Arrow header")
        if not length:
            break
        if length > limits.record_bytes:
            raise ValueError(beyond_limit("record_bytes", f"the size of the header at byte {at:,}", length))
        try:
            kind, body, value, delta = _header(read(at + skip, length))
        except struct.error:
            kind = body = value = delta = -1
        if min(body, value) < 0 or kind not in ((DICTIONARY, BATCH) if messages else (SCHEMA,)):
            raise ValueError(f"the message at byte {at:,} is damaged")
        stop = at + skip + length + body
        if stop > size:
            raise ValueError(f"it is truncated, in the message at byte {at:,}")
        messages.append((kind, at, stop, value, delta))
        at = stop
    if not messages:
        raise ValueError("it has no Arrow header")
    return np.array(messages, MESSAGE)


def _header(data: bytes) -> tuple[int, int, int, int]:
    """Reads the FlatBuffers tables of Arrow's Message.fbs."""

    def place(table: int, slot: int) -> int:
        layout = table - struct.unpack_from("<i", data, table)[0]
        entry = 4 + 2 * slot
        present = entry < struct.unpack_from("<H", data, layout)[0]
        return int(struct.unpack_from("<H", data, layout + entry)[0]) if present else 0

    def scalar(table: int, slot: int, code: str) -> int:
        offset = place(table, slot)
        return int(struct.unpack_from(code, data, table + offset)[0]) if offset else 0

    message = struct.unpack_from("<I", data)[0]
    kind, body = scalar(message, 1, "B"), scalar(message, 3, "<q")
    inner = message + place(message, 2) + scalar(message, 2, "<I")
    value = 0 if kind == SCHEMA else scalar(inner, 0, "<q")
    return kind, body, value, scalar(inner, 2, "B") if kind == DICTIONARY else 0


def needed_for(messages: np.ndarray, batch: int) -> list[tuple[int, int]]:
    """The byte ranges of the shortest stream that ends with this batch."""
    last = np.flatnonzero(messages["kind"] == BATCH)[batch]
    dictionaries: dict[int, list[int]] = {}
    for at in np.flatnonzero(messages["kind"][:last] == DICTIONARY).tolist():
        id_ = int(messages["value"][at])
        dictionaries[id_] = [*dictionaries.get(id_, []), at] if messages["delta"][at] else [at]
    chosen = messages[[0, *sorted(at for parts in dictionaries.values() for at in parts), last]]
    return list(zip(chosen["start"].tolist(), chosen["stop"].tolist(), strict=True))


class Spliced(io.RawIOBase):
    """Whole messages, read as one stream without a copy."""

    def __init__(self, parts: Sequence[bytes | memoryview]) -> None:
        self._parts = [memoryview(part) for part in reversed(parts)]

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> Any:
        while self._parts and not self._parts[-1]:
            self._parts.pop()
        if not self._parts:
            return b""
        piece, self._parts[-1] = self._parts[-1][:size], self._parts[-1][size:]
        return piece
