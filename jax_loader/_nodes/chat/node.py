"""The `chat` step."""

import datetime
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_loader._base.checks import one_of
from jax_loader._base.columns import Record
from jax_loader._base.deferred import DeferredArray
from jax_loader._base.errors import BadRecord
from jax_loader._base.nesting import under_any
from jax_loader._fingerprint.data import Vocabulary
from jax_loader._nodes.chat.formatter import Formatted, Formatter
from jax_loader._nodes.chat.images import IMAGE_FIELDS, Patcher, Placeholder, count_images, expanded, images_of, placed
from jax_loader._nodes.chat.messages import DEFAULT_FIELD, FUNCTIONS, OTHER_FIELDS, SHARED_FIELDS, Conversation
from jax_loader._nodes.chat.old_states import advice_for_old_state
from jax_loader._nodes.chat.stage import Encoded, TextStage
from jax_loader._nodes.chat.tokenizer import ChatTokenizer
from jax_loader._nodes.select import check_fields
from jax_loader._plan.facts import Facts
from jax_loader._plan.node import Node
from jax_loader._plan.rows import Origins, flat_origins
from jax_loader._state.cursor import digest


class _Images(NamedTuple):
    fields: tuple[str, ...]
    patcher: Patcher
    placeholder: Placeholder


class _Example(NamedTuple):
    formatted: Formatted
    images: tuple[DeferredArray, np.ndarray] | None = None  # The patches and the grids.


class Chat(TextStage[_Example]):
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
        images: str | None = None,
        patches: Any = None,
        image_token: str | None = None,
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
        self._images = self._image_settings(upstream, images, patches, image_token)
        own = (*own, *self._images.fields) if self._images else own
        super().__init__(
            upstream,
            read=(*own, *SHARED_FIELDS, FUNCTIONS),
            # The other side of a pair still needs the prompt, the system prompt and the tools.
            used_up=fields[-1:] if into else (*own, *SHARED_FIELDS),
            made=tuple(f"{into}/{name}" if into else name for name in made + ("patches", "grid") * bool(self._images)),
            on_clash="Pass into=",
        )

    def _image_settings(self, upstream: Node, field: str | None, patches: Any, token: str | None) -> _Images | None:
        if patches is None and field is None and token is None:
            return None
        if not isinstance(patches, Patcher):
            raise TypeError(f"For images, chat needs patches=jl.vision.patches(...), not {patches!r:.80}")
        check_fields(upstream, [] if field is None else [field], "chat")
        placeholder = self._formatter.take_images(self._tokenizer, token)
        return _Images(IMAGE_FIELDS if field is None else (field,), patches, placeholder)

    @property
    def user_code(self) -> tuple[Any, ...]:  # type: ignore[override]
        # Format-1 states fit a verbatim step, so the setting cannot be part of the signature.
        verbatim = [Vocabulary(digest("verbatim"))] * self._formatter.verbatim
        return *self._tokenizer.fingerprint, *verbatim, *([repr(self._images)] if self._images else [])

    def label(self) -> str:
        what = "prompt_only" if self._prompt_only else f"train_on={self._train_on}"
        what += f", {self._images.patcher.signature()} as {self._images.placeholder.text}" if self._images else ""
        return f"chat({', '.join(self._fields)} to {self._made[0]}, {what}{f', date={self._date}' * bool(self._date)})"

    def signature(self) -> str:
        return f"{self.label()[:-1]}, digest {self._formatter.digest:08x})"

    def facts(self) -> Facts:
        facts = super().facts()
        if self._images is None:
            return facts
        placeholder = self._images.placeholder
        images = self._images.patcher.facts()._replace(token=placeholder.id, margins=placeholder.margins)
        facts = facts.with_field(self._made[0], images=images._replace(role="tokens"))
        facts = facts.with_field(self._made[-2], images=images)
        return facts.with_field(self._made[-1], images=images._replace(role="grid"))

    def render(self, record: Record, origin: Callable[[], Origins]) -> _Example:
        conversation = self._formatter.conversation(record, self._fields, self._prompt_only)
        if self._images is None:
            return _Example(self._formatted(self._kept(conversation)))
        conversation, images = placed(conversation, images_of(record, self._images.fields))
        conversation = self._kept(conversation)
        formatted, count, token = self._formatted(conversation), count_images(conversation), self._images.placeholder
        if (found := formatted.text.count(token.text)) != count:
            cause = "its text holds that token too" if found > count else "the chat template leaves an image out"
            raise BadRecord(f"it has {count} images and {found} of {token.text}: {cause}. Correct it with .map")
        return _Example(formatted, self._images.patcher.planned(images[:count], flat_origins([origin()])[0]))

    def _kept(self, conversation: Conversation) -> Conversation:
        messages = conversation.messages
        while self._prompt_only and messages and messages[-1]["role"] == "assistant":
            messages = messages[:-1]
        return conversation._replace(messages=messages)

    def _formatted(self, conversation: Conversation) -> Formatted:
        if self._prompt_only:
            return self._formatter.text(conversation, prompt=True)
        return self._formatter.example(conversation, self._train_on)

    def encode(self, rendered: list[_Example]) -> list[Encoded]:
        return list(map(self._encoded, rendered, self._tokenizer.encode([it.formatted.text for it in rendered])))

    def _encoded(self, example: _Example, tokens: np.ndarray) -> Encoded:
        text, spans, lost = example.formatted
        arrays = [tokens] if self._prompt_only else [tokens, self._tokenizer.mask(text, tokens, spans)]
        if self._images and example.images:
            counts = example.images[1].prod(1) // self._images.patcher.facts().merged
            return Encoded((*expanded(arrays, self._images.placeholder.id, counts), *example.images), bool(lost))
        return Encoded(tuple(arrays), bool(lost))

    @property
    def changed_default(self) -> str | None:
        if self._tokenizer.revised:
            return "Pass chat the path of the model's tokenizer.json in place of its folder, to use that file as it is"
        return advice_for_old_state(self.upstream, self._read, self._fields, self._formatter)
