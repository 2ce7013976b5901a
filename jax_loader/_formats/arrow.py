"""Arrow IPC files and streams, and the folders that Hugging Face `save_to_disk` writes."""

from __future__ import annotations

import contextlib
import posixpath
from collections.abc import Iterator
from typing import Any

import numpy as np

from jax_loader._base.errors import LoaderError
from jax_loader._formats.arrow_fields import Field, pyarrow
from jax_loader._formats.arrow_stream import BATCH, MESSAGE, Spliced, needed_for, scan_messages
from jax_loader._formats.arrow_table import TableReader, blaming, describe
from jax_loader._source import Source, source_of
from jax_loader._storage.files import FileSet
from jax_loader._storage.index import Found
from jax_loader._storage.json_values import parse_json
from jax_loader._storage.listing import Options, Paths, find_files

_SUFFIXES = (".arrow", ".arrows", ".feather", ".ipc")
_MAPPED_BLOCK_BYTES = 64 << 10  # What a mapped batch is charged, which also bounds the mappings that the cache holds.


def read_arrow(paths: Paths, *, storage_options: Options = None) -> Source:
    """The rows of Arrow files or streams, Feather files, or a Hugging Face `save_to_disk` folder.

    Fields are as in `read_parquet`. Local files are memory-mapped, so a full shuffle is cheap unless they are
    compressed.

    Args:
        paths: A file, folder, glob, brace pattern or list of them, local or an fsspec URL.
        storage_options: Passed to the fsspec file system.
    """
    return source_of(ArrowReader(paths, storage_options))


class ArrowReader(TableReader):
    kind = "read_arrow"
    format = "Arrow"

    def __init__(self, paths: Paths, storage_options: Options = None) -> None:
        files = find_files(paths, storage_options, keep=_is_wanted, what="Arrow files")
        super().__init__(_data_files(files), _scan, storage_options)

    def guard(self, number: int) -> contextlib.AbstractContextManager[Any]:
        return self.files.mapped(number) if self.files.local else contextlib.nullcontext()

    def decode(self, number: int, block: int, fields: list[Field]) -> tuple[list[Any], int]:
        pa = pyarrow()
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
    start = pyarrow().py_buffer(view).address
    buffers = [buffer for column in batch.columns for buffer in column.buffers() if buffer]
    if all(start <= buffer.address < start + len(view) for buffer in buffers):
        return int(_MAPPED_BLOCK_BYTES + batch.num_rows * batch.num_columns)
    return int(batch.get_total_buffer_size())


def _options(columns: list[int]) -> Any:
    return pyarrow().ipc.IpcReadOptions(included_fields=columns, use_threads=False)


def _source(files: FileSet, number: int, view: memoryview | None) -> Any:
    return files.open(number) if view is None else pyarrow().py_buffer(view)


def _scan(files: FileSet, number: int) -> Found:
    pa = pyarrow()
    mapped = files.mapped(number) if files.local else contextlib.nullcontext()
    with blaming(files, number, "Arrow"), mapped as view:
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
    narrow = [at for at, column in enumerate(schema) if pyarrow().types.is_primitive(column.type)]
    file = pyarrow().ipc.open_file(source, options=_options(narrow[:1] or [0][: len(schema)]))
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
                data = {
                    other: at for other, at in data.items() if posixpath.dirname(other) != folder or other in listed
                }
    if not data:
        raise FileNotFoundError(f"Found no Arrow files in {files.location}")
    return files.subset(list(data.values()))


def _listed_shards(state: bytes, folder: str) -> set[str]:
    try:
        return {posixpath.join(folder, entry["filename"]) for entry in parse_json(state)["_data_files"]}
    except (ValueError, KeyError, TypeError):  # Some other program's state.json.
        return set()
