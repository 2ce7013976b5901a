"""How each layout of an HDF5 dataset is read: chunked, contiguous, in raw files outside, or virtual."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_loader._base.errors import LoaderError
from jax_loader._formats.chunked.hdf5.files import StoredFile
from jax_loader._formats.chunked.hdf5.gzip_chunks import GzipChunks
from jax_loader._formats.chunked.hdf5.links import Member, OpenFiles, naming_damage, text_of
from jax_loader._formats.chunked.hdf5.virtual import Mapped, Virtual, is_regular, selection
from jax_loader._nodes.leaves.hdf5_library import filters_of, h5py, require_filters
from jax_loader._nodes.leaves.lazy_arrays import LazyArray
from jax_loader._nodes.leaves.stored_arrays import Read, Region, Rows, Stored, hdf5_values, of_hdf5, row_numbers
from jax_loader._storage.arrays import encode

_DEEPEST_VIRTUAL = 8


class Datasets:
    """Describes datasets as `Stored` arrays. `encoding` is that of variable-length strings, or `None` for bytes.

    Attributes:
        borrowed: The file and path of each dataset that serves as the source of a virtual one.
    """

    def __init__(self, encoding: str | None) -> None:
        self._encoding = encoding
        self.borrowed: dict[tuple[str, bytes], LazyArray] = {}

    def stored(self, member: Member) -> Stored:
        stored, what = self._undecoded(member, 0), _described(member)
        if _has_references(stored.dtype):
            reason = f"{what} holds references, which mean nothing outside the file. Leave it out with keys="
            return stored._replace(read=functools.partial(_refuse, reason))
        if stored.dtype.kind != "O" or not h5py.check_string_dtype(stored.dtype):
            return stored
        if self._encoding is None:
            return stored._replace(dtype=h5py.string_dtype("ascii"))
        return stored._replace(
            dtype=h5py.string_dtype(), read=functools.partial(_text, stored.read, self._encoding, what)
        )

    def _undecoded(self, member: Member, depth: int) -> Stored:
        dataset, layout = member.node, member.node.id.get_create_plist()
        require_filters(filters := filters_of(dataset), _described(member))
        checked_shape(member)
        try:
            stored = of_hdf5(dataset, functools.partial(_read, member.file, member.place, filters))
        except TypeError as error:
            raise LoaderError(
                f"{_described(member)} has a type that h5py cannot read. Leave it out with keys="
            ) from error
        if dataset.is_virtual:
            return stored._replace(read=self._virtual(member, stored, depth).read)
        is_raw = not dataset.dtype.hasobject and dataset.id.get_type() == h5py.h5t.py_create(
            dataset.dtype, logical=True
        )
        if layout.get_external_count():
            if not is_raw:
                raise _unsupported(member, "lies in external raw files, in a type that NumPy lacks")
            return stored._replace(
                read=functools.partial(_raw, _segments(member, stored), stored.shape[1:], stored.dtype)
            )
        if is_raw and dataset.chunks and dataset.dtype.kind in "iuf":
            gzip = GzipChunks(
                member.file, member.place, stored.shape, stored.dtype, dataset.chunks, filters, stored.read
            )
            return stored._replace(read=gzip.read) if gzip.is_worthwhile() else stored
        # An unwritten dataset has no storage, but behind a user block it still seems to have an offset.
        if (
            is_raw
            and stored.dtype.kind in "iuf"
            and dataset.id.get_storage_size()
            and (offset := dataset.id.get_offset())
        ):
            segments = [_Segment(member.file, offset, _bytes_in(stored))]
            raw = functools.partial(_raw, segments, stored.shape[1:], stored.dtype)
            return stored._replace(
                read=functools.partial(_rows_or_region, raw, stored.read) if member.file.files.local else raw
            )
        return stored

    def _virtual(self, member: Member, stored: Stored, depth: int) -> Virtual:
        if depth == _DEEPEST_VIRTUAL:
            raise LoaderError(f"{_described(member)} is virtual, and its sources nest over {depth} deep or in a circle")
        mappings = []
        for target, file_name, name, origin in member.node.virtual_sources():
            file_path, path = (encode(it).replace(b"%%", b"%") for it in (file_name, name))
            source = self._source(member, file_path, path, depth)
            mapped = Mapped(selection(target, member.node.shape), source, selection(origin, source.shape))
            convertible = source.dtype == stored.dtype or {source.dtype.kind, stored.dtype.kind} <= set("iuf")
            if not mapped.fits() or not (convertible or np.can_cast(source.dtype, stored.dtype)):
                raise LoaderError(
                    f"{_described(member)} is virtual, and its source {name!r} in {file_name!r} does not fit it: that "
                    f"is {source.dtype}{list(source.shape)}. Write one of them again"
                )
            mappings.append(mapped)
        return Virtual(mappings, stored.shape, stored.dtype, member.node.fillvalue)

    def _source(self, virtual: Member, file_name: bytes, name: bytes, depth: int) -> LazyArray:
        own, what = virtual.file, f"The virtual dataset {virtual.name!r}"
        file = own if file_name == b"." else own.folder.named(file_name, own, what)
        if (key := (file.path, b"/" + name.lstrip(b"/"))) not in self.borrowed:
            with OpenFiles() as opened, naming_damage(file):  # There may be more sources than files that can be open.
                found = opened.find(opened.root(file), name)
                if found is None or not isinstance(found.node, h5py.Dataset) or not checked_shape(found):
                    raise LoaderError(
                        f"{what} in {own.path} needs an array {text_of(name)!r} in {file.path}, which has none. "
                        "Put it back, or leave the dataset out with keys="
                    )
                self.borrowed[key] = LazyArray(found.name, [self._undecoded(found, depth + 1)], file.path)
        return self.borrowed[key]


def shape_of(member: Member) -> tuple[int, ...] | None:
    """`None` if it has none, or if HDF5 would have to open other files to tell."""
    return None if member.node.is_virtual and not _has_regular_mappings(member.node) else member.node.shape


def checked_shape(member: Member) -> tuple[int, ...] | None:
    if (shape := shape_of(member)) is None and member.node.is_virtual:
        raise _unsupported(member, "is virtual, with unlimited or irregular selections")
    return shape


def _has_regular_mappings(dataset: Any) -> bool:
    return all(is_regular(it.vspace) and is_regular(it.src_space) for it in dataset.virtual_sources())


def _has_references(dtype: np.dtype[Any]) -> bool:
    held = dict(dtype.base.metadata or {})
    inner = [dtype.base[name] for name in dtype.base.names or ()] + [held.get("vlen")]
    return "ref" in held or any(isinstance(it, np.dtype) and _has_references(it) for it in inner)


def _described(member: Member) -> str:
    return f"The dataset {member.name!r} in {member.file.path}"


def _unsupported(member: Member, cause: str) -> LoaderError:
    return LoaderError(
        f"{_described(member)} {cause}, which read_hdf5 cannot follow safely. Leave it out with keys=, or, if you "
        "trust the file, open it with h5py and pass the dataset to jl.from_arrays"
    )


def _refuse(reason: str, rows: Rows, region: Region) -> np.ndarray:
    raise LoaderError(reason)


def _read(file: StoredFile, place: bytes, filters: tuple[int, ...], rows: Rows, region: Region) -> np.ndarray:
    require_filters(filters, file.path)
    with file.open() as opened:
        return hdf5_values(opened[place], rows, region)


def _rows_or_region(raw: Read, by_h5py: Read, rows: Rows, region: Region) -> np.ndarray:
    """h5py skips what lies outside a region along every axis."""
    return (by_h5py if region else raw)(rows, region)


def _text(read: Read, encoding: str, what: str, rows: Rows, region: Region) -> np.ndarray:
    try:
        return np.frompyfunc(lambda value: value.decode(encoding), 1, 1)(read(rows, region))
    except UnicodeDecodeError as error:
        raise LoaderError(
            f"{what} holds {error.object[max(error.start - 20, 0) : error.end + 20]!r}, which is not {encoding}. "
            "Name its encoding, as in encoding='latin-1', or pass encoding=None for bytes"
        ) from None


class _Segment(NamedTuple):
    """A run of a dataset's bytes."""

    file: StoredFile
    offset: int
    size: int


def _bytes_in(stored: Stored) -> int:
    return math.prod(stored.shape) * stored.dtype.itemsize


def _segments(member: Member, stored: Stored) -> list[_Segment]:
    layout, segments, left = member.node.id.get_create_plist(), [], _bytes_in(stored)
    for name, offset, size in map(layout.get_external, range(layout.get_external_count())):
        if size := min(size, left):
            file = member.file.folder.named(name, member.file, f"The dataset {member.name!r}")
            if (held := file.files.size(file.number)) < offset + size:
                raise LoaderError(
                    f"{_described(member)} needs {offset + size:,} bytes of {file.path}, which has {held:,}. "
                    "Copy it again"
                )
            segments.append(_Segment(file, offset, size))
            left -= size
    return segments


def _raw(
    segments: Sequence[_Segment], shape: tuple[int, ...], dtype: np.dtype[Any], rows: Rows, region: Region
) -> np.ndarray:
    """Without h5py, which holds a global lock and would make one request after another."""
    width = math.prod(shape) * dtype.itemsize
    starts, pieces, first = row_numbers(rows) * width, [], 0
    if region:  # Only its first axis narrows the request.
        cut, step = region[0], width // shape[0]
        shape, region = (cut.stop - cut.start, *shape[1:]), (slice(None), *region[1:])
        starts, width = starts + cut.start * step, shape[0] * step
    for file, offset, size in segments:
        begins, ends = (starts - first).clip(0, size), (starts + width - first).clip(0, size)
        if (held := begins < ends).any():
            pieces += file.read_ranges(offset + begins[held], offset + ends[held])
        first += size
    return np.ndarray((len(starts), *shape), dtype, bytearray().join(pieces))[:, *region]
