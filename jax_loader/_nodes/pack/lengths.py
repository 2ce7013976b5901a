"""How long each document is: from its format's index, or by reading it."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from jax_loader._base.columns import Columns, Indices, flat_columns
from jax_loader._base.errors import FieldError, isolate_bad_rows
from jax_loader._nodes.pack.layout import BAD
from jax_loader._nodes.pack.settings import Packing
from jax_loader._nodes.passes import Pass
from jax_loader._plan.node import Node
from jax_loader._plan.rows import BufferedRows, Interleaved, Rows
from jax_loader._plan.scope import Scope
from jax_loader._plan.user_code import NDIM, as_arrays, is_sequence, origin_of
from jax_loader._state.cursor import Cursor

UNKNOWN = -2  # The length of a document that nobody has read yet.
Read = Callable[[Rows], Columns]


def read_at_once(documents: Rows) -> Columns:
    return documents.read(None)


def indexed_lengths(packing: Packing, node: Node, documents: Rows) -> Indices | None:
    """Those that the formats know without reading."""
    columns = []
    for budget in packing.budgets:
        names = packing.candidates(budget, node.fields() or [budget or "tokens"])
        if (lengths := next((it for it in map(documents.lengths, names) if it is not None), None)) is None:
            return None
        columns.append(lengths)
    return np.stack(columns, 1)


def indexed_tokens(packing: Packing, node: Node, scope: Scope, cursor: Cursor) -> int | None:
    """The sum of those, from a cursor to the end of its epoch."""
    tokens, epoch = 0, cursor.epoch
    while cursor.epoch == epoch and node.length():
        documents, cursor = node.take(scope, cursor, 2**20)
        if (lengths := indexed_lengths(packing, node, documents.whole())) is None:
            return None
        tokens += int(lengths.sum())
    return tokens


def read_lengths(packing: Packing, documents: Rows, read: Read = read_at_once) -> tuple[Rows, Indices]:
    """The documents, held so that they are not read again, and their lengths."""
    parts, lengths = [], np.full((len(documents), len(packing.widths)), BAD)
    for rows, found in isolate_bad_rows(lambda rows: _read(packing, documents.pick(rows), read), len(documents)):
        if isinstance(found, Exception):
            held = documents.pick(rows)
        else:
            held, lengths[rows] = found
        parts.append((np.arange(rows.start, rows.stop), held))
    return Interleaved(parts, len(documents)) if parts[1:] else parts[0][1], lengths


def read_unknown(packing: Packing, documents: Rows, lengths: Indices, read: Read) -> tuple[Rows, Indices]:
    """`read_lengths`, which reads only the documents whose `lengths` are `UNKNOWN`."""
    if (is_unknown := lengths[:, 0] == UNKNOWN).all():
        return read_lengths(packing, documents, read)
    unknown, known, lengths = np.flatnonzero(is_unknown), np.flatnonzero(~is_unknown), lengths.copy()
    held, lengths[unknown] = read_lengths(packing, documents.pick(unknown), read)
    return Interleaved([(unknown, held), (known, documents.pick(known))], len(documents)), lengths


def _read(packing: Packing, documents: Rows, read: Read) -> tuple[Rows, Indices]:
    columns, lengths = flat_columns(read(documents)), []
    packing.check_names(columns)
    for budget in packing.budgets:
        names = packing.candidates(budget, columns)
        lead = next((name for name in names if name in (budget, "tokens") or is_sequence(columns[name][0])), None)
        if lead is None:
            needed = f"a sequence in {budget!r}" if budget else "a field of tokens"
            raise FieldError(f"pack needs {needed}, and none of {list(columns)} is one. Use .tokenize or .chat first")
        columns[lead] = arrays = as_arrays(documents, lead, columns[lead])
        if not all(map(NDIM, arrays)):
            raise FieldError(f"pack needs a sequence in the field {lead!r}, not a single number")
        lengths.append(list(map(len, arrays)))
    return _Held(columns, np.arange(len(documents)), documents), np.array(lengths, np.int64).T


class _Held(BufferedRows):
    """Documents that have been read."""

    def __init__(self, columns: Columns, rows: Indices, located: Rows) -> None:
        super().__init__(columns, rows, functools.partial(origin_of, located))
        self._located = located

    def pick(self, rows: Indices | slice) -> Rows:
        return _Held(self._columns, self._rows[rows], self._located)

    def by_path(self) -> list[tuple[str, Indices]]:
        return self._located.pick(self._rows).by_path()


def lengths_pass(packing: Packing, node: Node) -> Pass:
    def measure(scope: Scope, documents: Rows) -> Indices:
        found = indexed_lengths(packing, node, documents)
        return read_lengths(packing, documents)[1] if found is None else found

    return Pass(node, f"Lengths of {', '.join(filter(None, packing.budgets)) or 'documents'}", measure, packing.version)
