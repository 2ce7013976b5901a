"""`select` and `rename`."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax

from jax_loader._base.columns import Columns, Indices, Kind, Wanted, flat_columns, named
from jax_loader._base.errors import FieldError
from jax_loader._base.nesting import is_under, under_any
from jax_loader._plan.facts import Facts, Traits
from jax_loader._plan.node import Node
from jax_loader._plan.rows import Rows
from jax_loader._plan.scope import TraceScope
from jax_loader._plan.stage import Stage, Staged


def check_fields(upstream: Node, names: Iterable[str], action: str) -> list[str] | None:
    """The fields that these names stand for, or `None` if only reading can tell."""
    known, names, hidden = upstream.fields(), list(names), False
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"{action} takes field names as strings, not {name!r}")
        if known is not None and name not in known and not under_any(known, [name]):
            if not any(kind == "object" and is_under(name, parent) for parent, kind in known.items()):
                raise ValueError(f"{action}: there is no field {name!r}. The fields are {list(known)}")
            hidden = True
    return None if known is None or hidden else under_any(known, names)


class Select(Stage):
    kind = "select"
    traits = Traits(traceable=True, selects=True, passes_columns=True)

    def __init__(self, upstream: Node, names: tuple[str, ...]) -> None:
        super().__init__(upstream)
        if not names:
            raise ValueError("select needs at least one field")
        self._known = check_fields(upstream, names, "select")
        self.names = tuple(dict.fromkeys(names))

    def signature(self) -> str:
        return f"select({', '.join(sorted(self.names))})"

    def fields(self) -> Mapping[str, Kind] | None:
        known = self.upstream.fields()
        return {name: known[name] for name in self._known} if known and self._known else None

    def facts(self) -> Facts:
        return super().facts().with_fields_moved(lambda name: name if under_any([name], self.names) else None)

    def lengths(self, inner: Rows, field: str) -> Indices | None:
        return inner.lengths(field) if under_any([field], self.names) else None

    def apply(self, rows: Staged, wanted: Wanted) -> Columns:
        kept = self._kept(wanted)
        return named(named(rows.inner.read(kept) if kept else {}, kept, len(rows)), wanted, len(rows))

    def _kept(self, wanted: Wanted) -> tuple[str, ...]:
        names = self._known or self.names
        return tuple(dict.fromkeys([*under_any(wanted, names), *under_any(names, wanted)]) if wanted else names)

    def trace(self, scope: TraceScope, offsets: jax.Array, wanted: Wanted) -> Columns:
        columns = self.upstream.trace(scope, offsets, kept := self._kept(wanted))
        if absent := [name for name in kept if not under_any(columns, [name])]:
            raise FieldError(f"select: there is no field {absent[0]!r}. The fields are {list(columns)}")
        return {name: columns[name] for name in under_any(columns, kept)}


class Rename(Stage):
    kind = "rename"
    traits = Traits(traceable=True, passes_columns=True)

    def __init__(self, upstream: Node, names: Mapping[str, str]) -> None:
        super().__init__(upstream)
        if not isinstance(names, Mapping) or not all(isinstance(new, str) for new in names.values()):
            raise TypeError(f'rename takes a dict of names, such as {{"old": "new"}}, not {names!r}')
        self._known = check_fields(upstream, names, "rename") is not None
        self.names = dict(names)
        self._moving = [*names, *names.values()]
        self._old = {new: old for old, new in names.items()}
        self.fields() or self.renamed(self.names)

    def signature(self) -> str:
        return f"rename({', '.join(f'{old}={new}' for old, new in sorted(self.names.items()))})"

    def renamed(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        if not all(under_any(columns, [old]) for old in self.names):
            columns = flat_columns(dict(columns))
        if absent := [old for old in self.names if not under_any(columns, [old])]:
            raise FieldError(f"rename: there is no field {absent[0]!r}. The fields are {list(columns)}")
        result = {}
        for name, column in columns.items():
            if (new := _moved(name, self.names)) in result:
                raise FieldError(f"rename would give two fields the name {new!r}. Rename or drop the other as well")
            result[new] = column
        return result

    def fields(self) -> Mapping[str, Kind] | None:
        return self.renamed(self.upstream.fields() or {}) if self._known else None

    def facts(self) -> Facts:
        return super().facts().with_fields_moved(lambda name: _moved(name, self.names))

    def lengths(self, inner: Rows, field: str) -> Indices | None:
        old = _moved(field, self._old)
        return inner.lengths(old) if _moved(old, self.names) == field else None

    def apply(self, rows: Staged, wanted: Wanted) -> Columns:
        if wanted and any(name != moved and is_under(moved, name) for name in wanted for moved in self._moving):
            return named(self.renamed(rows.inner.read(None)), wanted, len(rows))
        return self._read(rows.inner.read, wanted)

    def trace(self, scope: TraceScope, offsets: jax.Array, wanted: Wanted) -> Columns:
        return self._read(functools.partial(self.upstream.trace, scope, offsets), wanted)

    def _read(self, read: Callable[[Wanted], Columns], wanted: Wanted) -> Columns:
        if wanted is None:
            return self.renamed(read(None))
        old = {name: _moved(name, self._old) for name in wanted}
        columns = read(tuple(old.values()))
        return {name: columns[old[name]] for name in wanted if old[name] in columns}


def _moved(name: str, moves: Mapping[str, str]) -> str:
    """A field moves with its nearest parent that does."""
    parent = max((old for old in moves if is_under(str(name), old)), key=len, default=None)
    return name if parent is None else moves[parent] + name[len(parent) :]
