"""One shard: an uncompressed `.npz` with each field's values, shapes, forms and checksums, and a JSON header."""

import contextlib
import json
import os
import shutil
import struct
import tempfile
import urllib.parse
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, BinaryIO

import google_crc32c
import numpy as np
from numpy.typing import NDArray

from jax_loader._base.columns import MISSING, Column, Columns
from jax_loader._base.errors import LoaderError, Origin
from jax_loader._cache.values import Form, is_flat, to_bytes
from jax_loader._plan.rows import Origins
from jax_loader._storage.cache_folder import atomic_write

HEADER = "header.json"
ORIGINS = "@origins"  # No field's member can have this name, since "@" gets quoted.
_ALIGNMENT = 64
_LOCAL_HEADER = 30 + 20  # A zip member's, with its 64-bit sizes and without its name.


def shard_name(number: int) -> str:
    return f"shard-{number:05d}.npz"


def member_of(field: str) -> str:
    return urllib.parse.quote(field, safe="", errors="surrogatepass")


def field_of(member: str) -> str:
    return urllib.parse.unquote(member, errors="surrogatepass")


def widened(shapes: np.ndarray, rank: int) -> np.ndarray:
    """With ones for the missing axes, so that each row's product stays the same."""
    return np.pad(shapes, ((0, 0), (0, rank - shapes.shape[1])), constant_values=1)


def checksums_of(values: Sequence[Any]) -> NDArray[np.uint32]:
    """CRC-32C, for which processors have an instruction. zlib's CRC-32 slowed a first epoch by a quarter."""
    return np.fromiter(map(google_crc32c.value, values), np.uint32, len(values))


class _Spool:
    """One field's values so far, in an unlinked temporary file, which cannot outlive the process."""

    def __init__(self, field: str, file: IO[bytes]) -> None:
        self.field, self.file, self.rows = field, file, 0
        self.forms: dict[Form, int] = {}
        self._numbers: list[NDArray[np.uint16]] = []
        self._shapes: list[NDArray[np.int64]] = []
        self._checksums: list[NDArray[np.uint32]] = []

    def add(self, column: Column) -> None:
        if not isinstance(column, list) and is_flat(dense := np.asarray(column)):
            form, shape, data = to_bytes(self.field, dense)
            forms, shapes = [form._replace(rank=form.rank - 1)], np.array([shape[1:]], np.int64)
            parts: Any = np.frombuffer(data, np.uint8).reshape(len(dense), len(data) // len(dense))
            self.file.write(data)
        else:
            forms, ragged, parts = zip(*(to_bytes(self.field, value) for value in column), strict=True)  # type: ignore[assignment]
            rank = max(map(len, ragged))
            shapes = np.array([shape + (1,) * (rank - len(shape)) for shape in ragged], np.int64)
            self.file.writelines(parts)
        numbers = np.array([self.forms.setdefault(form, len(self.forms)) for form in forms], np.uint16)
        self._numbers.append(np.broadcast_to(numbers, len(column)))
        self._shapes.append(np.broadcast_to(shapes, (len(column), shapes.shape[1])))
        self._checksums.append(checksums_of(parts))
        self.rows += len(column)

    def store(self, archive: zipfile.ZipFile, file: BinaryIO, member: str) -> dict[str, Any]:
        dtypes = {np.dtype(form.dtype) for form in self.forms if form.kind}
        dtype = dtypes.pop() if len(dtypes) == 1 and all(it.kind != "V" for it in dtypes) else np.dtype(np.uint8)
        size = self.file.tell()
        with _member(archive, file, f"{member}.values") as out:
            layout = {"descr": dtype.str, "fortran_order": False, "shape": (size // dtype.itemsize,)}
            np.lib.format.write_array_header_1_0(out, layout)
            offset = file.tell()
            self.file.seek(0)
            shutil.copyfileobj(self.file, out, 1 << 20)
        self.file.close()
        rank = max(form.rank for form in self.forms)
        shapes = np.concatenate([widened(part, rank) for part in self._shapes])
        forms, checksums = np.concatenate(self._numbers), np.concatenate(self._checksums)
        for name, table in ("shapes", shapes), ("forms", forms), ("checksums", checksums):
            with _member(archive, file, f"{member}.{name}") as out:
                np.lib.format.write_array(out, table.astype(np.min_scalar_type(table.max(initial=0))))
        same = shapes[0].tolist() if (shapes == shapes[0]).all() else None
        return {"forms": list(self.forms), "offset": offset, "bytes": size, "shape": same}


class ShardWriter(contextlib.ExitStack):
    """Nothing appears at `path` unless `finish` completes."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.rows = 0
        self._path = path
        self._spools: dict[str, _Spool] = {}

    def add(self, columns: Columns, origins: list[str], marks: Mapping[str, Column]) -> None:
        members = {member_of(field): column for field, column in columns.items()} | {ORIGINS: origins, **marks}
        for member in members:
            if member not in self._spools:
                file = self.enter_context(tempfile.TemporaryFile(dir=self._path.parent, prefix="."))  # noqa: SIM115
                self._spools[member] = _Spool(field_of(member), file)
        for member, spool in self._spools.items():
            if spool.rows < self.rows:
                spool.add([MISSING] * (self.rows - spool.rows))
            spool.add(members.get(member, [MISSING] * len(origins)))
        self.rows += len(origins)

    def finish(self, header: dict[str, Any]) -> None:
        with atomic_write(self._path) as file:
            with zipfile.ZipFile(file, "w") as archive:
                fields = {member: spool.store(archive, file, member) for member, spool in self._spools.items()}
                archive.writestr(zipfile.ZipInfo(HEADER), json.dumps(header | {"records": self.rows, "fields": fields}))
            file.flush()
            os.fsync(file.fileno())  # Or a power cut could leave the name without the data.


def _member(archive: zipfile.ZipFile, file: BinaryIO, name: str) -> IO[bytes]:
    """Starts on a boundary, by the extra field that Android's zipalign defined for it."""
    info = zipfile.ZipInfo(f"{name}.npy")
    padding = -(file.tell() + _LOCAL_HEADER + len(info.filename) + 6) % _ALIGNMENT
    info.extra = struct.pack("<HHH", 0xD935, 2 + padding, _ALIGNMENT) + bytes(padding)
    return archive.open(info, "w", force_zip64=True)


@contextlib.contextmanager
def opened(file: BinaryIO, shown: str) -> Iterator[zipfile.ZipFile]:
    """The shard as an archive. Whatever goes wrong with its contents in the block is reported as damage."""
    try:
        with file, zipfile.ZipFile(file) as archive:
            yield archive
    except (LoaderError, MemoryError):
        raise
    except Exception as error:
        raise LoaderError(
            f"{shown} is damaged ({type(error).__name__}: {error}). Delete it, and .cache will write it again"
        ) from error


def encode_origins(origins: Origins, sources: dict[str, int]) -> str:
    if isinstance(origins, list):
        return f"[{','.join(encode_origins(origin, sources) for origin in origins)}]"
    return f"[{sources.setdefault(origins.source, len(sources))},{origins.index},{json.dumps(origins.key)}]"


def decode_origins(text: str, sources: list[str]) -> Origins:
    stored = json.loads(text)
    if stored and isinstance(stored[0], int):
        return Origin(sources[stored[0]], *stored[1:])
    return [Origin(sources[source], index, key) for source, index, key in stored]
