"""h5py, and the compression filters that it gets from `hdf5plugin`."""

import contextlib
import functools
import importlib
from collections.abc import Iterable
from typing import Any

from jax_loader._base.checks import LazyModule, require
from jax_loader._base.errors import LoaderError

h5py = LazyModule("h5py", functools.partial(require, extra="hdf5", purpose="Reading HDF5"))


def filters_of(dataset: Any) -> tuple[int, ...]:
    layout = dataset.id.get_create_plist()
    return tuple(layout.get_filter(at)[0] for at in range(layout.get_nfilters()))


def require_filters(codes: Iterable[int], what: str) -> None:
    """Filters are registered in each process, so every read calls this. Without one, a chunk would seem damaged."""
    for code in codes:
        if not h5py.h5z.filter_avail(code):
            with contextlib.suppress(ImportError):
                importlib.import_module("hdf5plugin")
        if not h5py.h5z.filter_avail(code):
            raise LoaderError(
                f"{what} needs HDF5's filter {code}. Run pip install hdf5plugin, or name the folder of the filter's "
                "plugin in HDF5_PLUGIN_PATH"
            )
