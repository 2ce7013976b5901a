"""`from_iterable`: an impure iterator, made to look pure by counting its items."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from typing import Any

from jax_loader._base.checks import name_of
from jax_loader._base.columns import Record, to_columns
from jax_loader._base.errors import LoaderError, Origin, RecordError
from jax_loader._base.reporting import progress_bar, warn
from jax_loader._base.retry import is_transient, retrying
from jax_loader._base.threads import Lock
from jax_loader._plan.facts import Traits
from jax_loader._plan.node import Stream
from jax_loader._plan.rows import RowRange, numbered
from jax_loader._plan.scope import Scope
from jax_loader._plan.user_code import as_record, own_copy
from jax_loader._state.cursor import Cursor
from jax_loader._state.keys import fold, host_key, split_words


class _LiveIterator:
    """One node's iterator, and the items since the last request began: a filter or a look ahead asks again."""

    def __init__(self) -> None:
        self.lock = Lock()
        self.run: tuple[int, int] | None = None  # (seed, epoch)
        self.items: Iterator[Any] = iter(())
        self.first = 0
        self.recent: list[Record] = []
        self.ended = False


class IterableSource(Stream):
    kind = "from_iterable"
    traits = Traits(reads_to_plan=True)

    def __init__(self, factory: Callable[[int], Iterable[Any]]) -> None:
        if not callable(factory):
            raise TypeError(
                f"from_iterable needs a function that makes a new iterator for each epoch and restore, not a "
                f"{type(factory).__name__}. Write from_iterable(lambda seed: make_records(seed))"
            )
        self._factory, self.user_code = factory, (factory,)

    def label(self) -> str:
        return f"from_iterable({name_of(self._factory)})"

    def take(self, scope: Scope, cursor: Cursor, count: int) -> tuple[RowRange, Cursor]:
        live = scope.runtime.scratch((scope.path, self.kind), _LiveIterator)
        with live.lock, scope.runtime.meter.timing(scope.path + self.kind, count):
            # One item more tells whether the epoch goes on.
            records = retrying(lambda: self._items(scope, live, cursor, count + 1), self.label())
        if not records:
            raise LoaderError(
                f"{self.label()} gave no item at offset {cursor.offset} of epoch {cursor.epoch}. "
                "Its function must make a new iterator on each call, with the same items for the same seed"
            )
        rows = range(min(count, len(records)))
        after = Cursor(cursor.epoch, cursor.offset + count) if len(records) > count else Cursor(cursor.epoch + 1)
        return numbered(scope, self.kind, to_columns(records[:count]), rows, cursor.offset), after

    def _items(self, scope: Scope, live: _LiveIterator, cursor: Cursor, count: int) -> list[Record]:
        run, previous = (scope.seed, cursor.epoch), live.run
        rebuild = previous != run or cursor.offset < live.first
        if rebuild and previous and cursor.offset:
            warn(
                f"{self.label()} has one live iterator, and this state does not match it, so it is rebuilt and "
                "replayed from the start of the epoch. To step several states cheaply, use from_step or .cache(folder)"
            )
        live.run = None  # Until it is known to be in order again.
        try:
            if rebuild:
                seed = fold(host_key(scope.seed, scope.key_path + self.kind), split_words(cursor.epoch))[0] >> 1
                live.first, live.recent, live.ended = 0, [], False
                live.items = iter(self._factory(seed))
            self._fast_forward(scope, live, cursor.offset)
            for item in itertools.islice(live.items, 0 if live.ended else max(0, count - len(live.recent))):
                live.recent.append(own_copy(as_record(item)))  # Iterators often refill one buffer.
            live.ended |= len(live.recent) < count
        except (LoaderError, MemoryError, CancelledError):
            raise
        except Exception as error:
            if is_transient(error):
                raise
            origin = Origin(scope.path[:-1] or self.kind, live.first + len(live.recent))
            raise RecordError(origin, f"{self.label()} raised {type(error).__name__}: {error}") from error
        live.run = run
        return live.recent[:count]

    def _fast_forward(self, scope: Scope, live: _LiveIterator, offset: int) -> None:
        passed = min(offset - live.first, len(live.recent))
        live.recent, live.first = live.recent[passed:], live.first + passed
        if live.first < offset:
            with progress_bar(f"Fast-forwarding {self.label()}", offset - live.first) as bar:
                for _ in itertools.islice(live.items, offset - live.first):
                    if scope.runtime.workers.closed:
                        raise CancelledError
                    live.first += 1
                    bar.update()
