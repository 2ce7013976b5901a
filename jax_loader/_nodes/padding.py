"""What `pad` and `pack` share: the value of padding, how a record is cut, and counts of tokens for `stats`."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_loader._base.columns import Columns, flat_columns, is_loss_mask
from jax_loader._base.errors import FieldError
from jax_loader._base.meter import LOSS_TOKENS, LOST_TARGETS, MASKED_TOKENS, SLOTS, TOKENS, Meter
from jax_loader._base.nesting import by_field, setting_for, under_any
from jax_loader._plan.facts import Facts
from jax_loader._plan.node import Node
from jax_loader._plan.probe import first_record
from jax_loader._plan.user_code import is_sequence

IGNORED_LABEL = -100  # Hugging Face's and PyTorch's losses skip it.


class Padding:
    """The arguments `value` and `keep_ends`, for the records of `upstream`."""

    def __init__(self, upstream: Node, value: Any, keep_ends: bool) -> None:
        self._upstream, self.values = upstream, by_field(value)
        fields = upstream.facts().fields
        self._class_numbers = {name for name, own in fields.items() if own.classes is not None}
        self.ends = {name: own.ends for name, own in fields.items() if own.ends and keep_ends}

    def _ignores(self, name: str, dtype: np.dtype[Any]) -> bool:
        """Whether the field holds the labels of tokens, and the user has not chosen their padding."""
        unnamed = name not in self.values and name not in self._class_numbers
        return name.rpartition("/")[2] == "labels" and dtype.kind in "iu" and unnamed

    def of(self, name: str, dtype: np.dtype[Any]) -> tuple[Any, np.dtype[Any]]:
        """A field's padding, and a dtype that holds it too."""
        value = IGNORED_LABEL if self._ignores(name, dtype) else setting_for(self.values, name, 0)
        if dtype.kind not in "iu" or value == 0:
            return value, dtype
        if not float(value).is_integer():
            raise FieldError(
                f"The value {value!r} does not fit the integers of {name!r}. Give a dict of values by field"
            )
        return value, dtype if np.iinfo(dtype).min <= value <= np.iinfo(dtype).max else np.result_type(dtype, np.int32)

    def keeps_end(self, columns: Columns, row: int, *, left: bool) -> set[int]:
        """The lengths of this record's token fields that have a `bos` or `eos` at the end that would be cut."""
        tokens = [(columns[name][row], ids) for name, ids in self.ends.items() if name in columns]
        return {len(own) for own, ids in tokens if np.ndim(own) == 1 and len(own) and own[left - 1] in ids}

    @functools.cached_property
    def _dtypes(self) -> Mapping[str, np.dtype[Any]]:
        """Of the sequences in one record."""
        record = {name: column[0] for name, column in flat_columns(first_record(self._upstream)).items()}
        return {
            name: np.asarray(own).dtype if len(own) else np.dtype(np.int32)
            for name, own in record.items()
            if is_sequence(own)
        }

    def facts(self, facts: Facts, names: tuple[str, ...] | None = None) -> Facts:
        """For rows in which the sequences under `names`, or all of them, are padded."""

        def padding() -> Mapping[str, Any]:
            padded = under_any(self._dtypes, names) if names else self._dtypes
            return {**facts.padding(), **{name: self.of(name, self._dtypes[name])[0] for name in padded}}

        return facts.with_every_field(dtype=None).but(padding=padding)

    def changed_default(self, action: str, names: tuple[str, ...] | None, *, truncates: bool) -> str | None:
        padded = under_any(self._dtypes, names) if names else self._dtypes
        earlier = {
            name: setting_for(self.values, name, 0) for name in padded if self._ignores(name, self._dtypes[name])
        }
        earlier = {name: value for name, value in earlier.items() if value != IGNORED_LABEL}
        advice = [f"Name the padding of the labels, as in {action}(value={earlier})"] * bool(earlier)
        advice += [f"Pass keep_ends=False to {action}, which then cuts off bos and eos"] * bool(truncates and self.ends)
        return ". ".join(advice) or None


def truncated(meter: Meter, name: str, whole: np.ndarray, width: int, *, left: bool, keep_end: bool) -> np.ndarray:
    """`width` elements of a longer record. With `keep_end`, the one at the end that is cut stays."""
    kept = whole[-width:] if left else whole[:width]
    if keep_end:
        kept = np.concatenate([whole[:1], kept[1:]] if left else [kept[:-1], whole[-1:]])
    if is_loss_mask(name) and whole.any() and not kept.any():
        meter.add(LOST_TARGETS, 1, 0)
    return kept


def count_tokens(meter: Meter, name: str, rows: np.ndarray, tokens: int, *, leads: bool) -> None:
    """For a field of `rows` with this many real tokens. Of the fields that are laid out alike, one `leads`."""
    if leads:
        meter.add(SLOTS, rows.shape[0] * rows.shape[1], 0)
        meter.add(TOKENS, tokens, 0)
    if is_loss_mask(name):
        meter.add(MASKED_TOKENS, tokens, 0)
        meter.add(LOSS_TOKENS, int(np.count_nonzero(rows)), 0)
