"""Keeps each field's dtype the same from batch to batch, and its shape the same from host to host."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from jax_loader._base.columns import Columns
from jax_loader._base.errors import FieldError
from jax_loader._deliver.assembly import Piece
from jax_loader._loader.consistency.agreement import Agreement
from jax_loader._loader.executor import Part
from jax_loader._loader.host_work import HostWork

Shapes = dict[str, tuple[int, ...]]


class Uniformity:
    """For one bucket's batches. The first of them, or else `spec`, sets the dtypes."""

    def __init__(self, work: HostWork, agreement: Agreement, bucket: int | None) -> None:
        self._work, self._agreement, self._bucket = work, agreement, bucket
        self._dtypes: dict[str, Any] = {}
        self._agreed: Shapes | None = None
        self._compares_shapes = agreement.spans_hosts and not work.settings.root.buckets

    def example(self) -> Columns:
        return self._with_one_dtype([Piece(np.arange(0), self._work.example(0, self._bucket))])[0].arrays

    def checked(self, part: Part, pieces: list[Piece]) -> list[Piece]:
        """At least one piece, even where this host holds only padding."""
        if not pieces:
            found = self._first_good(part, range(part.plan.spans[0].size)) if self._compares_shapes else None
            arrays = {name: np.zeros((0, *it.shape[1:]), it.dtype) for name, it in found.items()} if found else None
            pieces = [Piece(np.arange(0), arrays or self._work.example(part.plan.seed, self._bucket))]
        if self._compares_shapes:
            self._check_shapes(part, self._shapes(pieces[0].arrays))
        return self._with_one_dtype(pieces)

    def _with_one_dtype(self, pieces: list[Piece]) -> list[Piece]:
        dtypes = self._dtypes
        if all(dtypes.get(name) is it.dtype for _, arrays in pieces for name, it in arrays.items()):
            return pieces
        for name in self._work.settings.split_host(pieces[0].arrays)[0].keys() - dtypes.keys():
            found = [arrays[name] for _, arrays in pieces if name in arrays]
            dtypes.setdefault(name, next((it for it in found if it.dtype.kind == "f"), found[0]).dtype)
        return [
            Piece(rows, {name: _cast(name, it, dtypes.get(name, it.dtype)) for name, it in arrays.items()})
            for rows, arrays in pieces
        ]

    def _shapes(self, arrays: Columns) -> Shapes:
        return {name: it.shape[1:] for name, it in sorted(self._work.settings.split_host(arrays)[0].items())}

    def _check_shapes(self, part: Part, shapes: Shapes) -> None:
        """Hosts compare the first batch's shapes. One that then meets others reads a row on each side of its own."""
        if self._agreed is None:
            if (host := self._agreement.other_shapes(part.plan.after, repr(shapes))) is not None:
                raise _uneven(f"This host's rows of a batch have the shapes {shapes}, and process {host}'s have others")
            self._agreed = shapes
        if shapes == self._agreed:
            return
        own, real = part.rows, part.plan.spans[0].size
        before = [range(row - 1, -1, -1) for row in np.setdiff1d(own, own + 1).tolist()]
        after = [range(row + 1, real) for row in np.setdiff1d(own, own - 1).tolist()]
        for found in filter(None, (self._first_good(part, rows) for rows in before + after)):
            if (theirs := self._shapes(found)) != shapes:
                raise _uneven(f"This host's rows of a batch have the shapes {shapes}, and another host's {theirs}")

    def _first_good(self, part: Part, rows: Iterable[int]) -> Columns | None:
        for row in rows:
            if pieces := self._work.make(self._work.locate(part.plan, np.array([row]), part.gpu)).pieces:
                return pieces[0].arrays
        return None


def _uneven(found: str) -> FieldError:
    return FieldError(f"{found}. Give all rows one shape with .pad(length) or a resize, or .bucket them by their shape")


def _cast(name: str, array: Any, dtype: Any) -> Any:
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        cast = np.asarray(array.real if dtype.kind != "c" else array).astype(dtype)
        if not ((cast == np.asarray(array)) | (cast != cast)).all():
            raise FieldError(
                f"The field {name!r} holds {dtype} in some records and {array.dtype} in others, so batches would "
                "differ from loader.spec. Give it one dtype in every record, with .map"
            )
    return cast
