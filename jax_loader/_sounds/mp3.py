"""Finds the sound in an MP3 file, which may also hold tags, padding and further MP3 files.

FFmpeg takes all of those for damaged frames. To skip whatever it cannot decode would hide real damage as well.
"""

import re
from typing import NamedTuple

from jax_loader._base.errors import damaged

_SYNC = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]")  # Layer III of MPEG 2.5, 2 and 1.
_ID3 = re.compile(rb"ID3[\x02-\x04]\0.([\0-\x7f]{4})", re.DOTALL)
_TAG = re.compile(rb"ID3|TAG|LYRICSBEGIN")  # APE's is APETAGEX.
_SUMMARY = re.compile(rb"(?:Xing|Info)\0\0\0[\x01\x03\x05\x07\x09\x0b\x0d\x0f](....)", re.DOTALL)
_KILOBITS_1 = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_KILOBITS_2 = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)
_RATES_1 = (44100, 48000, 32000, 0)
_IN_A_ROW = 3  # Fewer frame headers than this may be chance, as in a cover picture.


class _Run(NamedTuple):
    """Frames that follow each other without a gap."""

    start: int
    stop: int
    frames: int
    declared: int | None  # How many frames its first one says that there are after it.


def mp3_parts(data: bytes) -> list[bytes]:
    """Each MP3 that was joined into this file. Decoded apart, each loses its encoder's padding."""
    runs: list[_Run] = []
    while run := _next_run(data, runs[-1].stop if runs else 0):
        if runs and run.declared is None and not _TAG.search(data, runs[-1].stop, run.start):
            raise damaged("sound", f"bytes {runs[-1].stop:,} to {run.start:,} are not MP3 frames")
        runs.append(run)
    for run in runs:
        if run.declared and run.frames < run.declared:
            raise damaged("sound", f"it has {run.frames - 1:,} of its {run.declared:,} frames")
    return [data[run.start : run.stop] for run in runs] or [data]


def _next_run(data: bytes, at: int) -> _Run | None:
    while sync := _SYNC.search(data, at):
        if tag := _ID3.search(data, at, sync.start()):
            at = tag.end() + sum(byte << 7 * place for place, byte in enumerate(reversed(tag[1])))
            continue
        stop, frames = sync.start(), 0
        while (size := _frame_size(data[stop : stop + 4])) and not (frames and _declared(data, stop) is not None):
            stop, frames = stop + size, frames + 1
        if frames >= _IN_A_ROW:
            return _Run(sync.start(), stop, frames, _declared(data, sync.start()))
        at = sync.end() - 1
    return None


def _declared(data: bytes, frame: int) -> int | None:
    """Most encoders start with a silent frame that counts the others."""
    summary = _SUMMARY.search(data, frame + 13, frame + 50)
    return int.from_bytes(summary[1], "big") if summary else None


def _frame_size(header: bytes) -> int:
    """0 unless it is the header of a frame that states its bit rate."""
    if len(header) < 4 or not _SYNC.match(header):
        return 0
    version, rate = header[1] >> 3 & 3, _RATES_1[header[2] >> 2 & 3]
    kilobits = (_KILOBITS_1 if version == 3 else _KILOBITS_2)[header[2] >> 4]
    if not rate or not kilobits:
        return 0
    return (288_000 if version == 0 else 144_000) * kilobits // rate + (header[2] >> 1 & 1)
