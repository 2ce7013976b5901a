"""xarray's datasets, and so NetCDF, Zarr and GRIB."""

import functools
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from jax_loader._base.checks import require
from jax_loader._base.columns import Indices
from jax_loader._fingerprint.data import Unsampled
from jax_loader._formats.chunked.reader import LONE, ChunkedReader, Part
from jax_loader._formats.chunked.time_steps import are_dates, is_time, shown_label, stretch_starts
from jax_loader._nodes.leaves.reader import Reader
from jax_loader._nodes.leaves.stored_arrays import (
    Region,
    Rows,
    Stored,
    as_plain,
    is_loaded,
    of_xarray,
    row_numbers,
    values_of,
)
from jax_loader._source import Source, source_of
from jax_loader._state.cursor import Identity, digest
from jax_loader._storage.remote import redact


def from_xarray(dataset: Any, dim: str, *, coords: Sequence[str] = ()) -> Source:
    """Makes a source of the rows along one dimension of an xarray dataset, with a field for each data variable.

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
        variables = {name: dataset.variables[name] for name in (*dataset.data_vars, *coords)}
        if not any(dim in variable.dims for variable in variables.values()):
            raise ValueError(f"No variable has the dimension {dim!r}. The dataset's are {dict(dataset.sizes)}")
        self._dim, source, count = dim, dataset.encoding.get("source"), dataset.sizes[dim]
        arrays = {
            str(name): of_xarray(dataset[name], dim, source)
            if dim in it.dims
            else _repeated(dataset[name], count, source)
            for name, it in variables.items()
        }
        times = _time_coordinate(dataset, dim)
        part = Part({name: _with_text_marked(it) for name, it in arrays.items()})
        super().__init__([part], redact(str(source or "an xarray dataset")))
        self._index, self._time_values = values_of(dataset.variables[dim]) if dim in dataset.coords else None, times
        self._labels = times if self._index is None else self._index

    def identity(self) -> Identity:
        """The first and last labels tell one year of an archive from another."""
        identity = super().identity()
        ends = [] if self._index is None else [*self._index[:1], *self._index[-1:]]
        return identity._replace(names=digest(identity.names, self._dim, *map(shown_label, ends)))

    def _first_records(self, count: int) -> Reader | None:
        reader = cast(XarrayReader, super()._first_records(count))
        reader._index = None if self._index is None else self._index[:count]
        return reader

    def key(self, index: int) -> str | None:
        return None if self._index is None else f"{self._dim} {shown_label(self._index[index])}"

    def _depends_on(self) -> tuple[Any, ...]:
        labels = [as_plain(it) for it in (self._index, self._time_values) if it is not None]
        return *super()._depends_on(), self._dim, Unsampled(*labels)

    def _sequence_starts(self) -> Indices:
        return self._bounds[:-1] if self._time_values is None else stretch_starts(self._time_values)


def _time_coordinate(dataset: Any, dim: str) -> np.ndarray | None:
    """The dimension's own labels, or if it has none, the times of another coordinate along it."""
    for name in [dim] if dim in dataset.coords else dataset.coords:
        if (found := dataset.variables[name]).dims == (dim,):
            labels = values_of(found)
            if (
                are_dates(labels)
                or labels.dtype.kind == "m"
                or (labels.dtype.kind in "iuf" and is_time(str(name), found.attrs))
            ):
                return labels
    return None


def _with_text_marked(stored: Stored) -> Stored:
    """xarray holds strings as objects, so only a value tells."""
    is_text = (
        stored.dtype.kind == "O"
        and len(stored.shape) == 1
        and isinstance(next(iter(stored.read(slice(0, 1), ())), 0), str)
    )
    return stored._replace(dtype=np.dtype(object, metadata={"vlen": str})) if is_text else stored


def _repeated(array: Any, count: int, source: str | None) -> Stored:
    """It is loaded when it is first needed, and then kept."""
    if not array.ndim or is_loaded(array.variable):
        values = values_of(array.variable)
        depends_on: Any = functools.partial(list, [values])
    else:
        values, depends_on = array.variable.copy(deep=False), of_xarray(array, array.dims[0], source).depends_on
    return Stored((count, *values.shape), values.dtype, 1, functools.partial(_copies, values), depends_on)


def _copies(array: Any, rows: Rows, region: Region) -> np.ndarray:
    values: Any = array if isinstance(array, np.ndarray) else array.load().values
    values = values[*region, ...]
    return np.broadcast_to(values, (len(row_numbers(rows)), *values.shape))
