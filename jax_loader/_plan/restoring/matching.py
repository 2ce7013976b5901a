"""Restores a stored state into a graph. It keeps every place that can be kept, and names any difference."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import cast

from jax_loader._base.errors import StateMismatchError
from jax_loader._plan.graph import outline, varies, walk
from jax_loader._plan.growth import Addition, Extent, Growth, epoch_rows, is_growth
from jax_loader._plan.indexed import Indexed
from jax_loader._plan.node import Node, Stream, afresh, cursor_owner, named_inputs
from jax_loader._plan.restoring.differences import difference, has_other_order
from jax_loader._plan.resuming import Change, PlaceLost, Resumed
from jax_loader._plan.scope import Scope
from jax_loader._plan.stage import before_growth, split_stages, with_stages
from jax_loader._state.cursor import Cursor, Outline, digest
from jax_loader._state.table import Saved, damaged, order_bits


class _Mismatch(Exception):
    def __init__(self, scope: Scope, difference: str, advice: str = "") -> None:
        self.path, self.difference, self.advice = scope.path[:-1], difference, advice


def restored(
    scope: Scope,
    nodes: Mapping[str, Node],
    outlines: Sequence[Outline],
    saved: Sequence[Saved],
    allow_changed: Collection[str] | bool,
) -> tuple[tuple[Cursor, ...], bool]:
    """The cursors of the root and the co-sources, and whether any of them has changed."""
    scopes = [scope.child(name) if name else scope for name in nodes]

    def attempt(matcher: _Matcher) -> list[Resumed]:
        return matcher.inputs(scope, nodes, outlines, saved, [0] * len(nodes), scopes, matcher.anything)

    try:
        found = attempt(matcher := _Matcher(allow_changed))
        found = attempt(matcher) if matcher.stripe_epochs.has_risen else found
    except _Mismatch as mismatch:
        try:
            repeats = [it for own in attempt(_Matcher(True)) for it in own.repeats]
        except StateMismatchError as obstacle:  # The change cannot be allowed either, but its cause comes first.
            raise StateMismatchError(f"{_cause(mismatch)}. If the change is intended: {obstacle}") from None
        raise _refusal(mismatch, repeats) from None
    if unknown := matcher.unused:
        raise ValueError(f"allow_changed names {sorted(unknown)}, which neither this loader nor the state has")
    parts = zip(nodes.values(), scopes, found, strict=True)
    return tuple(node.apply_tunables(inner, own.cursor) for node, inner, own in parts), any(own.change for own in found)


def _cause(mismatch: _Mismatch) -> str:
    advice = mismatch.advice or "Use the data and graph that it was saved with"
    return f"This state does not fit {_called(mismatch.path)}: {mismatch.difference}. {advice}"


def _refusal(mismatch: _Mismatch, repeats: Sequence[tuple[str, int]]) -> StateMismatchError:
    argument = f"[{mismatch.path!r}]" if mismatch.path else "True"
    again = ", and ".join(f"the {rows:,} rows of {_called(path)}" for path, rows in repeats if rows)
    effect = (
        f"It would begin a fresh epoch, and so repeat {again} that this epoch has given"
        if again
        else "It repeats nothing that this epoch has given"
    )
    return StateMismatchError(
        f"{_cause(mismatch)}. If the change is intended, use "
        f"loader.restore(state, allow_changed={argument}){', or True for every change' * bool(mismatch.path)}. {effect}"
    )


class _StripeEpochs:
    """Stripes may stand in different epochs as their source grows. None may reorder one that another has begun."""

    def __init__(self) -> None:
        self._latest, self.has_risen = dict[str, int](), False

    def agreed(self, path: str, epoch: int) -> int:
        """The latest epoch that any stripe has named so far."""
        self.has_risen |= epoch > self._latest.get(path, epoch)
        self._latest[path] = max(epoch, self._latest.get(path, epoch))
        return self._latest[path]


class _Matcher:
    def __init__(self, allow_changed: Collection[str] | bool) -> None:
        self.anything = allow_changed is True
        self._allowed = set() if isinstance(allow_changed, bool) else set(allow_changed)
        self.unused, self.stripe_epochs = set(self._allowed), _StripeEpochs()

    def inputs(
        self,
        scope: Scope,
        nodes: Mapping[str, Node],
        outlines: Sequence[Outline],
        saved: Sequence[Saved],
        held: Sequence[int],
        scopes: Sequence[Scope],
        allowed: bool,
    ) -> list[Resumed]:
        """`allowed` says that the user lets everything here change."""
        stored, found = {row.name: row for row in saved}, []
        for (name, node), own, rows, inner in zip(nodes.items(), outlines, held, scopes, strict=True):
            row, may_change = stored.pop(digest(name), None), self._allows(scope, digest(name)) or allowed
            try:
                if row is None:
                    raise _Mismatch(inner, "this loader has it, and the state does not")
                found.append(self._node(inner, node, own, row, rows, may_change))
            except _Mismatch:
                if not may_change:
                    raise
                start = afresh(cursor_owner(node), inner, row.cursor) if self.anything and row else node.start(inner)
                repeats = ((inner.path[:-1], row.cursor.offset),) if row else ()
                found.append(Resumed(start, Change.RESTARTED, None, {}, repeats))
        for row in stored.values():
            if not (self._allows(scope, row.name) or allowed):
                raise _Mismatch(scope.child(row.label), "the state has it, and this loader does not")
        return found

    def _allows(self, scope: Scope, child: int) -> bool:
        """A child goes by its name or by its path. The state keeps a digest of the name."""
        found = {name for name in self._allowed if child in (digest(name), digest(name.removeprefix(scope.path)))}
        self.unused -= found
        return bool(found)

    def _node(self, scope: Scope, node: Node, own: Outline, row: Saved, held: int, allowed: bool) -> Resumed:
        """As it was stored, or else inside a step that has been put around it, or outside one that has gone."""
        try:
            found = self._in_place(scope, node, own, row, held, allowed)
        except _Mismatch:
            if moved := self._adopted(scope, node, row, held, allowed):
                return moved
            if allowed and not held and row.order == order_bits([""]) and len(row.children) == 1:
                return self._node(scope, node, own, row.children[0], 0, True)._replace(change=Change.KEPT)
            raise
        return found if found.paths else self._adopted(scope, node, row, held, allowed) or found

    def _adopted(self, scope: Scope, node: Node, row: Saved, held: int, allowed: bool) -> Resumed | None:
        stages, owner = split_stages(node)
        earlier = owner.earlier_index() if isinstance(owner, Stream) else None
        if earlier is None and not owner.traits.adopts:
            return None
        inputs = named_inputs(owner) if earlier is None else {"": earlier}
        named = [name for name in inputs if allowed or self._allows(scope, digest(name))]
        for name, child in inputs.items():
            if (name and not named) or not set(inputs) - {name} <= set(named):
                continue
            chain = with_stages(child, stages)
            try:
                inner = scope.child(name)._replace(keyed=scope.key_path) if name else scope
                found = self._node(inner, chain, outline(chain, name), row, held, allowed or name in named)
                if found.paths:
                    return cast(Stream, owner).adopt(scope, name, found, held)
            except (_Mismatch, PlaceLost):
                continue
        return None

    def _in_place(self, scope: Scope, node: Node, own: Outline, row: Saved, held: int, allowed: bool) -> Resumed:
        if row.version == 1 and (advice := changed_default(_own_steps(node))):
            raise _Mismatch(
                scope,
                "it is from an earlier release, in which the same program gave another stream",
                f"To go on with that stream: {advice}",
            )
        stream = owner if isinstance(owner := cursor_owner(node), Stream) and not node.indexed else None
        found = difference(own, row) if stream else _tree_difference(scope, own, row)
        # Format 1 does not say what kind of step a row was, so one that adapts must tell by the cursor.
        may_adapt = row.version == 1 and owner.traits.adapts and bool(row.cursor.extra) and len(row.children) == 1
        if found and not (allowed and (may_adapt or not has_other_order(own, row))):
            agreed = functools.partial(self.stripe_epochs.agreed, scope.path)
            if allowed and not stream and (grown := _grown(node, own.name, row, held, agreed)):
                return grown
            inner, cause = found if isinstance(found, tuple) else (scope, found)
            self._allows(scope, digest(inner.path.removeprefix(scope.path).partition("/")[0]))
            raise _Mismatch(inner, cause, _advice(node, own, row))
        if stream is None:
            _check_indexed(scope, node, row.cursor, node.length() or 0)
            return Resumed(row.cursor, Change.KEPT if found else Change.NONE)
        try:
            resumed = stream.resume(scope, _Resuming(self, scope, stream, own, row, held, bool(found), allowed))
        except PlaceLost as error:
            raise _Mismatch(scope, str(error)) from None
        if not stream.is_valid(resumed.cursor) or resumed.cursor.offset >= (node.length() or 2**62):
            raise _no_place(scope)
        return resumed._replace(change=max(resumed.change, Change(bool(found))))


@dataclasses.dataclass
class _Resuming:
    _matcher: _Matcher
    _scope: Scope
    _stream: Stream
    _outline: Outline
    saved: Saved
    held: int
    settings_differ: bool
    _allowed: bool

    def inputs(self, held: Sequence[int], scopes: Sequence[Scope] | None = None) -> list[Resumed]:
        scope, nodes = self._scope, named_inputs(self._stream)
        scopes = scopes or [scope.child(name) if name else scope for name in nodes]
        return self._matcher.inputs(
            scope, nodes, self._outline.children, self.saved.children, held, scopes, self._allowed
        )


def _own_steps(node: Node) -> Iterator[Node]:
    """The steps in one row of the state, or in all those of an indexed source."""
    if node.indexed:
        yield from walk(node)
    else:
        stages, owner = split_stages(node)
        yield from (*stages, owner)


def _tree_difference(scope: Scope, own: Outline, row: Saved) -> tuple[Scope, str] | None:
    """The first difference in an indexed source, whose inputs have rows but no cursors."""
    if found := difference(own, row):
        return scope, found
    stored = {child.name: child for child in row.children}
    for child in own.children:
        if (saved := stored.pop(digest(child.name), None)) is None:
            return scope.child(child.name), "this loader has it, and the state does not"
        if deeper := _tree_difference(scope.child(child.name), child, saved):
            return deeper
    return next(((scope.child(it.label), "the state has it, and this loader does not") for it in stored.values()), None)


def _grown(node: Node, name: str, row: Saved, held: int, agreed: Callable[[int], int]) -> Resumed | None:
    """The place in a source whose stored form is its first records. `agreed` is `_StripeEpochs.agreed` for it."""
    top, extent = cast(Indexed, split_stages(node)[1]), Extent.of(row)
    whole = top.facts().whole or top
    if varies(whole) and not (whole.traits.permutes and whole.upstream and not varies(whole.upstream)):
        return None
    if (earlier := before_growth(node, extent)) is None or has_other_order(outline(earlier, name), row, renamed=True):
        return None
    cursor, length = row.cursor, earlier.length() or 0
    _check_indexed(None, earlier, cursor, length)
    was = earlier.facts().whole or split_stages(earlier)[1]
    if (was.length(), was.signature()) == (whole.length(), whole.signature()):
        return Resumed(cursor, Change.KEPT)
    rows, growth, epoch = epoch_rows(earlier, cursor), Growth.of(cursor.extra), cursor.epoch
    if whole is not top:  # Twice the held rows, since `exclude` moves on to the next row that it keeps.
        epoch = agreed(max([epoch + (cursor.offset + 2 * held) // rows, *(it.epoch for it in growth.additions)]))
    cursor = cursor._replace(extra=growth.awaiting(Addition(extent.records, length, epoch)).pack())
    reached = cursor.offset + held
    return Resumed(cursor if reached > rows else top.with_additions(cursor, reached), Change.KEPT)


def _check_indexed(scope: Scope | None, node: Node, cursor: Cursor, length: int) -> None:
    if (cursor.extra and not is_growth(cursor.extra, length)) or cursor.offset >= epoch_rows(node, cursor):
        raise _no_place(scope)


def _no_place(scope: Scope | None) -> StateMismatchError:
    return damaged(f"the cursor of {_called(scope.path[:-1] if scope else '')} is not a place in it")


def _advice(node: Node, own: Outline, row: Saved) -> str:
    if row.children and not own.children:
        return "To go on with one source of a mixture, leave it in one of its own, as in jl.mix({name: source})"
    if node.indexed and own.identity.records == row.identity.records and any(map(_leaves_out, walk(node))):
        return "To leave records out and keep the place, use .exclude(indices) after .shuffle()"
    return ""


def _leaves_out(step: Node) -> bool:
    return not step.is_stage and bool(step.upstream) and step.length() != cast(Node, step.upstream).length()


def changed_default(steps: Iterable[Node]) -> str | None:
    """The advice of every step whose stream is not what it was when states had format 1."""
    return ". ".join(dict.fromkeys(advice.rstrip(".") for step in steps if (advice := step.changed_default))) or None


def _called(path: str) -> str:
    return repr(path) if path else "the source"
