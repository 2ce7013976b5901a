"""Finds the parts of a conversation that a template leaves out, by rendering it with a marker in place of each."""

import json
import re
from collections.abc import Iterator
from typing import Any

from jax_loader._base.errors import BadRecord
from jax_loader._nodes.chat.messages import (
    IMAGE,
    REASONING,
    RESULT_ROLES,
    Conversation,
    Message,
    function_of,
    with_function,
)
from jax_loader._nodes.chat.template import SCHEMA, USER, Template
from jax_loader._nodes.chat.turns import MARKUP

PARTS = {
    "system": "a system prompt",
    "tools": "its tools",
    "tool_calls": "a tool call",
    "tool_results": "a tool's result",
    "reasoning": "the assistant's reasoning",
    "content": "the content of a message",
}
_PART_BY_ROLE = {"system": "system", "developer": "system"} | dict.fromkeys(RESULT_ROLES, "tool_results")
_BREAK = re.compile(rf"{MARKUP}|[\r\n{IMAGE}]")


def omitted(template: Template, conversation: Conversation, text: str, prompt: bool) -> tuple[str, ...]:
    """The names of the `PARTS` that `text`, the conversation's rendering, lacks."""
    messages = conversation.messages
    # Most conversations share a few structures, so the key leaves their text out.
    tools = conversation.tools and "function" in conversation.tools[0]
    key = "omitted", list(map(_structure, messages)), tools, conversation.variables, prompt
    found = template.cached(key, lambda: tuple(dict.fromkeys(_missing(template, conversation, prompt))))
    if "content" not in found and "reasoning" not in found and _cuts_last_answer(messages[-1], text):
        return (*found, "reasoning")
    return found


def _structure(message: Message) -> Any:
    if len(message) == 2 and isinstance(content := message.get("content"), str):
        return message["role"], not content or content.isspace()
    return _marked(0, message, {})


def _missing(template: Template, conversation: Conversation, prompt: bool) -> Iterator[str]:
    markers: dict[str, tuple[int, str]] = {}
    messages = [_marked(at, message, markers) for at, message in enumerate(conversation.messages)]
    if tools := conversation.tools:
        schema = SCHEMA | {"name": _marker(markers, -1, "tools")}
        tools = [{"type": "function", "function": schema} if "function" in tools[0] else schema]
    text = template.render(marked := conversation._replace(messages=messages, tools=tools), prompt=prompt).text
    for marker, (at, part) in markers.items():
        if marker in text:
            continue
        # A model is served without the thoughts of its earlier turns. Some treat the text beside a call as thought.
        thought = part == "reasoning" or (part == "content" and "tool_calls" in messages[at])
        if not (thought and at < len(messages) - 1 and _writes_alone(template, marked, messages[at], marker)):
            yield part


def _writes_alone(template: Template, conversation: Conversation, message: Message, marker: str) -> bool:
    try:
        return marker in template.render(conversation._replace(messages=[USER, message])).text
    except BadRecord:
        return False


def _marker(markers: dict[str, tuple[int, str]], at: int, part: str) -> str:
    markers[marker := f"probe{len(markers)}marker"] = at, part
    return marker


def _marked(at: int, message: Message, markers: dict[str, tuple[int, str]]) -> Message:
    def like(value: Any, part: str) -> Any:
        return _marker(markers, at, part) if isinstance(value, str) else {"x": _marker(markers, at, part)}

    marked, content = dict(message), message.get("content")
    if content and not (isinstance(content, str) and content.isspace()):
        marked["content"] = like(content, _PART_BY_ROLE.get(message["role"], "content"))
    if str(message.get("reasoning_content", "")).strip():
        marked |= dict.fromkeys(message.keys() & REASONING, _marker(markers, at, "reasoning"))
    if "tool_calls" in message:
        marked["tool_calls"] = []
        for call in message["tool_calls"]:
            arguments = like({}, "tool_calls")
            as_text = isinstance(function_of(call)["arguments"], str)
            marked["tool_calls"].append(with_function(call, arguments=json.dumps(arguments) if as_text else arguments))
    if message.get("tool_responses"):
        marked["tool_responses"] = [{"name": "probe", "response": like({}, "tool_results")}]
    return marked


def _cuts_last_answer(message: Message, text: str) -> bool:
    """Whether lines are gone from the content of the last message, as when a template strips `<think>` blocks."""
    content = message.get("content")
    if message["role"] != "assistant" or not content or not re.search(MARKUP, content) or content.strip() in text:
        return False
    place = len(text)
    for line in filter(None, map(str.strip, reversed(_BREAK.split(content)))):
        forms = line, json.dumps(line, ensure_ascii=False)[1:-1]
        if (place := max(text.rfind(form, 0, place) for form in forms)) < 0:
            return True
    return False
