"""Where the arrays of `.npy` and `.npz` files lie. Nothing here can unpickle."""

import functools
import io
import math
import struct
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from jax_loader._base.errors import LoaderError
from jax_loader._base.limits import beyond_limit, limits
from jax_loader._base.threads import run_io
from jax_loader._storage.arrays import Strings
from jax_loader._storage.files import FileSet
from jax_loader._storage.index import Found, shard_index

NPY_MAGIC = b"\x93NUMPY"
HEADER_BYTES = 1 << 14
_USUAL_HEADER_BYTES = 256
_WORTH_AN_INDEX = 16  # Files.


class Stored(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    fortran: bool
    offset: int  # Of the first value: in the file, or in `member` once that is unpacked.
    member: str | None = None  # Set if it is compressed.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def over(self, buffer: Any, offset: int) -> np.ndarray:
        return np.ndarray(self.shape, self.dtype, buffer, offset, order="F" if self.fortran else "C")


def parse_header(head: bytes, size: int, where: str) -> Stored:
    """The array in a `.npy` of `size` bytes that starts with `head`."""
    try:
        width = {1: 2, 2: 4, 3: 4}[head[6] if head.startswith(NPY_MAGIC) else 0]
        offset = 8 + width + int.from_bytes(head[8 : 8 + width], "little")
        # NumPy has no public reader for version 3, whose header differs only in being UTF-8.
        encoding = "utf-8" if head[6] == 3 else "latin-1"
        text = head[8 + width : offset].decode(encoding).encode("ascii", "backslashreplace")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About headers from Python 2.
            shape, fortran, dtype = np.lib.format.read_array_header_2_0(io.BytesIO(struct.pack("<I", len(text)) + text))
        stored = Stored(dtype, tuple(map(int, shape)), fortran and len(shape) > 1, offset)
        if dtype.subdtype or len(shape) > 32 or min(shape, default=0) < 0 or math.prod(filter(None, shape)) >= 2**56:
            raise ValueError(shape)
    except Exception:  # NumPy evaluates the header as a Python literal, which can fail in any way.
        raise LoaderError(f"{where} has no valid .npy header. Write it with numpy.save or numpy.savez") from None
    if not dtype.hasobject and size < offset + stored.nbytes:
        raise LoaderError(f"{where} is truncated: it has {size:,} of {offset + stored.nbytes:,} bytes. Copy it again")
    return stored


def headers_of(files: FileSet) -> list[bytes]:
    """Each file's `.npy` header, or else its first 12 bytes."""
    if len(files) <= _WORTH_AN_INDEX:
        return run_io(functools.partial(_header, files), range(len(files)))
    index = shard_index("headers", 1, files, _scan_header, quick=True)
    return index["header"].take_bytes(np.arange(len(files)))  # type: ignore[no-any-return]


def _header(files: FileSet, number: int) -> bytes:
    head = files.read(number, 0, _USUAL_HEADER_BYTES)
    if not head.startswith(NPY_MAGIC) or len(head) < 12:
        return head[:12]
    width = 2 if head[6] == 1 else 4
    length = min(8 + width + int.from_bytes(head[8 : 8 + width], "little"), HEADER_BYTES)
    return head[:length] + files.read(number, len(head), length)


def _scan_header(files: FileSet, number: int) -> Found:
    return {"header": Strings.of([_header(files, number)])}


def arrays_in(files: FileSet, headers: list[bytes], number: int) -> dict[str, Stored]:
    head, path = headers[number], files.path(number)
    if not head.startswith(b"PK"):
        return {"value": parse_header(head, files.size(number), path)}
    arrays = {}
    with _archive(files, number) as archive:
        for entry in archive.infolist():
            if entry.filename.endswith(".npy"):
                with archive.open(entry) as member:
                    stored = parse_header(member.read(HEADER_BYTES), entry.file_size, f"{entry.filename} in {path}")
                if entry.compress_type == zipfile.ZIP_STORED:
                    at = entry.header_offset + 26
                    name_and_extra = sum(struct.unpack("<HH", files.read(number, at, at + 4)))
                    stored = stored._replace(offset=at + 4 + name_and_extra + stored.offset)
                    if not stored.dtype.hasobject and stored.offset + stored.nbytes > files.size(number):
                        raise EOFError(f"{entry.filename} runs past its end")
                else:
                    stored = stored._replace(member=entry.filename)
                arrays[entry.filename.removesuffix(".npy")] = stored
    return arrays


def load(files: FileSet, number: int, stored: Stored) -> np.ndarray:
    """The whole array, in memory."""
    if stored.member is None:
        return stored.over(files.read(number, stored.offset, stored.offset + stored.nbytes), 0)
    if stored.nbytes > limits.unpacked_shard_bytes:
        raise LoaderError(
            beyond_limit("unpacked_shard_bytes", f"{stored.member} in {files.path(number)}", stored.nbytes)
        )
    data = bytearray()
    with _archive(files, number) as archive, archive.open(stored.member) as member:
        while len(data) < stored.offset + stored.nbytes:
            if not (piece := member.read(4 << 20)):
                raise EOFError(f"{stored.member} ends early")
            data += piece
    return stored.over(data, stored.offset)


@contextmanager
def _archive(files: FileSet, number: int) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(files.open(number, 1 << 16)) as archive:
            yield archive
    except (LoaderError, MemoryError):
        raise
    except Exception as error:  # zipfile raises nearly every type.
        raise LoaderError(f"{files.path(number)} is not a whole .npz file: {error}. Copy it again") from None
