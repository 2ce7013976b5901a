"""Finds what the model generates in a rendered conversation, for templates that do not mark it.

A turn starts where the generation prompt for the messages before it ends. It ends where the rendering of the
conversation up to that turn ends. If the template has written no stop token by then, the model stops on the token
that comes next, such as the role of the next speaker.

Many templates rewrite earlier turns, so those two shorter renderings need not be prefixes of the whole. Each message
is therefore rendered with a tag in it, and two renderings are compared from the last tag that they share.
"""

import bisect
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from jax_loader._base.errors import BadRecord
from jax_loader._nodes.chat.messages import IMAGE, WEIGHTS, Conversation, Message, function_of, with_function
from jax_loader._nodes.chat.template import ANSWER, ASSISTANT, QUESTION, USER, Template
from jax_loader._nodes.chat.tokenizer import Span

MARKUP = r"<[^<>\s]+>|\[/?[A-Z_]+\]"  # How templates spell their control tokens.
# Unicode keeps these two characters out of all text. `tojson` and `repr` may write them as escapes.
_TAG = re.compile(r"(?:\ufdd1|\\ufdd1)(\d+)([a-z]\d*)(?:\ufdd2|\\ufdd2)")
_GIVEN, _START, _END, _CALL = "g", "s", "e", "c"  # In a given message; around an answer's content; after a call's name.
_FIRST_WORD = re.compile(r"[^\s>]*>|\S+")
_PLAIN_KEYS = frozenset(["role", "content", *WEIGHTS])
_LONGEST_TOKEN = 64


class _Tagged(NamedTuple):
    text: str  # Without the tags.
    tags: dict[tuple[int, str], int]  # Where each first stood, by message number and kind, in the order of the text.


class _Located(NamedTuple):
    """A conversation's text, and its shorter renderings: the prompt for a message, and the text through it."""

    whole: _Tagged
    before: Callable[[int], _Tagged]
    through: Callable[[int], _Tagged]


class Turns:
    """The spans of a template's text that are the assistant's to generate."""

    def __init__(self, template: Template, added_tokens: Iterable[str]) -> None:
        self._template = template
        asked, answered = template.probe([USER]), template.probe([USER, ASSISTANT])
        written = template.source + answered
        others = [it for it in added_tokens if it.strip() and it in written and not re.fullmatch(MARKUP, it)]
        token = "|".join([*map(re.escape, sorted(others, key=len, reverse=True)), MARKUP])
        self._next_token, self._atom = re.compile(rf"\s*(?:{token})"), re.compile(rf"{token}|\w+")
        prompted = template.probe([USER], prompt=True)
        self._prompt = prompted[self._agreement(prompted, 0, asked) :]

        after_question, after_answer = asked.partition(QUESTION)[2], answered.partition(ANSWER)[2]
        closing = self._next_token.match(after_question)
        eos = template.variables.get("eos_token")
        self._stop_tokens = tuple(filter(None, [eos, closing and closing[0].strip()]))
        self._closes_turns = bool(after_answer.strip())
        # Some templates end every conversation with a generation prompt, asked for or not.
        rest = after_question[closing.end() :].strip() if closing else ""
        goes_on = template.probe([USER, ASSISTANT, USER]).partition(ANSWER)[2].startswith(after_answer.rstrip())
        self._epilogue = "" if goes_on or rest == eos else rest

    def spans(self, conversation: Conversation, text: str, answers: Iterable[int]) -> list[Span]:
        """The spans of `text` for the messages with these numbers."""
        located = self._by_structure(conversation, text) or self._by_tags(conversation, text)
        spans = [span for at in answers for span in self._turn(located, at, conversation.messages[at])]
        given = sorted(place for (_, kind), place in located.whole.tags.items() if kind == _GIVEN)
        if any(bisect.bisect_right(given, start) < bisect.bisect_left(given, stop) for start, stop in spans):
            raise _unclear()
        return spans

    def _turn(self, located: _Located, at: int, message: Message) -> list[Span]:
        whole, through = located.whole, located.through(at)
        own = {kind: place for (number, kind), place in whole.tags.items() if number == at}
        if not own and "tool_calls" in message and not self._template.writes_calls:
            return []
        start = self._agreement(whole.text, *_tail(whole, before := located.before(at)))
        if not before.text.endswith(self._prompt):  # The template may still write its usual header here.
            start = self._agreement(whole.text, start, self._prompt)
        start = min([start, *own.values()])
        stop = self._end(whole.text, *_tail(whole, through))
        # Some templates write a tool's result inside the assistant's turn, between its calls and its content.
        calls = [tag for tag in through.tags if tag[0] == at and tag[1][0] == _CALL and tag in whole.tags]
        content = next((tag for tag in ((at, _START), (at, _END)) if tag in whole.tags and tag in through.tags), None)
        if calls and content and (call := whole.tags[calls[-1]]) < whole.tags[content]:
            between = through.text[through.tags[calls[-1]] : through.tags[content]]
            if whole.text[call : whole.tags[content]] != between:
                return [(start, self._end(whole.text, call, between, closed=False)), (whole.tags[content], stop)]
        return [(start, stop)] if start < stop else []

    def _end(self, text: str, place: int, tail: str, *, closed: bool = True) -> int:
        """The end of a turn that goes on from `place` with `tail` when it is the last of its conversation."""
        tail = tail.rstrip().removesuffix(self._epilogue).rstrip()
        said = text[place : self._agreement(text, place, tail)].rstrip()
        stop = place + len(said)
        if (closed and self._closes_turns and said == tail) or said.endswith(self._stop_tokens):
            return stop
        if not (following := self._next_token.match(text, stop)):
            return stop
        opens_a_turn = self._prompt.lstrip().startswith(following[0].lstrip())
        return stop if opens_a_turn and self._closes_turns else following.end()

    def _agreement(self, text: str, place: int, tail: str) -> int:
        """How far `text` goes on from `place` with `tail`, in whole words and control tokens."""
        if text.startswith(tail, place):
            return place + len(tail)
        size = bisect.bisect_left(range(len(tail)), True, key=lambda at: not text.startswith(tail[: at + 1], place))
        for atom in self._atom.finditer(tail, max(size - _LONGEST_TOKEN, 0), size + _LONGEST_TOKEN):
            if atom.start() < size < atom.end():
                return place + atom.start()
        return place + size

    def _by_structure(self, conversation: Conversation, text: str) -> _Located | None:
        """Plain messages that the template copies need no more rendering: one outline serves all with these roles."""
        messages, template = conversation.messages, self._template
        if conversation.tools or not all(
            it.keys() <= _PLAIN_KEYS and isinstance(it["content"], str) for it in messages
        ):
            return None
        roles = [message["role"] for message in messages]
        contents = [message["content"].replace(IMAGE, template.image_text) for message in messages]

        def outline() -> Conversation:
            tags = (_tag(at, _END if role == "assistant" else _GIVEN) for at, role in enumerate(roles))
            return conversation._replace(messages=[{"role": r, "content": t} for r, t in zip(roles, tags, strict=True)])

        def cached(render: Callable[[Conversation, int], _Tagged]) -> Callable[[int], _Tagged]:
            name = render.__name__
            return lambda at: template.cached(
                (name, roles[: at + 1], conversation.variables), lambda: render(outline(), at)
            )

        try:
            tags = _filled(cached(self._through)(len(roles) - 1), contents, text)
        except BadRecord:
            return None
        return _Located(_Tagged(text, tags), cached(self._before), cached(self._through)) if tags else None

    def _by_tags(self, conversation: Conversation, text: str) -> _Located:
        """A tag may change what a template does, as when it tests a tool's name. Then fewer tags are tried."""
        last = len(conversation.messages) - 1
        for names, markup in (True, True), (True, False), (False, True), (False, False):
            messages = [_with_tags(at, it, names, markup) for at, it in enumerate(conversation.messages)]
            tagged = conversation._replace(messages=messages)
            try:
                if (whole := _untagged(self._template.render(tagged).text)).text == text:
                    break
            except BadRecord:
                continue
        else:
            raise _unclear()
        is_whole = lambda at: at == last and "tool_responses" not in messages[at]  # noqa: E731
        return _Located(
            whole, lambda at: self._before(tagged, at), lambda at: whole if is_whole(at) else self._through(tagged, at)
        )

    def _before(self, conversation: Conversation, at: int) -> _Tagged:
        messages, render = conversation.messages, self._template.render
        if self._prompt:
            try:
                return _untagged(render(conversation._replace(messages=messages[:at]), prompt=True).text)
            except BadRecord:  # Such as a conversation that the assistant opens.
                pass
        # With no generation prompt to go by, the model is given all that comes before an answer's content.
        try:
            text = render(conversation._replace(messages=[*messages[:at], ASSISTANT])).text
        except BadRecord:
            text = render(conversation._replace(messages=[*messages[:at], ASSISTANT, USER])).text
        return _untagged(text.rpartition(ANSWER)[0].rstrip(" "))

    def _through(self, conversation: Conversation, at: int) -> _Tagged:
        # Gemma's own datasets keep the results of an assistant's calls in its message.
        last = {name: value for name, value in conversation.messages[at].items() if name != "tool_responses"}
        messages = [*conversation.messages[:at], last]
        return _untagged(self._template.render(conversation._replace(messages=messages)).text)


def _unclear() -> BadRecord:
    return BadRecord(
        "the chat template rewrites it so that the assistant's turns cannot be told from the rest. "
        "Pass a template= that marks them with {% generation %} and {% endgeneration %}"
    )


def _tag(at: int, kind: str) -> str:
    return f"\ufdd1{at}{kind}\ufdd2"


def _with_tags(at: int, message: Message, names: bool, markup: bool) -> Message:
    """Tags go where templates are least likely to look: they trim content, and test how it starts and ends."""
    tagged, content = dict(message), text if isinstance(text := message.get("content"), str) else ""
    core = content.strip()
    if message["role"] != "assistant":
        if core and (at or message["role"] != "system") and (word := _FIRST_WORD.search(content)):
            tagged["content"] = content[: word.end()] + _tag(at, _GIVEN) + content[word.end() :]
        return tagged
    if core and (markup or not core.endswith(">")):
        start = _tag(at, _START) if "tool_calls" in message and (markup or not core.startswith("<")) else ""
        tagged["content"] = content.replace(core, start + core + _tag(at, _END), 1)
    if names and "tool_calls" in message:
        tagged["tool_calls"] = [
            with_function(call, name=f"{function_of(call)['name']}{_tag(at, f'{_CALL}{number}')}")
            for number, call in enumerate(message["tool_calls"])
        ]
    return tagged


def _untagged(text: str) -> _Tagged:
    parts, tags, place = _TAG.split(text), dict[tuple[int, str], int](), 0
    for before, number, kind in zip(parts[::3], parts[1::3], parts[2::3], strict=False):
        tags.setdefault((int(number), kind), place := place + len(before))
    return _Tagged("".join(parts[::3]), tags)


def _tail(whole: _Tagged, part: _Tagged) -> tuple[int, str]:
    """Where the last tag that both have lies in `whole`, and the text that follows it in `part`."""
    tag = next((tag for tag in reversed(part.tags) if tag in whole.tags), None)
    return (whole.tags[tag], part.text[part.tags[tag] :]) if tag else (0, part.text)


def _filled(outline: _Tagged, contents: list[str], text: str) -> dict[tuple[int, str], int] | None:
    """Where each message's content ends in `text`, if that is the outline with the contents, trimmed or not."""
    edges = [*outline.tags.values(), len(outline.text)]
    if not text.startswith(outline.text[: edges[0]]):
        return None
    tags, place = {}, edges[0]
    for tag, start, stop in zip(outline.tags, edges, edges[1:], strict=False):
        content, gap = contents[tag[0]], outline.text[start:stop]
        for form in content, content.strip():
            if text.startswith(form, place) and text.startswith(gap, place + len(form)):
                break
        else:
            return None
        tags[tag] = place + len(form)
        place = tags[tag] + len(gap)
    return tags if place == len(text) else None
