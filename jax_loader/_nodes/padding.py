"""What `pad` and `pack` share: the value of padding, and counts of tokens for `stats`."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jax_loader._base.columns import is_loss_mask
from jax_loader._base.errors import FieldError
from jax_loader._base.meter import LOSS_TOKENS, LOST_TARGETS, MASKED_TOKENS, SLOTS, TOKENS, Meter
from jax_loader._base.nesting import setting_for, under_any
from jax_loader._base.reporting import warn_once
from jax_loader._plan.rows import Origins


def padding_for(values: Mapping[str, Any], name: str, dtype: np.dtype[Any]) -> tuple[Any, np.dtype[Any]]:
    """A field's padding, and a dtype that holds it too."""
    value = setting_for(values, name, 0)
    if name.rpartition("/")[2] == "labels" and not value and not under_any([name], values):
        warn_once(
            ("padded labels", name),
            f"The field {name!r} is padded with 0, which a loss over `labels != -100` trains on. "
            f"Pass value={{{name!r}: -100}}, or {{{name!r}: 0}} if that is meant",
        )
    if dtype.kind not in "iu" or value == 0:
        return value, dtype
    if not float(value).is_integer():
        raise FieldError(f"The value {value!r} does not fit the integers of {name!r}. Give a dict of values by field")
    return value, dtype if np.iinfo(dtype).min <= value <= np.iinfo(dtype).max else np.result_type(dtype, np.int32)


def note_truncation(
    meter: Meter, name: str, whole: np.ndarray, kept: np.ndarray, origin: Callable[[], Origins]
) -> None:
    """Reports a record that has lost every token of its loss mask."""
    if is_loss_mask(name) and whole.any() and not kept.any():
        meter.add(LOST_TARGETS, 1, 0)
        warn_once(
            LOST_TARGETS,
            f"Truncation left {origin()} no token to learn from. Others are only counted, in stats().lost_targets. "
            "Use longer rows, or leave such records out",
        )


def count_tokens(meter: Meter, name: str, rows: np.ndarray, tokens: int, *, leads: bool) -> None:
    """For a field of `rows` with this many real tokens. Of the fields that are laid out alike, one `leads`."""
    if leads:
        meter.add(SLOTS, rows.shape[0] * rows.shape[1], 0)
        meter.add(TOKENS, tokens, 0)
    if is_loss_mask(name):
        meter.add(MASKED_TOKENS, tokens, 0)
        meter.add(LOSS_TOKENS, int(np.count_nonzero(rows)), 0)
