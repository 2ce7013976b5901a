"""The `chat` step."""

import datetime
from collections.abc import Mapping, Sequence
from typing import Any

from jax_loader._base.checks import one_of
from jax_loader._base.columns import Record
from jax_loader._base.nesting import under_any
from jax_loader._fingerprint.data import Vocabulary
from jax_loader._nodes.chat.formatter import Formatted, Formatter
from jax_loader._nodes.chat.messages import DEFAULT_FIELD, FUNCTIONS, OTHER_FIELDS, SHARED_FIELDS
from jax_loader._nodes.chat.old_states import advice_for_old_state
from jax_loader._nodes.chat.stage import Encoded, TextStage
from jax_loader._nodes.chat.tokenizer import ChatTokenizer
from jax_loader._nodes.select import check_fields
from jax_loader._plan.node import Node
from jax_loader._state.cursor import digest


class Chat(TextStage[Formatted]):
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
        allow_dropped: str | Sequence[str] = (),
        prompt_only: bool = False,
        verbatim: bool = False,
    ) -> None:
        self._fields, self._train_on = fields, one_of("train_on", train_on, ("assistant", "last", "all"))
        if prompt_only and train_on != "assistant":
            raise ValueError("prompt_only=True gives no loss mask, so it takes no train_on")
        own = (DEFAULT_FIELD, *OTHER_FIELDS) if fields == (DEFAULT_FIELD,) else fields
        if not under_any(upstream.fields() or own, own) or own is fields:
            check_fields(upstream, fields, "chat")
        self._tokenizer, self._prompt_only = ChatTokenizer(tokenizer), prompt_only
        self._formatter = Formatter(self._tokenizer, template, variables, date, allow_dropped, verbatim)
        self._date = date if self._formatter.dated else None
        made = ("tokens",) if prompt_only else ("tokens", "loss_mask")
        super().__init__(
            upstream,
            read=(*own, *SHARED_FIELDS, FUNCTIONS),
            # The other side of a pair still needs the prompt, the system prompt and the tools.
            used_up=fields[-1:] if into else (*own, *SHARED_FIELDS),
            made=tuple(f"{into}/{name}" if into else name for name in made),
            on_clash="Pass into=",
        )

    @property
    def user_code(self) -> tuple[Any, ...]:  # type: ignore[override]
        # Format-1 states fit a verbatim step, so the setting cannot be part of the signature.
        return *self._tokenizer.fingerprint, *[Vocabulary(digest("verbatim"))] * self._formatter.verbatim

    def label(self) -> str:
        what = "prompt_only" if self._prompt_only else f"train_on={self._train_on}"
        return f"chat({', '.join(self._fields)} to {self._made[0]}, {what}{f', date={self._date}' * bool(self._date)})"

    def signature(self) -> str:
        return f"{self.label()[:-1]}, digest {self._formatter.digest:08x})"

    def render(self, record: Record) -> Formatted:
        conversation = self._formatter.conversation(record, self._fields, self._prompt_only)
        if not self._prompt_only:
            return self._formatter.example(conversation, self._train_on)
        messages = conversation.messages
        while messages and messages[-1]["role"] == "assistant":
            messages = messages[:-1]
        return self._formatter.text(conversation._replace(messages=messages), prompt=True)

    def encode(self, rendered: list[Formatted]) -> list[Encoded]:
        pairs = zip(rendered, self._tokenizer.encode([it.text for it in rendered]), strict=True)
        if self._prompt_only:
            return [Encoded((tokens,), bool(it.lost)) for it, tokens in pairs]
        return [
            Encoded((tokens, self._tokenizer.mask(it.text, tokens, it.spans)), bool(it.lost)) for it, tokens in pairs
        ]

    @property
    def changed_default(self) -> str | None:
        if self._tokenizer.revised:
            return "Pass chat the path of the model's tokenizer.json in place of its folder, to use that file as it is"
        return advice_for_old_state(self.upstream, self._read, self._fields, self._formatter)
