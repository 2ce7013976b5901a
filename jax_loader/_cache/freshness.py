"""What a cache remembers of its source, and whether that still holds."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jax_loader._base.columns import Record, to_records
from jax_loader._base.errors import RecordError
from jax_loader._base.warning import warn
from jax_loader._cache.manifest import Manifest
from jax_loader._cache.values import flatten
from jax_loader._plan.indexed import locate_records
from jax_loader._plan.node import Node
from jax_loader._plan.scope import Scope
from jax_loader._read.leaf import Leaf
from jax_loader._state.cursor import Outline
from jax_loader._state.identity import digest
from jax_loader._storage.files import FileSet
from jax_loader._storage.index import fingerprint

SAMPLES = 8
_FLOAT_TOLERANCE = 1e-5  # Another processor rounds a `map`'s arithmetic differently.
_NAMES = {
    "steps": "the steps were",
    "records": "the sources' record counts were",
    "names": "the source's file names, field names or labels have changed",
    "sizes": "the source's file sizes or shapes have changed",
}


def recipe_of(node: Node, **settings: Any) -> dict[str, Any]:
    rows = list(_rows(node.outline("")))
    recipe = {
        "steps": [[row.name, *row.steps] if row.name else row.steps for row in rows],
        **{part: [getattr(row.identity, part) for row in rows] for part in ("records", "names", "sizes")},
        "joined": any(step.children for step in node.walk()),
        **settings,
    }
    return dict(json.loads(json.dumps(recipe)))


def _rows(outline: Outline) -> Iterator[Outline]:
    for child in outline.children:
        yield from _rows(child)
    yield outline


def sample(node: Node, scope: Scope) -> list[Record | None]:
    """Records spread over an indexed source, with `None` for a bad one; or a stream's first."""
    if not node.indexed:
        stretch, _ = node.take(scope, node.start(scope), SAMPLES)
        return list(to_records(stretch.whole().read(None), stretch.size))
    last, records = (node.length() or 0) - 1, list[Record | None]()
    for offset in sorted({last * at // (SAMPLES - 1) for at in range(SAMPLES)}):
        try:
            records += to_records(locate_records(node, scope, np.array([offset])).read(None), 1)
        except RecordError:
            records.append(None)
    return records


def summarise(record: Record | None) -> dict[str, list[Any]] | None:
    """By field, a digest. Floats give only their shape to it, and add two sums that can be compared loosely."""
    if record is None:
        return None
    summaries = {}
    for field, value in record.items():
        form, shape, data = flatten(field, value)
        if "float" in form.dtype:
            numbers = np.frombuffer(data, form.dtype).astype(np.float64)
            finite = np.isfinite(numbers)
            numbers = np.where(finite, numbers, 0).clip(-1e200, 1e200)
            sums = [float(np.abs(numbers).sum()), float(numbers @ np.cos(np.arange(numbers.size)))]
            summaries[field] = [digest(*form, *shape, finite.tobytes()), *sums]
        else:
            summaries[field] = [digest(*form, *shape, bytes(data))]
    return summaries


def stamps_of(node: Node) -> dict[str, str]:
    parts = [part for step in node.walk() if isinstance(step, Leaf) for part in vars(step.reader).values()]
    held = [part if isinstance(part, FileSet) else getattr(part, "__dict__", {}).get("files") for part in parts]
    return {
        fingerprint(files.root, files.names.data): fingerprint(files.stamps)
        for files in held
        if isinstance(files, FileSet)
    }


def difference(old: Manifest, new: Manifest) -> str | None:
    """Why the records in a cache are not those that its source gives now."""
    for part, now in new.recipe.items():
        if (then := old.recipe.get(part)) != now:
            subject = _NAMES.get(part, f"{part} was")
            return subject if subject.endswith("changed") else f"{subject} {then!r} then, and {now!r} now"
    if old.classes != new.classes:
        return "the classes have changed"
    if old.records != new.records or len(old.samples) != len(new.samples):
        return "the source gives another number of records"
    for then, now in zip(old.samples, new.samples, strict=True):
        for field in {**(then or {}), **(now or {})}:
            if not (then and now and _alike(then.get(field), now.get(field))):
                return (
                    f"the source now gives other values in the field {field!r}. The data, a map or a tokenizer "
                    "has changed, or draws random numbers of its own"
                )
    return None


def _alike(then: list[Any] | None, now: list[Any] | None) -> bool:
    if then is None or now is None or then[0] != now[0]:
        return False
    pairs = zip(then[1:], now[1:], strict=False)
    return all(math.isclose(a, b, rel_tol=0, abs_tol=_FLOAT_TOLERANCE * then[1]) for a, b in pairs)


def touched(old: Manifest, new: Manifest) -> bool:
    """Whether files in the same place have been written to. They may just have been copied there again."""
    return any(old.stamps.get(place, stamp) != stamp for place, stamp in new.stamps.items())


def warn_of_touch(folder: str) -> None:
    warn(
        f"The source's files were modified after the cache in {folder} was begun, though their names, their sizes "
        "and some sample records are unchanged. If their contents changed, pass rebuild=True. "
        "If not, jl.read_cache(folder) reads the cache without looking at its source"
    )
