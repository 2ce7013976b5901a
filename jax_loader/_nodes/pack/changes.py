"""Restores a packer whose settings or sources have changed. What is left of its window becomes a window of its own."""

import struct

import numpy as np

from jax_loader._base.errors import StateMismatchError
from jax_loader._nodes.pack.lengths import indexed_tokens
from jax_loader._nodes.pack.windows import Windows
from jax_loader._plan.resuming import Change, PlaceLost, Resumed, Resuming
from jax_loader._state.cursor import Cursor, digest
from jax_loader._state.pack_place import WHOLE, Carried, Given, PackPlace, bitmap, held_documents, tokens_left
from jax_loader._state.table import damaged


def resumed(windows: Windows, resuming: Resuming) -> Resumed:
    def input_with(held: int) -> Resumed:
        return resuming.inputs([held], [windows.input_scope])[0]

    saved = resuming.saved.cursor
    try:
        place = PackPlace.of(saved.extra)
    except struct.error:
        if resuming.settings_differ:
            raise PlaceLost("the state's graph had no pack here") from None
        raise damaged("the cursor of pack is not a place in it") from None
    if resuming.saved.version == 1:
        saved = _from_format_1(windows, saved, input_with(windows.packing.window * bool(place.used)), resuming)
        place = PackPlace.of(saved.extra)
    inner = input_with(held := held_documents(place))
    if not inner.change and not resuming.settings_differ:
        return inner._replace(cursor=saved._replace(children=(inner.cursor,)), gone=None)
    if resuming.held:
        raise PlaceLost("it has changed inside the window of a later pack")
    if inner.change is Change.RESTARTED and held:  # If only the held rows are the trouble, only they come again.
        inner, place = input_with(0), PackPlace(tokens=place.tokens)
        inner, held = inner._replace(repeats=(*inner.repeats, (windows.scope.path[:-1], held))), 0
    if inner.change is Change.RESTARTED:
        raise PlaceLost("the records that it had packed are gone")
    counts = dict(place.tokens)
    kept = {new: counts.get(digest(old), 0) for old, new in inner.paths.items()}
    tokens = tuple((digest(path), kept.get(path, 0)) for path in windows.pack.sources) if place.tokens else ()
    carried, cursor = _carried(windows, place, held, inner)
    if cursor.epoch != inner.cursor.epoch or not (saved.offset or place.edited):
        cursor = windows.epoch_start(cursor)
    else:
        cursor = _counted(windows, saved.offset, PackPlace(tokens=tokens, carried=carried, edited=True), cursor)
    return inner._replace(cursor=cursor, change=Change.KEPT, gone=None)


def _from_format_1(windows: Windows, saved: Cursor, inner: Resumed, resuming: Resuming) -> Cursor:
    """It stored only how many units were used, so its window must be laid out again as it was. It counted no tokens."""
    place = PackPlace.of(saved.extra)
    if place.used and (resuming.settings_differ or inner.gone_among(1).any()):
        raise StateMismatchError(
            "This state is from an earlier release, which did not record which documents of its packing window were "
            "given, so this change would repeat some. Restore it into the unchanged loader first, and the result into "
            "this one: new.restore(old.restore(state), allow_changed=True)"
        )
    extra = windows.cursor(saved.offset, place if saved.offset else windows.pack.fresh, inner.cursor).extra
    return saved._replace(extra=extra)


def _carried(windows: Windows, place: PackPlace, held: int, inner: Resumed) -> tuple[Carried, Cursor]:
    """What is left of the held documents, and the input's cursor at the first of those."""
    there, lengths = ~inner.gone_among(held), None
    if place.given.step and held:
        there &= tokens_left(place._replace(given=Given()), held, None)[1] > 0
        lengths = np.zeros(held, np.int64)
        if there.any():
            lengths[there] = windows.documents(inner.cursor, held, np.flatnonzero(there))[1][:, 0]
    starts, stops = tokens_left(place, held, lengths)
    left = there & (starts < stops)
    done = int(left.argmax()) if left.any() else held
    cursor = windows.upstream.cycle(windows.input_scope, inner.cursor, done)[1]
    begun = np.flatnonzero(left & ((starts > 0) | (stops < WHOLE)))
    cuts = tuple(zip((begun - done).tolist(), starts[begun].tolist(), stops[begun].tolist(), strict=True))
    return Carried(held - done, bitmap(left[done:]), cuts), cursor if done < held else windows.renewed(cursor)


def _counted(windows: Windows, offset: int, place: PackPlace, inner: Cursor) -> Cursor:
    """Where an epoch's length is known, batches find its end by counting. So the offset must leave the rows to come."""
    if (length := windows.pack.length()) is not None:
        tokens, after = 0, inner
        if place.carried.size:
            window = windows.at(inner, place.carried)
            tokens, after = window.layout.units, windows.renewed(window.after)
        if after.epoch == inner.epoch:
            tokens += indexed_tokens(windows.packing, windows.upstream, windows.input_scope, after) or 0
        if not tokens:
            return windows.epoch_start(windows.upstream.to_epoch(windows.input_scope, inner, inner.epoch + 1))
        offset = length + tokens // -windows.packing.widths[0]
    return windows.cursor(offset, place, inner)
