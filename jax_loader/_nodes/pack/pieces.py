"""Reads the documents of some packed rows, and cuts out the pieces that those rows hold."""

from typing import Any, NamedTuple

import numpy as np

from jax_loader._base.columns import Indices, Wanted, flat_columns, is_present, kind_of
from jax_loader._base.errors import BadRecord, FieldError
from jax_loader._base.meter import Meter
from jax_loader._base.nesting import are_related
from jax_loader._nodes.pack.layout import Segments
from jax_loader._nodes.pack.settings import Packing
from jax_loader._nodes.pack.targets import TOKEN_FIELDS, target_fields
from jax_loader._plan.user_code import NDIM, as_arrays, record_error

_ByField = dict[str, list[Any]]  # A value for each segment.


class Pieces(NamedTuple):
    row: Indices
    sizes: list[Indices]  # By budget.
    arrays: _ByField
    listed: _ByField  # Text and other values that no array holds. A row gets a list of them.


def read_pieces(packing: Packing, meter: Meter, node_id: str, part: Segments, wanted: Wanted) -> Pieces:
    # Targets and the cuts of images depend on other fields than those wanted.
    whole = packing.targets or bool(packing.padding.images)
    if wanted == () and not whole:
        return Pieces(part.row, _sizes(packing, part), {}, {})
    read = None if whole else wanted and tuple(dict.fromkeys([*wanted, *packing.padding.ends]))
    arrays, listed = _documents(packing, part, read)
    if packing.bos is not None and read is None and not any(name.endswith(TOKEN_FIELDS) for name in arrays):
        raise FieldError(f"pack puts bos into the field 'tokens' or 'input_ids', not {list(arrays)}. Rename one")
    per_record = [name for name in arrays if packing.max_segments is not None and not any(map(NDIM, arrays[name]))]
    repeated = {name for name in arrays if not all(map(NDIM, arrays[name]))}
    sequences = {name: _sequences(packing, part, name, arrays[name]) for name in arrays if name not in per_record}
    if packing.overlong == "truncate" and (part.lengths > packing.widths).any():
        meter.count_truncated(node_id, int((part.lengths > packing.widths).any(1).sum()))
        part = _truncate(packing, meter, part, sequences)
    made = _targets(packing, part, sequences) if packing.targets else {}
    _cut(part, sequences)
    arrays |= sequences | made
    for name in sequences | made if packing.bos is not None else ():
        _continue(packing, part, name, arrays[name], repeated=name in repeated and name not in made)
    if whole and wanted is not None:
        arrays = {name: own for name, own in arrays.items() if any(are_related(name, it) for it in wanted)}
    return Pieces(part.row, _sizes(packing, part), arrays, listed)


def _documents(packing: Packing, part: Segments, wanted: Wanted) -> tuple[_ByField, _ByField]:
    """The whole document of each segment: its fields of numbers, and its others."""
    documents, arrays, listed = part.document.tolist(), {}, {}
    distinct = sorted(set(documents))
    rows = part.documents(np.array(distinct))
    packing.check_names(columns := flat_columns(rows.read(wanted)))
    for name, column in columns.items():
        if name in packing.listed or _holds_objects(column):
            listed[name] = list(map(dict(zip(distinct, column, strict=True)).__getitem__, documents))
        else:
            own = as_arrays(rows, name, column)
            arrays[name] = list(map(dict(zip(distinct, own, strict=True)).__getitem__, documents))
    return arrays, listed


def _holds_objects(column: Any) -> bool:
    """By its first value that tells. A list that starts with a null is a bad sequence of numbers."""
    for value in filter(is_present, column):
        if not isinstance(value, list | tuple) or (value and value[0] is not None):
            return kind_of(value) != "number"
    return False


def _sequences(packing: Packing, part: Segments, name: str, arrays: list[Any]) -> list[Any]:
    lengths = part.lengths[:, packing.budget_of(name)].tolist()
    if not all(map(NDIM, arrays)):  # One number for a document goes to each of its tokens.
        arrays = [it if it.ndim else np.full(length, it) for it, length in zip(arrays, lengths, strict=True)]
    if list(map(len, arrays)) != lengths:
        at = next(at for at, array in enumerate(arrays) if len(array) != lengths[at])
        reason = f"it has {lengths[at]} tokens, but its {name!r} has the shape {arrays[at].shape}"
        raise record_error(part.origin(part.document[at]), reason + ". Leave that field out with .select")
    return arrays


def _truncate(packing: Packing, meter: Meter, part: Segments, sequences: _ByField) -> Segments:
    """Shortens the documents that are too long, in place. One with images may end shorter than was planned."""
    budgets = {name: packing.budget_of(name) for name in sequences}
    widths = {name: packing.widths[budget] for name, budget in budgets.items()}
    lengths = np.minimum(part.lengths, packing.widths)
    for at in np.flatnonzero((part.lengths > packing.widths).any(1)).tolist():
        try:
            cut = packing.padding.truncated(meter, {name: it[at] for name, it in sequences.items()}, widths, left=False)
        except BadRecord as error:
            raise record_error(part.origin(part.document[at]), str(error)) from None
        for name, array in cut.items():
            sequences[name][at], lengths[at, budgets[name]] = array, len(array)
    return part._replace(lengths=lengths, stop=lengths[:, 0])


def _targets(packing: Packing, part: Segments, sequences: _ByField) -> _ByField:
    made: _ByField = {}
    for own in target_fields("pack", sequences):
        budget, given = packing.budget_of(own.tokens), [name for name in own if name in sequences]
        stops = part.lengths[:, budget] if budget else part.stop
        for at, (start, stop) in enumerate(zip(part.start.tolist(), stops.tolist(), strict=True)):
            document = {name: sequences[name][at] for name in given}
            for name, array in packing.padding.with_targets(own, document, start, stop).items():
                made.setdefault(name, []).append(array)
    return made


def _cut(part: Segments, sequences: _ByField) -> None:
    """Leaves only the segments of the documents that go on from row to row, which they do under one budget."""
    (cut,) = (part.stop - part.start < part.lengths[:, 0]).nonzero()
    for at, start, stop in zip(cut.tolist(), part.start[cut].tolist(), part.stop[cut].tolist(), strict=True):
        for arrays in sequences.values():
            arrays[at] = arrays[at][start:stop]


def _continue(packing: Packing, part: Segments, name: str, arrays: list[Any], *, repeated: bool) -> None:
    """Puts `bos` before each piece that does not start its document. The row before has the piece's first target."""
    for at in part.start.nonzero()[0].tolist():
        value, dtype = packing.padding.of(name, (piece := arrays[at]).dtype)
        first = piece[0] if repeated else packing.bos if name.rpartition("/")[2] in TOKEN_FIELDS else value
        arrays[at] = np.concatenate([np.full((1, *piece.shape[1:]), first, dtype), piece])


def _sizes(packing: Packing, part: Segments) -> list[Indices]:
    first = part.stop - part.start if packing.bos is None else part.stop - part.start + (part.start > 0)
    return [first, *(np.minimum(part.lengths[:, at], width) for at, width in enumerate(packing.widths) if at)]
