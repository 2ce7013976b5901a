"""How many frames a video has, and where its keyframes are.

An MP4 lists them in its header. Other containers do not, so their packets are scanned, but not decoded.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._base.errors import BadRecord, not_a
from jax_loader._base.limits import beyond_limit, limits
from jax_loader._images.containers import VideoFile, damaged, naming_damage, open_container
from jax_loader._storage.files import FileSet
from jax_loader._storage.index import Found, dataset_index

REORDERING = 17  # A frame's packet lies less than this far behind its place in display order.
_EXPECTED = "a whole MP4, MOV, WebM, Matroska or AVI video"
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


def open_video(data: Any, *, header_only: bool = True) -> tuple[Any, Any]:
    """The container, and its video stream."""
    container = open_container(data, _EXPECTED, header_only=header_only)
    streams = [it for it in container.streams.video if not it.disposition & it.disposition.attached_pic]
    if not streams:
        raise not_a(data, _EXPECTED)
    if (context := streams[0].codec_context) is None:
        raise BadRecord("FFmpeg has no decoder for its codec. Convert it to H.264")
    if not (pixels := context.width * context.height):
        if header_only:
            return open_video(data, header_only=False)
        raise damaged("video", "its frames have no size")
    if pixels > limits.image_pixels:
        raise BadRecord(beyond_limit("image_pixels", "the number of pixels in a frame", pixels))
    context.thread_count = 1  # The loader's threads each have a video of their own.
    context.options = {"max_pixels": str(min(limits.image_pixels, 2**31 - 1))}
    if context.name != "h264":  # It marks damaged frames anyway, and would take a seek in an open GOP for damage.
        context.options["err_detect"] = "explode"
    for other in container.streams:
        if other.index != streams[0].index:
            other.discard = type(other.discard).all
    return container, streams[0]


def packets_of(container: Any, stream: Any) -> Iterator[Any]:
    return (packet for packet in container.demux(stream) if packet.size)


def is_shown(packet: Any, codec: str, begin: int) -> bool:
    """A trimmed video hides frames, a frame before the first keyframe lacks its references, and VP8 has hidden ones."""
    early = packet.pts is not None and packet.pts < begin
    return not (packet.is_discard or early or (codec == "vp8" and not memoryview(packet)[0] & 0x10))


def _index(data: Any) -> VideoIndex:
    with naming_damage("video"):
        container, stream = open_video(data)
        context = stream.codec_context
        if (table := _from_header(container, stream, len(data))) is None:
            if isinstance(data, VideoFile) and len(data) >= _WORTH_STORING:
                table = dataset_index("video keyframes", 1, data.files.subset([data.number]), _scan_file)["table"]
            else:
                table = _scan(container, stream)
    return VideoIndex(context.codec.canonical_name, (context.height, context.width), int(table[-1, 0]), *table[:-1].T)


_file_index = functools.lru_cache(_INDEXES_KEPT)(_index)


def _from_header(container: Any, stream: Any, size: int) -> Indices | None:
    """The table of an MP4, unless it is in fragments or has been edited to repeat a part."""
    if "mp4" not in container.format.name or not 0 < len(listed := stream.index_entries) <= stream.frames:
        return None
    entries = np.array([(it.pos, it.timestamp, it.is_keyframe, not it.is_discard, it.size) for it in listed])
    entries = entries[entries[:, 4] > 0]
    if (entries[:, 0] + entries[:, 4] > size).any():
        raise damaged("video", "it is truncated")
    whole = len(entries) and entries[-1, 1] + 2 / stream.time_base >= (stream.duration or 0)
    if not whole or not entries[0, 2] or (np.diff(entries[:, 0]) <= 0).any():
        return None
    # The header has decoding times. Only packets tell when a frame is displayed.
    if not len(first := _rows(itertools.islice(packets_of(container, stream), 2 * REORDERING), stream)):
        return _table(first)
    entries[:, 1] += first[0, 1] - entries[0, 1]
    entries[: len(first), 3] = first[:, 3]
    return _table(entries)


def _scan_file(files: FileSet) -> Found:
    return {"table": _scan(*open_video(VideoFile(files, 0)))}


def _scan(container: Any, stream: Any) -> Indices:
    if container.format.name == "avi" and stream.codec_context.has_b_frames:
        return np.array([[sum(1 for _ in container.decode(stream)), 0, 0]])
    rows = _rows(itertools.dropwhile(lambda packet: not packet.is_keyframe, packets_of(container, stream)), stream)
    if (np.diff(rows[:, 0]) <= 0).any():
        rows[1:, 2] = False  # A keyframe could not be recognised by its offset.
    return _table(rows)


def _rows(packets: Iterator[Any], stream: Any) -> Indices:
    """Each packet's offset and timestamp, and whether it is a keyframe and is shown."""
    rows: list[tuple[int, int, bool, bool]] = []
    codec = stream.codec_context.codec.canonical_name
    for packet in packets:
        time = packet.pts or 0
        rows.append((packet.pos or 0, time, packet.is_keyframe, is_shown(packet, codec, rows[0][1] if rows else time)))
    return np.array(rows, np.int64).reshape(-1, 4)


def _table(rows: Indices) -> Indices:
    """A row for each keyframe, as in `VideoIndex`, and a last one that starts with the number of frames."""
    shown = rows[:, 3]
    keyframes = np.column_stack([np.cumsum(shown) - shown, rows[:, :2]])[rows[:, 2] != 0]
    return np.vstack([keyframes, [shown.sum(), 0, 0]])
