"""A record's conversation to text and the spans to learn, by a model's tokenizer and templates."""

import copy
import datetime
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jax_loader._base.checks import field_names, one_of
from jax_loader._base.columns import Record
from jax_loader._base.errors import BadRecord
from jax_loader._nodes.chat.images import Placeholder, placeholder_of
from jax_loader._nodes.chat.messages import Conversation, conversation_of, is_learnt
from jax_loader._nodes.chat.omissions import PARTS, omitted
from jax_loader._nodes.chat.template import Rendering, Template
from jax_loader._nodes.chat.tokenizer import ChatTokenizer, Span
from jax_loader._nodes.chat.turns import Turns
from jax_loader._nodes.chat.vocabulary import SAMPLE_TEXT
from jax_loader._state.cursor import digest


class Formatted(NamedTuple):
    text: str
    spans: list[Span]  # To learn.
    lost: tuple[str, ...]  # The parts that the template left out, which the user allows.


class Formatter:
    """Its methods raise `BadRecord`."""

    def __init__(
        self,
        tokenizer: ChatTokenizer,
        template: str | None,
        variables: Mapping[str, Any] | None,
        date: datetime.date | None,
        allow_dropped: str | Sequence[str],
        verbatim: bool = False,
    ) -> None:
        if not isinstance(date, datetime.date | None):
            raise TypeError(f"date must be a datetime.date, not {date!r}")
        self.allowed = tuple(one_of("allow_dropped", it, PARTS) for it in field_names("allow_dropped", allow_dropped))
        sources, variables = _sources(tokenizer.templates, template), dict(variables or {})
        given = tokenizer.special_tokens | variables
        self._templates = {name: Template(source, given, date) for name, source in sources.items()}
        self._turns = {name: Turns(it, tokenizer.added_tokens) for name, it in self._templates.items()}
        self._tool_template = "tool_use" if "tool_use" in sources else "default"
        self.verbatim, self._takes_images = verbatim, False
        self.dated = any("strftime_now" in source for source in sources.values())
        self.digest = digest(*sources.values(), repr(sorted(variables.items())), tokenizer.encode([SAMPLE_TEXT])[0])

    def take_images(self, tokenizer: ChatTokenizer, given: str | None) -> Placeholder:
        """Lets conversations hold images."""
        written = self._templates["default"].image_tokens(tokenizer.added_tokens)
        placeholder = placeholder_of(tokenizer, written, given)
        for template in self._templates.values():
            as_parts = placeholder.text in template.image_tokens(tokenizer.added_tokens)
            template.show_images("".join(written) if as_parts else placeholder.text, as_parts=as_parts)
        self._takes_images = True
        return placeholder

    def conversation(self, record: Record, fields: Sequence[str], unanswered: bool = False) -> Conversation:
        template = self._templates[self._tool_template]
        as_text = not (template.writes_verbatim_calls if self.verbatim else template.writes_calls)
        found = conversation_of(record, fields, calls_as_text=as_text, unanswered=unanswered, verbatim=self.verbatim)
        if found.images and not self._takes_images:
            raise BadRecord("it has an image part. Use chat with patches=jl.vision.patches(...), or drop it with .map")
        return found

    def lenient(self, verbatim: bool) -> "Formatter":
        """A copy that lets the template leave out any part."""
        other = copy.copy(self)
        other.verbatim, other.allowed = verbatim, tuple(PARTS)
        return other

    def text(self, conversation: Conversation, *, prompt: bool = False) -> Formatted:
        """The text alone. With `prompt`, it ends with the generation prompt."""
        _, (text, _), lost = self._rendered(conversation, prompt)
        return Formatted(text, [], lost)

    def example(self, conversation: Conversation, train_on: str) -> Formatted:
        conversation, rendering, lost = self._rendered(conversation, False)
        spans = [(0, len(rendering.text))] if train_on == "all" else self._spans(conversation, rendering, train_on)
        if not any(start < stop for start, stop in spans):
            raise BadRecord("it has nothing to learn from: no assistant says anything. Drop it with .filter")
        return Formatted(rendering.text, spans, lost)

    def _name(self, conversation: Conversation) -> str:
        return self._tool_template if conversation.tools else "default"

    def _rendered(self, conversation: Conversation, prompt: bool) -> tuple[Conversation, Rendering, tuple[str, ...]]:
        if not conversation.messages:
            raise BadRecord("it has no messages. Drop it with .filter")
        template = self._templates[self._name(conversation)]
        conversation = conversation if self.verbatim else template.adapted(conversation)
        rendering = template.render(conversation, prompt=prompt)
        lost = omitted(template, conversation, rendering.text, prompt)
        if refused := [part for part in lost if part not in self.allowed]:
            raise BadRecord(
                f"the chat template leaves out {' and '.join(PARTS[part] for part in refused)}. Pass a template= that "
                f"writes it all, or accept the loss with allow_dropped={[*self.allowed, *refused]}"
            )
        return conversation, rendering, lost

    def _spans(self, conversation: Conversation, rendering: Rendering, train_on: str) -> list[Span]:
        messages, (text, blocks) = conversation.messages, rendering
        answers = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        learnt = [at for at in answers[-1 if train_on == "last" else 0 :] if is_learnt(messages[at])]
        if not any(_says_something(messages[at]) for at in learnt):
            return []
        if blocks and learnt == answers:
            return blocks
        if len(blocks) == len(answers):
            return [block for at, block in zip(answers, blocks, strict=True) if at in learnt]
        spans = self._turns[self._name(conversation)].spans(conversation, text, learnt)
        if not blocks:
            return spans
        return [block for block in blocks if any(block[0] < stop and start < block[1] for start, stop in spans)]


def _says_something(message: Mapping[str, Any]) -> bool:
    return "tool_calls" in message or bool(message["content"].strip() or message.get("reasoning_content"))


def _sources(own: Mapping[str, str], given: str | None) -> dict[str, str]:
    """The default template, and any for conversations with tools."""
    if given is not None and not (isinstance(given, str) and (given in own or "{" in given)):
        raise ValueError(f"template must be Jinja text, or one of the model's own, {list(own)}, not {given!r:.80}")
    if given is not None:
        return {"default": own.get(given, given)}
    if "default" not in own:
        raise ValueError("This tokenizer has no default chat template. Use an instruct model's, or pass template=")
    return {name: own[name] for name in ("default", "tool_use") if name in own}
