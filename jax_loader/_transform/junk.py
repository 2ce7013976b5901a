"""Says what a file is when it is not what its name promised."""

from __future__ import annotations

from typing import Any

from jax_loader._base.errors import BadRecord


def not_a(data: Any, expected: str) -> BadRecord:
    head = bytes(data[:256])
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        return BadRecord("the file is empty. Copy or download it again")
    if text.startswith(b"<"):
        return BadRecord(f"it is an HTML or XML page, not {expected}. A download may have failed: fetch it again")
    if text.startswith(b"version https://git-lfs"):
        return BadRecord(f"it is a Git LFS pointer, not {expected}. Run: git lfs pull")
    return BadRecord(f"it is not {expected}: it starts with {head[:16]!r}. Replace or remove it")
