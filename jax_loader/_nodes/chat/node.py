"""The `chat` step."""

import datetime
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_loader._base.checks import one_of
from jax_loader._base.columns import Columns, Kind, Record, Wanted, named, to_records
from jax_loader._base.errors import BadRecord, FieldError
from jax_loader._base.nesting import under_any
from jax_loader._base.reporting import warn
from jax_loader._nodes.chat.messages import DEFAULT_FIELD, OTHER_FIELDS, SHARED_FIELDS, conversation_of
from jax_loader._nodes.chat.template import Template
from jax_loader._nodes.chat.tokenizer import ChatTokenizer, Span
from jax_loader._nodes.select import check_fields
from jax_loader._nodes.tokenize import SAMPLE_TEXT
from jax_loader._plan.node import Node
from jax_loader._plan.stage import Stage, Staged
from jax_loader._plan.user_code import origin_of, record_error
from jax_loader._state.cursor import digest

_PART = 64  # Conversations. One part is rendered, under the GIL, while the tokenizer works on another.


class Chat(Stage):
    kind = "chat"

    def __init__(
        self,
        upstream: Node,
        tokenizer: Any,
        fields: tuple[str, ...],
        template: str | None,
        train_on: str,
        into: str | None,
        variables: Mapping[str, Any] | None,
        date: datetime.date | None,
    ) -> None:
        super().__init__(upstream)
        self._fields, self._train_on = fields, one_of("train_on", train_on, ("assistant", "last", "all"))
        own = (DEFAULT_FIELD, *OTHER_FIELDS) if fields == (DEFAULT_FIELD,) else fields
        if not under_any(upstream.fields() or own, own) or own is fields:
            check_fields(upstream, fields, "chat")
        # The other side of a pair still needs the prompt, the system prompt and the tools.
        self._read, self._used_up = (*own, *SHARED_FIELDS), fields[-1:] if into else (*own, *SHARED_FIELDS)
        self._made = tuple(f"{into}/{name}" if into else name for name in ("tokens", "loss_mask"))
        self._tokenizer = ChatTokenizer(tokenizer)
        sources, variables = _templates(self._tokenizer.templates, template), dict(variables or {})
        if not isinstance(date, datetime.date | None):
            raise TypeError(f"date must be a datetime.date, not {date!r}")
        if (dated := any("strftime_now" in source for source in sources.values())) and date is None:
            date = datetime.date.today()
            warn(f"The chat template writes today's date, so a state will not fit tomorrow. Pass date={date!r}")
        given = {**self._tokenizer.special_tokens, **variables} | ({"strftime_now": date.strftime} if date else {})
        self._templates = {name: Template(it, given, self._tokenizer.added_tokens) for name, it in sources.items()}
        sample = self._tokenizer.encode([SAMPLE_TEXT])[0]
        self._digest = digest(*sources.values(), repr(sorted(variables.items())), sample)
        self._date = f", date={date}" * dated
        self.user_code = (digest(self._tokenizer.settings, repr(self._tokenizer.special_tokens)),)
        self.fields()

    def label(self) -> str:
        return f"chat({', '.join(self._fields)} to {self._made[0]}, train_on={self._train_on}{self._date})"

    def signature(self) -> str:
        return f"{self.label()[:-1]}, digest {self._digest:08x})"

    def fields(self) -> Mapping[str, Kind] | None:
        known = self.upstream.fields()
        return known and self._replaced(known, "number", "number")

    def _replaced(self, columns: Mapping[str, Any], *made: Any) -> dict[str, Any]:
        gone = under_any(columns, self._used_up)
        kept = {name: column for name, column in columns.items() if name not in gone}
        if taken := [name for name in self._made if name in kept]:
            raise FieldError(f"chat makes the field {taken[0]!r}, which the records already have. Pass into=")
        return dict(zip(self._made, made, strict=True)) | kept

    def apply(self, rows: Staged, wanted: Wanted) -> Columns:
        if wanted is not None and not under_any(self._made, wanted):
            return rows.inner.read(wanted)
        others = wanted and tuple(name for name in wanted if not under_any(self._made, [name]))
        columns = rows.inner.read(None if others is None else tuple(dict.fromkeys([*self._read, *others])))
        with rows.scope.runtime.meter.timing(rows.node_id, len(rows)):
            records = to_records(named(columns, self._read, len(rows)), len(rows))

            def part(start: int) -> list[tuple[np.ndarray, np.ndarray]]:
                own = range(start, min(start + _PART, len(rows)))
                texts, spans = zip(*(self._rendered(rows, row, records[row]) for row in own), strict=True)
                tokens = self._tokenizer.encode(list(texts))
                return list(zip(tokens, map(self._tokenizer.mask, texts, tokens, spans), strict=True))

            parts = rows.scope.runtime.workers.map(part, range(0, len(rows), _PART))
            tokens, masks = map(list, zip(*itertools.chain(*parts), strict=True))
        return named(self._replaced(columns, tokens, masks), wanted, len(rows))

    def _rendered(self, rows: Staged, row: int, record: Record) -> tuple[str, list[Span]]:
        default = self._templates["default"]
        with_tools = self._templates.get("tool_use", default)
        try:
            conversation = conversation_of(record, self._fields, calls_as_text=not with_tools.writes_calls)
            text, spans = (with_tools if conversation.tools else default).rendered(conversation, self._train_on)
            if not any(start < stop for start, stop in spans):
                raise BadRecord("it has nothing to learn from: no assistant says anything. Drop it with .filter")
        except BadRecord as error:
            raise record_error(origin_of(rows, row), str(error)) from error.__cause__
        return text, spans


def _templates(own: Mapping[str, str], given: str | None) -> dict[str, str]:
    """The default template, and any for conversations with tools."""
    if given is not None and not (isinstance(given, str) and (given in own or "{" in given)):
        raise ValueError(f"template must be Jinja text, or one of the model's own, {list(own)}, not {given!r:.80}")
    if given is not None:
        return {"default": own.get(given, given)}
    if "default" not in own:
        raise ValueError("This tokenizer has no default chat template. Use an instruct model's, or pass template=")
    return {name: own[name] for name in ("default", "tool_use") if name in own}
