"""Brace patterns, globs, and the files that no dataset means to hold."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterator, Sequence

_BRACES = re.compile(r"\{([^{}]*(?:,|\.\.)[^{}]*)\}")
_RANGE = re.compile(r"(\d+)\.\.(\d+)")
_WILDCARD = re.compile(r"[*?]|\[.+\]")
_SYSTEM_NAMES = frozenset(
    [b"__macosx", b"__pycache__", b"thumbs.db", b"desktop.ini", b"@eadir", b"$recycle.bin", b"lost+found", b"_success"]
)


def is_clutter(name: bytes) -> bool:
    """Whether a file or folder of this name was left by an operating system or a tool."""
    return name.startswith(b".") or name.lower() in _SYSTEM_NAMES


def expand_braces(pattern: str) -> Iterator[str]:
    """`a{08..10}{x,y}` as a shell reads it."""
    match = _BRACES.search(pattern)
    if match is None:
        yield pattern
        return
    if numbers := _RANGE.fullmatch(match[1]):
        width = max(len(end) if end.startswith("0") else 0 for end in numbers.groups())
        low, high = sorted(map(int, numbers.groups()))
        choices: Iterator[str] = (str(number).zfill(width) for number in range(low, high + 1))
    elif "," in match[1]:
        choices = iter(match[1].split(","))
    else:
        yield pattern
        return
    for choice in choices:
        yield from expand_braces(pattern[: match.start()] + choice + pattern[match.end() :])


def has_wildcard(text: str) -> bool:
    return _WILDCARD.search(text) is not None


def glob_matches(pattern: Sequence[str], parts: Sequence[str], *, partly: bool = False) -> bool:
    """Whether a path lies at or under a match. With `partly`, also whether a match could lie under it."""
    if not pattern:
        return True
    if not parts:
        return partly
    if pattern[0] == "**":
        return glob_matches(pattern[1:], parts, partly=partly) or glob_matches(pattern, parts[1:], partly=partly)
    same = parts[0] == pattern[0] or fnmatch.fnmatchcase(parts[0], pattern[0])
    return same and glob_matches(pattern[1:], parts[1:], partly=partly)
