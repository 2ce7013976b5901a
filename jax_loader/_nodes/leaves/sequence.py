"""Records that users' code finds by number: `from_sequence` and `from_reader`."""

from typing import Any

import numpy as np

from jax_loader._base.columns import Columns, Indices, Wanted, named, to_columns
from jax_loader._base.errors import BadRecord, FieldError, LoaderError
from jax_loader._base.retry import is_transient
from jax_loader._fingerprint.data import InMemory
from jax_loader._nodes.leaves.leaf import Leaf
from jax_loader._nodes.leaves.reader import Reader
from jax_loader._plan.purity import for_each_pure
from jax_loader._plan.scope import Scope
from jax_loader._plan.user_code import as_record, checked_record


class _SequenceReader(Reader):
    kind = "from_sequence"

    def __init__(self, items: Any) -> None:
        self.items, self._length = items, len(items)

    def __len__(self) -> int:
        return self._length

    def _depends_on(self) -> tuple[Any, ...]:
        return (InMemory(self.items) if type(self.items) in (list, tuple, np.ndarray) else self.items,)

    def _first_records(self, count: int) -> Reader | None:
        return _SequenceReader(self.items[:count]) if type(self.items) in (list, tuple, np.ndarray) else None

    def read(self, indices: Indices, wanted: Wanted) -> Columns:
        items = list(map(self.items.__getitem__, indices.tolist()))
        return to_columns(items if set(map(type, items)) == {dict} else list(map(as_record, items)), wanted)


class SequenceLeaf(Leaf):
    """`__getitem__` is users' code that often decodes or waits, so it runs as a `map` does."""

    reader: _SequenceReader

    def __init__(self, items: Any) -> None:
        if isinstance(items, dict):
            raise TypeError("from_sequence takes records by number. For a dict of columns, use from_arrays")
        if isinstance(items, str | bytes) or not (hasattr(items, "__len__") and hasattr(items, "__getitem__")):
            raise TypeError(
                f"from_sequence needs a list of records, or an object with __len__ and __getitem__, "
                f"not a {type(items).__name__}. For an iterator, use from_iterable"
            )
        super().__init__(_SequenceReader(items), calls_user_code=type(items) not in (list, tuple, np.ndarray))

    def fetch(self, scope: Scope, indices: Indices, wanted: Wanted) -> Columns:
        items, numbers = self.reader.items, indices.tolist()
        if type(items) in (list, tuple) and len(items) == len(self.reader):
            return self.reader.read(indices, wanted)
        what, origin = f"{type(items).__name__}.__getitem__", lambda row: self.origin(scope, numbers[row])
        records = for_each_pure(
            scope,
            scope.path + self.kind,
            items,
            len(numbers),
            lambda row: as_record(items[numbers[row]]),
            what,
            origin,
            reads=True,
        )
        return to_columns(records, wanted)


class UserLeaf(Leaf):
    """A user's reader, whose answers are checked, and whose exceptions count as bad records."""

    def __init__(self, reader: Reader) -> None:
        if not isinstance(reader, Reader):
            raise TypeError(f"from_reader needs an instance of a subclass of jl.Reader, not {reader!r:.80}")
        super().__init__(reader, calls_user_code=True)

    def read(self, indices: Indices, wanted: Wanted) -> Columns:
        what = f"{type(self.reader).__name__}.read"
        try:
            columns = self.reader.read(indices, wanted)
        except Exception as error:
            if isinstance(error, LoaderError | MemoryError) or is_transient(error):
                raise
            raise BadRecord(f"{what} raised {type(error).__name__}: {error}") from error
        for name, column in checked_record(columns, what).items():
            if not isinstance(column, list | tuple | np.ndarray) or len(column) != len(indices):
                raise FieldError(
                    f"{what} must give a list or an array of {len(indices)} values for {name!r}, not {column!r:.80}"
                )
        found = {name: list(column) if isinstance(column, tuple) else column for name, column in columns.items()}
        return named(found, wanted, len(indices))
