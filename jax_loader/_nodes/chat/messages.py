"""The ways in which datasets write a conversation, as the messages that chat templates take."""

import contextlib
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
SHARED_FIELDS = "system", "tools", "chat_template_kwargs"
FUNCTIONS = "functions"  # OpenAI's older name for `tools`. Other data has columns of this name too.
REASONING = "reasoning_content", "thinking", "reasoning"
WEIGHTS = "weight", "loss_weight", "train"
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")}
_ROLES |= {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool", "function": "tool"}
RESULT_ROLES = "tool", "ipython"
IMAGE = "\ufdd3"  # Stands for an image in a message's text. Unicode keeps this character out of all text.
_IMAGE_TYPES, _IMAGE_KEYS = ("image", "image_url"), ("image", "image_url", "url", "path", "value")
_OWN_IMAGES = IMAGE + "s"  # The key under which a message carries them, until its fields are joined.


class Conversation(NamedTuple):
    """Each message has text in `content`, except that a tool's may be an object, and a tool call may have none."""

    messages: list[Message]
    tools: list[Any] | None = None
    variables: Mapping[str, Any] = {}  # For the template.
    images: Sequence[Any] = ()  # What each image part holds itself, or `None`.


def conversation_of(
    record: Record, fields: Sequence[str], *, calls_as_text: bool, unanswered: bool, verbatim: bool
) -> Conversation:
    """Raises `BadRecord`.

    Args:
        calls_as_text: ShareGPT's function calls stay the text that the assistant says.
        unanswered: An Alpaca record needs no `output`.
        verbatim: Joins fields whole, and ignores `function_call`, `functions`, `train` and `chat_template_kwargs`.
    """
    parts = _turns_by_field(record, fields, unanswered)
    if system := _text(record.get("system"), "system"):
        parts.insert(0, [{"role": "system", "content": system}])
    messages: list[Message] = []
    for turns in parts:
        own = [_message(it, number, calls_as_text, verbatim) for number, it in enumerate(turns, len(messages) + 1)]
        messages = messages + own if verbatim else _joined(messages, own)
    variables = {} if verbatim else _object(record.get("chat_template_kwargs"), "chat_template_kwargs")
    tools = _listed(variables.pop("tools", None) or record.get("tools"), "tools")
    if not tools and not verbatim:
        tools = _functions(record.get(FUNCTIONS))
    if not all(isinstance(tool, Mapping) for tool in tools):
        raise BadRecord("its 'tools' are not objects that describe a function each")
    images = [image for message in messages for image in message.pop(_OWN_IMAGES, ())]
    return Conversation(messages, tools or None, variables, images)


def is_learnt(message: Message) -> bool:
    """Datasets mark an answer that is only context with a weight of zero, or with `train: false`."""
    return all(message.get(flag) is None or message[flag] for flag in WEIGHTS)


def is_plain_text(value: Any) -> bool:
    return isinstance(value, str) and not _json_messages(value)


def function_of(call: Mapping[str, Any]) -> Mapping[str, Any]:
    """The name and arguments of a tool call, which may or may not have OpenAI's wrapper."""
    return call.get("function", call)  # type: ignore[no-any-return]


def with_function(call: Mapping[str, Any], **changes: Any) -> dict[str, Any]:
    return {**call, "function": {**call["function"], **changes}} if "function" in call else {**call, **changes}


def _turns_by_field(record: Record, fields: Sequence[str], unanswered: bool) -> list[list[Any]]:
    if tuple(fields) != (DEFAULT_FIELD,) or record.get(DEFAULT_FIELD) is not None:
        return [_turns(record, name, "assistant" if at else "user") for at, name in enumerate(fields)]
    if record.get("conversations") is not None:
        return [_turns(record, "conversations", "user")]
    if record.get("instruction") is None:
        raise BadRecord("it has no 'messages', 'conversations' or 'instruction'. Name its conversation with field=")
    prompt = "\n".join(filter(None, (_text(record.get(name), name) for name in ("instruction", "input"))))
    last = (prompt,) if unanswered else (prompt, record.get("output"))
    pairs = [*_listed(record.get("history"), "history"), last]
    return [[{"role": ("user", "assistant")[at % 2], "content": it} for pair in pairs for at, it in enumerate(pair)]]


def _turns(record: Record, name: str, role: str) -> list[Any]:
    if (value := record.get(name)) is None:
        raise BadRecord(f"its {name!r} is missing or null. Name its conversation with field=")
    if isinstance(value, str) and name not in (DEFAULT_FIELD, "conversations"):
        return _json_messages(value) or [{"role": role, "content": value}]
    single = isinstance(value, Mapping) and isinstance(value.get("role", value.get("from")), str)
    return [value] if single else _listed(value, name)


def _json_messages(text: str) -> list[Any]:
    """The messages that this text holds as JSON. Any other text, JSON or not, is something that a speaker says."""

    def is_message(turn: Any) -> bool:
        spoken = isinstance(turn, dict) and not turn.keys().isdisjoint(["content", "value", "tool_calls"])
        return spoken and str(turn.get("role", turn.get("from"))) in _ROLES

    with contextlib.suppress(ValueError):
        if text.startswith("[{") and any(map(is_message, turns := parse_json(text))):
            return list(turns)
    return []


def _joined(earlier: list[Message], later: list[Message]) -> list[Message]:
    """Many datasets repeat the system prompt or the whole prompt inside the field that follows it."""
    if not earlier:
        return later
    own = [it for it in earlier if it["role"] != "system"]
    others = [it for it in later if it["role"] != "system"]
    asked = len(own) == 1 and own[0]["role"] == "user" and own[0] in others
    if asked or others[: len(own)] == own:
        return [it for it in earlier if it["role"] == "system" and it not in later] + later
    return earlier + later


def _message(turn: Any, number: int, calls_as_text: bool, verbatim: bool) -> Message:
    where = f"message {number}"
    if not isinstance(turn, Mapping):
        raise BadRecord(f"its {where} is not an object with a role and content, but {turn!r:.40}")
    message = {key: value for key, value in turn.items() if value is not None}
    given = message.pop("from", None) if "role" not in message else message["role"]
    if not isinstance(given, str) or given not in _ROLES:
        raise BadRecord(f"its {where} has the unknown role {given!r}. Use one of {', '.join(_ROLES)}")
    role = message["role"] = _ROLES[given]
    content = message.pop("value", message.pop("content", None))
    calls = _listed(message.pop("tool_calls"), "tool_calls") if "tool_calls" in message else []
    if verbatim:
        content = "" if content is None else content
        message.pop("train", None)
    elif call := message.pop("function_call", None):
        calls = calls or [{"type": "function", "function": _object(call, f"function_call in {where}")}]
    if given == "function_call" and not calls_as_text:
        found = _parsed(_text(content, where), f"function call in {where}")
        calls = [{"type": "function", "function": it} for it in (found if isinstance(found, list) else [found])]
        content = ""
    if calls:
        message["tool_calls"] = [_call(call, where) for call in calls]
    # Templates differ in which name they read, so `transformers` gives both.
    if reasoning := next(filter(None, map(message.get, REASONING)), None):
        message |= {"thinking": message.get("thinking", reasoning), "reasoning_content": reasoning}
    if isinstance(content, str):
        message["content"] = content
    elif content is not None:
        message["content"] = (_result if role in RESULT_ROLES else _text)(content, where, images := list[Any]())
        message |= {_OWN_IMAGES: images} if images else {}
    elif not calls:
        if not (reasoning or message.get("tool_responses") or message.get("tools")):
            raise BadRecord(f"its {where} has no 'content', only {list(message)}. Give it one with .map")
        message["content"] = ""
    return message


def _call(call: Any, where: str) -> Any:
    if not isinstance(call, dict) or not isinstance(function_of(call), dict) or "name" not in function_of(call):
        raise BadRecord(f"its {where} has a tool call that is not an object with a name and arguments")
    # Parquet has no way to store an empty object.
    return with_function(call, arguments={}) if function_of(call).get("arguments") is None else call


def _result(content: Any, where: str, images: list[Any]) -> Any:
    """A tool's result is text, a list of typed parts, or any other JSON value."""
    first = content[0] if isinstance(content, list | tuple | np.ndarray) and len(content) else None
    typed = isinstance(first, dict) and first.get("type") in ("text", "image", "image_url", "audio", "video")
    kinds = _plain(content.get("type")) if isinstance(content, Mapping) else None
    columns = isinstance(kinds, list) and kinds[:1] in (["text"], ["image"])
    return _text(content, where, images) if typed or columns else _plain(content)


def _functions(value: Any) -> list[Any]:
    with contextlib.suppress(BadRecord):
        if value is not None and all(isinstance(it, Mapping) and "name" in it for it in _listed(value, FUNCTIONS)):
            return [{"type": "function", "function": it} for it in _listed(value, FUNCTIONS) if "parameters" in it]
    return []


def _text(content: Any, where: str, images: list[Any] | None = None) -> str:
    """An image part becomes `IMAGE`, and what it holds is added to `images`."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple | Mapping):
        raise BadRecord(f"its {where} holds {content!r:.40}, not text")
    texts = []
    for part in _listed(content, where):
        part = part if isinstance(part, Mapping) else {"text": part}
        kind, text = part.get("type", "text"), part.get("text", part.get("value"))
        if kind in _IMAGE_TYPES and images is not None:
            image = next((part[key] for key in _IMAGE_KEYS if part.get(key) is not None), None)
            images.append(image.get("url", image) if isinstance(image, Mapping) else image)
            text = IMAGE
        elif kind != "text" or not isinstance(text, str):
            raise BadRecord(f"its {where} has a part of the type {kind!r} with no text. Turn it into text with .map")
        texts.append(text)
    return "".join(texts)


def _object(value: Any, where: str) -> dict[str, Any]:
    """From a dict or its JSON text, without the null members that a table adds."""
    if isinstance(value, str):
        value = _parsed(value, where) if value.strip() else None
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise BadRecord(f"its {where} holds {value!r:.40}, not an object")
    return {name: _plain(it) for name, it in value.items() if it is not None}


def _listed(value: Any, where: str) -> list[Any]:
    """From a list, its JSON text, or the dict of lists that a Parquet file holds for a list of structs."""
    if isinstance(value, str):
        value = _parsed(value, where) if value.strip() else None
    if value is None or isinstance(value, list | tuple | np.ndarray):
        return [] if value is None else list(value)
    if isinstance(value, Mapping):
        columns = {name: _plain(it) for name, it in flatten(value).items() if it is not None}
        if all(isinstance(it, list) for it in columns.values()) and len(set(map(len, columns.values()))) < 2:
            rows = (zip(columns, row, strict=True) for row in zip(*columns.values(), strict=True))
            return [unflatten({name: it for name, it in row if it is not None}) for row in rows]
    raise BadRecord(f"its {where} holds {value!r:.40}, not a list")


def _plain(value: Any) -> Any:
    """The value without NumPy's types, which templates cannot write."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return {name: _plain(it) for name, it in value.items()}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


def _parsed(text: str, where: str) -> Any:
    try:
        return parse_json(text)
    except ValueError as error:
        raise BadRecord(f"its {where} is not valid JSON: {error}") from None
