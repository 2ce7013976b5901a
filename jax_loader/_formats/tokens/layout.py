"""Works out how each token file is stored, from its own header or index and never by guessing."""

import contextlib
import dataclasses
import functools
import math
import os
import posixpath
import re
import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jax_loader._base.errors import LFS_POINTER, LoaderError
from jax_loader._formats.finding.data_files import MissingShard, find_data, starting_with
from jax_loader._formats.numpy_layout import NPY_MAGIC, headers_of, parse_header
from jax_loader._state.cursor import digest
from jax_loader._storage.arrays import Strings, encode
from jax_loader._storage.files import FileSet
from jax_loader._storage.index import Found, Index, shard_index
from jax_loader._storage.indexing.migrations import earlier_megatron
from jax_loader._storage.listing import Options, Paths
from jax_loader._storage.store import ABSENT, File

# llm.c and modded-nanoGPT start a file with 256 int32: a magic number, a version and the count of tokens.
_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_LLMC_HEADER_BYTES = 1024
_WORTH_LISTING = 16  # Remote files. One request lists a thousand.
_NAME = re.compile(r"\.(bin|npy)\Z", re.IGNORECASE)
_HAS_HEADER = starting_with(b"|".join([NPY_MAGIC, *(re.escape(struct.pack("<2i", *it)) for it in _LLMC_DTYPES)]))
_PATTERN = re.compile(r"[*?[{]")
_MAGIC = b"MMIDIDX\x00\x00"
_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


class Layout(NamedTuple):
    dtype: np.dtype[Any]
    offset: int
    tokens: int
    row: int | None = None  # The width of a 2-D array.


def token_files(paths: Paths, options: Options) -> tuple[FileSet, FileSet]:
    """The files of tokens, and for each its Megatron index, whose size is -1 if there is none."""
    one_path = isinstance(paths, str | os.PathLike) and not _PATTERN.search(str(paths))

    def is_wanted(name: str) -> bool:
        return _NAME.search(name) is not None or (one_path and name.endswith(".idx"))

    what = ".bin or .npy token files"
    find = functools.partial(find_data, keep=is_wanted, what=what, lookalike=_HAS_HEADER, may_be_empty=_is_flat)
    try:
        found = find(paths, options)
    except FileNotFoundError as error:
        try:  # Megatron names a pair by what the two paths share.
            several = isinstance(paths, list | tuple)
            found = find([f"{path}.bin" for path in (paths if several else [paths])], options)  # type: ignore[union-attr]
        except FileNotFoundError:
            raise error from None
    if found.whole_folder and (rows := [row for row, name in enumerate(found.names) if not name.endswith(".idx")]):
        data = found.subset(rows)
        indexes = _index_names(data)
        if lone := sorted({name for name in found.names if name.endswith(".idx")}.difference(indexes)):
            raise MissingShard(
                f"{lone[0].removesuffix('.idx')}.bin is missing from {found.location}, though its .idx is there. "
                f"Copy it again. To read only the others, pass {posixpath.join(found.location, '**/*.{bin,npy}')!r}"
            )
        return data, _siblings(found, indexes, listed_all=one_path)
    names = list(dict.fromkeys(f"{name[:-4]}.bin" if name.endswith(".idx") else name for name in found.names))
    data = found if names == list(found.names) else _siblings(found, names)
    if (data.sizes < 0).any():
        raise MissingShard(f"{data.path(int(data.sizes.argmin()))} does not exist, though its .idx does")
    return data, _siblings(found, _index_names(data))


def _is_flat(name: str) -> bool:
    return not name.lower().endswith((".npy", ".idx"))


def _index_names(data: FileSet) -> list[str]:
    return [f"{name.removesuffix('.bin')}.idx" for name in data.names]


def _siblings(files: FileSet, names: list[str], *, listed_all: bool = False) -> FileSet:
    """With `listed_all`, those of the names that exist are among `files`."""
    paths, listed = list(map(encode, names)), {}
    if listed_all:
        listed = {
            it.path: it for it in map(File, map(encode, files.names), files.sizes.tolist(), files.stamps.tolist())
        }
    elif not files.local and len(names) > _WORTH_LISTING:
        own = set(map(encode, files.names))
        tops, wanted = {path.partition(b"/")[0] for path in own}, own.union(paths)
        with contextlib.suppress(LoaderError):
            listed = {file.path: file for file in files.store.walk(files.root, tops.__contains__, wanted.__contains__)}
        listed = listed if own <= listed.keys() else {}  # Not every server lists its files.
    if listed:
        found = [listed.get(path, File(path, ABSENT, 0)) for path in paths]
    else:
        found = files.store.look([posixpath.join(files.root, path) for path in paths])
    sizes, stamps = np.array([(max(file.size, ABSENT), file.stamp) for file in found], np.int64).T.copy()
    return dataclasses.replace(files, names=Strings.of(names), sizes=sizes, stamps=stamps)


def megatron_index(data: FileSet, indexes: FileSet) -> Index:
    """Of pairs of files: their `dtypes`, and the `bounds` of all documents with `counts` of them."""
    # A change to either file of a pair makes its entry stale.
    stamps = np.array(
        list(map(digest, data.stamps.tolist(), indexes.sizes.tolist(), indexes.stamps.tolist())), np.int64
    )
    pairs, scan = dataclasses.replace(data, stamps=stamps, partners=indexes), functools.partial(_read_index, indexes)
    released = earlier_megatron(data, indexes)
    return shard_index("megatron", 2, pairs, scan, by_record=("bounds",), quick=True, released=released)


def _read_index(indexes: FileSet, data: FileSet, number: int) -> Found:
    dtype, bounds = parse_index(indexes.read(number), data.size(number), indexes.path(number))
    return {"dtypes": Strings.of([dtype.str]), "counts": np.array([len(bounds) - 1]), "bounds": bounds}


def layouts_of(files: FileSet, indexed: dict[int, str], told: np.dtype[Any] | None) -> list[Layout | None]:
    """`indexed` has the dtype of each file with a Megatron index, and `told` is the user's `dtype=`.

    A file that holds nothing and names no integer dtype gives `None`.
    """
    others = [number for number in range(len(files)) if number not in indexed]
    headers = dict(zip(others, headers_of(files.subset(others)), strict=True))
    facts = enumerate(files.files(np.arange(len(files))))
    return [
        _layout(indexed.get(at) or headers[at], file.size, told, files.store.shown(file.path)) for at, file in facts
    ]


def _layout(dtype_or_header: str | bytes, size: int, told: np.dtype[Any] | None, path: str) -> Layout | None:
    if isinstance(dtype_or_header, str):
        layout: Layout | None = Layout(dtype := np.dtype(dtype_or_header), 0, size // dtype.itemsize)
    else:
        layout = _from_content(dtype_or_header, size, told, path)
    if layout and layout.tokens and told is not None and told.newbyteorder("=") != layout.dtype.newbyteorder("="):
        raise ValueError(f"dtype={told.name!r}, but {path} says that it holds {layout.dtype.name}. Leave dtype out")
    return layout


def _from_content(head: bytes, size: int, told: np.dtype[Any] | None, path: str) -> Layout | None:
    if head.startswith(NPY_MAGIC):
        stored = parse_header(head, size, path)
        if stored.dtype.kind not in "iu" and not stored.nbytes:
            return None
        if stored.dtype.kind not in "iu" or len(stored.shape) not in (1, 2) or stored.fortran:
            raise LoaderError(
                f"{path} holds {stored.dtype} of shape {stored.shape}{' in Fortran order' * stored.fortran}, but "
                "tokens are integers on one or two axes, in C order. Save it in that form, or use jl.read_numpy"
            )
        row = stored.shape[1] if len(stored.shape) == 2 else None
        return Layout(stored.dtype, stored.offset, math.prod(stored.shape), row)
    if head[:12] == LFS_POINTER[:12]:
        raise LoaderError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`")
    magic, version, count = struct.unpack("<3i", head[:12].ljust(12, b"\0"))
    if (magic, version) in _LLMC_DTYPES:
        dtype = np.dtype(_LLMC_DTYPES[magic, version])
        if count < 0 or size != _LLMC_HEADER_BYTES + count * dtype.itemsize:
            raise LoaderError(f"{path} has {size:,} bytes, but its header counts {count:,} tokens. Copy it again")
        return Layout(dtype, _LLMC_HEADER_BYTES, count)
    if told is None and not size:
        return None
    if told is None:
        raise ValueError(
            f"{path} does not say how its tokens are stored. Pass dtype='uint16' (as nanoGPT writes) or "
            "dtype='uint32' (for more than 65,536 tokens in the vocabulary), or put its Megatron .idx beside it"
        )
    if size % told.itemsize:
        raise LoaderError(f"{path} has {size:,} bytes, which is no whole number of {told.name}. Check dtype")
    return Layout(told, 0, size // told.itemsize)


class Documents(NamedTuple):
    dtype: np.dtype[Any]
    bounds: NDArray[np.int64]  # The token at which each document starts, then the number of tokens.


def parse_index(data: bytes | memoryview, data_bytes: int, where: str) -> Documents:
    """The documents of a `.bin` file of `data_bytes`. A document may be stored as several sequences."""

    def damaged(cause: str) -> LoaderError:
        return LoaderError(f"{where} {cause}. Copy the .bin and .idx pair again, or rerun the preprocessing")

    if len(data) < _HEADER.size or bytes(data[: len(_MAGIC)]) != _MAGIC:
        raise damaged("is not a Megatron index: it does not start with an MMIDIDX header")
    _, version, code, sequences, marks = _HEADER.unpack_from(data)
    if version != 1:
        raise damaged(f"has version {version}, and only version 1 is known")
    if code not in _DTYPES:
        raise damaged(f"declares the dtype code {code}, which is not an integer type")
    needed = _HEADER.size + 12 * sequences + 8 * marks
    if len(data) < needed:
        raise damaged(f"is truncated: it has {len(data):,} bytes and its header needs {needed:,}")

    dtype = np.dtype(_DTYPES[code])
    sizes = np.frombuffer(data, "<i4", sequences, _HEADER.size)
    pointers = np.frombuffer(data, "<i8", sequences, _HEADER.size + 4 * sequences)
    firsts = np.frombuffer(data, "<i8", marks, _HEADER.size + 12 * sequences)
    starts = np.zeros(sequences + 1, np.int64)
    np.cumsum(sizes, dtype=np.int64, out=starts[1:])
    if (sizes < 0).any() or (pointers != starts[:-1] * dtype.itemsize).any():
        raise damaged("is damaged: its sequences do not follow one another")
    if starts[-1] * dtype.itemsize != data_bytes:
        raise damaged(f"describes {starts[-1] * dtype.itemsize:,} bytes of tokens, but its .bin has {data_bytes:,}")
    if marks <= 1:  # The writer never marked the end of a document.
        return Documents(dtype, starts)
    if firsts[0] != 0 or firsts[-1] > sequences or (firsts[1:] < firsts[:-1]).any():
        raise damaged("is damaged: its documents are out of order")
    return Documents(dtype, starts[firsts if firsts[-1] == sequences else np.append(firsts, sequences)])
