"""Chunked arrays as the second release read them. It wrote the JSON beside this module.

Never write that again: `python -m tests.frozen.defaults_arrays` is kept only to show how it was made.
"""

import json
import tempfile
from pathlib import Path

import jax
import numpy as np
import xarray
import zarr

import jax_loader as jl
from tests.frozen.defaults_files import batches_from, loader_of

STORED = Path(__file__).with_suffix(".json")
NETCDF = STORED.with_suffix(".nc")  # Its size is part of a state, and depends on the version of HDF5.
_LISTED = ["height", "plain", "packed"]  # As the store listed them then. That varies, and checksums depend on it.


def write(folder):
    arrays = {
        "packed": ("time", np.arange(12, dtype="i2"), {"scale_factor": 0.5}),
        "plain": ("time", np.arange(12, dtype="i4"), {}),
        "height": ("place", np.arange(12, dtype="i4")[::-1], {}),
    }
    root = zarr.open_group(folder, mode="w")
    for name, (dim, values, attributes) in arrays.items():
        root.create_array(name, data=values, chunks=(4,), dimension_names=[dim], attributes=attributes)
    return folder


def sources(store, **more):
    """Functions that make each source."""
    return {
        "packed zarr": lambda: jl.read_zarr(store, keys=["packed"], **more),
        "two dimensions": lambda: jl.read_zarr(store, keys=["height", "plain"], **more),
        "packed netcdf": lambda: jl.read_hdf5(NETCDF, keys=["packed"], **more),
        "netcdf dimension": lambda: jl.read_hdf5(NETCDF, **more),
        "plain zarr": lambda: jl.read_zarr(store, keys=["plain"]),
        "plain netcdf": lambda: jl.read_hdf5(NETCDF, keys=["plain"]),
        "xarray": lambda: jl.from_xarray(xarray.open_zarr(store, chunks=None, consolidated=False)[_LISTED], "time"),
    }


if __name__ == "__main__":
    folder, runs = write(Path(tempfile.mkdtemp())), {}
    xarray.open_zarr(folder, chunks=None, consolidated=False, decode_cf=False)[
        ["packed", "plain"]
    ].drop_encoding().to_netcdf(NETCDF)
    for case, make in sources(folder).items():
        with loader_of(make()) as opened:
            start = opened.seek(opened.init(7), step=1)
            runs[case] = {
                "state": [it.tolist() for it in jax.tree.leaves(start)],
                "batches": batches_from(opened, start),
            }
    STORED.write_text(
        "{\n" + ",\n".join(f"{json.dumps(case)}: {json.dumps(run)}" for case, run in runs.items()) + "\n}\n"
    )
