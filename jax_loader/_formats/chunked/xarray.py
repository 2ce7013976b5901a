"""xarray's datasets, and so NetCDF, Zarr and GRIB."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_loader._base.checks import require
from jax_loader._formats.chunked.reader import LONE, ChunkedReader
from jax_loader._nodes.leaves.lazy_arrays import Rows, Stored, of_xarray
from jax_loader._source import Source, source_of
from jax_loader._state.cursor import Identity, digest
from jax_loader._storage.remote import redact


def from_xarray(dataset: Any, dim: str, *, coords: Sequence[str] = ()) -> Source:
    """Rows along one dimension of an xarray dataset, with a field for each data variable.

    Row `i` has the values of `dataset.isel({dim: i})`, so a variable without `dim` is the same in every row. Only the
    chunks that a batch needs are read, and a plain `shuffle()` keeps to a few chunks at a time.

    Args:
        dataset: A `Dataset`, or a `DataArray`, whose field has its name or else is `value`.
        dim: The dimension, such as `"time"`.
        coords: Coordinates that become fields too. Dates cannot go to JAX, so list them in `compiled(host=...)`.
    """
    return source_of(XarrayReader(dataset, dim, coords))


class XarrayReader(ChunkedReader):
    kind = "from_xarray"

    def __init__(self, dataset: Any, dim: str, coords: Sequence[str]) -> None:
        xarray = require("xarray", extra="xarray", purpose="from_xarray")
        if isinstance(dataset, xarray.DataArray):
            dataset = dataset.to_dataset(name=dataset.name or LONE)
        if not isinstance(dataset, xarray.Dataset):
            raise TypeError(
                f"from_xarray takes a Dataset or a DataArray, not a {type(dataset).__name__}. "
                "Open a file with xarray.open_dataset"
            )
        coords = [coords] if isinstance(coords, str) else list(coords)
        if unknown := [name for name in coords if name not in dataset.coords]:
            raise ValueError(f"coords= names {unknown[0]!r}, but the dataset has only {list(dataset.coords)}")
        variables = {str(name): dataset.variables[name] for name in (*dataset.data_vars, *coords)}
        if not any(dim in variable.dims for variable in variables.values()):
            raise ValueError(f"No variable has the dimension {dim!r}. The dataset's are {dict(dataset.sizes)}")
        arrays = {
            name: of_xarray(variable, dim) if dim in variable.dims else _repeated(variable, dataset.sizes[dim])
            for name, variable in variables.items()
        }
        super().__init__([arrays], redact(str(dataset.encoding.get("source", "an xarray dataset"))))
        self._dim, self._labels = dim, dataset[dim].values if dim in dataset.coords else None

    def identity(self) -> Identity:
        """The first and last labels tell one year of an archive from another."""
        identity = super().identity()
        ends = [] if self._labels is None else [*self._labels[:1], *self._labels[-1:]]
        return identity._replace(names=digest(identity.names, self._dim, *map(_shown, ends)))

    def key(self, index: int) -> str | None:
        return None if self._labels is None else f"{self._dim} {_shown(self._labels[index])}"


def _shown(label: Any) -> str:
    """The same whichever unit a date is held in."""
    return str(np.datetime_as_string(label, "auto") if isinstance(label, np.datetime64) else label)


def _repeated(variable: Any, count: int) -> Stored:
    shape = count, *variable.shape
    return Stored(shape, variable.dtype, 1, functools.partial(_copies, variable.values, shape))


def _copies(values: np.ndarray, shape: tuple[int, ...], rows: Rows) -> np.ndarray:
    return np.broadcast_to(values, shape)[rows]
