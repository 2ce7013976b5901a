"""LeRobot datasets, versions 2 and 3: a row of Parquet for each frame, and a video for each camera."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_loader._base.columns import Column, Columns, Indices, Kind, Wanted
from jax_loader._base.conversion import check_present
from jax_loader._base.errors import BadRecord, LoaderError, not_a
from jax_loader._base.processes import usable_cores
from jax_loader._base.reporting import warn
from jax_loader._base.threads import run_all
from jax_loader._formats.arrow.parquet import ParquetReader
from jax_loader._formats.arrow.schema import parquet
from jax_loader._formats.arrow.table import naming_the_file
from jax_loader._images.containers import VideoFile
from jax_loader._images.video import RgbConverter, decoded_frames
from jax_loader._images.video_index import index_of
from jax_loader._nodes.leaves.reader import Reader
from jax_loader._source import Source, source_of
from jax_loader._state.cursor import Identity, digest
from jax_loader._storage.arrays import groups
from jax_loader._storage.files import FileSet
from jax_loader._storage.json_values import parse_json
from jax_loader._storage.listing import Options, Path, find_files, named_files

_REMOTE_VIDEOS_AT_ONCE = 16


def read_lerobot(path: Path, *, task: bool = False, storage_options: Options = None) -> Source:
    """The frames of a LeRobot dataset of version 2 or 3, with a field for each feature.

    A camera that is stored as video gives uint8 arrays of shape `(height, width, 3)`, and is decoded only if it is in
    use. One that is stored as images gives encoded bytes. Use `.window(..., by="episode_index")` for histories and
    chunks of actions. Needs the `arrow` and `video` extras.

    Args:
        path: The folder that holds `meta/info.json`, local or an fsspec URL.
        task: Adds the field `task`, the text that `task_index` stands for.
        storage_options: Passed to the fsspec file system.
    """
    return source_of(LeRobotReader(path, task, storage_options))


class _Camera(NamedTuple):
    videos: FileSet
    numbers: Indices  # For each episode, its video,
    starts: np.ndarray  # and the second at which it starts there.


class LeRobotReader(Reader):
    kind = "read_lerobot"

    def __init__(self, path: Path, task: bool, options: Options) -> None:
        metadata = _Metadata(path, options)
        self.location = metadata.location
        self._table = ParquetReader(posixpath.join(path, "data"), options)
        try:
            self._fps, self._tasks = float(metadata.info["fps"]), metadata.tasks() if task else None
            self._episodes, self._cameras = metadata.cameras()
        except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
            raise LoaderError(
                f"The metadata in {self.location}/meta is incomplete or damaged ({type(error).__name__}: {error}). "
                "Download it again"
            ) from error
        if absent := [name for name, camera in self._cameras.items() if (camera.videos.sizes < 0).all()]:
            warn(f"Left out the cameras {absent}, since {self.location} has none of their videos")
            self._cameras = {name: camera for name, camera in self._cameras.items() if name not in absent}

    def __len__(self) -> int:
        return len(self._table)

    def identity(self) -> Identity:
        parts = [self._table.identity(), *(camera.videos.identity(0) for camera in self._cameras.values())]
        return Identity(len(self), digest(*(part.names for part in parts)), digest(*(part.sizes for part in parts)))

    def fields(self) -> Mapping[str, Kind]:
        text: dict[str, Kind] = {} if self._tasks is None else {"task": "text"}
        return {**self._table.fields(), **dict.fromkeys(self._cameras, "number"), **text}

    def key(self, index: int) -> str | None:
        return self._table.key(index)

    def lengths(self, indices: Indices, field: str) -> Indices | None:
        return self._table.lengths(indices, field)

    def read(self, indices: Indices, wanted: Wanted) -> Columns:
        names = tuple(self.fields()) if wanted is None else wanted
        cameras = [name for name in names if name in self._cameras]
        tasks = self._tasks if "task" in names else None
        needed = (
            *names,
            *(("episode_index", "timestamp") if cameras else ()),
            *([] if tasks is None else ["task_index"]),
        )
        stored = self._table.fields()
        columns = self._table.read(indices, tuple(name for name in dict.fromkeys(needed) if name in stored))
        for name in cameras:
            columns[name] = self._frames(name, _scalars("episode_index", columns), _scalars("timestamp", columns))
        if tasks is not None:
            columns["task"] = [tasks.get(number) for number in _scalars("task_index", columns).tolist()]
        return {name: columns[name] for name in names}

    def _frames(self, name: str, episodes: Indices, seconds: np.ndarray) -> Column:
        camera, listed = self._cameras[name], np.searchsorted(self._episodes[:-1], episodes)
        if (unknown := self._episodes[listed] != episodes).any():
            raise BadRecord(f"meta/episodes does not list its episode, {episodes[unknown][0]}. Download it again")
        seconds = camera.starts[listed] + seconds
        frames: list[Any] = [None] * len(episodes)

        def decode(job: tuple[int, Indices]) -> None:
            video, rows = VideoFile(camera.videos, job[0]), job[1]
            try:
                for row, pixels in zip(rows.tolist(), _frames_at(video, seconds[rows], self._fps), strict=True):
                    frames[row] = pixels
            except BadRecord as error:
                raise BadRecord(f"{camera.videos.path(video.number)}: {error}") from error

        jobs = [(int(camera.numbers[episode]), rows) for episode, rows in groups(listed)]
        run_all(decode, jobs, usable_cores() if camera.videos.local else _REMOTE_VIDEOS_AT_ONCE)
        return frames


def _scalars(name: str, columns: Columns) -> np.ndarray:
    """Some writers store each as a list of one."""
    check_present(name, values := list(columns[name]))
    return np.array(values).reshape(len(values))


def _frames_at(video: VideoFile, seconds: np.ndarray, fps: float) -> list[np.ndarray]:
    if video.files.sizes[video.number] < 0:
        raise BadRecord("the video does not exist. Download it")
    index, places, to_rgb = index_of(video), np.rint(seconds * fps), RgbConverter()
    if (outside := ~((places >= 0) & (places < index.frames))).any():
        raise BadRecord(f"the video has {index.frames:,} frames, and none at {seconds[outside][0]:.3f} s")
    numbers, found = places.astype(np.int64).tolist(), {}
    for number, frame in decoded_frames(video, index, numbers):
        if frame.time is not None and abs(frame.time * fps - number) > 0.5:
            raise BadRecord(f"its frame {number} is at {frame.time:.3f} s, so it does not have {fps:g} frames a second")
        found[number] = np.ascontiguousarray(to_rgb(frame))
    return [found[number] for number in numbers]


class _Metadata:
    def __init__(self, path: Path, options: Options) -> None:
        self._path, self._options = path, options
        file = named_files(path, ["meta/info.json"], options)
        self.location = file.location
        if file.size(0) < 0:
            raise FileNotFoundError(f"{self.location} is not a LeRobot dataset: it has no meta/info.json")
        self.info = _parsed(file, file.read(0))
        version = self.info.get("codebase_version") if isinstance(self.info, dict) else None
        if not (match := re.match(r"v?([23])\b", str(version))):
            raise LoaderError(
                f"{file.path(0)} has codebase_version {version!r}, and only versions 2 and 3 can be read. "
                "Convert it with LeRobot's scripts"
            )
        self._version = int(match[1])

    def tasks(self) -> dict[int, str]:
        if self._version == 2:
            return {row["task_index"]: row["task"] for row in self._lines("meta/tasks.jsonl")}
        # LeRobot keeps the text as the index of a pandas frame, which may have no name.
        rows = self._rows("meta/tasks.parquet", re.compile("task|task_index|__index_level_0__"))
        return {row["task_index"]: row["task"] if "task" in row else row["__index_level_0__"] for row in rows}

    def cameras(self) -> tuple[Indices, dict[str, _Camera]]:
        """The episodes' numbers in rising order, and the cameras that are stored as video."""
        names = [name for name, feature in self.info["features"].items() if feature["dtype"] == "video"]
        if not names:
            episodes = []
        elif self._version == 2:
            episodes = self._lines("meta/episodes.jsonl")
        else:
            episodes = self._rows("meta/episodes", re.compile("episode_index|videos/.*"))
        episodes.sort(key=lambda episode: episode["episode_index"])
        numbers = np.array([episode["episode_index"] for episode in episodes], np.int64)
        return numbers, {name: self._camera(name, episodes) for name in names}

    def _camera(self, name: str, episodes: Sequence[dict[str, Any]]) -> _Camera:
        numbers: dict[str, int] = {}
        places = [self._place(name, episode, alone=len(episodes) == 1) for episode in episodes]
        videos = np.array([numbers.setdefault(file, len(numbers)) for file, _ in places], np.int64)
        starts = np.array([start for _, start in places], np.float64)
        return _Camera(named_files(self._path, list(numbers), self._options), videos, starts)

    def _place(self, camera: str, episode: dict[str, Any], *, alone: bool) -> tuple[str, float]:
        """The episode's video, and the second at which it starts there."""
        if self._version == 2:
            chunk, file, start = episode["episode_index"] // self.info["chunks_size"], 0, 0
        else:
            keys = [f"videos/{camera}/{part}" for part in ("chunk_index", "file_index", "from_timestamp")]
            # Samples that were cut down to one episode may leave these out.
            chunk, file, start = (episode.get(key, 0) if alone else episode[key] for key in keys)
        parts = {"chunk_index": chunk, "episode_chunk": chunk, "file_index": file, "episode_file": file}
        return self.info["video_path"].format(video_key=camera, episode_index=episode["episode_index"], **parts), start

    def _lines(self, name: str) -> list[Any]:
        file = find_files(posixpath.join(self._path, name), self._options)
        return [_parsed(file, line) for line in file.read(0).splitlines() if line.strip()]

    def _rows(self, name: str, columns: re.Pattern[str]) -> list[Any]:
        files = find_files(posixpath.join(self._path, name), self._options, keep=lambda it: it.endswith(".parquet"))
        rows = []
        for number in range(len(files)):
            with naming_the_file(files, number, "Parquet"):
                file = parquet.ParquetFile(files.open(number), pre_buffer=False)
                rows += file.read(
                    list(filter(columns.fullmatch, file.schema_arrow.names)), use_threads=False
                ).to_pylist()
        return rows


def _parsed(file: FileSet, text: bytes) -> Any:
    try:
        return parse_json(text)
    except ValueError as error:
        raise LoaderError(f"{file.path(0)}: {not_a(text, f'valid JSON ({error})')}") from error
