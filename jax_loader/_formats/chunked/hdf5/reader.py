"""HDF5 files, whose datasets are joined end to end."""

import codecs
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jax_loader._base.columns import Columns, Indices, Wanted
from jax_loader._base.errors import LoaderError, escaping_errors
from jax_loader._base.nesting import are_related
from jax_loader._formats.chunked.hdf5.datasets import Datasets, checked_shape, shape_of
from jax_loader._formats.chunked.hdf5.files import Folder, StoredFile
from jax_loader._formats.chunked.hdf5.links import Member, OpenFiles, Walk, naming_damage, text_of
from jax_loader._formats.chunked.hdf5.netcdf import Variables, is_only_a_dimension
from jax_loader._formats.chunked.reader import LONE, ChunkedReader, Part, chosen, no_group, part_of
from jax_loader._formats.finding.data_files import find_first, starting_with
from jax_loader._nodes.leaves.hdf5_library import h5py
from jax_loader._nodes.leaves.stored_arrays import Stored
from jax_loader._source import Source, source_of
from jax_loader._state.cursor import Identity, digest
from jax_loader._storage.arrays import encode, locate
from jax_loader._storage.listing import Options, Paths

_NAMES = [re.compile(pattern, re.IGNORECASE).search for pattern in (r"\.(h5|hdf5?|he5)\Z", r"\.nc4?\Z")]


@escaping_errors()
def read_hdf5(
    paths: Paths,
    *,
    group: str | None = None,
    keys: Sequence[str] | None = None,
    encoding: str | None = "utf-8",
    decode: bool = True,
    trust_paths: bool = False,
    storage_options: Options = None,
) -> Source:
    """Rows along the first axis of the datasets in an HDF5 group, with a field for each.

    Several files are joined end to end. Only the chunks that a batch needs are read, and a plain `shuffle()` keeps to
    a few chunks at a time. Needs the `hdf5` extra.

    Args:
        paths: A file, folder, glob, brace pattern or list of them, local or an fsspec URL.
        group: The group to read in each file, or one dataset, which is then `value`. Subgroups become `a/b` fields.
        keys: The datasets or subgroups to read, where not all have the same number of rows.
        encoding: That of variable-length strings. With `None` they stay bytes.
        decode: Gives the values of a NetCDF-4 file as xarray does: scaled, masked and with dates. `False` gives them as
            they are stored.
        trust_paths: Follows external links, external storage and virtual sources outside the files' folder.
        storage_options: Passed to the fsspec file system.
    """
    return source_of(Hdf5Reader(paths, group, keys, encoding, decode, trust_paths, storage_options))


class Hdf5Reader(ChunkedReader):
    kind = "read_hdf5"

    def __init__(
        self,
        paths: Paths,
        group: str | None,
        keys: Sequence[str] | None,
        encoding: str | None,
        decode: bool,
        trust_paths: bool,
        options: Options,
    ) -> None:
        h5py.load()
        self._encoding = _checked_encoding(encoding)
        self.files = files = find_first(paths, options, _NAMES, what="HDF5 files", lookalike=starting_with(rb"\x89HDF"))
        self._group, self._keys = (group or "").strip("/"), [keys] if isinstance(keys, str) else keys
        self._decode, folder, datasets = decode, Folder(files, trust_paths), Datasets(self._encoding)
        parts, places = zip(
            *(self._part(StoredFile(files, at, folder), datasets) for at in range(len(files))), strict=True
        )
        for number, part in enumerate(parts):
            if _rows_of(part.arrays) != _rows_of(parts[0].arrays):
                raise LoaderError(
                    f"{files.path(number)} has rows of {_rows_of(part.arrays)}, but {files.path(0)} has rows of "
                    f"{_rows_of(parts[0].arrays)}. Files are joined end to end; to put them side by side, use jl.zip"
                )
        self._linked = folder.linked_files()
        if isinstance(paths, str | os.PathLike) and len(self._linked):
            self._refuse_repeats(places, datasets)
        super().__init__(parts, files.location)

    def identity(self) -> Identity:
        arrays, files = super().identity(), self.files.identity(len(self))
        return Identity(len(self), digest(arrays.names, files.names, self._group), digest(arrays.sizes, files.sizes))

    def _depends_on(self) -> tuple[Any, ...]:
        return self.files, self._linked, self._group, sorted(self._fields), self._encoding, self._decode

    def read(self, indices: Indices, wanted: Wanted) -> Columns:
        for number in np.unique(locate(self._bounds, indices)).tolist() if self.files.local else ():
            self.files.check(number)
        return super().read(indices, wanted)

    def key(self, index: int) -> str:
        number = int(locate(self._bounds, np.array(index)))
        return f"{self.files.path(number)}, row {index - self._bounds[number]}"

    def _part(self, file: StoredFile, datasets: Datasets) -> tuple[Part, set[tuple[str, bytes]]]:
        """Also the file and the path that each of its datasets really has."""
        with OpenFiles() as opened, naming_damage(file):
            root, variables = opened.root(file), Variables(opened, datasets)
            if (top := opened.find(root, encode(self._group))) is None:
                raise no_group(self._group, file.path, list(map(text_of, root.node.id)))
            found = self._members(opened, top)
            kept = {name: it for name, it in found.items() if not (self._decode and is_only_a_dimension(it))}
            shapes = {name: checked_shape(it) for name, it in kept.items()}
            chosen_ones = {name: variables.of(kept[name]) for name in chosen(shapes, self._keys, file.path)}
            part = part_of(chosen_ones, variables.sibling, file.path, decode=self._decode)
        part = part._replace(is_decoded=part.is_decoded or len(kept) < len(found))
        return part, {(kept[name].file.path, kept[name].place) for name in chosen_ones}

    def _members(self, opened: OpenFiles, top: Member) -> dict[str, Member]:
        """What `keys` does not name is looked at only to say what there is, if a key names nothing."""
        if not isinstance(top.node, h5py.Group):
            return {LONE: top} if isinstance(top.node, h5py.Dataset) else {}
        if (keys := self._keys) is None:
            return Walk(opened, bool).datasets(top)
        found = Walk(opened, lambda name: any(are_related(name, key) for key in keys)).datasets(top)
        if unknown := [key for key in keys if not any(are_related(name, key) for name in found)]:
            others = Walk(opened, bool, lenient=True).datasets(top)
            chosen({name: shape_of(it) for name, it in others.items()}, unknown, top.file.path)
        return found

    def _refuse_repeats(self, places: Sequence[set[tuple[str, bytes]]], datasets: Datasets) -> None:
        """A folder often holds a file of links or virtual datasets together with the files that it gathers."""
        listed = {self.files.path(number): own for number, own in enumerate(places)}
        linked = {place for path, own in listed.items() for place in own if place[0] != path}
        gathered = set(map(self._linked.path, range(len(self._linked))))
        for path, place in sorted(linked | datasets.borrowed.keys()):
            if len(listed) > 1 and path in gathered and (path, place) in listed.get(path, ()):
                raise LoaderError(
                    f"{self.files.location} holds {path}, and also a file that links to its rows, so they would be "
                    "read twice. Name the file that gathers the others. To read both, pass a list of the files"
                )


def _checked_encoding(encoding: Any) -> str | None:
    try:
        return None if encoding is None else codecs.lookup(encoding).name
    except (LookupError, TypeError):
        raise ValueError(f"encoding must be the name of one, such as 'latin-1', or None, not {encoding!r}") from None


def _rows_of(part: Mapping[str, Stored]) -> str:
    """Equal for files that can be joined. An enumeration's numbers must mean the same in each."""
    return ", ".join(
        f"{name}: {it.dtype.newbyteorder('=')}{list(it.shape[1:])}"
        f"{sorted((h5py.check_enum_dtype(it.dtype) or {}).items()) or ''}"
        for name, it in part.items()
    )
