"""The `meta` folder: a dataset's splits and tasks, and where each episode lies in its videos."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._base.errors import LoaderError, not_a
from jax_loader._formats.arrow.schema import parquet
from jax_loader._formats.arrow.table import naming_the_file
from jax_loader._formats.lerobot.cameras import Camera, DepthScale
from jax_loader._storage.confinement import DatasetFolder
from jax_loader._storage.files import FileSet
from jax_loader._storage.json_values import parse_json

INFO = "meta/info.json"
# Python's own `format` would also look up attributes, and pad to any width.
_PLACEHOLDER = re.compile(r"\{(\w+)(?::(\d{0,2}d))?\}")


class Metadata:
    def __init__(self, folder: DatasetFolder) -> None:
        self.folder, self.location = folder, folder.location
        file = folder.files([INFO], self.location)
        if file.size(0) < 0:
            raise FileNotFoundError(f"{self.location} is not a LeRobot dataset: it has no {INFO}")
        self._info, self._info_path = _parsed(file, file.read(0)), file.path(0)
        version = self._info.get("codebase_version") if isinstance(self._info, dict) else None
        if not (match := re.match(r"v?([23])\b", str(version))):
            raise LoaderError(
                f"{self._info_path} has codebase_version {version!r}, and only versions 2 and 3 can be read. "
                "Convert it with LeRobot's scripts"
            )
        if (storage := self._info.get("storage_format") or "lerobot") != "lerobot":
            raise LoaderError(f"{self.location} is stored as {storage!r}. Convert it to LeRobot's Parquet and MP4")
        self._version = int(match[1])
        with self._checking():
            self.frames = int(self._info.get("total_frames") or 0)

    @contextlib.contextmanager
    def _checking(self) -> Iterator[None]:
        try:
            yield
        except (KeyError, TypeError, ValueError, AttributeError, IndexError, ZeroDivisionError) as error:
            raise LoaderError(
                f"The metadata in {self.location}/meta is incomplete or damaged ({type(error).__name__}: {error}). "
                "Download it again"
            ) from error

    def splits(self) -> dict[str, str]:
        """Each split's episodes, written as `"0:50"`."""
        with self._checking():
            return {name: str(episodes) for name, episodes in (self._info.get("splits") or {}).items()}

    def episodes_of(self, split: str) -> tuple[int, int]:
        """The split's first episode, and the one after its last."""
        with self._checking():
            start, stop = map(int, self.splits()[split].split(":"))
            return start, stop

    def tasks(self) -> dict[int, str]:
        with self._checking():
            if self._version == 2:
                return {row["task_index"]: row["task"] for row in self._lines("meta/tasks.jsonl")}
            # LeRobot keeps the text as the index of a pandas frame, which may have no name.
            rows = self._rows("meta/tasks.parquet", re.compile("task|task_index|__index_level_0__"))
            return {row["task_index"]: row["task"] if "task" in row else row["__index_level_0__"] for row in rows}

    def cameras(self) -> tuple[Indices, dict[str, Camera]]:
        """The episodes' numbers in rising order, and the cameras that are stored as video."""
        with self._checking():
            names = [name for name, feature in self._info["features"].items() if feature["dtype"] == "video"]
            if not names:
                episodes = []
            elif self._version == 2:
                episodes = self._lines("meta/episodes.jsonl")
            else:
                episodes = self._rows("meta/episodes", re.compile("episode_index|videos/.*"))
            episodes.sort(key=lambda episode: episode["episode_index"])
            numbers = np.array([episode["episode_index"] for episode in episodes], np.int64)
            return numbers, {name: self._camera(name, episodes) for name in names}

    def _camera(self, name: str, episodes: Sequence[dict[str, Any]]) -> Camera:
        numbers: dict[str, int] = {}
        places = [self._place(name, episode, alone=len(episodes) == 1) for episode in episodes]
        videos = np.array([numbers.setdefault(file, len(numbers)) for file, _ in places], np.int64)
        starts = np.array([start for _, start in places], np.float64)
        depth = DepthScale.of(self._info["features"][name])
        files = self.folder.files(list(numbers), self._info_path)
        return Camera(files, videos, starts, float(self._info["fps"]), depth.millimetres() if depth else None)

    def _place(self, camera: str, episode: dict[str, Any], *, alone: bool) -> tuple[str, float]:
        """The episode's video, and the second at which it starts there."""
        if self._version == 2:
            chunk, file, start = episode["episode_index"] // self._info["chunks_size"], 0, 0
        else:
            keys = [f"videos/{camera}/{part}" for part in ("chunk_index", "file_index", "from_timestamp")]
            # Samples that were cut down to one episode may leave these out.
            chunk, file, start = (episode.get(key, 0) if alone else episode[key] for key in keys)
        parts = {"chunk_index": chunk, "episode_chunk": chunk, "file_index": file, "episode_file": file}
        parts |= {"video_key": camera, "episode_index": episode["episode_index"]}
        return _filled(self._info["video_path"], parts), start

    def _lines(self, name: str) -> list[Any]:
        file = self.folder.find(name, self.location)
        return [_parsed(file, line) for line in file.read(0).splitlines() if line.strip()]

    def _rows(self, name: str, columns: re.Pattern[str]) -> list[Any]:
        files = self.folder.find(name, self.location, keep=lambda it: it.endswith(".parquet"))
        rows = []
        for number in range(len(files)):
            with naming_the_file(files, number, "Parquet"):
                file = parquet.ParquetFile(files.open(number), pre_buffer=False)
                wanted = list(filter(columns.fullmatch, file.schema_arrow.names))
                rows += file.read(wanted, use_threads=False).to_pylist()
        return rows


def _filled(template: str, parts: Mapping[str, Any]) -> str:
    return _PLACEHOLDER.sub(lambda found: format(parts[found[1]], found[2] or ""), template)


def _parsed(file: FileSet, text: bytes) -> Any:
    try:
        return parse_json(text)
    except ValueError as error:
        raise LoaderError(f"{file.path(0)}: {not_a(text, f'valid JSON ({error})')}") from error
