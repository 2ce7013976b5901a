"""How one row of a stored state differs from the graph of today, from the digests that it holds."""

from jax_loader._state.cursor import Outline, digest
from jax_loader._state.table import MARK_BITS, Saved, mark_bits, order_bits


def difference(outline: Outline, row: Saved) -> str | None:
    now, was = outline.identity, row.identity
    if was.records != now.records and was.records and now.records:
        return f"the state is for {was.records:,} records, and the source has {now.records:,}"
    tokenizers, classes, _ = mark_bits(outline.marks, row.version)
    if (shape := row.shape ^ digest(*outline.steps)) > MARK_BITS:
        return _graph_difference(outline.steps, row.shape ^ tokenizers)
    if found := _data_difference(outline, row):
        return found
    if shape != tokenizers:
        return "the state is for another tokenizer"
    if was.names ^ now.names != classes:
        return "the state is for other classes, or for the same ones in another order"
    return None


def has_other_order(outline: Outline, row: Saved, *, renamed: bool = False) -> bool:
    """Whether the records or their order differ, and not only what becomes of each.

    With `renamed`, files may have other names, as shards do once there are more of them, if their content agrees.
    """
    same_steps = row.order == order_bits(outline.order) if row.version > 1 else row.shape == digest(*outline.steps)
    if not same_steps or _data_difference(outline, row, renamed):
        return True
    if not outline.indexed:  # Its inputs have cursors of their own, and answer for themselves.
        return False
    stored = {child.name: child for child in row.children}
    return len(stored) != len(outline.children) or any(
        digest(child.name) not in stored or has_other_order(child, stored[digest(child.name)], renamed=renamed)
        for child in outline.children
    )


def _data_difference(outline: Outline, row: Saved, renamed: bool = False) -> str | None:
    now, was, sample = outline.identity, row.identity, mark_bits(outline.marks, row.version)[2]
    names, sizes = was.names ^ now.names, was.sizes ^ now.sizes
    if renamed and sizes == sample != 0:
        names = 0
    if names > MARK_BITS or sizes > MARK_BITS or was.records != now.records:
        what = "file or field names" if names > MARK_BITS else "file sizes, shapes or dtypes"
        return f"the count of records is the same, but their {what} differ"
    if sizes not in (0, sample) and (outline.marks.sample is not None or row.version == 1):  # With 0, it has no sample.
        return "the names and sizes are the same, but the content differs"
    return None


def _graph_difference(steps: tuple[str, ...], saved: int) -> str:
    """The state keeps only a digest of its graph, so try the likely edits against it."""
    now = f"the graph is now {' -> '.join(steps)}"
    for at in range(1, len(steps) + 1):
        if at < len(steps) and digest(*steps[:at], *steps[at + 1 :]) == saved:
            return f"{now}, and the state's had no {steps[at]}"
        for step in ("shuffle()", "map", "random_map"):
            if digest(*steps[:at], step, *steps[at:]) == saved:
                return f"{now}, and the state's had {step} after {steps[at - 1]}"
    return f"{now}, and the state's had other steps or settings"
