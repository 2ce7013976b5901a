"""What `pad` and `pack` share: the value of padding, how a record is cut, and counts of tokens for `stats`."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_loader._base.columns import Record, flat_columns, is_loss_mask
from jax_loader._base.deferred import DeferredArray
from jax_loader._base.errors import FieldError
from jax_loader._base.meter import LOSS_TOKENS, LOST_TARGETS, MASKED_TOKENS, SLOTS, TOKENS, Meter
from jax_loader._base.nesting import by_field, setting_for, under_any
from jax_loader._nodes.pack.images import ImageFields, image_fields, parent_of, refuse_unknown_images
from jax_loader._nodes.pack.targets import IGNORED_LABEL as IGNORED_LABEL
from jax_loader._nodes.pack.targets import TargetFields
from jax_loader._plan.facts import Facts
from jax_loader._plan.node import Node
from jax_loader._plan.probe import first_record
from jax_loader._plan.user_code import is_sequence


class Padding:
    """The arguments `value` and `keep_ends`, for the records of `upstream`."""

    def __init__(self, upstream: Node, value: Any, keep_ends: bool) -> None:
        self._upstream, self.values = upstream, by_field(value)
        fields = upstream.facts().fields
        self._class_numbers = {name for name, own in fields.items() if own.classes is not None}
        self._has_placeholders = any(own.images and own.images.role == "tokens" for own in fields.values())
        self._checked: tuple[str, ...] = ()  # The fields of the last record that was found safe to truncate.
        self.ends = {name: own.ends for name, own in fields.items() if own.ends and keep_ends}

    @functools.cached_property
    def images(self) -> list[ImageFields]:
        return image_fields(self._upstream)

    def _own_value(self, name: str, dtype: np.dtype[Any]) -> int | None:
        """The padding of a field that would carry loss or show an image with any other, unless the user names it."""
        if name in self.values or name in self._class_numbers:
            return None
        if name.rpartition("/")[2] == "labels" and dtype.kind in "iu":
            return IGNORED_LABEL
        return 0 if is_loss_mask(name) or any(name in (own.patches, own.grid) for own in self.images) else None

    def of(self, name: str, dtype: np.dtype[Any]) -> tuple[Any, np.dtype[Any]]:
        """A field's padding, and a dtype that holds it too."""
        value = setting_for(self.values, name, 0) if (own := self._own_value(name, dtype)) is None else own
        if dtype.kind not in "iu" or value == 0:
            return value, dtype
        if not float(value).is_integer():
            raise FieldError(
                f"The value {value!r} does not fit the integers of {name!r}. Give a dict of values by field"
            )
        return value, dtype if np.iinfo(dtype).min <= value <= np.iinfo(dtype).max else np.result_type(dtype, np.int32)

    def with_targets(self, own: TargetFields, document: Mapping[str, Any], start: int, stop: int) -> dict[str, Any]:
        value, dtype = self.of(own.targets, document[own.tokens].dtype)
        return own.made(document, start, stop, np.full(1, value, dtype))

    def truncated(self, meter: Meter, record: Record, widths: Mapping[str, int], *, left: bool) -> Record:
        """The fields that are cut so that the record fits these widths. Raises `BadRecord`.

        A `bos` or `eos` at the end that is cut stays. An image goes whole, with its placeholders and all beyond them.
        """
        if (names := tuple(record)) != self._checked:
            refuse_unknown_images(self.images, record, self._has_placeholders)
            self._checked = names
        sizes = {name: width for name, width in widths.items() if len(record[name]) > width}
        for images in self.images:
            if (kept := images.kept(record, widths, left=left)) and images.tokens:
                beside = [it for it in record if parent_of(it) == parent_of(images.tokens) and is_sequence(record[it])]
                along = [name for name in beside if len(record[name]) == len(record[images.tokens])]
                sizes |= dict.fromkeys(along, kept[images.tokens]) | kept
        if not self.ends:
            return {name: _cut(meter, name, record[name], size, left, False) for name, size in sizes.items()}
        tokens = [(record[name], ids) for name, ids in self.ends.items() if name in record]
        ended = {len(own) for own, ids in tokens if np.ndim(own) == 1 and len(own) and own[left - 1] in ids}
        return {
            name: _cut(meter, name, record[name], it, left, len(record[name]) in ended) for name, it in sizes.items()
        }

    @functools.cached_property
    def _dtypes(self) -> Mapping[str, np.dtype[Any]]:
        """Of the sequences in one record."""
        record = {name: column[0] for name, column in flat_columns(first_record(self._upstream)).items()}
        return {name: _dtype_of(own) for name, own in record.items() if is_sequence(own)}

    def facts(self, facts: Facts, names: tuple[str, ...] | None = None) -> Facts:
        """For rows in which the sequences under `names`, or all of them, are padded."""

        def padding() -> Mapping[str, Any]:
            padded = under_any(self._dtypes, names) if names else self._dtypes
            return {**facts.padding(), **{name: self.of(name, self._dtypes[name])[0] for name in padded}}

        return facts.with_every_field(dtype=None).but(padding=padding)

    def changed_default(self, action: str, names: tuple[str, ...] | None, *, truncates: bool) -> str | None:
        padded = under_any(self._dtypes, names) if names else self._dtypes
        earlier = {name: setting_for(self.values, name, 0) for name in padded}
        earlier = {
            name: it for name, it in earlier.items() if self._own_value(name, self._dtypes[name]) not in (None, it)
        }
        what = "labels" if not all(map(is_loss_mask, earlier)) else "loss mask"
        advice = [f"Name the padding of the {what}, as in {action}(value={earlier})"] * bool(earlier)
        advice += [f"Pass keep_ends=False to {action}, which then cuts off bos and eos"] * bool(truncates and self.ends)
        return ". ".join(advice) or None


def _dtype_of(sequence: Any) -> np.dtype[Any]:
    if type(sequence) is DeferredArray:
        return sequence.dtype
    return np.asarray(sequence).dtype if len(sequence) else np.dtype(np.int32)


def _cut(meter: Meter, name: str, whole: Any, width: int, left: bool, keep_end: bool) -> Any:
    """`width` elements of a longer record. With `keep_end`, the one at the end that is cut stays."""
    kept = whole[len(whole) - width :] if left else whole[:width]
    if keep_end:
        kept = np.concatenate([whole[:1], kept[1:]] if left else [kept[:-1], whole[-1:]])
    if is_loss_mask(name) and np.any(whole) and not np.any(kept):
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
