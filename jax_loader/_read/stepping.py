"""`from_step`: users' pure `init` and `step`, with their state in the cursor."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_loader._base.arguments import function, name_of, whole_number
from jax_loader._base.columns import Columns, Record, interleave, to_columns
from jax_loader._base.errors import FieldError, LoaderError, Origin, RecordError
from jax_loader._base.retry import retrying
from jax_loader._plan.node import Node
from jax_loader._plan.rows import Stretch
from jax_loader._plan.scope import Scope
from jax_loader._read.held import numbered
from jax_loader._read.user_code import as_record
from jax_loader._state.cursor import Cursor
from jax_loader._state.identity import Identity
from jax_loader._state.keys import fold, host_key, jax_key, split_words
from jax_loader._state.user_state import UserState


class Stepper(Node):
    """The cursor holds the user's state before the step that makes the row at `offset`."""

    kind = "from_step"

    def __init__(
        self, init: Callable[[Any], Any], step: Callable[[Any], Any], length: int | None, chunk: int | None, jit: bool
    ) -> None:
        self.init, self.step, self.jit = function("init", init), function("step", step), bool(jit)
        self._length = None if length is None else whole_number("length", length, 1)
        self.chunk = None if chunk is None else whole_number("chunk", chunk, 1)
        self.endless = self.jit and length is None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("form", "_scan", "_first")}

    @functools.cached_property
    def form(self) -> UserState:
        with jax.ensure_compile_time_eval():
            return UserState(self.init(jax_key((0, 0))), jit=self.jit)

    def length(self) -> int | None:
        return self._length

    def signature(self) -> str:
        return f"from_step(chunk={self.chunk}, state={self.form})"

    def label(self) -> str:
        return f"from_step({name_of(self.step)}{', jit=True' if self.jit else ''})"

    def identity(self) -> Identity:
        return Identity(self._length or 0)

    def accepts(self, cursor: Cursor) -> bool:
        return len(cursor.extra) == self.form.size

    def start(self, scope: Scope) -> Cursor:
        return self.to_epoch(scope, Cursor(), 0)

    def to_epoch(self, scope: Scope, cursor: Cursor, epoch: int) -> Cursor:
        key = jax_key(fold(host_key(scope.seed, scope.path + self.kind), split_words(epoch)))
        return Cursor(epoch, 0, self.form.pack(self._first(key) if self.jit else self.form.checked(self.init(key))))

    def take(self, scope: Scope, cursor: Cursor, count: int) -> tuple[Stretch, Cursor]:
        per_step = self.chunk or 1
        count = count if self._length is None else min(count, self._length - cursor.offset)
        within = cursor.offset % per_step
        whole, partial = divmod(within + count, per_step)
        with scope.runtime.meter.timing(scope.path + self.kind, count):
            columns, steps, packed = (self._run_jitted if self.jit else self._run)(scope, cursor, whole, partial > 0)
        count = min(count, steps * per_step - within)
        offset = cursor.offset + count
        if packed is None and (not offset or offset < (self._length or 0)):
            expected = f"length={self._length}" if self._length else "an epoch needs at least one"
            raise LoaderError(f"{self.label()} stopped after {offset} rows of epoch {cursor.epoch}, but {expected}")
        stretch = numbered(scope, self.kind, columns, range(within, within + count), cursor.offset)
        if packed is None or offset == self._length:
            return stretch, self.to_epoch(scope, cursor, cursor.epoch + 1)
        return stretch, Cursor(cursor.epoch, offset, packed)

    def _run(self, scope: Scope, cursor: Cursor, whole: int, partial: bool) -> tuple[Columns, int, bytes | None]:
        """The rows, the steps that made them, and the state after `whole` steps, or `None` if the epoch has ended."""
        # The step after the whole ones tells whether the epoch goes on. Its result is kept for the next batch.
        kept: list = scope.runtime.scratch((scope.path, self.kind), lambda: [(None, None, None)])
        before, record, after = kept[0]
        records = [record] if before == cursor.extra else []
        state, packed = self.form.unpack(after if records else cursor.extra), cursor.extra
        try:
            while len(records) < whole:
                record, state = self._step_once(scope, cursor, len(records), state)
                records.append(record)
            packed = self.form.pack(state) if whole else packed
            if len(records) == whole and (partial or self._length is None):
                record, state = self._step_once(scope, cursor, whole, state)
                records.append(record)
                kept[0] = (packed, record, self.form.pack(state))
        except StopIteration:
            return self._stacked(records), len(records), None
        return self._stacked(records), len(records), packed

    def _step_once(self, scope: Scope, cursor: Cursor, done: int, state: Any) -> tuple[Record, Any]:
        try:
            result = retrying(lambda: self.step(state), self.label())
        except (StopIteration, LoaderError, MemoryError):
            raise
        except Exception as error:
            per_step = self.chunk or 1
            origin = Origin(scope.path[:-1] or self.kind, (cursor.offset // per_step + done) * per_step)
            raise RecordError(origin, f"{self.label()} raised {type(error).__name__}: {error}") from error
        return self._unpacked(result, traced=False)

    def _unpacked(self, result: Any, *, traced: bool) -> tuple[Record, Any]:
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise FieldError(f"{self.label()} must return a pair, (record, state), not {result!r:.80}")
        record = as_record(result[0])
        for name, value in record.items() if self.chunk else ():
            rows = len(value) if isinstance(value, list | tuple) or np.ndim(value) else None
            if rows != self.chunk:
                raise FieldError(f"With chunk={self.chunk}, every field needs that many rows, but {name!r} has {rows}")
        return record, self.form.checked(result[1], traced=traced)

    def _stacked(self, records: list[Record]) -> Columns:
        if not self.chunk or not records:
            return to_columns(records)
        parts = [
            (
                np.arange(at * self.chunk, (at + 1) * self.chunk),
                {name: _column(value) for name, value in record.items()},
            )
            for at, record in enumerate(records)
        ]
        return interleave(parts, len(records) * self.chunk)

    def traced_init(self, key: jax.Array) -> Any:
        return self.form.checked(self.init(key), traced=True)

    def traced_step(self, state: Any) -> tuple[Record, Any]:
        """One step under a trace. Its fields always have an axis of rows."""
        record, state = self._unpacked(self.step(state), traced=True)
        return {name: jnp.asarray(value)[... if self.chunk else None] for name, value in record.items()}, state

    @functools.cached_property
    def _first(self) -> Callable[[jax.Array], Any]:
        return jax.jit(self.traced_init)

    @functools.cached_property
    def _scan(self) -> Callable[..., Any]:
        def scan(words: jax.Array, whole: jax.Array, steps: int) -> tuple[jax.Array, Record]:
            def body(state: Any, at: jax.Array) -> tuple[Any, Record]:
                record, after = self.traced_step(state)
                return jax.lax.cond(at < whole, lambda: after, lambda: state), record

            state, records = jax.lax.scan(body, self.form.unpack_traced(words), jnp.arange(steps))
            return self.form.pack_traced(state), {name: jax.lax.collapse(rows, 0, 2) for name, rows in records.items()}

        return jax.jit(scan, static_argnums=2)

    def _run_jitted(self, scope: Scope, cursor: Cursor, whole: int, partial: bool) -> tuple[Columns, int, bytes]:
        # Powers of two keep the compilations few. XLA would inline a loop of one, and might round differently.
        steps = max(2, 1 << (whole + partial - 1).bit_length())
        words, records = self._scan(np.frombuffer(cursor.extra, np.uint32), whole, steps)
        return {name: np.asarray(rows) for name, rows in records.items()}, steps, np.asarray(words).tobytes()


def _column(value: Any) -> Any:
    return list(value) if isinstance(value, list | tuple) else np.asarray(value)
