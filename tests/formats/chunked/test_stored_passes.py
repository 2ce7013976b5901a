"""A pass over chunked arrays is stored, and made again once any of their storage changes."""

import h5py
import numpy as np
import pytest
import xarray
import zarr

import jax_loader as jl
from jax_loader._nodes.leaves import stored_arrays
from jax_loader._nodes.passes import Pass


def in_zarr(folder, values):
    root = zarr.open_group(folder / "a.zarr", mode="a")
    root.require_array("y", shape=values.shape, dtype=values.dtype, chunks=(1000,), dimension_names=["row"])[:] = values
    return folder / "a.zarr"


def in_hdf5(folder, values):
    with h5py.File(folder / "part.h5", "w") as file:
        file["y"] = values
    if not (folder / "all.h5").exists():
        with h5py.File(folder / "all.h5", "w") as file:
            file["y"] = h5py.ExternalLink("part.h5", "y")
    return folder / "all.h5"


def from_h5py(folder, values):
    with h5py.File(in_hdf5(folder, values)) as file:
        return jl.from_arrays({"y": file["y"]})


SOURCES = {
    "zarr": lambda *it: jl.read_zarr(in_zarr(*it)),
    "linked hdf5": lambda *it: jl.read_hdf5(in_hdf5(*it)),
    "xarray": lambda *it: jl.from_xarray(xarray.open_zarr(in_zarr(*it), chunks=None, consolidated=False), "row"),
    "zarr array": lambda *it: jl.from_arrays({"y": zarr.open_group(in_zarr(*it), mode="r")["y"]}),
    "h5py dataset": from_h5py,
}


def is_marked(record):
    return record["y"] == 1


@pytest.mark.parametrize("name", SOURCES)
def test_a_pass_follows_a_change_that_no_sample_holds(tmp_path, monkeypatch, name):
    monkeypatch.setattr(stored_arrays, "_LARGEST_HASHED", 0)
    for marked in 1100, 1300:
        source = SOURCES[name](tmp_path, (np.arange(4000) == marked).astype("i1"))
        assert [record["y"] for record in source.filter(is_marked)] == [1]
    monkeypatch.delattr(Pass, "_scan")
    assert len(source.filter(is_marked)) == 1
