"""Windows of images, which go through a transform one frame at a time.

Draws are keyed by position, so a run for each frame gives all frames of a row the same crop and flip.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jax_loader._base.columns import Columns, empty_aligned, is_files
from jax_loader._base.conversion import check_present, ragged
from jax_loader._base.meter import Meter
from jax_loader._transform.executor import Runs
from jax_loader._transform.graph import Feed, Graph


@dataclass
class Frame:
    """The inputs for one frame of every window. Without windows, there is just one."""

    columns: Sequence[Columns]
    number: int
    windows: "_Windows"
    truncated: int = 0  # Rows that the transform cut short.

    def needs(self, name: str) -> bool:
        """Whether this field has so many frames."""
        return self.number < (self.windows.lengths.get(name) or 1)

    def empty(self, name: str, rows: slice, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        """Where the host renders these rows: in their final place, which spares a copy."""
        windows = self.windows
        if not (length := windows.lengths.get(name)):
            return empty_aligned(shape, dtype)
        if name not in windows.filled:
            windows.filled[name] = empty_aligned((windows.count, length, *shape[1:]), dtype)
        return windows.filled[name][rows, self.number]


def by_frame(
    fields_of: Callable[[Frame], Runs], graph: Graph, columns: Sequence[Columns], count: int, meter: Meter
) -> Runs:
    """Calls `fields_of` for each frame, and gives each field that is made from windows an axis after the rows."""
    pictures = set[Feed]().union(*graph.pictures.values())
    lengths = {feed: length for feed in pictures if (length := frames_in(feed.field, feed.column(columns)))}
    sizes = {name: max(lengths.get(feed, 0) for feed in feeds) for name, feeds in graph.pictures.items() if lengths}
    windows, own = _Windows(count, sizes), columns
    for number in range(max(lengths.values(), default=1)):
        own = [dict(it) for it in own]
        for (source, field, *_), length in lengths.items():
            if number < length:  # A shorter window stays on its last frame.
                own[source][field] = [window[number] for window in columns[source][field]]
        runs = fields_of(frame := Frame(own, number, windows))
        windows.add(frame, runs)
    if frame.truncated:
        meter.count_truncated("transform", frame.truncated)
    return [(slice(0, count), windows.arrays())] if lengths else runs


def frames_in(name: str, column: Any) -> int:
    """The length of each row's window of images, or 0 if a row holds just one image."""
    first = column[0]
    first = first[0] if (listed := isinstance(first, list) and len(first) > 0) else first
    if not (is_files(column[0]) or getattr(first, "ndim", 0) == 4 - listed):
        return 0
    check_present(name, windows := list(column))
    if len(lengths := sorted(set(map(len, windows)))) > 1:
        raise ragged(name, (lengths[0],), (lengths[-1],))
    return lengths[0]


class _Windows:
    """Gathers a batch from the runs of each frame. `lengths` has the frames of each field that is made from windows."""

    def __init__(self, count: int, lengths: Mapping[str, int]) -> None:
        self.count, self.lengths = count, lengths
        self.filled: dict[str, np.ndarray] = {}
        self._frames: dict[str, list[list[Any]]] = {}  # By field, frame and run.

    def add(self, frame: Frame, runs: Runs) -> None:
        for name in filter(frame.needs, runs[0][1]):
            self._frames.setdefault(name, []).append([arrays[name] for _, arrays in runs])

    def arrays(self) -> Columns:
        return {name: self.filled[name] if name in self.filled else self._joined(name) for name in self._frames}

    def _joined(self, name: str) -> Any:
        xp: Any = jax.numpy if isinstance(self._frames[name][0][0], jax.Array) else np
        frames = [xp.concatenate(runs) if runs[1:] else runs[0] for runs in self._frames[name]]
        if not self.lengths.get(name):
            return frames[0]
        shape = self.count, len(frames), *frames[0].shape[1:]
        return xp.stack(frames, 1, empty_aligned(shape, frames[0].dtype) if xp is np else None)
