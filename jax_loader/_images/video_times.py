"""When each frame of a video is displayed, and so which frames it would have at another rate."""

import functools
import itertools
from typing import Any

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._base.errors import BadRecord
from jax_loader._images.containers import VideoFile, naming_damage
from jax_loader._images.video_index import index_of, is_shown
from jax_loader._images.video_stream import OpenVideo
from jax_loader._storage.files import FileSet
from jax_loader._storage.index import Found, dataset_index

_WORTH_STORING = 4 << 20  # The scan of a file of this many bytes goes into the cache folder.
_FILES_KEPT = 1 << 10
_MOST_FRAMES = 1 << 24  # At the new rate. More come only from timestamps that are junk.
_ROUNDING = 1e-3  # Seconds. Matroska's timestamps are no finer.


def frames_at_rate(data: Any, fps: float) -> Indices:
    """The number of the frame that is nearest to each of the times `0, 1 / fps, 2 / fps, ...` in the video."""
    times = _file_times(data) if isinstance(data, VideoFile) else _times(data)
    last_lasts = times[-1] - times[-2] if len(times) > 1 else 0
    if (count := max(1, int(np.ceil((times[-1] + last_lasts - 2 * _ROUNDING) * fps)))) > _MOST_FRAMES:
        raise BadRecord(
            f"its timestamps span {times[-1]:,.0f} seconds, which is over {_MOST_FRAMES:,} frames at fps={fps:g}"
        )
    return ((times[1:] + times[:-1]) / 2 + _ROUNDING).searchsorted(np.arange(count) / fps)


def _times(data: Any) -> np.ndarray:
    """In seconds from the first frame."""
    index = index_of(data)
    with naming_damage("video"):
        video = OpenVideo.kept_or_new(data)
        if step := _steady_step(video, is_timed=bool(len(index.firsts))):
            if len(index.firsts):
                video.keep()  # Its first clip is about to be decoded.
            return np.arange(index.frames) * step
        if isinstance(data, VideoFile) and len(data) >= _WORTH_STORING:
            times = np.array(dataset_index("video times", 1, data.files.subset([data.number]), _scan_file)["times"])
        else:
            times = _scan(data)
    return times[: index.frames] - times[0]


_file_times = functools.lru_cache(_FILES_KEPT)(_times)


def _steady_step(video: OpenVideo, *, is_timed: bool) -> float | None:
    """The seconds from frame to frame, if the header says that they are all the same."""
    stream = video.stream
    if not is_timed:
        return 1 / float(stream.average_rate or stream.guessed_rate or 25)
    if "mp4" not in video.container.format.name or not 1 < len(listed := stream.index_entries) <= stream.frames:
        return None
    steps = np.diff([entry.timestamp for entry in listed])
    return float(int(steps[0]) * stream.time_base) if (steps == steps[0]).all() else None


def _scan_file(files: FileSet) -> Found:
    return {"times": _scan(VideoFile(files, 0))}


def _scan(data: Any) -> np.ndarray:
    """Packets are read, but not decoded."""
    video, begin = OpenVideo(data), int(index_of(data).times[0])
    packets = itertools.dropwhile(lambda packet: not packet.is_keyframe, video.packets())
    stamps = [packet.pts or 0 for packet in packets if is_shown(packet, video.codec, begin)]
    return np.sort(stamps) * float(video.stream.time_base)
