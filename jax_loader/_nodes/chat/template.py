"""Renders a conversation, and finds what the assistant says in the text.

Few templates mark that, and many rewrite earlier turns, so that a conversation's start does not render as a prefix of
it. So the whole is rendered again with a placeholder for an answer, which lies where the two texts differ.
"""

import bisect
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from jax_loader._base.errors import BadRecord
from jax_loader._base.reporting import warn_once
from jax_loader._nodes.chat import jinja
from jax_loader._nodes.chat.messages import Conversation, Message, is_learnt
from jax_loader._nodes.chat.tokenizer import Span

_HOLE = "\ufdd1"  # Stands for an answer.
_ASKED, _AGAIN, _RESULT, _TOOL = "Probe1st", "Probe2nd", "Probe3rd", "probe_tool"
_USER, _ANSWER = {"role": "user", "content": _ASKED}, {"role": "assistant", "content": _HOLE}
_SCHEMA = {"name": _TOOL, "description": "", "parameters": {"type": "object", "properties": {}, "required": []}}
_CALL = {"id": "a" * 9, "type": "function", "function": {"name": _TOOL, "arguments": {"x": _HOLE}}}


class Template:
    """What it writes around a turn is learnt once, from a few made-up conversations."""

    _wraps_tools = False  # It needs each tool's schema inside {"type": "function", "function": ...}.

    def __init__(
        self, source: str, variables: Mapping[str, Any], added_tokens: Mapping[str, Mapping[str, Any]]
    ) -> None:
        self._source, self._variables = source, variables
        jinja.compiled(source)
        turns = self._probe([_USER, _ANSWER, {**_USER, "content": _AGAIN}, _ANSWER]) or self._probe([_USER, _ANSWER])
        if _HOLE not in turns:
            raise ValueError(
                f"The chat template does not write an assistant's text: it gave {turns!r:.200}. Pass template="
            )
        asking, prompted = self._probe([_USER]), self._probe([_USER], add_generation_prompt=True)
        self._prompt = prompted[_shared_start(asking, prompted) :]
        before = turns.partition(_HOLE)[0].rpartition(_ASKED)[2]
        starts = (self._prompt[:size] for size in range(len(self._prompt), 0, -1))
        self._header = next((start for start in starts if start in before), before.strip())

        def closer(text: str, known: Sequence[str] = ()) -> list[str]:
            """The token that ends a turn, in the text that follows its content."""
            added = [token for token in added_tokens if token.strip() and token in text]
            found = [it for it in added if it in known] or [it for it in added if added_tokens[it]["special"]] or added
            return sorted(found, key=lambda token: (text.index(token), -len(token)))[:1]

        self._closers = closer(turns.partition(_HOLE)[2].partition(_AGAIN)[0])
        self._last_closers = closer(turns.rpartition(_HOLE)[2])
        result = {"role": "tool", "content": _RESULT, "name": _TOOL, "tool_call_id": _CALL["id"]}
        self._wraps_tools = _TOOL not in self._probe([_USER], [_SCHEMA])
        called = self._probe([_USER, {**_ANSWER, "content": "", "tool_calls": [_CALL]}, result], [_SCHEMA])
        self.writes_calls, self._writes_results = _HOLE in called, _RESULT in called
        self._call_closers = closer(called.partition(_HOLE)[2].partition(_RESULT)[0], self._closers)

    def _probe(self, messages: list[Any], tools: Any = None, **options: Any) -> str:
        try:
            return self._render(messages, tools, **options)[0]
        except BadRecord:
            return ""

    def _render(self, messages: list[Message], tools: Any, **options: Any) -> tuple[str, list[Span]]:
        """The text, and its `{% generation %}` blocks."""
        if tools and self._wraps_tools:
            tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
        given = {"documents": None, "add_generation_prompt": False, **self._variables, **options}
        try:
            text = jinja.compiled(self._source).render(given, messages=messages, tools=tools)
            text.encode()  # A lone surrogate would fail the whole batch inside the tokenizer.
        except Exception as error:
            raise BadRecord(f"the chat template raised {type(error).__name__}: {error}") from error
        return _joined(text.split(jinja.MARK))

    def rendered(self, conversation: Conversation, train_on: str) -> tuple[str, list[Span]]:
        """The text, and the parts of it to learn."""
        messages, tools = conversation
        text, blocks = self._render(messages, tools)
        self._warn_of_omissions(messages)
        if train_on == "all":
            return text, [(0, len(text))]
        answers = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        learnt = [at for at in answers[-1 if train_on == "last" else 0 :] if is_learnt(messages[at])]
        if not any(messages[at]["content"].strip() or "tool_calls" in messages[at] for at in learnt):
            return text, []
        if blocks and learnt == answers:
            return text, blocks
        spans = blocks if len(blocks) == len(answers) else self._answers(conversation, answers, text)
        return text, [span for at, span in zip(answers, spans, strict=True) if at in learnt]

    def _warn_of_omissions(self, messages: list[Message]) -> None:
        for message in messages if not (self.writes_calls and self._writes_results) else ():
            if (message["role"] == "tool" and not self._writes_results) or (
                "tool_calls" in message and not self.writes_calls
            ):
                return warn_once(
                    "chat omits tools",
                    "The chat template leaves out tool calls or their results, and some conversations have them. "
                    "Pass a template= that writes them, or drop those conversations with .filter",
                )

    def _answers(self, conversation: Conversation, answers: list[int], text: str) -> list[Span]:
        messages, spans = conversation.messages, [(0, 0)]
        cores = self._verbatim(conversation, answers, text)
        for number, at in enumerate(answers):
            start, stop = cores[number] if cores else self._difference(conversation, at, _blanked(messages[at]), text)
            calls, header = "tool_calls" in messages[at], text.rfind(self._header, spans[-1][1], start)
            if start == len(text) and not cores:  # The template left this answer out.
                spans.append((spans[-1][1],) * 2)
                continue
            if self._header and header >= 0:
                start = header + len(
                    self._prompt if self._prompt and text.startswith(self._prompt, header) else self._header
                )
            elif calls:
                start = self._difference(conversation, at, _ANSWER, text)[0]
            closers = self._call_closers * calls or self._closers
            closers = closers + self._last_closers * (at == len(messages) - 1)
            ends = [found + len(token) for token in closers if (found := text.find(token, stop)) >= 0]
            spans.append((start, min(ends, default=stop)))
        return spans[1:]

    def _verbatim(self, conversation: Conversation, answers: list[int], text: str) -> list[Span] | None:
        """Where each answer's content is, from one more rendering, if the template copies them all as they are."""
        messages = conversation.messages
        blanked = [{**it, "content": _HOLE} if at in answers else it for at, it in enumerate(messages)]
        gaps = (
            [] if any("tool_calls" in it for it in messages) else self._probe(blanked, conversation.tools).split(_HOLE)
        )
        for trimmed in (str, str.strip) if len(gaps) == len(answers) + 1 else ():
            contents = (trimmed(messages[at]["content"]) for at in answers)
            found, spans = _joined([*itertools.chain(*zip(gaps, contents, strict=False)), gaps[-1]])
            if found == text:
                return spans
        return None

    def _difference(self, conversation: Conversation, at: int, instead: Message, text: str) -> Span:
        """The part of `text` that changes with this message."""
        messages = conversation.messages
        other = self._render([*messages[:at], instead, *messages[at + 1 :]], conversation.tools)[0]
        start = _shared_start(text, other)
        return start, len(text) - _shared_start(text[start:][::-1], other[start:][::-1])


def _joined(parts: list[str]) -> tuple[str, list[Span]]:
    """The text, and where every second part lies in it."""
    edges = list(itertools.accumulate(map(len, parts)))
    return "".join(parts), list(zip(edges[:-1:2], edges[1::2], strict=False))


def _blanked(message: Message) -> Message:
    """Calls keep their names and ids, which later turns may repeat."""
    blank = {"arguments": {"x": _HOLE}}
    given = message.get("tool_calls", ())
    calls = [call | ({"function": call["function"] | blank} if "function" in call else blank) for call in given]
    content = _HOLE if message["content"] or not calls else ""
    return {**message, "content": content} | ({"tool_calls": calls} if calls else {})


def _shared_start(first: str, second: str) -> int:
    return bisect.bisect_left(
        range(min(len(first), len(second))), True, key=lambda at: first[: at + 1] != second[: at + 1]
    )
