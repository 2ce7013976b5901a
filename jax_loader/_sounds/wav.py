"""Writes WAV files, and mends one whose recorder never went back to fill in its length."""

import struct
from typing import Any

import numpy as np

from jax_loader._base.errors import damaged

_HEADER = struct.Struct("<4sI8sIHHIIHH4sI")
_UNKNOWN = 0x7FFF0000  # Programs that write to a pipe declare at least this many bytes.
_MISCOUNTED = 1024  # Some writers count their header as samples.


def wav_of(samples: np.ndarray, rate: int) -> bytes:
    """`samples` are int16 or float32, with channels last."""
    return b"".join([_header(samples.nbytes, samples.itemsize, samples.shape[1], rate), samples.data])


def _header(size: int, width: int, channels: int, rate: int) -> bytes:
    form = 3 if width == 4 else 1, channels, rate, rate * channels * width, channels * width, 8 * width
    whole, own = (min(it, 2**32 - 1) for it in (size + 36, size))
    return _HEADER.pack(b"RIFF", whole, b"WAVEfmt ", 16, *form, b"data", own)


def plain_sizes(data: Any) -> tuple[int, int, int] | None:
    """The frames, channels and rate of a whole mono or stereo file with the usual header, which `wav_of` writes too."""
    if (size := len(data) - _HEADER.size) < 0:
        return None
    *_, channels, rate, _, _, bits, _, _ = _HEADER.unpack_from(data)
    usual = channels in (1, 2) and bits in (16, 32) and 0 < rate < 2**24
    if not usual or bytes(data[: _HEADER.size]) != _header(size, bits // 8, channels, rate):
        return None
    return size // (channels * bits // 8), channels, rate


def finished_wav(data: Any) -> Any:
    """The file as it is, or a copy that declares all the samples that it has. A truncated one raises `BadRecord`."""
    if (chunk := _data_chunk(data)) is None:
        return data
    start, declared = chunk
    held = len(data) - start
    if held + _MISCOUNTED < declared < _UNKNOWN:
        raise damaged("sound", f"it has {held:,} of its {declared:,} bytes of samples")
    if declared or _only_chunks(data, start):
        return data
    whole, samples = (struct.pack("<I", min(size, 2**32 - 1)) for size in (len(data) - 8, held))
    return b"".join([b"RIFF", whole, data[8 : start - 4], samples, data[start:]])


def _data_chunk(data: Any) -> tuple[int, int] | None:
    """Where the samples start, and how many bytes of them are declared."""
    at = 12 if bytes(data[:4]) + bytes(data[8:12]) == b"RIFFWAVE" else len(data)
    while at + 8 <= len(data):
        name, size = struct.unpack_from("<4sI", data, at)
        if name == b"data":
            return at + 8, size
        at += 8 + size + size % 2
    return None


def _only_chunks(data: Any, at: int) -> bool:
    """Whether all from here on is tags and the like, and so no sound."""
    while at + 8 <= len(data):
        name, size = struct.unpack_from("<4sI", data, at)
        if not name.strip().isalnum():
            return False
        at += 8 + size + size % 2
    return len(data) <= at <= len(data) + 1
