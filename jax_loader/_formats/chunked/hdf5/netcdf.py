"""What NetCDF-4 adds to HDF5: named dimensions, and attributes that say how values are encoded."""

import contextlib
import posixpath
from typing import Any

import numpy as np

from jax_loader._base.errors import LoaderError
from jax_loader._formats.chunked.conventions import ATTRIBUTES, Variable
from jax_loader._formats.chunked.hdf5.datasets import Datasets, shape_of
from jax_loader._formats.chunked.hdf5.links import Member, OpenFiles, text_of
from jax_loader._nodes.leaves.hdf5_library import h5py
from jax_loader._storage.arrays import encode

_ONLY_A_DIMENSION = b"This is a netCDF dimension but not a netCDF variable"


class Variables:
    """Describes the datasets of some open files. Those of plain HDF5 have no dimensions or attributes."""

    def __init__(self, opened: OpenFiles, datasets: Datasets) -> None:
        self._opened, self._datasets = opened, datasets
        self._members: dict[str, Member] = {}
        self._siblings: dict[tuple[str, bytes, str], Variable | None] = {}

    def of(self, member: Member) -> Variable:
        stored, attrs = self._datasets.stored(member), member.node.attrs
        if (scale := _first_dimension(member.node)) is None or not self._is_netcdf(member, scale):
            return Variable(member.name, stored)
        self._members[member.name] = member
        dim = text_of(h5py.h5i.get_name(scale.id)).rpartition("/")[2]
        return Variable(member.name, stored, dim, {key: _plain(attrs[key]) for key in ATTRIBUTES if key in attrs})

    def sibling(self, variable: Variable, name: str) -> Variable | None:
        member = self._members[variable.name]
        if (key := (member.file.path, posixpath.dirname(member.place), name)) not in self._siblings:
            self._siblings[key] = self._nearest(member, encode(name))
        return self._siblings[key]

    def _nearest(self, member: Member, name: bytes) -> Variable | None:
        place = member.place
        while place:
            place = place.rpartition(b"/")[0]
            with contextlib.suppress(LoaderError):  # The user did not ask for it.
                found = self._opened.find(member, place + b"/" + name)
                if found and isinstance(found.node, h5py.Dataset) and not is_only_a_dimension(found):
                    return self.of(found) if shape_of(found) else None
        return None

    def _is_netcdf(self, member: Member, scale: Any) -> bool:
        return "_Netcdf4Dimid" in scale.attrs or "_NCProperties" in self._opened.root(member.file).node.attrs


def is_only_a_dimension(member: Member) -> bool:
    """NetCDF-4 stores a dimension that has no coordinate as a dataset with no values."""
    name = member.node.attrs.get("NAME")
    return isinstance(name, bytes) and name.startswith(_ONLY_A_DIMENSION)


def _first_dimension(dataset: Any) -> Any:
    if "DIMENSION_LIST" in dataset.attrs and len(dataset.dims[0]):
        return dataset.dims[0][0]
    return dataset if "CLASS" in dataset.attrs and dataset.is_scale else None


def _plain(value: Any) -> Any:
    """NetCDF stores a number as an array of one, and text as bytes."""
    value = "" if isinstance(value, h5py.Empty) else value[0] if np.shape(value) == (1,) else value
    return text_of(value) if isinstance(value, bytes) else value
