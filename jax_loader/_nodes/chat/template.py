"""Renders conversations with a chat template, giving it each value in a form that it can write."""

import datetime
import itertools
import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from jax_loader._base.errors import BadRecord
from jax_loader._nodes.chat import jinja
from jax_loader._nodes.chat.messages import IMAGE, Conversation, Message, function_of, with_function
from jax_loader._nodes.chat.tokenizer import Span
from jax_loader._storage.json_values import parse_json

T = TypeVar("T")

QUESTION, ANSWER, _TOOL, _VALUE = "ProbeQuestion", "ProbeAnswer", "probe_tool", "ProbeValue"
USER, ASSISTANT = {"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}
SCHEMA = {"name": _TOOL, "description": "", "parameters": {"type": "object", "properties": {}, "required": []}}
_OBJECT, _CALL_ID = {"x": _VALUE}, "a" * 9  # Mistral's templates insist on nine characters.
_NO_CONTENT: tuple[Message, ...] = {"content": ""}, {}, {"content": None}
_CACHE_SIZE = 4096


class Rendering(NamedTuple):
    text: str
    blocks: list[Span]  # Its `{% generation %}` blocks.


class _NeedsDate(ValueError):
    def __init__(self) -> None:
        super().__init__(
            "The chat template writes today's date, so a run would get other tokens each day. "
            f"Fix the date: pass date={datetime.date.today()!r}"
        )


class Template:
    """Templates disagree on the form of content, tools, arguments and results. A few probes find this one's."""

    _wraps_tools = False  # It needs each tool's schema inside {"type": "function", "function": ...}.
    _needs_parts = False  # It needs content as a list of typed parts.
    _writes_images = False  # It writes image parts itself.
    image_text = IMAGE  # What stands for an image in its text.

    def __init__(self, source: str, variables: Mapping[str, Any], date: datetime.date | None) -> None:
        self.source, self._cache = source, dict[str, Any]()
        self.variables = {"documents": None, "strftime_now": date.strftime if date else _no_date, **variables}
        jinja.compiled(source)
        if ANSWER not in (found := self.probe([USER, ASSISTANT])):
            self._needs_parts = True
            if ANSWER not in self.probe([USER, ASSISTANT]):
                raise ValueError(
                    f"The chat template does not write an assistant's text: it gave {found!r:.200}. Pass template="
                )
        self._wraps_tools = _TOOL not in self.probe([USER], [SCHEMA])
        self._probe_calls()

    def _probe_calls(self) -> None:
        def called(content: Message, arguments: Any, *results: Any) -> str:
            call = {"id": _CALL_ID, "type": "function", "function": {"name": _TOOL, "arguments": arguments}}
            turns = [{"role": "tool", "content": it, "name": _TOOL, "tool_call_id": _CALL_ID} for it in results]
            return self.probe([USER, {"role": "assistant", "tool_calls": [call], **content}, *turns], [SCHEMA])

        self.writes_calls = self.writes_verbatim_calls = self._writes_objects = False
        self._parses_arguments = self._dumps_arguments = False
        self._for_empty = self._for_absent = _NO_CONTENT[0]
        for empty in _NO_CONTENT:
            as_object, as_text = called(empty, _OBJECT), called(empty, json.dumps(_OBJECT))
            if _VALUE in as_object + as_text:
                break
        else:
            return
        self.writes_calls, self._dumps_arguments = True, _VALUE not in as_object
        self.writes_verbatim_calls = empty is _NO_CONTENT[0] and not self._dumps_arguments
        self._parses_arguments = _VALUE in as_object and as_text != as_object and repr(_OBJECT) not in as_object
        arguments = json.dumps(_OBJECT) if self._dumps_arguments else _OBJECT
        absent = called({}, arguments)
        self._for_empty = empty
        self._for_absent = {} if _VALUE in absent and absent != called(empty, arguments) else empty
        self._writes_objects = ANSWER in called(empty, arguments, {"x": ANSWER})

    def image_tokens(self, added_tokens: Iterable[str]) -> list[str]:
        """The added tokens that it writes for an image part, in order."""
        parts = [{"type": "image"}, {"type": "text", "text": QUESTION}]
        plain, shown = self.probe([USER]), self.probe([USER | {"content": parts}])
        return sorted((it for it in added_tokens if it.strip() and shown.count(it) > plain.count(it)), key=shown.index)

    def show_images(self, text: str, *, as_parts: bool) -> None:
        """From now on it writes `text` for each `IMAGE`: by itself if it takes image parts."""
        self.image_text, self._writes_images = text, as_parts

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_cache": {}}

    def cached(self, key: Any, make: Callable[[], T]) -> T:
        """Remembers what `make` finds out about conversations of one structure. `key` is plain data."""
        if (found := self._cache.get(text := repr(key))) is None:
            if len(self._cache) >= _CACHE_SIZE:
                self._cache.clear()
            found = self._cache[text] = make()
        return found

    def probe(self, messages: list[Any], tools: Any = None, *, prompt: bool = False) -> str:
        """The text of a made-up conversation, or none if the template refuses it."""
        try:
            return self.render(Conversation(messages, tools), prompt=prompt).text
        except BadRecord as error:
            if isinstance(error.__cause__, _NeedsDate):
                raise ValueError(str(error.__cause__)) from None
            return ""

    def adapted(self, conversation: Conversation) -> Conversation:
        """The conversation with its tool calls and results in the forms that this template writes correctly."""
        return conversation._replace(messages=list(map(self._adapted, conversation.messages)))

    def _adapted(self, message: Message) -> Message:
        if "tool_calls" in message:
            calls = [with_function(call, arguments=self._arguments(call)) for call in message["tool_calls"]]
            if message.get("content"):
                return message | {"tool_calls": calls}
            others = {name: value for name, value in message.items() if name != "content"}
            return others | {"tool_calls": calls} | (self._for_empty if "content" in message else self._for_absent)
        if isinstance(message["content"], str) or (self._writes_objects and isinstance(message["content"], dict)):
            return message
        return message | {"content": _json_text(message["content"])}

    def _arguments(self, call: Mapping[str, Any]) -> Any:
        function = function_of(call)
        if not isinstance(arguments := function["arguments"], str):
            return _json_text(arguments) if self._dumps_arguments else arguments
        try:
            return parse_json(arguments.strip() or "{}") if self._parses_arguments else arguments
        except ValueError as error:
            raise BadRecord(f"the arguments of its call of {function['name']!r} are not valid JSON: {error}") from None

    def render(self, conversation: Conversation, *, prompt: bool = False) -> Rendering:
        """Raises `BadRecord`. With `prompt`, the text ends with the generation prompt."""
        messages, tools = conversation.messages, conversation.tools
        if tools and self._wraps_tools:
            tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
        if self._needs_parts or self.image_text != IMAGE:
            messages = list(map(self._with_parts, messages))
        given = {"add_generation_prompt": False, **self.variables, **conversation.variables}
        given |= {"messages": messages, "tools": tools} | ({"add_generation_prompt": True} if prompt else {})
        try:
            text = jinja.compiled(self.source).render(given)
            text.encode()  # A lone surrogate would fail the whole batch inside the tokenizer.
        except Exception as error:
            raise BadRecord(f"the chat template raised {type(error).__name__}: {error}") from error
        parts = text.split(jinja.MARK)
        edges = list(itertools.accumulate(map(len, parts)))
        return Rendering("".join(parts), list(zip(edges[:-1:2], edges[1::2], strict=False)))

    def _with_parts(self, message: Message) -> Message:
        if not isinstance(content := message.get("content") or "", str):
            return message
        if self._writes_images and IMAGE in content:
            pieces = filter(None, re.split(f"({IMAGE})", content))
            parts = [{"type": "image"} if it == IMAGE else {"type": "text", "text": it} for it in pieces]
            return message | {"content": parts}
        text = content.replace(IMAGE, self.image_text)
        if self._needs_parts:
            return message | {"content": [{"type": "text", "text": text}]}
        return message | {"content": text} if content else message


def _no_date(_: str) -> str:
    raise _NeedsDate


def _json_text(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError as error:
        raise BadRecord(f"it has a tool call or result that is not JSON: {error}") from None
