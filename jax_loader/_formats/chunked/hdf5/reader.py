"""HDF5 files, whose datasets are joined end to end."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Literal, cast

import numpy as np

from jax_loader._base.columns import Columns, Indices, Wanted
from jax_loader._base.errors import LoaderError, escaping_errors
from jax_loader._formats.chunked.cases import checked_records
from jax_loader._formats.chunked.hdf5.cases import Hdf5CaseReader
from jax_loader._formats.chunked.hdf5.contents import Contents
from jax_loader._formats.chunked.hdf5.links import OpenFiles, naming_damage
from jax_loader._formats.chunked.hdf5.netcdf import Variables
from jax_loader._formats.chunked.reader import ChunkedReader, Part, chosen, part_of
from jax_loader._nodes.leaves.hdf5_library import h5py
from jax_loader._nodes.leaves.reader import Reader
from jax_loader._nodes.leaves.stored_arrays import Stored
from jax_loader._source import Source, source_of
from jax_loader._state.cursor import Identity, digest
from jax_loader._storage.arrays import locate
from jax_loader._storage.listing import Options, Paths


@escaping_errors()
def read_hdf5(
    paths: Paths,
    *,
    group: str | None = None,
    keys: Sequence[str] | None = None,
    records: Literal["rows", "groups", "files"] = "rows",
    encoding: str | None = "utf-8",
    decode: bool = True,
    trust_paths: bool = False,
    storage_options: Options = None,
) -> Source:
    """Reads the datasets of an HDF5 group, with a field for each and a record for each row along the first axis.

    Several files are joined end to end. Only the chunks that a batch needs are read, and a plain `shuffle()` keeps to
    a few chunks at a time. Needs the `hdf5` extra.

    Args:
        paths: A file, folder, glob, brace pattern or list of them, local or an fsspec URL.
        group: The path of an HDF5 group in each file, such as `"data/train"`. Subgroups become `a/b` fields. The path
            of one dataset gives the field `value`.
        keys: The datasets or subgroups to read, where not all have the same number of rows.
        records: With `"groups"`, each subgroup of `group` is one record, and with `"files"` each file. Its fields are
            its whole datasets, whose shapes may differ between records. `.patches` reads parts of them.
        encoding: The encoding of variable-length strings. With `None` they stay bytes.
        decode: Gives the values of a NetCDF-4 file as xarray does: scaled, masked and with dates. `False` gives them as
            they are stored.
        trust_paths: Follows external links, external storage and virtual sources outside the files' folder.
        storage_options: Passed to the fsspec file system.
    """
    checked_records(records, "groups", "files")
    contents = Contents(paths, group, keys, encoding, decode, trust_paths, storage_options)
    return source_of(
        Hdf5Reader(contents) if records == "rows" else Hdf5CaseReader(contents, by_group=records == "groups")
    )


class Hdf5Reader(ChunkedReader):
    kind = "read_hdf5"

    def __init__(self, contents: Contents) -> None:
        self._contents, self.files = contents, (files := contents.files)
        parts = [self._part(number) for number in range(len(files))]
        for number, part in enumerate(parts):
            if _rows_of(part.arrays) != _rows_of(parts[0].arrays):
                raise LoaderError(
                    f"{files.path(number)} has rows of {_rows_of(part.arrays)}, but {files.path(0)} has rows of "
                    f"{_rows_of(parts[0].arrays)}. Files are joined end to end; to put them side by side, use jl.zip. "
                    'If each file is one record, pass records="files"'
                )
        contents.refuse_repeats()
        super().__init__(parts, files.location)

    def identity(self) -> Identity:
        arrays, files = super().identity(), self.files.identity(len(self))
        return Identity(
            len(self), digest(arrays.names, files.names, self._contents.group), digest(arrays.sizes, files.sizes)
        )

    def _first_records(self, count: int) -> Reader | None:
        if count not in self._bounds:
            return None
        reader, files = cast(Hdf5Reader, super()._first_records(count)), int(self._bounds.searchsorted(count))
        reader._contents = copy.copy(self._contents)
        reader._contents.files = reader.files = self.files.subset(np.arange(files))
        return reader

    def _depends_on(self) -> tuple[Any, ...]:
        return *self._contents.depends_on(), sorted(self._fields)

    def read(self, indices: Indices, wanted: Wanted) -> Columns:
        for number in np.unique(locate(self._bounds, indices)).tolist() if self.files.local else ():
            self.files.check(number)
        return super().read(indices, wanted)

    def key(self, index: int) -> str:
        number = int(locate(self._bounds, np.array(index)))
        return f"{self.files.path(number)}, row {index - self._bounds[number]}"

    def _part(self, number: int) -> Part:
        contents = self._contents
        with OpenFiles() as opened, naming_damage(file := contents.file(number)):
            found, shapes, left_some_out = contents.members(opened, contents.top(opened, file))
            kept = {name: found[name] for name in chosen(shapes, contents.keys, file.path)}
            contents.note_places(file, kept.values())
            variables = Variables(opened, contents.datasets)
            described = {name: variables.of(it) for name, it in kept.items()}
            part = part_of(described, variables.sibling, file.path, decode=contents.decode)
        return part._replace(is_decoded=part.is_decoded or left_some_out)


def _rows_of(part: Mapping[str, Stored]) -> str:
    """Equal for files that can be joined. An enumeration's numbers must mean the same in each."""
    return ", ".join(
        f"{name}: {it.dtype.newbyteorder('=')}{list(it.shape[1:])}"
        f"{sorted((h5py.check_enum_dtype(it.dtype) or {}).items()) or ''}"
        for name, it in part.items()
    )
