"""How many frames a video has, and where its keyframes are.

An MP4 lists them in its header. Other containers do not, so their packets are scanned, but not decoded.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._base.errors import BadRecord, damaged
from jax_loader._images.containers import VideoFile, naming_damage
from jax_loader._images.video_stream import OpenVideo
from jax_loader._storage.files import FileSet
from jax_loader._storage.index import Found, dataset_index

REORDERING = 17  # A frame's packet lies less than this far behind its place in display order.
_WORTH_STORING = 4 << 20  # The scan of a file of this many bytes goes into the cache folder.
_INDEXES_KEPT = 1 << 14


class VideoIndex(NamedTuple):
    """A video has no keyframes here if its timestamps do not tell the order of its frames."""

    codec: str
    sides: tuple[int, int]  # The height and width as stored, before any rotation.
    frames: int
    firsts: Indices  # For each keyframe, how many frames are stored before it,
    offsets: Indices  # where it lies in the file,
    times: Indices  # and its timestamp, which is exact for the first one.


def index_of(data: Any) -> VideoIndex:
    index = _file_index(data) if isinstance(data, VideoFile) else _index(data)
    if not index.frames:
        raise BadRecord("the video has no frames. Replace or remove it")
    return index


def is_shown(packet: Any, codec: str, begin: int) -> bool:
    """A trimmed video hides frames, a frame before the first keyframe lacks its references, and VP8 has hidden ones."""
    early = packet.pts is not None and packet.pts < begin
    return not (packet.is_discard or early or (codec == "vp8" and not memoryview(packet)[0] & 0x10))


def _index(data: Any) -> VideoIndex:
    with naming_damage("video"):
        video = OpenVideo(data)
        if (table := _from_header(video)) is None:
            if isinstance(data, VideoFile) and len(data) >= _WORTH_STORING:
                table = dataset_index("video keyframes", 1, data.files.subset([data.number]), _scan_file)["table"]
            else:
                table = _scan(video)
    index = VideoIndex(video.codec, (video.decoder.height, video.decoder.width), int(table[-1, 0]), *table[:-1].T)
    if len(index.firsts):
        video.keep()  # Its first clip is about to be decoded.
    return index


_file_index = functools.lru_cache(_INDEXES_KEPT)(_index)


def _from_header(video: OpenVideo) -> Indices | None:
    """The table of an MP4, unless it is in fragments or has been edited to repeat a part."""
    stream = video.stream
    if "mp4" not in video.container.format.name or not 0 < len(listed := stream.index_entries) <= stream.frames:
        return None
    entries = np.array([(it.pos, it.timestamp, it.is_keyframe, not it.is_discard, it.size) for it in listed])
    entries = entries[entries[:, 4] > 0]
    if (entries[:, 0] + entries[:, 4] > len(video.data)).any():
        raise damaged("video", "it is truncated")
    whole = len(entries) and entries[-1, 1] + 2 / stream.time_base >= (stream.duration or 0)
    if not whole or not entries[0, 2] or (np.diff(entries[:, 0]) <= 0).any():
        return None
    # The header has decoding times. Only packets tell when a frame is displayed.
    if not len(first := _rows(_opening(video.packets()), video.codec)):
        return _table(first)
    entries[:, 1] += first[0, 1] - entries[0, 1]
    entries[: len(first), 3] = first[:, 3]
    return _table(entries)


def _opening(packets: Iterator[Any]) -> Iterator[Any]:
    """The first, and those that may be displayed before it. No frame is displayed before it is decoded."""
    if (first := next(packets, None)) is not None:
        yield first
        early = itertools.takewhile(lambda packet: packet.dts is None or packet.dts < (first.pts or 0), packets)
        yield from itertools.islice(early, 2 * REORDERING)


def _scan_file(files: FileSet) -> Found:
    return {"table": _scan(OpenVideo(VideoFile(files, 0)))}


def _scan(video: OpenVideo) -> Indices:
    if video.container.format.name == "avi" and video.decoder.has_b_frames:
        return np.array([[sum(1 for _ in video.container.decode(video.stream)), 0, 0]])
    rows = _rows(itertools.dropwhile(lambda packet: not packet.is_keyframe, video.packets()), video.codec)
    if (np.diff(rows[:, 0]) <= 0).any():
        rows[1:, 2] = False  # A keyframe could not be recognised by its offset.
    return _table(rows)


def _rows(packets: Iterator[Any], codec: str) -> Indices:
    """Each packet's offset and timestamp, and whether it is a keyframe and is shown."""
    rows: list[tuple[int, int, bool, bool]] = []
    for packet in packets:
        time = packet.pts or 0
        rows.append((packet.pos or 0, time, packet.is_keyframe, is_shown(packet, codec, rows[0][1] if rows else time)))
    return np.array(rows, np.int64).reshape(-1, 4)


def _table(rows: Indices) -> Indices:
    """A row for each keyframe, as in `VideoIndex`, and a last one that starts with the number of frames."""
    shown = rows[:, 3]
    keyframes = np.column_stack([np.cumsum(shown) - shown, rows[:, :2]])[rows[:, 2] != 0]
    return np.vstack([keyframes, [shown.sum(), 0, 0]])
