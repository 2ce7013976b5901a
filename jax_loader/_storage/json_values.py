"""JSON within the limit on nesting."""

import json
import re
from typing import Any

import numpy as np

from jax_loader._base.limits import beyond_limit, limits

_ESCAPE = re.compile(rb"\\.", re.DOTALL)
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))


def parse_json(data: str | bytes | memoryview) -> Any:
    """`json.loads`, with or without a byte order mark. Bad JSON, or JSON nested too deeply, is a `ValueError`."""
    if not isinstance(data, str):
        raw = bytes(data)
        data = raw.decode(json.detect_encoding(raw), "surrogatepass")
    text = data.removeprefix("\ufeff")
    if text.count("[") + text.count("{") > limits.json_depth and (depth := _depth(text)) > limits.json_depth:
        raise ValueError(beyond_limit("json_depth", "The nesting of this JSON", depth))
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("This JSON is nested more deeply than Python can parse") from None


def _depth(text: str) -> int:
    marks = _ESCAPE.sub(b"", text.encode("utf-8", "surrogatepass")).translate(None, _NOT_STRUCTURE)
    codes = np.frombuffer(marks, np.uint8)
    quotes = codes == ord('"')
    brackets = codes[~(np.logical_xor.accumulate(quotes) | quotes)]
    steps = np.where((brackets == ord("[")) | (brackets == ord("{")), np.int8(1), np.int8(-1))
    return int(np.cumsum(steps, dtype=np.int32).max(initial=0))
