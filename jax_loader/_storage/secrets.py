"""Keeps credentials out of what people read."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

_USER = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(https?://[^\s?'\"]*)\?[^\s'\"]*")
_PASSWORD = re.compile(r"://[^/\s:]*:([^/\s]+)@")
_SECRET_OPTION = re.compile(r"key|secret|token|pass|credential|auth|signature|connection_string|cookie|header", re.I)


def redact(text: str) -> str:
    """Drops the user, password and query of each URL."""
    return _QUERY.sub(r"\1", _USER.sub("", text))


def scrub(text: str, url: str, options: Mapping[str, Any]) -> str:
    """Also hides the secrets of this connection, which servers and libraries may echo."""
    for secret in sorted([*_secrets(options, False), *_PASSWORD.findall(url)], key=len, reverse=True):
        text = re.sub(rf"\b{re.escape(secret)}\b" if len(secret) < 6 else re.escape(secret), "***", text)
    return redact(text)


def _secrets(value: Any, secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _secrets(item, secret or _SECRET_OPTION.search(str(name)) is not None)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets(item, secret)
    elif secret and isinstance(value, str) and value:
        yield value
