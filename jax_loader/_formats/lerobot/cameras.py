"""The frames of a camera that is stored as video, in color or as depth."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._base.errors import BadRecord
from jax_loader._base.processes import usable_cores
from jax_loader._base.threads import run_all
from jax_loader._images.containers import VideoFile
from jax_loader._images.video import RgbConverter, decoded_frames, frames_at, gray_codes
from jax_loader._images.video_index import index_of
from jax_loader._storage.arrays import groups
from jax_loader._storage.files import FileSet

_REMOTE_VIDEOS_AT_ONCE = 16
_DEPTH_BITS = 12


class DepthScale(NamedTuple):
    """How a depth video's codes stand for metres. The names and defaults are LeRobot's."""

    depth_min: float = 0.01
    depth_max: float = 10.0
    shift: float = 3.5
    use_log: float = True

    @classmethod
    def of(cls, feature: Mapping[str, Any]) -> "DepthScale | None":
        """`None` for a color camera."""
        info = (feature.get("video_info") or {}) | (feature.get("info") or {})
        if not (info.get("is_depth_map") or info.get("video.is_depth_map")):
            return None
        return cls(**{name: float(it) for name in cls._fields if (it := info.get(f"video.{name}")) is not None})

    def millimetres(self) -> np.ndarray:
        """For each code. It rounds to float32 at the same steps as LeRobot."""
        ends = self.depth_min, self.depth_max
        low, high = (math.log(end + self.shift) if self.use_log else end for end in ends)
        most = 2**_DEPTH_BITS - 1
        spread = np.arange(most + 1, dtype=np.float32) * np.float32((high - low) / most) + np.float32(low)
        metres = (
            np.exp(spread, dtype=np.float64).astype(np.float32) - np.float32(self.shift) if self.use_log else spread
        )
        return np.rint(metres.clip(*ends) * np.float32(1000)).clip(0, 2**16 - 1)  # type: ignore[no-any-return]


class Camera(NamedTuple):
    videos: FileSet
    numbers: Indices  # For each episode, its video,
    starts: np.ndarray  # and the second at which it starts there.
    fps: float
    millimetres: np.ndarray | None  # For each code of a depth video.

    @property
    def is_absent(self) -> bool:
        return bool((self.videos.sizes < 0).all())

    def frames(self, episodes: Indices, seconds: np.ndarray, *, by_timestamp: bool) -> list[np.ndarray]:
        """`episodes` are places in `numbers`, and `seconds` count from each episode's start."""
        seconds = self.starts[episodes] + seconds
        frames: list[Any] = [None] * len(episodes)

        def decode(job: tuple[int, Indices]) -> None:
            video, rows = VideoFile(self.videos, job[0]), job[1]
            try:
                for row, pixels in zip(rows.tolist(), self._decode(video, seconds[rows], by_timestamp), strict=True):
                    frames[row] = pixels
            except BadRecord as error:
                raise BadRecord(f"{self.videos.path(video.number)}: {error}") from error

        jobs = [(int(self.numbers[episode]), rows) for episode, rows in groups(episodes)]
        run_all(decode, jobs, usable_cores() if self.videos.local else _REMOTE_VIDEOS_AT_ONCE)
        return frames

    def _decode(self, video: VideoFile, seconds: np.ndarray, by_timestamp: bool) -> list[np.ndarray]:
        if video.files.sizes[video.number] < 0:
            raise BadRecord("the video does not exist. Download it")
        to_rgb = RgbConverter()

        def convert(frame: Any) -> np.ndarray:
            return np.ascontiguousarray(to_rgb(frame)) if self.millimetres is None else _depth(frame, self.millimetres)

        if by_timestamp:
            frames, times = frames_at(video, seconds, self.fps, convert)
        else:
            numbers = np.nan_to_num(np.rint(seconds * self.fps)).clip(0, index_of(video).frames - 1).astype(np.int64)
            decoded = decoded_frames(video, index_of(video), numbers.tolist())
            found = {number: convert(frame) for number, frame in decoded}
            frames, times = [found[number] for number in numbers.tolist()], numbers / self.fps
        if (far := ~(abs(times - seconds) * self.fps <= 0.5 + 1e-6)).any():
            raise BadRecord(
                f"the video has no frame at {seconds[far][0]:.3f} s. The nearest is at {times[far][0]:.3f} s"
            )
        return frames


def _depth(frame: Any, millimetres: np.ndarray) -> np.ndarray:
    codes = gray_codes(frame)
    if frame.format.components[0].bits != _DEPTH_BITS:
        raise BadRecord(
            f"it is marked as depth, but its pixel format is {frame.format.name}, and LeRobot stores depth in 12 bits. "
            "To read it as pictures, pass depth_as_rgb=True"
        )
    return millimetres.take(codes[..., None], mode="clip")
