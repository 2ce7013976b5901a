"""Finds the arguments with which `chat` gives the tokens that a format-1 state was saved on.

Only the records can tell, so this reads them: all of an indexed source, and the start of a stream.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence

from jax_loader._base.columns import Record, named, to_records
from jax_loader._base.errors import BadRecord, isolate_bad_rows
from jax_loader._nodes.chat.formatter import Formatter
from jax_loader._nodes.chat.messages import is_learnt
from jax_loader._plan.node import Node
from jax_loader._plan.rows import Rows
from jax_loader._plan.scope import Runtime, Scope

_STREAM_SAMPLE = 100_000  # Records.


def advice_for_old_state(
    upstream: Node, read: tuple[str, ...], fields: Sequence[str], formatter: Formatter
) -> str | None:
    then, now = formatter.lenient(verbatim=True), formatter.lenient(formatter.verbatim)

    def learnt_and_text(by: Formatter, record: Record) -> tuple[list[bool], str] | None:
        with contextlib.suppress(BadRecord):
            conversation = by.conversation(record, fields)
            return list(map(is_learnt, conversation.messages)), by.text(conversation).text
        return None

    lost, differs = set[str](), False
    for record in _records(upstream, read):
        with contextlib.suppress(BadRecord):
            old = then.text(conversation := then.conversation(record, fields))
            lost.update(old.lost)
            differs = differs or learnt_and_text(now, record) != (list(map(is_learnt, conversation.messages)), old.text)
    arguments = ["verbatim=True"] * differs + [f"allow_dropped={sorted(lost)}"] * bool(lost - set(formatter.allowed))
    return f"Pass {' and '.join(arguments)} to chat" if arguments else None


def _records(upstream: Node, names: tuple[str, ...]) -> Iterator[Record]:
    def read(rows: Rows, part: slice) -> list[Record]:
        count = len(picked := rows.pick(part))
        return to_records(named(picked.read(names), names, count), count)

    length = upstream.length()
    with Runtime(1) as runtime:
        cursor, left = upstream.start(scope := Scope(runtime)), _STREAM_SAMPLE if length is None else length
        while left > 0 and cursor.epoch == 0:
            span, cursor = upstream.take(scope, cursor, 1024)
            left -= span.size
            for _, found in isolate_bad_rows(functools.partial(read, span.whole()), span.size):
                yield from () if isinstance(found, Exception) else found
