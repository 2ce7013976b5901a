"""A speech manifest's `offset` and `duration`, which make each record a part of its sound file."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_loader._base.columns import Column, Indices, is_present
from jax_loader._base.errors import BadRecord, suspecting
from jax_loader._base.processes import usable_cores
from jax_loader._base.threads import run_all
from jax_loader._formats.folders import AUDIO, VIDEOS
from jax_loader._formats.manifest.linked_column import LinkedColumn, Table
from jax_loader._sounds.duration import seconds_in
from jax_loader._sounds.segments import Segment, read_segment

_REMOTE_AT_ONCE, _SAMPLED = 16, 16
_ROUNDING = 0.1  # Seconds by which a duration may fall short of a whole file's.


class Segments:
    """Reads the parts of the files in one column."""

    def __init__(self, table: Table, column: LinkedColumn, names: tuple[str, ...]) -> None:
        self._table, self._column, self._names = table, column, names

    @classmethod
    def of(cls, table: Table, column: LinkedColumn, wanted: bool | None) -> "Segments | None":
        """`wanted` is the user's word. Without it, sound files are cut if the table has either column."""
        names = tuple(name for name in ("offset", "duration") if table.kinds.get(name) == "number")
        if wanted and not names:
            raise ValueError("segments=True needs a column of numbers named offset or duration")
        if not names or wanted is False:
            return None
        sampled = column.files.names.take(_spread(len(column.files)))
        suffixes = {name.rpartition(".")[2].lower() for name in sampled}
        if wanted is None and not suffixes & set(AUDIO.suffixes.split()):
            if "offset" in names and suffixes & set(VIDEOS.suffixes.split()):
                raise ValueError(
                    "The manifest has an offset into video files, and only sound can be cut. Pass segments=True for "
                    "the sound of each part, or segments=False for whole files"
                )
            return None
        return cls(table, column, names)

    def read(self, indices: Indices) -> Column:
        column, stated = self._column, self._table.read(indices, self._names)
        firsts, stops = column.bounds[indices].tolist(), column.bounds[indices + 1].tolist()

        def value(row: int) -> Any:
            with suspecting(row):
                offset, duration = (_seconds(name, stated.get(name), row) for name in ("offset", "duration"))
                parts = [self._part(number, offset, duration) for number in range(firsts[row], stops[row])]
            return parts if column.has_lists else next(iter(parts), None)

        return run_all(value, range(len(indices)), usable_cores() if column.files.local else _REMOTE_AT_ONCE)

    def cuts_any(self) -> bool:
        """Where there are only durations, a few records tell."""
        if "offset" in self._names:
            return True
        for index in _spread(len(self._column.bounds) - 1)[:, None]:
            with contextlib.suppress(BadRecord):
                if self.read(index) != self._column.read(index):
                    return True
        return False

    def _part(self, number: int, offset: float | None, duration: float | None) -> bytes:
        """A duration alone usually just describes the file, and may be rounded or in another unit."""
        files = self._column.files
        if offset is None or not (offset or duration):
            whole = bytes(files.read_files(np.array([number]))[0])
            if not duration or not _lasts_longer(whole, duration):
                return whole
        return read_segment(files, number, Segment(offset or 0.0, duration or None))


def _lasts_longer(data: bytes, duration: float) -> bool:
    with contextlib.suppress(BadRecord):  # Whoever decodes it will say so.
        return seconds_in(data) >= duration + (1 if duration.is_integer() else _ROUNDING)
    return False


def _seconds(name: str, column: Sequence[Any] | None, row: int) -> float | None:
    if column is None or not is_present(value := column[row]):
        return None
    if np.ndim(value) or value < 0 or math.isinf(value):
        raise BadRecord(f"its {name} is {value}, which is not a number of seconds. Correct it, or pass segments=False")
    return None if math.isnan(value) else float(value)


def _spread(count: int) -> Indices:
    return np.unique(np.linspace(0, count - 1, min(count, _SAMPLED), dtype=np.int64))
