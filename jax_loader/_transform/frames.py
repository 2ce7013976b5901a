"""Windows of images, which go through a transform one frame at a time."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jax_loader._base.columns import Columns, empty_aligned, is_files
from jax_loader._base.conversion import check_present, ragged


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


class FrameWindows:
    """Gathers a batch from the runs of each frame. `lengths` has the frames of each field that is made from windows."""

    def __init__(self, count: int, lengths: Mapping[str, int]) -> None:
        self._count, self._lengths = count, lengths
        self._frames: dict[str, list[list[Any]]] = {}  # By field, frame and run.
        self._filled: dict[str, np.ndarray] = {}

    def empty(self, at: int, name: str, rows: slice, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        """Where the host renders these rows of one frame: in their final place, which spares a copy."""
        if at >= (length := self._lengths.get(name, 0)):
            return empty_aligned(shape, dtype)
        if name not in self._filled:
            self._filled[name] = empty_aligned((self._count, length, *shape[1:]), dtype)
        return self._filled[name][rows, at]

    def add(self, at: int, runs: list[tuple[slice, Columns]]) -> None:
        for name in runs[0][1]:
            if at < (self._lengths.get(name) or 1):
                self._frames.setdefault(name, []).append([arrays[name] for _, arrays in runs])

    def arrays(self) -> Columns:
        return {name: self._filled[name] if name in self._filled else self._joined(name) for name in self._frames}

    def _joined(self, name: str) -> Any:
        xp: Any = jax.numpy if isinstance(self._frames[name][0][0], jax.Array) else np
        frames = [xp.concatenate(runs) if runs[1:] else runs[0] for runs in self._frames[name]]
        if not self._lengths.get(name):
            return frames[0]
        shape = self._count, len(frames), *frames[0].shape[1:]
        return xp.stack(frames, 1, empty_aligned(shape, frames[0].dtype) if xp is np else None)
