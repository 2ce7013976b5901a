"""What `chat` and `preferences` share: some fields of each record become text, and the text becomes token arrays."""

import abc
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

from jax_loader._base.columns import Columns, Kind, Record, Wanted, named, to_records
from jax_loader._base.errors import BadRecord, FieldError
from jax_loader._base.nesting import under_any
from jax_loader._plan.node import Node
from jax_loader._plan.rows import Origins
from jax_loader._plan.stage import Stage, Staged
from jax_loader._plan.user_code import origin_of, record_error

T = TypeVar("T")
_PART = 64  # Records. One part is rendered, under the GIL, while the tokenizer works on another.


class Encoded(NamedTuple):
    arrays: tuple[Any, ...]  # One for each field made.
    truncated: bool


class TextStage(Stage, Generic[T]):
    """Reads the fields in `read`, removes those in `used_up`, and adds those in `made`."""

    def __init__(
        self, upstream: Node, *, read: tuple[str, ...], used_up: tuple[str, ...], made: tuple[str, ...], on_clash: str
    ) -> None:
        super().__init__(upstream)
        self._read, self._used_up, self._made, self._on_clash = read, used_up, made, on_clash
        self.fields()

    @abc.abstractmethod
    def render(self, record: Record, origin: Callable[[], Origins]) -> T:
        """Raises `BadRecord`."""

    @abc.abstractmethod
    def encode(self, rendered: list[T]) -> list[Encoded]: ...

    def fields(self) -> Mapping[str, Kind] | None:
        known = self.upstream.fields()
        return known and self._replaced(known, ["number"] * len(self._made))

    def _replaced(self, columns: Mapping[str, Any], made: list[Any]) -> dict[str, Any]:
        gone = under_any(columns, self._used_up)
        kept = {name: column for name, column in columns.items() if name not in gone}
        if taken := [name for name in self._made if name in kept]:
            raise FieldError(
                f"{self.kind} makes the field {taken[0]!r}, which the records already have. {self._on_clash}"
            )
        return dict(zip(self._made, made, strict=True)) | kept

    def apply(self, rows: Staged, wanted: Wanted) -> Columns:
        if wanted is not None and not under_any(self._made, wanted):
            return rows.inner.read(wanted)
        others = wanted and tuple(name for name in wanted if not under_any(self._made, [name]))
        columns = rows.inner.read(None if others is None else tuple(dict.fromkeys([*self._read, *others])))
        with (meter := rows.scope.runtime.meter).timing(rows.node_id, len(rows)):
            records = to_records(named(columns, self._read, len(rows)), len(rows))

            def rendered(row: int) -> T:
                try:
                    return self.render(records[row], functools.partial(origin_of, rows, row))
                except BadRecord as error:
                    raise record_error(origin_of(rows, row), str(error)) from error.__cause__

            def part(start: int) -> list[Encoded]:
                return self.encode(list(map(rendered, range(start, min(start + _PART, len(rows))))))

            encoded = list(itertools.chain(*rows.scope.runtime.workers.map(part, range(0, len(rows), _PART))))
            if truncated := sum(it.truncated for it in encoded):
                meter.count_truncated(rows.node_id, truncated)
            made = [[it.arrays[at] for it in encoded] for at in range(len(self._made))]
        return named(self._replaced(columns, made), wanted, len(rows))
