"""The protocol of a step in a source's graph.

A new node derives from one of three classes, and writes only the methods named here:

- `Stage` changes each row and leaves the order alone: `apply`.
- `Indexed` can give any row at once: `length` and `locate`.
- `Stream` can only go forward from a cursor of its own: `take`.
"""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

import jax

from jax_loader._base.columns import Columns, Indices, Kind, Wanted
from jax_loader._base.reporting import progress_bar
from jax_loader._plan.facts import Facts, Traits, common_facts
from jax_loader._plan.resuming import Change, PlaceLost, Resumed, Resuming, combined
from jax_loader._plan.rows import RowRange, Rows, chain
from jax_loader._plan.scope import Scope, TracedCursor, TraceScope
from jax_loader._state.cursor import Cursor, Identity
from jax_loader._state.keys import Words

_SKIP_AT_ONCE = 4096
UNKNOWN_ROWS = 1 << 22  # The rows of an input that are held, where only reading would tell how many.


class BeforeTheStart(ValueError):
    def __init__(self) -> None:
        super().__init__(
            "That step lies before the start of the stream at this batch size. Seek from loader.init(seed)"
        )


class Buckets(Protocol):
    """How a node gives each global batch one of a few shapes."""

    widths: tuple[int, ...]

    def width(self, planned: Rows | None, made: Callable[[], Iterable[Columns]]) -> int:
        """The width of a global batch: from the stored lengths of its `planned` rows, or else from the rows `made`."""

    def cut(self, arrays: Columns, width: int) -> Columns: ...


class Buffered(NamedTuple):
    """A stream's progress through its input. The mappings are by the path of each source."""

    inner: Cursor  # Behind all the records that it has begun.
    waiting: Mapping[str, int]  # Of those, the records that it has not finished.
    tokens: Mapping[str, int]


class Node(abc.ABC):
    """An immutable step. Its cursor methods are pure: the same scope and cursor give the same answer on any host."""

    kind: str
    upstream: Node | None = None  # The step before, for a step with one input.
    children: Mapping[str, Node] = {}  # The named inputs of `mix`, `zip` and `concat`.
    traits = Traits()
    buckets: Buckets | None = None
    tunables: Hashable = ()  # Settings that may change between runs, but must be the same on every host.
    user_code: tuple[Any, ...] = ()  # Users' functions that decide its values, beyond what its signature tells.
    indexed = False  # It has `locate`.
    is_stage = False  # It has its input's rows, in the same order.
    endless = False  # It is known never to leave epoch 0.

    def facts(self) -> Facts:
        """What its rows are. By default, what its inputs' rows are."""
        if self.upstream:
            return self.upstream.facts()
        return common_facts(child.facts() for child in self.children.values()) if self.children else Facts()

    @property
    def changed_default(self) -> str | None:
        """Where a release with state format 1 gave another stream for the same call: the way back to that stream."""
        return None

    def length(self) -> int | None:
        """Rows in every epoch, if known."""
        return None

    def fields(self) -> Mapping[str, Kind] | None:
        """Every field, or `None` if only reading can tell."""
        return self.upstream.fields() if self.upstream else None

    def as_index(self, *, build: bool = True) -> Node | None:
        """The same rows with an index, if they can have one. Without `build`, only if that takes no pass."""
        return self if self.indexed else None

    def signature(self) -> str:
        """The step and the settings that decide its rows. States store a digest of it, so it never changes.

        It is empty for a step that states need not know of.
        """
        return self.kind

    def label(self) -> str:
        """The step, for people to read."""
        return self.signature()

    def identity(self) -> Identity:
        """The fingerprint of the data that it reads."""
        return Identity(0)

    @abc.abstractmethod
    def start(self, scope: Scope) -> Cursor: ...

    @abc.abstractmethod
    def take(self, scope: Scope, cursor: Cursor, count: int) -> tuple[RowRange, Cursor]:
        """From 1 to `count` rows: fewer only where the epoch ends. The cursor after its last row is in the next."""

    @abc.abstractmethod
    def to_epoch(self, scope: Scope, cursor: Cursor, epoch: int) -> Cursor:
        """The start of any epoch, earlier or later."""

    @abc.abstractmethod
    def skip(self, scope: Scope, cursor: Cursor, count: int) -> Cursor:
        """Moves `count` rows either way, through epochs."""

    @abc.abstractmethod
    def apply_tunables(self, scope: Scope, cursor: Cursor) -> Cursor:
        """The cursor under what is now in force: new mixing weights, and the changes that `restore` put off."""

    def cycle(self, scope: Scope, cursor: Cursor, count: int) -> tuple[RowRange, Cursor]:
        """Exactly `count` rows, running on through epochs."""
        spans = []
        while count:
            span, cursor = self.take(scope, cursor, count)
            spans.append(span)
            count -= span.size
        return chain(spans), cursor

    def locate(self, scope: Scope, epochs: Indices, offsets: Indices) -> Rows:
        """The rows at any places. It must read nothing, since rows are located far ahead."""
        raise NotImplementedError

    def locate_chosen(self, scope: Scope, epochs: Indices, offsets: Indices, records: Indices) -> Rows:
        """These `records`, numbered as before any shuffle, with the randomness of the places that they now take."""
        return self.locate(scope, epochs * (self.length() or 1) + offsets, records)

    def trace(self, scope: TraceScope, offsets: jax.Array, wanted: Wanted) -> Columns:
        """`locate` and `Rows.read` in one, in JAX, for a step under `jit`."""
        raise NotImplementedError


class Stream(Node):
    """A node with a cursor of its own, which the state stores. By default, its inputs change epoch when it does."""

    def start(self, scope: Scope) -> Cursor:
        return Cursor(children=tuple(child.start(inner) for child, inner in scoped_inputs(self, scope)))

    def to_epoch(self, scope: Scope, cursor: Cursor, epoch: int) -> Cursor:
        parts = zip(scoped_inputs(self, scope), cursor.children, strict=True)
        return Cursor(epoch, children=tuple(child.to_epoch(inner, own, epoch) for (child, inner), own in parts))

    def skip(self, scope: Scope, cursor: Cursor, count: int) -> Cursor:
        epoch, offset = cursor.epoch, cursor.offset + count
        if (length := self.length()) is not None:
            epoch, offset = divmod(epoch * length + offset, length)
        while offset < 0 < epoch:
            epoch -= 1
            offset += epoch_length(self, scope, cursor, epoch)
        if epoch < 0 or offset < 0:
            raise BeforeTheStart
        if epoch != cursor.epoch or offset < cursor.offset:
            cursor = self.to_epoch(scope, cursor, epoch)
        return self.forward(scope, cursor, offset - cursor.offset) if offset > cursor.offset else cursor

    def forward(self, scope: Scope, cursor: Cursor, count: int) -> Cursor:
        """Plans `count` rows, and forgets them."""
        far = count > _SKIP_AT_ONCE  # A filter skips a few rows in every step.
        with progress_bar(f"Seeking in {self.label()}", count, unit="row") if far else contextlib.nullcontext() as bar:
            while count:
                span, cursor = self.take(scope, cursor, min(count, _SKIP_AT_ONCE))
                count -= span.size
                if bar is not None:
                    bar.update(span.size)
        return cursor

    def is_valid(self, cursor: Cursor) -> bool:
        """Whether a stored cursor is one that this node could have made."""
        return not cursor.extra

    def resume(self, scope: Scope, resuming: Resuming) -> Resumed:
        """A stored cursor of this stream, whose inputs may have changed. Raises `PlaceLost` if it cannot go on."""
        names = list(named_inputs(self))
        inputs = resuming.inputs([UNKNOWN_ROWS * bool(resuming.held)] * len(names))
        gone = [own.change is Change.RESTARTED or (own.gone is not None and own.gone.any()) for own in inputs]
        resumed = combined(resuming.saved.cursor, names, inputs)
        if any(gone) or len(resuming.saved.children) != len(names):
            raise PlaceLost(f"records that {self.label()} had begun with are gone")
        if not resumed.change or resuming.held:  # Held rows come as they were.
            return resumed
        return resumed._replace(cursor=self.realigned(scope, Stream.apply_tunables(self, scope, resumed.cursor)))

    def input_scopes(self, scope: Scope, cursor: Cursor) -> list[Scope]:
        """The scope in which each input runs from this cursor."""
        return [inner for _, inner in scoped_inputs(self, scope)]

    def buffered(self, scope: Scope, cursor: Cursor) -> Buffered | None:
        """How far it has come, if that is not as far as its input's cursor says."""
        return None

    def realigned(self, scope: Scope, cursor: Cursor) -> Cursor:
        """The cursor, once its inputs have kept their places through a change. Their lengths may be others."""
        raise PlaceLost(f"{self.label()} cannot keep its place when its input changes")

    def adopt(self, scope: Scope, name: str, inner: Resumed, held: int) -> Resumed:
        """Its place, in a run that so far had only the input of this name. Only if it `adopts`."""
        raise NotImplementedError

    def earlier_index(self) -> Node | None:
        """The indexed chain that this was before an `exclude` was put into it, if `adopt` can take over its place."""
        return None

    def apply_tunables(self, scope: Scope, cursor: Cursor) -> Cursor:
        parts = zip(scoped_inputs(self, scope), cursor.children, strict=False)
        return cursor._replace(children=tuple(node.apply_tunables(inner, own) for (node, inner), own in parts))

    def trace_batch(
        self, seed: Words, cursor: TracedCursor, size: int, policy: str
    ) -> tuple[Columns, jax.Array, TracedCursor]:
        """A batch's rows, which of them are real, and the cursor after them, in JAX. Only if it is `traceable`."""
        raise NotImplementedError


def named_inputs(node: Node) -> Mapping[str, Node]:
    return {"": node.upstream} if node.upstream else node.children


def scoped_inputs(node: Node, scope: Scope) -> list[tuple[Node, Scope]]:
    if node.upstream:
        return [(node.upstream, scope)]
    return [(child, scope.child(name)) for name, child in node.children.items()]


def cursor_owner(node: Node) -> Node:
    """The node whose row in the state this one shares. Stages and indexed steps keep no cursor of their own."""
    return cursor_owner(node.upstream) if node.upstream and not isinstance(node, Stream) else node


def afresh(node: Node, scope: Scope, saved: Cursor) -> Cursor:
    """Where to go on once the data has changed: at the start of an epoch of which `saved` has seen nothing."""
    start = node.start(scope)
    if not node.endless:
        return node.to_epoch(scope, start, saved.epoch + bool(saved.offset))
    # One that draws at random goes on counting, or the same random numbers would come again.
    return start._replace(offset=saved.offset) if node.traits.reorders else start


def epoch_length(node: Node, scope: Scope, cursor: Cursor, epoch: int) -> int:
    """The rows in one epoch, by running through it if need be."""
    if (length := node.length()) is not None:
        return length
    cursor, rows = node.to_epoch(scope, cursor, epoch), 0
    while cursor.epoch == epoch:
        span, cursor = node.take(scope, cursor, _SKIP_AT_ONCE)
        rows += span.size
    return rows
