"""The members of a tar file. `tarfile` is ten times slower, and takes a damaged header for the archive's end."""

import re
import struct
import zlib
from collections.abc import Iterator

from jax_loader._base.errors import LoaderError
from jax_loader._storage.arrays import decode
from jax_loader._storage.files import Window

Extent = tuple[int, int]  # An offset and a size.

_BLOCK = 512
_ZEROS = bytes(_BLOCK)
_HEADER = struct.Struct("100s24x12s12x8sc100s6s82x155s12x")
_MOST_METADATA = 1 << 20
_FILES = (b"0", b"\0", b"7")
_HARD, _SYMBOLIC = b"1", b"2"
_MOST_LINKS = 40  # In a chain, as on Linux.
_WITHOUT_DATA = (b"1", b"2", b"3", b"4", b"5", b"6")
_LONG_NAMES = {b"L": b"path", b"K": b"linkpath"}


def is_tar(head: bytes) -> bool:
    return len(head) == _BLOCK and _checksum_holds(head, head[148:156])


def members(window: Window, shown: str) -> Iterator[tuple[bytes, Extent | None]]:
    """The name and place of each file. A link has its target's place, or `None` if that is outside the archive."""
    entries: list[tuple[bytes, Extent | bytes | None]] = []
    by_path: dict[bytes, Extent | bytes | None] = {}
    for name, kind, target, place in _entries(window, shown):
        content = place if kind in _FILES else target if kind == _SYMBOLIC else by_path.get(_plain(target))
        entries.append((name, content))
        by_path[_plain(name)] = content
    folders: set[bytes] = set()
    for name, content in entries:
        if isinstance(content, bytes):
            reached = _resolved(_plain(name), by_path)
            if reached is not None and reached not in by_path:
                folders = folders or {path[: it.start()] for path in by_path for it in re.finditer(b"^|/", path)}
                if reached in folders:  # Its files are read under their own names.
                    continue
            content = None if reached is None else by_path.get(reached)
        yield name, None if isinstance(content, bytes) else content


def _plain(name: bytes) -> bytes:
    return name.removeprefix(b"./")


def _resolved(path: bytes, by_path: dict[bytes, Extent | bytes | None]) -> bytes | None:
    """Follows symbolic links, of folders too, as a file system would after unpacking."""
    done: list[bytes] = []
    ahead, links = path.split(b"/")[::-1], 0
    while ahead:
        if (part := ahead.pop()) == b"..":
            if not done:
                return None
            done.pop()
        elif isinstance(target := by_path.get(b"/".join([*done, part])), bytes):
            if (links := links + 1) > _MOST_LINKS or target.startswith(b"/"):
                return None
            ahead += target.split(b"/")[::-1]
        elif part not in (b"", b"."):
            done.append(part)
    return b"/".join(done)


def _entries(window: Window, shown: str) -> Iterator[tuple[bytes, bytes, bytes, Extent]]:
    """The name, type, link target and place of each file and link. Joined archives read as one."""
    size, offset, closed = window.size, 0, False
    overrides: dict[bytes, bytes] = {}
    while offset < size:
        header = window.at(offset, _BLOCK)
        if header == _ZEROS[: len(header)]:
            offset, closed = offset + _BLOCK, True
            continue
        if len(header) < _BLOCK:
            raise _truncated(shown, size, f"the header at offset {offset:,}") if offset else _damaged(shown, 0)
        name, length, checksum, kind, link, magic, prefix = _HEADER.unpack(header)
        try:
            if not _checksum_holds(header, checksum):
                raise ValueError
            describes_next = kind in b"LKxXg"
            length = int(overrides[b"size"]) if b"size" in overrides and not describes_next else _number(length)
            if length < 0 or (describes_next and length > _MOST_METADATA):
                raise ValueError
            name = overrides.get(b"path") or _name(name, prefix if magic == b"ustar\0" else b"")
            start, length = offset + _BLOCK, 0 if kind in _WITHOUT_DATA else length
            if start + length > size:
                raise _truncated(shown, size, f"the member {decode(name)} at offset {offset:,}")
            if kind in _LONG_NAMES:
                overrides[_LONG_NAMES[kind]] = window.at(start, length).partition(b"\0")[0]
            elif kind in b"xX":
                overrides.update(_pax_records(window.at(start, length)))
        except ValueError:
            raise _damaged(shown, offset) from None
        if not describes_next:
            if kind == b"S" or (overrides and any(key.startswith(b"GNU.sparse") for key in overrides)):
                raise LoaderError(f"{shown} stores {decode(name)} as a sparse file. Make the tar without --sparse")
            if kind in _FILES:
                yield name, kind, b"", (start, length)
            elif kind in (_HARD, _SYMBOLIC):
                yield name, kind, overrides.get(b"linkpath") or _name(link, b""), (start, 0)
            overrides.clear()
        offset, closed = start + length + -length % _BLOCK, False
    if not closed:
        raise LoaderError(
            f"{shown} is truncated: it stops at offset {size:,}, with no end marker. "
            "Copy it again, or check that its writer was closed"
        )


def _name(name: bytes, prefix: bytes) -> bytes:
    name = name.partition(b"\0")[0]
    return prefix.partition(b"\0")[0] + b"/" + name if prefix[:1].strip(b"\0") else name


def _number(field: bytes) -> int:
    if field[0] == 0x80:  # GNU's form for sizes from 8 GiB.
        return int.from_bytes(field[1:])
    return int(field.partition(b"\0")[0].strip() or b"0", 8)


def _checksum_holds(header: bytes, field: bytes) -> bool:
    """The sum of the header's bytes, with spaces in place of the checksum."""
    try:
        expected = _number(field) + sum(field) - 8 * ord(" ")
    except ValueError:
        return False
    # The low half of Adler-32 is that sum modulo 65521, and is far quicker. Some old writers summed signed bytes.
    return zlib.adler32(header, 0) & 0xFFFF == expected % 65521 or sum(struct.unpack("512b", header)) == expected


def _pax_records(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each is `LENGTH key=value` and a newline."""
    start = 0
    while start < len(data) and data[start]:
        space = data.index(b" ", start, start + 20)
        stop = start + int(data[start:space])
        if not space < stop <= len(data):
            raise ValueError
        key, _, value = data[space + 1 : stop - 1].partition(b"=")
        if value:
            yield key, value
        start = stop


def _truncated(shown: str, size: int, inside: str) -> LoaderError:
    return LoaderError(f"{shown} is truncated: it stops at offset {size:,}, inside {inside}. Copy it again")


def _damaged(shown: str, offset: int) -> LoaderError:
    if offset == 0:
        return LoaderError(
            f"{shown} is not a tar file. If it is not a shard, leave it out with a pattern such as '*.tar'"
        )
    return LoaderError(f"{shown} is damaged: there is no valid tar header at offset {offset:,}. Copy it again")
