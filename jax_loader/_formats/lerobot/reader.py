"""A LeRobot dataset as a source of frames."""

import functools
import posixpath
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jax_loader._base.columns import Columns, Indices, Kind, Wanted
from jax_loader._base.conversion import check_present
from jax_loader._base.errors import BadRecord, LoaderError, escaping_errors
from jax_loader._formats.arrow.parquet import ParquetReader, is_parquet
from jax_loader._formats.arrow.table import TableSettings
from jax_loader._formats.lerobot.metadata import INFO, Metadata
from jax_loader._formats.splits import cut, require_choice
from jax_loader._nodes.leaves.reader import Reader, ReaderTraits
from jax_loader._source import Source, source_of
from jax_loader._state.cursor import Identity, digest
from jax_loader._storage.confinement import DatasetFolder
from jax_loader._storage.files import FileSet
from jax_loader._storage.index import Found, shard_index
from jax_loader._storage.listing import Options, Path

_NUMBERING = ("index", "episode_index", "task_index")  # These change when episodes are added or removed.
_FRAMES_COMPARED = 32


@escaping_errors()
def read_lerobot(
    path: Path,
    *,
    split: str | None = None,
    task: bool = False,
    partial: bool = False,
    depth_as_rgb: bool = False,
    by_timestamp: bool = True,
    python_values: bool = True,
    trust_paths: bool = False,
    storage_options: Options = None,
) -> Source:
    """Reads a LeRobot dataset of version 2 or 3, with a record for each frame and a field for each feature.

    A camera that is stored as video gives uint8 arrays of shape `(height, width, 3)`, or for depth float32 millimetres
    of shape `(height, width, 1)`. It is decoded only if it is in use. One that is stored as images gives encoded bytes.
    `window` and `split` keep to whole episodes. Needs the `arrow` and `video` extras.

    Args:
        path: The folder that holds `meta/info.json`, local or an fsspec URL.
        split: One of the splits in that file, or `"all"`. It is needed only if there are several.
        task: Adds the field `task`, the text that `task_index` stands for.
        partial: Reads the episodes and cameras that have been downloaded, and leaves out the others.
        depth_as_rgb: Decodes depth videos as if they were in color, which loses most of their precision.
        by_timestamp: Takes the frame whose time is nearest to a row's `timestamp`. If false, frames are counted at the
            dataset's `fps`.
        python_values: As in `read_parquet`.
        trust_paths: Follows paths and symbolic links that lead outside the folder.
        storage_options: Passed to the fsspec file system.
    """
    metadata = Metadata(DatasetFolder(path, storage_options, trust_paths))
    splits = metadata.splits()
    if split != "all" and (split is not None or len(set(splits.values())) > 1):
        require_choice("split", split, [*splits, "all"], metadata.location)
    table = _table(metadata, partial, python_values)
    reader = LeRobotReader(metadata, table, task, partial=partial, depth_as_rgb=depth_as_rgb, by_timestamp=by_timestamp)
    if split is None or split == "all":
        return source_of(reader)
    if not (rows := reader.rows_of(*metadata.episodes_of(split))):
        raise ValueError(f"The split {split!r} of {metadata.location} holds no records")
    return cut(source_of(reader), rows)


def _table(metadata: Metadata, partial: bool, python_values: bool) -> ParquetReader:
    folder = metadata.folder
    paths: Any = posixpath.join(folder.path, "data")
    if partial and not (files := folder.find("data", metadata.location, keep=is_parquet)).sizes.all():
        paths = list(map(files.path, np.flatnonzero(files.sizes).tolist()))
    table = ParquetReader(paths, folder.options, TableSettings(python_values, dataset=folder))
    if len(table) < metadata.frames and not partial:
        raise LoaderError(
            f"{metadata.location} has {len(table):,} frames, but its {INFO} counts {metadata.frames:,}. "
            "Finish the download, or pass partial=True to read the episodes that are there"
        )
    return table


class LeRobotReader(Reader):
    kind = "read_lerobot"

    def __init__(
        self,
        metadata: Metadata,
        table: ParquetReader,
        task: bool,
        *,
        partial: bool,
        depth_as_rgb: bool,
        by_timestamp: bool,
    ) -> None:
        self.location, self._table, self._by_timestamp = metadata.location, table, by_timestamp
        self._tasks = metadata.tasks() if task else None
        self._episodes, cameras = metadata.cameras()
        self._absent = [] if partial else [name for name, camera in cameras.items() if camera.is_absent]
        self._cameras = {
            name: camera._replace(millimetres=None) if depth_as_rgb else camera
            for name, camera in cameras.items()
            if not camera.is_absent
        }
        stored = table.fields()
        content = tuple(name for name, kind in stored.items() if name not in _NUMBERING and kind != "bytes")
        self._traits = ReaderTraits(episodes="episode_index" in stored, content=content or None)

    def __len__(self) -> int:
        return len(self._table)

    def identity(self) -> Identity:
        parts = [self._table.identity(), *(camera.videos.identity(0) for camera in self._cameras.values())]
        return Identity(len(self), digest(*(part.names for part in parts)), digest(*(part.sizes for part in parts)))

    def _depends_on(self) -> tuple[Any, ...]:
        videos = [camera.videos for camera in self._cameras.values()]
        places = {name: tuple(camera[1:]) for name, camera in self._cameras.items()}
        return *self._table._depends_on(), *videos, places, self._episodes, self._tasks, self._by_timestamp

    def _classes_by_field(self) -> Mapping[str, Sequence[str]]:
        return self._table._classes_by_field()

    @property
    def _changed_default(self) -> str | None:  # type: ignore[override]
        has_depth = any(camera.millimetres is not None for camera in self._cameras.values())
        advice = {
            "Pass depth_as_rgb=True to read_lerobot": has_depth,
            "Pass by_timestamp=False to read_lerobot": self._by_timestamp
            and not all(map(self._is_steady, self._cameras)),
            str(self._table._changed_default): self._table._changed_default,
        }
        return ". ".join(text for text, applies in advice.items() if applies) or None

    def _is_steady(self, name: str) -> bool:
        """Whether counting frames finds the same ones as their timestamps do, in a sample of the rows."""
        for index in np.unique(np.linspace(0, len(self) - 1, _FRAMES_COMPARED).astype(np.int64))[:, None]:
            try:
                place = self._places(self._table.read(index, ("episode_index", "timestamp")))
                timed, counted = (self._cameras[name].frames(*place, by_timestamp=it)[0] for it in (True, False))
                if not np.array_equal(timed, counted):
                    return False
            except BadRecord:
                continue
        return True

    def _sequence_starts(self) -> Indices | None:
        return self._runs()[0] if self._traits.episodes else None

    def rows_of(self, first: int, end: int) -> range:
        """The rows of these episodes."""
        starts, episodes = self._runs()
        if not len(own := np.flatnonzero((episodes >= first) & (episodes < end))):
            return range(0)
        if own[-1] - own[0] >= len(own):
            raise LoaderError(f"The episodes of {self.location} are out of order. Use .filter on episode_index")
        return range(starts[own[0]], np.append(starts, len(self))[own[-1] + 1])

    def _runs(self) -> tuple[Indices, Indices]:
        """The first row of each run of one episode, and that episode."""
        table = self._table
        index = shard_index("lerobot episodes", 1, table.files, functools.partial(_scan_episodes, table))
        starts, episodes = (
            index["starts"] + table.bounds[:-1].repeat(np.diff(index.bounds("starts"))),
            index["episodes"],
        )
        new = np.diff(episodes, prepend=episodes[:1] - 1) != 0  # An episode may go on in the next file.
        return starts[new], episodes[new]

    def fields(self) -> Mapping[str, Kind]:
        text: dict[str, Kind] = {} if self._tasks is None else {"task": "text"}
        return {**self._table.fields(), **dict.fromkeys([*self._cameras, *self._absent], "number"), **text}

    def key(self, index: int) -> str | None:
        return self._table.key(index)

    def lengths(self, indices: Indices, field: str) -> Indices | None:
        return self._table.lengths(indices, field)

    def read(self, indices: Indices, wanted: Wanted) -> Columns:
        names = tuple(self.fields()) if wanted is None else wanted
        if absent := [name for name in names if name in self._absent]:
            raise LoaderError(
                f"{self.location} has none of the videos of the cameras {absent}. Download them, or leave them out "
                "with .select or with partial=True"
            )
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
            columns[name] = self._cameras[name].frames(*self._places(columns), by_timestamp=self._by_timestamp)
        if tasks is not None:
            columns["task"] = [tasks.get(number) for number in _scalars("task_index", columns).tolist()]
        return {name: columns[name] for name in names}

    def _places(self, columns: Columns) -> tuple[Indices, np.ndarray]:
        """Each row's place in the list of episodes, and its second there."""
        episodes = _scalars("episode_index", columns)
        listed = np.searchsorted(self._episodes[:-1], episodes)
        if (unknown := self._episodes[listed] != episodes).any():
            raise BadRecord(f"meta/episodes does not list its episode, {episodes[unknown][0]}. Download it again")
        return listed, _scalars("timestamp", columns)


def _scan_episodes(table: ParquetReader, _: FileSet, number: int) -> Found:
    episodes = np.zeros(0, np.int64)
    if len(rows := np.arange(*table.bounds[number : number + 2])):
        episodes = _scalars("episode_index", table.read(rows, ("episode_index",))).astype(np.int64)
    starts = np.flatnonzero(np.diff(episodes, prepend=episodes[:1] - 1))
    return {"starts": starts, "episodes": episodes[starts]}


def _scalars(name: str, columns: Columns) -> np.ndarray:
    """Some writers store each as a list of one."""
    if not isinstance(values := columns[name], np.ndarray):
        check_present(name, values)
    return np.asarray(values).reshape(len(values))
