"""The protocol of a step in a source's graph."""

from __future__ import annotations

import abc
import copy
from collections.abc import Iterator, Mapping
from typing import Self

from jax_loader._base.columns import Indices, Kind
from jax_loader._plan.rows import Rows, Stretch, chain
from jax_loader._plan.scope import Scope
from jax_loader._state.cursor import Cursor, Outline
from jax_loader._state.identity import Identity

_SKIP_AT_ONCE = 4096


class BeforeTheStart(ValueError):
    def __init__(self) -> None:
        super().__init__(
            "That step lies before the start of the stream at this batch size. Seek from loader.init(seed)"
        )


class Node(abc.ABC):
    """An immutable step. Its cursor methods are pure: the same scope and cursor give the same answer on any host."""

    kind: str
    upstream: Node | None = None  # The step before, for a step with one input.
    children: Mapping[str, Node] = {}  # The named inputs of `mix`, `zip` and `concat`.
    indexed = False  # Has `locate`.
    endless = False  # Known never to leave epoch 0.
    reorders = False  # Its own order changes with the epoch or the seed.
    randomises = False  # Its own values do.

    # What it is.

    def length(self) -> int | None:
        """Rows in every epoch, if known."""
        return None

    def fields(self) -> Mapping[str, Kind] | None:
        """Every field, or `None` if only reading can tell."""
        return self.upstream.fields() if self.upstream else None

    def classes(self) -> tuple[str, ...] | None:
        found = {node.classes() for node in self.inputs()} - {None}
        return found.pop() if len(found) == 1 else None

    def signature(self) -> str:
        """The step and the settings that decide its rows. States store a digest of it, so it never changes."""
        return self.kind

    def label(self) -> str:
        """The step, for people to read."""
        return self.signature()

    def identity(self) -> Identity:
        return Identity(0)

    def inputs(self) -> list[Node]:
        return [self.upstream] if self.upstream else list(self.children.values())

    def walk(self) -> Iterator[Node]:
        yield self
        for node in self.inputs():
            yield from node.walk()

    def name(self) -> str:
        """Its id within its chain: "map", then "map2". Steps of other kinds do not change it."""
        earlier, node = 0, self.upstream
        while node is not None:
            earlier, node = earlier + (node.kind == self.kind), node.upstream
        return f"{self.kind}{earlier + 1}" if earlier else self.kind

    def after(self, upstream: Node) -> Self:
        """The same step on another input."""
        node = copy.copy(self)
        node.upstream = upstream
        return node

    def for_blocks(self, block: int) -> Node:
        """The same graph, with readers told that `shuffle(block=...)` follows."""
        node = copy.copy(self)
        node.upstream = self.upstream and self.upstream.for_blocks(block)
        node.children = {name: child.for_blocks(block) for name, child in self.children.items()}
        return node

    # Its row in the state.

    def keeper(self) -> Node:
        """The node whose row in the state this step shares."""
        return self

    def outline(self, name: str) -> Outline:
        if self.upstream and self.keeper() is not self:
            outline = self.upstream.outline(name)
            return outline._replace(steps=(*outline.steps, self.signature()))
        inputs = {"": self.upstream} if self.upstream else self.children
        children = tuple(node.outline(child) for child, node in inputs.items())
        return Outline(name, (self.signature(),), self.identity(), children)

    def accepts(self, cursor: Cursor) -> bool:
        """Whether a stored cursor is one that this node could have made."""
        return not cursor.extra

    def adopt(self, scope: Scope, cursor: Cursor) -> Cursor:
        """Applies settings that users may change between runs, such as mixing weights."""
        if not cursor.children:
            return cursor
        pairs = zip(self.scopes(scope), self.inputs(), cursor.children, strict=True)
        return cursor._replace(children=tuple(node.adopt(inner, child) for inner, node, child in pairs))

    def regrown(self, scope: Scope, cursor: Cursor) -> Cursor:
        """The cursor once `restore` has added, removed or restarted something upstream."""
        return self.start(scope)

    def scopes(self, scope: Scope) -> list[Scope]:
        return [scope] if self.upstream else [scope.child(name) for name in self.children]

    # Moving through the stream.

    @abc.abstractmethod
    def start(self, scope: Scope) -> Cursor: ...

    @abc.abstractmethod
    def take(self, scope: Scope, cursor: Cursor, count: int) -> tuple[Stretch, Cursor]:
        """From 1 to `count` rows: fewer only where the epoch ends. The cursor after its last row is in the next."""

    @abc.abstractmethod
    def to_epoch(self, scope: Scope, cursor: Cursor, epoch: int) -> Cursor:
        """The start of any epoch, earlier or later."""

    def locate(self, scope: Scope, epochs: Indices, offsets: Indices) -> Rows:
        """The rows at any places. Only for indexed nodes."""
        raise NotImplementedError

    def cycle(self, scope: Scope, cursor: Cursor, count: int) -> tuple[Stretch, Cursor]:
        """Exactly `count` rows, running on through epochs."""
        stretches = []
        while count:
            stretch, cursor = self.take(scope, cursor, count)
            stretches.append(stretch)
            count -= stretch.size
        return chain(stretches), cursor

    def skip(self, scope: Scope, cursor: Cursor, count: int) -> Cursor:
        """Moves `count` rows either way, through epochs."""
        epoch, offset = cursor.epoch, cursor.offset + count
        if (length := self.length()) is not None:
            epoch, offset = divmod(epoch * length + offset, length)
        while offset < 0 < epoch:
            epoch -= 1
            offset += self.measure(scope, cursor, epoch)
        if epoch < 0 or offset < 0:
            raise BeforeTheStart
        if epoch != cursor.epoch or offset < cursor.offset:
            cursor = self.to_epoch(scope, cursor, epoch)
        left = offset - cursor.offset
        while left:
            stretch, cursor = self.take(scope, cursor, min(left, _SKIP_AT_ONCE))
            left -= stretch.size
        return cursor

    def measure(self, scope: Scope, cursor: Cursor, epoch: int) -> int:
        """The rows in one epoch, by running through it if need be."""
        if (length := self.length()) is not None:
            return length
        cursor, rows = self.to_epoch(scope, cursor, epoch), 0
        while cursor.epoch == epoch:
            stretch, cursor = self.take(scope, cursor, _SKIP_AT_ONCE)
            rows += stretch.size
        return rows


def varies(node: Node) -> bool:
    """Whether the record at an offset can differ between epochs."""
    return any(step.reorders for step in node.walk())
