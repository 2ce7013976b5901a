"""Arrays with named dimensions and CF attributes, as xarray and NetCDF write them. xarray decodes their values."""

import functools
import posixpath
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jax_loader._base.checks import require
from jax_loader._base.errors import LoaderError
from jax_loader._formats.chunked.time_steps import is_time
from jax_loader._nodes.leaves.stored_arrays import Region, Rows, Stored

_ENCODING = ("scale_factor", "add_offset", "missing_value", "_Unsigned", "_Encoding", "dtype")
ATTRIBUTES = (*_ENCODING, "_FillValue", "units", "calendar", "bounds", "coordinates", "axis", "standard_name")


class Variable(NamedTuple):
    """A stored array. One that follows no conventions has neither `dim` nor `attrs`."""

    name: str
    stored: Stored
    dim: str | None = None  # The name of its first axis.
    attrs: Mapping[str, Any] = {}  # Those among `ATTRIBUTES`.

    def is_encoded(self) -> bool:
        fill = np.asarray(self.attrs.get("_FillValue", np.nan))
        masks = fill.dtype.kind not in "fc" or not np.isnan(fill).all()
        return masks or self._holds_dates() or self._holds_letters() or any(key in self.attrs for key in _ENCODING)

    def decoded(self, where: str) -> Stored:
        """The array with the values that xarray gives: scaled, with NaN for missing ones, and with dates."""
        if not self.is_encoded():
            return self.stored
        shape, letters = self.stored.shape, self._holds_letters()
        try:
            probe = _decoded(self.attrs, letters, self._probe())
        except (ValueError, TypeError, OverflowError) as error:
            raise LoaderError(
                f"xarray cannot decode {self.name!r} in {where} ({str(error).partition('. ')[0]}). "
                "Leave it out with keys=, or pass decode=False for the stored values"
            ) from error
        read = functools.partial(self._read, probe.dtype, letters)
        return self.stored._replace(shape=shape[: probe.ndim], dtype=probe.dtype, read=read)

    def as_times(self, where: str) -> Stored:
        """Dates where xarray can give them. Steps between the stored numbers show the gaps as well."""
        try:
            return self.decoded(where)
        except (LoaderError, ImportError):
            return self.stored

    def _read(self, dtype: np.dtype[Any], letters: bool, rows: Rows, region: Region) -> np.ndarray:
        values = _decoded(self.attrs, letters, self.stored.read(rows, region))
        if values.dtype.kind != dtype.kind and self._holds_dates():
            raise LoaderError(
                f"Only some dates in {self.name!r} fit NumPy's datetime64. Pass decode=False, or use jl.from_xarray "
                "with decode_times=xarray.coders.CFDatetimeCoder(use_cftime=True)"
            )
        return values

    def _probe(self) -> np.ndarray:
        """Values that tell the decoded type. That of dates depends on how early and late they are."""
        shape, dtype = self.stored.shape, self.stored.dtype
        if self._holds_dates() and shape[0]:
            return np.concatenate([self.stored.read(slice(row, row + 1), ()) for row in (0, shape[0] - 1)])
        return np.zeros((*[1] * (len(shape) - 1), shape[-1] if self._holds_letters() else 1), dtype)

    def _holds_dates(self) -> bool:
        return " since " in str(self.attrs.get("units"))

    def _holds_letters(self) -> bool:
        return self.dim is not None and self.stored.dtype == "S1" and len(self.stored.shape) > 1


Sibling = Callable[[Variable, str], Variable | None]  # The array of that name in the same group, or in one above.


def with_bounds_units(variable: Variable, sibling: Sibling) -> Variable:
    """The bounds of a time coordinate take their units from it."""
    times = sibling(variable, variable.dim) if variable.dim else None
    if times is None or times.attrs.get("bounds") != posixpath.basename(variable.name):
        return variable
    inherited = {key: times.attrs[key] for key in ("units", "calendar") if key in times.attrs}
    return variable._replace(attrs={**inherited, **variable.attrs})


def time_coordinate(variables: Mapping[str, Variable], sibling: Sibling) -> Variable | None:
    """The times of the rows, if the arrays name them."""
    for variable in variables.values():
        for name in [variable.dim, *str(variable.attrs.get("coordinates", "")).split()] if variable.dim else ():
            found = sibling(variable, name)
            if found and found.dim == variable.dim and len(found.stored.shape) == 1 and is_time(name, found.attrs):
                return found if found.stored.shape[0] == variable.stored.shape[0] else None
    return None


def check_one_dimension(variables: Mapping[str, Variable], where: str) -> None:
    """Two dimensions may have the same size by chance."""
    first_with = {variable.dim: name for name, variable in reversed(list(variables.items())) if variable.dim}
    if len(first_with) > 1:
        along = ", ".join(f"{name!r} along {dim!r}" for dim, name in sorted(first_with.items()))
        raise LoaderError(
            f"{where} has rows of {along}, which do not belong together. Choose arrays with keys=, or use "
            "jl.from_xarray(dataset, dim). decode=False pairs the stored rows as they are"
        )


def _decoded(attrs: Mapping[str, Any], letters: bool, values: np.ndarray) -> np.ndarray:
    xarray = require("xarray", extra="xarray", purpose="Decoding values that xarray or NetCDF stored")
    values = values.astype(values.dtype.newbyteorder("="), copy=False) if not values.dtype.isnative else values
    dataset = xarray.Dataset({"values": ([f"axis {it}" for it in range(values.ndim)], values, dict(attrs))})
    return xarray.decode_cf(dataset, concat_characters=letters, decode_coords=False)["values"].values
