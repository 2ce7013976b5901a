"""`from_step`: users' pure `init` and `step`, with their state in the cursor."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_loader._base.checks import function, name_of, whole_number
from jax_loader._base.columns import Columns, Record, Wanted, interleave, to_columns
from jax_loader._base.errors import FieldError, LoaderError, Origin, RecordError
from jax_loader._base.nesting import flatten
from jax_loader._base.retry import retrying
from jax_loader._plan.facts import Traits
from jax_loader._plan.node import Stream
from jax_loader._plan.rows import RowRange, numbered
from jax_loader._plan.scope import Scope, TracedCursor, TraceScope
from jax_loader._plan.user_code import as_record
from jax_loader._state.cursor import Cursor, Identity
from jax_loader._state.keys import Words, add_words, fold, host_key, jax_key, named_key, split_words
from jax_loader._state.user_state import UserState


class StepSource(Stream):
    """The cursor holds the user's state before the step that makes the row at `offset`."""

    kind = "from_step"

    def __init__(
        self, init: Callable[[Any], Any], step: Callable[[Any], Any], length: int | None, chunk: int | None, jit: bool
    ) -> None:
        self.init, self.step, self.jit = function("init", init), function("step", step), bool(jit)
        self._length = None if length is None else whole_number("length", length, 1)
        self.chunk = None if chunk is None else whole_number("chunk", chunk, 1)
        self.endless, self.user_code = self.jit and length is None, (init, step)
        self.traits = Traits(traceable=self.jit, reads_to_plan=True, traced_code=(init, step))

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

    def is_valid(self, cursor: Cursor) -> bool:
        return len(cursor.extra) == self.form.size

    def start(self, scope: Scope) -> Cursor:
        return self.to_epoch(scope, Cursor(), 0)

    def to_epoch(self, scope: Scope, cursor: Cursor, epoch: int) -> Cursor:
        key = jax_key(fold(host_key(scope.seed, scope.key_path + self.kind), split_words(epoch)))
        return Cursor(epoch, 0, self.form.pack(self._first(key) if self.jit else self.form.checked(self.init(key))))

    def take(self, scope: Scope, cursor: Cursor, count: int) -> tuple[RowRange, Cursor]:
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
        span = numbered(scope, self.kind, columns, range(within, within + count), cursor.offset)
        if packed is None or offset == self._length:
            return span, self.to_epoch(scope, cursor, cursor.epoch + 1)
        return span, Cursor(cursor.epoch, offset, packed)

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
        record = flatten(record) if traced or self.chunk else record
        for name, value in record.items() if self.chunk else ():
            rows = len(value) if isinstance(value, list | tuple) or np.ndim(value) else None
            if rows != self.chunk:
                raise FieldError(f"With chunk={self.chunk}, every field needs that many rows, but {name!r} has {rows}")
        return record, self.form.checked(result[1], traced=traced)

    def _stacked(self, records: list[Record]) -> Columns:
        if not self.chunk or not records:
            return to_columns(records)
        chunks = [{name: _column(value) for name, value in record.items()} for record in records]
        parts = [(slice(at * self.chunk, (at + 1) * self.chunk), chunk) for at, chunk in enumerate(chunks)]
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

    def trace(self, scope: TraceScope, offsets: jax.Array, wanted: Wanted) -> Columns:
        return scope.gather(scope.path, {}, offsets)

    def trace_batch(
        self, seed: Words, cursor: TracedCursor, size: int, policy: str
    ) -> tuple[Columns, jax.Array, TracedCursor]:
        length, chunk = self._length, self.chunk or 1

        def next_epoch(cursor: TracedCursor) -> TracedCursor:
            epoch = add_words(cursor.epoch, 1)
            state = self.traced_init(jax_key(fold(named_key(seed, self.kind), epoch)))
            return TracedCursor(epoch, (jnp.uint32(0), jnp.uint32(0)), state)

        def past_short_tail(cursor: TracedCursor) -> TracedCursor:
            if policy != "drop" or length is None:
                return cursor
            return jax.lax.cond(cursor.offset[1] + size > length, next_epoch, lambda cursor: cursor, cursor)

        def body(carry: Any, _: None) -> tuple[Any, Any]:
            cursor, within, made, stale, real = carry
            rows, after = made = jax.lax.cond(stale, lambda: self.traced_step(cursor.extra), lambda: made)
            used_up = within + 1 == chunk
            state = jax.lax.cond(used_up, lambda: after, lambda: cursor.extra)
            moved = TracedCursor(cursor.epoch, add_words(cursor.offset, 1), state)
            ended = jnp.bool_(False) if length is None else moved.offset[1] == length
            if length is not None:
                moved = jax.lax.cond(ended, next_epoch, lambda cursor: cursor, moved)
            moved, stale = jax.lax.cond(real, lambda: moved, lambda: cursor), used_up | ended
            carry = moved, jnp.where(stale, 0, within + 1), made, stale, real & ~(ended & (policy == "pad"))
            return carry, ({name: column[within] for name, column in rows.items()}, real)

        cursor = past_short_tail(cursor._replace(extra=self.form.unpack_traced(cursor.extra)))
        start: Any = (cursor, _remainder(cursor.offset, chunk), self.traced_step(cursor.extra), False, True)
        (cursor, *_), (columns, real) = jax.lax.scan(body, start, length=size)
        cursor = past_short_tail(cursor)
        return columns, real, cursor._replace(extra=self.form.pack_traced(cursor.extra))


def _remainder(number: Words, divisor: int) -> jax.Array:
    modulus = np.uint32(divisor)
    high = jax.lax.fori_loop(0, 32, lambda _, rest: rest * 2 % modulus, number[0] % modulus)
    return ((high + number[1] % modulus) % modulus).astype(jnp.int32)


def _column(value: Any) -> Any:
    return list(value) if isinstance(value, list | tuple) else np.asarray(value)
