"""Recognises a time coordinate, and finds the gaps in it."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_loader._base.columns import Indices

_STEP_TOLERANCE = 1.4  # Months differ by a factor of 31/28, and ten-day periods by 11/8.
_DAY = np.timedelta64(1, "D")


def is_time(name: str, attrs: Mapping[str, Any]) -> bool:
    """Whether a coordinate that is stored as numbers stands for time, by the CF conventions."""
    said = {key: str(attrs.get(key, "")) for key in ("units", "dtype", "axis", "standard_name")}
    named = "time" in (name.lower(), said["standard_name"])
    return named or said["axis"] == "T" or " since " in said["units"] or said["dtype"].startswith("timedelta")


def are_dates(labels: np.ndarray) -> bool:
    """NumPy's, or objects such as cftime's and pandas' own."""
    return labels.dtype.kind == "M" or (labels.dtype.hasobject and labels.size > 0 and hasattr(labels.flat[0], "day"))


def shown_label(label: Any) -> str:
    """The same whichever unit a date is held in."""
    return str(np.datetime_as_string(label, "auto") if isinstance(label, np.datetime64) else label)


def stretch_starts(times: np.ndarray) -> Indices:
    """The first row of each stretch in which time moves on by its usual step, forwards or backwards."""
    steps = _steps(times)
    forwards = steps if (steps > 0).sum() >= (steps < 0).sum() else -steps
    if not (moving := forwards[forwards > 0]).size:
        return np.arange(max(len(times), 1))
    # Gaps may outnumber steps, so the median would not do, and one stray row would spoil the minimum.
    usual = np.quantile(moving, 0.25, method="lower")
    regular = (forwards <= usual * _STEP_TOLERANCE) & (forwards >= usual / _STEP_TOLERANCE)
    return np.concatenate([[0], np.flatnonzero(~regular) + 1])


def _steps(times: np.ndarray) -> np.ndarray:
    """From each row to the next, in any one unit. It is NaN beside a missing time."""
    if times.dtype.hasobject:
        return np.array([_seconds(*pair) for pair in itertools.pairwise(times)], float)
    if times.dtype.kind not in "mM":
        return np.diff(times.astype(np.int64) if times.dtype.kind in "biu" else times).astype(float)
    if times.dtype.kind == "M" and _skips_weekends(days := times.astype("M8[D]")):
        return np.busday_count(days[:-1], days[1:]).astype(float)
    steps = np.diff(times)
    return np.where(np.isnat(steps), np.nan, steps.astype(np.int64))


def _skips_weekends(days: np.ndarray) -> bool:
    """Whether there is one row for each business day. It takes two weekends to tell that from a gap."""
    steps = np.diff(days)
    daily = (steps >= _DAY).all() and (steps == _DAY).sum() > len(steps) / 2
    return bool(daily and (steps == 3 * _DAY).sum() > 1 and np.is_busday(days).all())


def _seconds(first: Any, second: Any) -> float:
    """Periods of pandas have no difference in seconds, but their starts do."""
    first, second = (getattr(it, "start_time", it) for it in (first, second))
    return (second - first).total_seconds() if hasattr(first, "day") and hasattr(second, "day") else np.nan
