"""`select` and `rename`."""

import functools
from collections.abc import Callable, Iterable, Mapping

import jax

from jax_loader._base.columns import MISSING, Columns, Indices, Kind, Wanted
from jax_loader._base.errors import FieldError
from jax_loader._plan.node import Node
from jax_loader._plan.rows import Rows
from jax_loader._plan.scope import TraceScope
from jax_loader._plan.stage import Stage, Staged


def check_fields(upstream: Node, names: Iterable[str], action: str) -> None:
    known = upstream.fields()
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"{action} takes field names as strings, not {name!r}")
        if known is not None and name not in known:
            raise ValueError(f"{action}: there is no field {name!r}. The fields are {list(known)}")


class Select(Stage):
    kind = "select"
    traceable = True

    def __init__(self, upstream: Node, names: tuple[str, ...]) -> None:
        super().__init__(upstream)
        if not names:
            raise ValueError("select needs at least one field")
        check_fields(upstream, names, "select")
        self.names = tuple(dict.fromkeys(names))

    def signature(self) -> str:
        return f"select({', '.join(sorted(self.names))})"

    def fields(self) -> Mapping[str, Kind] | None:
        known = self.upstream.fields()
        return known and {name: known[name] for name in self.names}

    def lengths(self, inner: Rows, field: str) -> Indices | None:
        return inner.lengths(field) if field in self.names else None

    def apply(self, rows: Staged, wanted: Wanted) -> Columns:
        kept = tuple(name for name in wanted or self.names if name in self.names)
        columns = rows.inner.read(kept) if kept else {}
        return {name: columns[name] if name in columns else [MISSING] * len(rows) for name in wanted or kept}

    def trace(self, scope: TraceScope, offsets: jax.Array, wanted: Wanted) -> Columns:
        kept = tuple(name for name in wanted or self.names if name in self.names)
        columns = self.upstream.trace(scope, offsets, kept)
        if absent := [name for name in kept if name not in columns]:
            raise FieldError(f"select: there is no field {absent[0]!r}. The fields are {list(columns)}")
        return {name: columns[name] for name in kept}


class Rename(Stage):
    kind = "rename"
    traceable = True

    def __init__(self, upstream: Node, names: Mapping[str, str]) -> None:
        super().__init__(upstream)
        if not isinstance(names, Mapping) or not all(isinstance(new, str) for new in names.values()):
            raise TypeError(f'rename takes a dict of names, such as {{"old": "new"}}, not {names!r}')
        check_fields(upstream, names, "rename")
        self.names = dict(names)
        self._old = {new: old for old, new in names.items()}
        self.renamed(upstream.fields() or self.names)

    def signature(self) -> str:
        return f"rename({', '.join(f'{old}={new}' for old, new in sorted(self.names.items()))})"

    def renamed(self, columns: Mapping[str, object]) -> dict:
        if absent := [old for old in self.names if old not in columns]:
            raise FieldError(f"rename: there is no field {absent[0]!r}. The fields are {list(columns)}")
        result = {}
        for name, column in columns.items():
            if (new := self.names.get(name, name)) in result:
                raise FieldError(f"rename would give two fields the name {new!r}. Rename or drop the other as well")
            result[new] = column
        return result

    def fields(self) -> Mapping[str, Kind] | None:
        known = self.upstream.fields()
        return known and self.renamed(known)

    def lengths(self, inner: Rows, field: str) -> Indices | None:
        gone = field in self.names and field not in self._old
        return None if gone else inner.lengths(self._old.get(field, field))

    def apply(self, rows: Staged, wanted: Wanted) -> Columns:
        return self._read(rows.inner.read, wanted)

    def trace(self, scope: TraceScope, offsets: jax.Array, wanted: Wanted) -> Columns:
        return self._read(functools.partial(self.upstream.trace, scope, offsets), wanted)

    def _read(self, read: Callable[[Wanted], Columns], wanted: Wanted) -> Columns:
        if wanted is None:
            return self.renamed(read(None))
        old = {name: self._old.get(name, name) for name in wanted}
        columns = read(tuple(old.values()))
        return {name: columns[old[name]] for name in wanted if old[name] in columns}
