"""How long each document is: from its format's index, from a stored pass, or by reading it."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable

import jax
import numpy as np

from jax_loader._base.columns import Indices, flat_columns
from jax_loader._base.errors import FieldError, isolate_bad_rows
from jax_loader._nodes.pack.layout import BAD
from jax_loader._nodes.pack.settings import Packing
from jax_loader._nodes.passes import Pass, Runs
from jax_loader._plan.graph import varies, walk, with_upstream
from jax_loader._plan.indexed import Indexed
from jax_loader._plan.node import Node
from jax_loader._plan.rows import BufferedRows, Interleaved, Rows
from jax_loader._plan.scope import Scope
from jax_loader._plan.stage import Stage
from jax_loader._plan.user_code import NDIM, as_arrays, is_sequence, origin_of
from jax_loader._state.cursor import Cursor

_WORTH_A_PASS = 4 << 30  # Bytes of files. Beyond that, the user must ask for the wait with `version`.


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


def read_lengths(packing: Packing, documents: Rows) -> tuple[Rows, Indices]:
    """The documents, held so that they are not read again, and their lengths."""
    parts, lengths = [], np.full((len(documents), len(packing.widths)), BAD)
    for rows, found in isolate_bad_rows(lambda rows: _read(packing, documents.pick(rows)), len(documents)):
        held = documents.pick(rows)
        if not isinstance(found, Exception):
            held, lengths[rows] = found
        parts.append((np.arange(rows.start, rows.stop), held))
    return Interleaved(parts, len(documents)) if parts[1:] else parts[0][1], lengths


def _read(packing: Packing, documents: Rows) -> tuple[Rows, Indices]:
    columns, lengths = flat_columns(documents.read(None)), []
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
    held = BufferedRows(columns, np.arange(len(documents)), functools.partial(origin_of, documents))
    return held, np.array(lengths, np.int64).T


def lengths_pass(packing: Packing, node: Node) -> Pass:
    def measure(scope: Scope, documents: Rows) -> Indices:
        found = indexed_lengths(packing, node, documents)
        return read_lengths(packing, documents)[1] if found is None else found

    return Pass(node, f"Lengths of {', '.join(filter(None, packing.budgets)) or 'documents'}", measure, packing.version)


def worthwhile(lengths: Pass, packing: Packing) -> Runs | None:
    """One process tokenises each document once anyway, so it makes no pass unasked. Several hosts do."""
    shared = jax.distributed.is_initialized() and lengths.is_kept and lengths.file_bytes <= _WORTH_A_PASS
    return lengths.result() if shared or packing.version is not None else lengths.stored()


def in_lengths(node: Node, measure: Callable[[Node], Runs | None], stages: tuple[Stage, ...] = ()) -> Node | None:
    """A graph with the same order and cursors, whose rows are `lengths`. `stages` follow the node, first to last."""
    if any(step.traits.randomises for step in (*stages, *walk(node))):
        return None
    if node.indexed and not varies(node):
        runs = measure(functools.reduce(lambda inner, stage: stage.after(inner), stages, node))
        return runs and _Lengths(runs)
    if isinstance(node, Stage):
        return in_lengths(node.upstream, measure, (node, *stages))
    if not node.traits.selects:
        return None
    if node.upstream:
        return (inner := in_lengths(node.upstream, measure, stages)) and with_upstream(node, inner)
    children = {name: inner for name, it in node.children.items() if (inner := in_lengths(it, measure, stages))}
    if len(children) == len(node.children):
        (node := copy.copy(node)).children = children
        return node
    return None


class _Lengths(Indexed):
    kind = "lengths"

    def __init__(self, runs: Runs) -> None:
        self._runs = runs

    def length(self) -> int:
        return int(self._runs.bounds[-1])

    def locate(self, scope: Scope, epochs: Indices, offsets: Indices) -> Rows:
        return BufferedRows({"lengths": self._runs.at(offsets)}, np.arange(len(offsets)), lambda _: [])
