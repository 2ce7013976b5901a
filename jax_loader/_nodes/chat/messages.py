"""The ways in which datasets write a conversation, as the messages that chat templates take."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jax_loader._base.columns import Record
from jax_loader._base.errors import BadRecord
from jax_loader._base.nesting import flatten, unflatten
from jax_loader._storage.json_values import parse_json

Message: TypeAlias = dict[str, Any]

DEFAULT_FIELD = "messages"
OTHER_FIELDS = "conversations", "instruction", "input", "output", "history"
SHARED_FIELDS = "system", "tools"
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")}
_ROLES |= {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
_REASONING = "reasoning_content", "thinking", "reasoning"


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None


def conversation_of(record: Record, fields: Sequence[str], *, calls_as_text: bool) -> Conversation:
    """Raises `BadRecord`. With `calls_as_text`, ShareGPT's function calls stay the text that the assistant says."""
    if tuple(fields) != (DEFAULT_FIELD,) or record.get(DEFAULT_FIELD) is not None:
        turns = [turn for at, name in enumerate(fields) for turn in _turns(record, name, "assistant" if at else "user")]
    elif record.get("conversations") is not None:
        turns = _turns(record, "conversations", "user")
    elif record.get("instruction") is not None:
        prompt = "\n".join(filter(None, (_text(record.get(name), name) for name in ("instruction", "input"))))
        pairs = [*_listed(record.get("history"), "history"), (prompt, record.get("output"))]
        turns = [{"role": ("user", "assistant")[at % 2], "content": it} for pair in pairs for at, it in enumerate(pair)]
    else:
        raise BadRecord("it has no 'messages', 'conversations' or 'instruction'. Name its conversation with field=")
    messages = [_message(turn, number, calls_as_text) for number, turn in enumerate(turns, 1)]
    if system := _text(record.get("system"), "system"):
        messages.insert(0, {"role": "system", "content": system})
    tools = _listed(record.get("tools"), "tools")
    if not all(isinstance(tool, Mapping) for tool in tools):
        raise BadRecord("its 'tools' are not objects that describe a function each")
    return Conversation(messages, tools or None)


def _turns(record: Record, name: str, role: str) -> list[Any]:
    if (value := record.get(name)) is None:
        raise BadRecord(f"its {name!r} is missing or null. Name its conversation with field=")
    if isinstance(value, str) and not value.startswith("[{"):
        return [{"role": role, "content": value}]
    single = isinstance(value, Mapping) and isinstance(value.get("role", value.get("from")), str)
    return [value] if single else _listed(value, name)


def _message(turn: Any, number: int, calls_as_text: bool) -> Message:
    if not isinstance(turn, Mapping):
        raise BadRecord(f"its message {number} is not an object with a role and content, but {turn!r:.40}")
    message = {key: value for key, value in turn.items() if value is not None}
    given = message.pop("from", None) if "role" not in message else message["role"]
    if not isinstance(given, str) or given not in _ROLES:
        raise BadRecord(f"its message {number} has the unknown role {given!r}. Use one of {', '.join(_ROLES)}")
    content = _text(message.pop("value", message.get("content")), f"message {number}")
    calls = _listed(message.pop("tool_calls", None), "tool_calls")
    if given == "function_call" and not calls_as_text:
        found = _parsed(content, f"function call in message {number}")
        content, calls = (
            "",
            [{"type": "function", "function": it} for it in (found if isinstance(found, list) else [found])],
        )
    if not all(isinstance(call, dict) and isinstance(call.get("function", call), dict) for call in calls):
        raise BadRecord(f"its message {number} has a tool call that is not an object with a name and arguments")
    # Templates differ in which name they read, so `transformers` gives both.
    if reasoning := next(filter(None, map(message.get, _REASONING)), None):
        message |= {"thinking": message.get("thinking", reasoning), "reasoning_content": reasoning}
    return message | {"role": _ROLES[given], "content": content} | ({"tool_calls": calls} if calls else {})


def is_learnt(message: Message) -> bool:
    """Datasets mark an answer that is only context with a weight of zero."""
    return bool(message.get("weight", 1) and message.get("loss_weight", 1))


def _text(content: Any, where: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple | Mapping):
        raise BadRecord(f"its {where} holds {content!r:.40}, not text")
    texts = []
    for part in _listed(content, where):
        part = part if isinstance(part, Mapping) else {"text": part}
        kind, text = part.get("type", "text"), part.get("text", part.get("value"))
        if kind != "text" or not isinstance(text, str):
            raise BadRecord(f"its {where} has a part of the type {kind!r} with no text. Turn it into text with .map")
        texts.append(text)
    return "".join(texts)


def _listed(value: Any, where: str) -> list[Any]:
    """From a list, its JSON text, or the dict of lists that a Parquet file holds for a list of structs."""
    if isinstance(value, str):
        value = _parsed(value, where) if value.strip() else None
    if isinstance(value, Mapping):
        columns = {name: it for name, it in flatten(value).items() if it is not None}
        if (
            all(isinstance(it, list | np.ndarray) for it in columns.values())
            and len(set(map(len, columns.values()))) < 2
        ):
            rows = zip(*(it.tolist() if isinstance(it, np.ndarray) else it for it in columns.values()), strict=True)
            return [
                unflatten({name: it for name, it in zip(columns, row, strict=True) if it is not None}) for row in rows
            ]
    elif value is None or isinstance(value, list | tuple | np.ndarray):
        return [] if value is None else list(value)
    raise BadRecord(f"its {where} holds {value!r:.40}, not a list")


def _parsed(text: str, where: str) -> Any:
    try:
        return parse_json(text)
    except ValueError as error:
        raise BadRecord(f"its {where} is not valid JSON: {error}") from None
