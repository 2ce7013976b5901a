"""Checks a stored state against a graph, and names any difference."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from jax_loader._base.errors import StateMismatchError
from jax_loader._plan.graph import walk
from jax_loader._plan.node import Node, Stream, afresh, cursor_owner, with_tunables
from jax_loader._plan.scope import Scope
from jax_loader._state.cursor import Cursor, Outline, digest
from jax_loader._state.table import MARK_BITS, Saved, damaged, mark_bits


class Matcher:
    def __init__(self, allow_changed: Collection[str] | bool = ()) -> None:
        self._anything = allow_changed is True
        self._allowed = set() if isinstance(allow_changed, bool) else set(allow_changed)
        self._used: set[str] = set()

    def cursors(
        self, scope: Scope, nodes: Mapping[str, Node], outlines: Sequence[Outline], saved: Sequence[Saved]
    ) -> tuple[Cursor, ...]:
        cursors, _ = self._children(scope, nodes, outlines, saved)
        if unknown := self._allowed - self._used:
            raise ValueError(f"allow_changed names {sorted(unknown)}, which neither this loader nor the state has")
        parts = zip(nodes.items(), cursors, strict=True)
        return tuple(with_tunables(node, _inner(scope, name), cursor) for (name, node), cursor in parts)

    def _children(
        self, scope: Scope, nodes: Mapping[str, Node], outlines: Sequence[Outline], saved: Sequence[Saved]
    ) -> tuple[tuple[Cursor, ...], bool]:
        """The cursors, and whether any child is gone or restarted."""
        stored = {row.name: row for row in saved}
        cursors, changed = [], False
        for (name, node), outline in zip(nodes.items(), outlines, strict=True):
            inner, row = _inner(scope, name), stored.pop(digest(name), None)
            allowed = self._allows(scope, digest(name))
            try:
                if row is None:
                    raise _mismatch(inner, "this loader has it, and the state does not")
                cursor, differs = self._node(inner, node, outline, row)
            except StateMismatchError:
                if not allowed:
                    raise
                cursor = afresh(cursor_owner(node), inner, row.cursor) if self._anything and row else node.start(inner)
                differs = row is not None
            cursors.append(cursor)
            changed |= differs
        for row in stored.values():
            if not self._allows(scope, row.name):
                raise _mismatch(_inner(scope, row.label), "the state has it, and this loader does not")
        return tuple(cursors), changed or bool(stored)

    def _allows(self, scope: Scope, child: int) -> bool:
        """A child goes by its name or by its path. The state keeps a digest of the name."""
        found = {name for name in self._allowed if child in (digest(name), digest(name.removeprefix(scope.path)))}
        self._used |= found
        return self._anything or bool(found)

    def _unexcused(self, scope: Scope, node: Node) -> Iterator[Node]:
        """The node and the steps before it, less the children of a stream that may have changed."""
        if node.indexed:  # Its children have no cursors of their own.
            yield from walk(node)
            return
        yield node
        if node.upstream and not (self._anything and cursor_owner(node) is node):
            yield from self._unexcused(scope, node.upstream)
        for name, child in node.children.items():
            if not self._allows(scope, digest(name)):
                yield from self._unexcused(scope.child(name), child)

    def _node(self, scope: Scope, node: Node, outline: Outline, row: Saved) -> tuple[Cursor, bool]:
        if row.version == 1 and (advice := changed_default(self._unexcused(scope, node))):
            raise StateMismatchError(
                f"This state is from an earlier release, in which the same program gave another stream from "
                f"{_called(scope)}. To go on with that stream: {advice}. "
                "Or begin a fresh epoch of the new one with loader.restore(state, allow_changed=True)"
            )
        if difference := _difference(outline, row):
            raise _mismatch(scope, difference)
        owner = cursor_owner(node)
        named = {"": owner.upstream} if owner.upstream else owner.children
        children, changed = self._children(scope, named, outline.children, row.children)
        cursor = row.cursor if node.indexed else row.cursor._replace(children=children)
        stored = {child.name for child in row.children}
        if any(new := [digest(name) not in stored for name in named]):
            grown = owner.with_new_children(cursor, new) if isinstance(owner, Stream) and not changed else None
            cursor, changed = grown or cursor, grown is None
        if changed:
            start = owner.start(scope)
            kept = owner.after_input_change(scope, cursor) if isinstance(owner, Stream) else start
            return afresh(owner, scope, cursor) if self._anything and kept == start else kept, True
        valid = owner.is_valid(cursor) if isinstance(owner, Stream) else not cursor.extra
        if not valid or cursor.offset >= (node.length() or 2**62):
            raise damaged(f"the cursor of {_called(scope)} is not a place in it")
        return cursor, False


def changed_default(steps: Iterable[Node]) -> str | None:
    """The advice of every step whose stream is not what it was when states had format 1."""
    return ". ".join(dict.fromkeys(advice.rstrip(".") for step in steps if (advice := step.changed_default))) or None


def _difference(outline: Outline, row: Saved) -> str | None:
    now, was = outline.identity, row.identity
    if was.records != now.records and was.records and now.records:
        return f"the state is for {was.records:,} records, and the source has {now.records:,}"
    tokenizers, classes, sample = mark_bits(outline.marks, row.version)
    if (shape := row.shape ^ digest(*outline.steps)) > MARK_BITS:
        return _graph_difference(outline.steps, row.shape ^ tokenizers)
    names, sizes = was.names ^ now.names, was.sizes ^ now.sizes
    if names > MARK_BITS or sizes > MARK_BITS or was.records != now.records:
        what = "file or field names" if names > MARK_BITS else "file sizes, shapes or dtypes"
        return f"the count of records is the same, but their {what} differ"
    if shape != tokenizers:
        return "the state is for another tokenizer"
    if names != classes:
        return "the state is for other classes, or for the same ones in another order"
    if sizes not in (0, sample) and (outline.marks.sample is not None or row.version == 1):  # With 0, it has no sample.
        return "the names and sizes are the same, but the content differs"
    return None


def _inner(scope: Scope, name: str) -> Scope:
    return scope.child(name) if name else scope


def _called(scope: Scope) -> str:
    return repr(scope.path[:-1]) if scope.path else "the source"


def _graph_difference(steps: tuple[str, ...], saved: int) -> str:
    """The state keeps only a digest of its graph, so try the likely edits against it."""
    now = f"the graph is now {' -> '.join(steps)}"
    for at in range(1, len(steps) + 1):
        if at < len(steps) and digest(*steps[:at], *steps[at + 1 :]) == saved:
            return f"{now}, and the state's had no {steps[at]}"
        for step in ("shuffle()", "map", "random_map"):
            if digest(*steps[:at], step, *steps[at:]) == saved:
                return f"{now}, and the state's had {step} after {steps[at - 1]}"
    return f"{now}, and the state's had other steps or settings"


def _mismatch(scope: Scope, difference: str) -> StateMismatchError:
    fix = "Use the data and graph that it was saved with, or begin again with loader.init(seed)"
    if scope.path:
        fix = f"If that is intended, use loader.restore(state, allow_changed=[{_called(scope)}])"
    return StateMismatchError(
        f"This state does not fit {_called(scope)}: {difference}. {fix}. For data that grows, "
        "loader.restore(state, allow_changed=True) begins a fresh epoch"
    )
