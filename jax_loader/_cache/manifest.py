"""A cache's manifest: what it remembers of its source, and whether that still holds. It is never rewritten."""

import dataclasses
import json
import math
from typing import Any

import numpy as np

from jax_loader._base.columns import Record, to_records
from jax_loader._base.errors import LoaderError, RecordError, isolate_bad_rows
from jax_loader._cache.models.rounding import BETWEEN_ACCELERATORS
from jax_loader._cache.values import to_bytes
from jax_loader._fingerprint.hashing import fingerprint
from jax_loader._fingerprint.weights import weights_digest
from jax_loader._nodes.leaves.leaf import Leaf
from jax_loader._nodes.leaves.reader import FileReader
from jax_loader._plan.graph import outline, walk
from jax_loader._plan.indexed import locate_records
from jax_loader._plan.node import Node
from jax_loader._plan.rows import Rows
from jax_loader._plan.scope import Scope
from jax_loader._state.cursor import digest, flat_outlines

MANIFEST = "jax_loader_cache.json"
VERSION = 2
SAMPLES = 8
_FLOAT_TOLERANCE = 1e-5  # Another processor rounds a `map`'s arithmetic differently.
_NAMES = {
    "steps": "the steps were",
    "records": "the sources' record counts were",
    "names": "the source's file names, field names or labels have changed",
    "sizes": "the source's file sizes or shapes have changed",
    "weights": "the model's weights have changed",
}


@dataclasses.dataclass(frozen=True)
class Manifest:
    recipe: dict[str, Any]  # All that decides the records.
    samples: list[Any]  # Summaries of a few records, as the source gave them.
    classes: list[str] | None
    records: int | None  # Of the source. `None` for a stream, whose last shard says that it is the last.
    shard_records: int
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)  # As `describe` gives them.
    stamp: str = ""  # A digest of where the source's files were, and of when they changed.
    content: str | None = None  # A digest of their bytes.
    stamps: dict[str, str] = dataclasses.field(default_factory=dict)  # Format 1's, as `released_stamps` gives them.
    format_version: int = VERSION

    @property
    def id(self) -> str:
        """Each shard holds it, so one from another cache cannot slip in."""
        exact = [sample and {name: summary[0] for name, summary in sample.items()} for sample in self.samples]
        later = [self.classes, self.facts, self.content] if self.format_version > 1 else []
        return fingerprint(json.dumps([self.recipe, exact, self.records, self.shard_records, *later], sort_keys=True))

    @property
    def shards(self) -> int | None:
        return None if self.records is None else -(-self.records // self.shard_records)

    def encode(self) -> bytes:
        return json.dumps(dataclasses.asdict(self), indent=1).encode() + b"\n"


def parse_manifest(data: bytes, shown: str) -> Manifest:
    try:
        entries = json.loads(data)
        if (version := entries["format_version"]) > VERSION:
            raise LoaderError(
                f"{shown} has format version {version}, and this release reads up to {VERSION}. Upgrade jax_loader"
            )
        manifest = Manifest(**entries)
        counts = [manifest.shard_records, *([] if manifest.records is None else [manifest.records])]
        if not (manifest.id and all(type(count) is int and count > 0 for count in counts)):
            raise ValueError(f"it counts {counts} records")
        if not all(isinstance(part, dict) for part in (manifest.recipe, manifest.stamps)):
            raise ValueError("it has no recipe")
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise LoaderError(f"{shown} is damaged ({error}). Delete the folder, and write the cache again") from None
    return manifest


def recipe_of(node: Node, **settings: Any) -> dict[str, Any]:
    rows = list(flat_outlines(outline(node, "")))
    recipe = {
        "steps": [[row.name, *row.steps] if row.name else row.steps for row in rows],
        **{part: [getattr(row.identity, part) for row in rows] for part in ("records", "names", "sizes")},
        "joined": any(step.children for step in walk(node)),
        **settings,
    }
    if model_rows(node):
        recipe["weights"] = weights_digest(step.user_code for step in walk(node) if step.traits.batch_rows)
    return dict(json.loads(json.dumps(recipe)))


def model_rows(node: Node) -> int:
    """The rows that a model in the graph takes at once, or 0 if there is none."""
    return max(step.traits.batch_rows for step in walk(node))


def sample(node: Node, scope: Scope) -> list[Record | None]:
    """Records spread over an indexed source, with `None` for a bad one; or a stream's first."""
    if not node.indexed:
        span, _ = node.take(scope, node.start(scope), SAMPLES)
        return list(to_records(span.whole().read(None), span.size))
    last, records = (node.length() or 0) - 1, list[Record | None]()
    offsets = np.unique([last * at // (SAMPLES - 1) for at in range(SAMPLES)])
    for some in np.split(offsets, 1 if model_rows(node) else len(offsets)):

        def read(own: slice, rows: Rows = locate_records(node, scope, some)) -> list[Record]:  # noqa: B008
            return to_records(rows.pick(own).read(None), own.stop - own.start)

        for _, found in isolate_bad_rows(read, len(some), (RecordError,)):
            records += [None] if isinstance(found, Exception) else found
    return records


def summarise(record: Record | None, *, rounded: bool = False) -> dict[str, list[Any]] | None:
    """By field, a digest. Floats give only their shape to it, and add two sums that can be compared loosely.

    Where a model has `rounded` the record, so do integers: a code or a class may be another on another accelerator.
    """
    if record is None:
        return None
    summaries = {}
    for field, value in record.items():
        form, shape, data = to_bytes(field, value)
        if "float" in form.dtype:
            numbers = np.frombuffer(data, form.dtype).astype(np.float64)
            finite = np.isfinite(numbers)
            numbers = np.where(finite, numbers, 0).clip(-1e200, 1e200)
            sums = [float(np.abs(numbers).sum()), float(numbers @ np.cos(np.arange(numbers.size)))]
            summaries[field] = [digest(*form, *shape, finite.tobytes()), *sums]
        else:
            summaries[field] = [digest(*form, *shape, b"" if rounded and form.type == "array" else bytes(data))]
    return summaries


def released_stamps(node: Node) -> dict[str, str]:
    held = [it.reader.files for it in walk(node) if isinstance(it, Leaf) and isinstance(it.reader, FileReader)]
    return {fingerprint(files.root, files.names.data): fingerprint(files.stamps) for files in held}


def difference(old: Manifest, new: Manifest) -> str | None:
    """Why a cache is stale, where its manifest alone tells."""
    for part in {**new.recipe, **old.recipe}:
        if (then := old.recipe.get(part)) != (now := new.recipe.get(part)):
            subject = _NAMES.get(part, f"{part} was")
            return subject if subject.endswith("changed") else f"{subject} {then!r} then, and {now!r} now"
    if old.classes != new.classes:
        return "the classes have changed"
    for fact in old.facts:
        if json.dumps(old.facts[fact], sort_keys=True) != json.dumps(new.facts.get(fact), sort_keys=True):
            return f"what the source declares of its rows has changed ({fact})"
    if old.records != new.records or len(old.samples) != len(new.samples):
        return "the source gives another number of records"
    for then, now in zip(old.samples, new.samples, strict=True):
        for field in {**(then or {}), **(now or {})}:
            if not (then and now and _alike(then.get(field), now.get(field), _leeway(old, field))):
                return (
                    f"the source now gives other values in the field {field!r}. The data, a map or a tokenizer "
                    "has changed, or draws random numbers of its own"
                )
    return None


def _leeway(manifest: Manifest, field: str) -> float:
    """How far another accelerator may move the sums of a model's results."""
    sums = [sample[field][1] for sample in manifest.samples if sample and sample.get(field, [])[1:]]
    return 2 * BETWEEN_ACCELERATORS * max(sums, default=0) if "weights" in manifest.recipe else 0


def _alike(then: list[Any] | None, now: list[Any] | None, leeway: float) -> bool:
    if then is None or now is None or then[0] != now[0]:
        return False
    pairs = zip(then[1:], now[1:], strict=False)
    return all(math.isclose(a, b, rel_tol=0, abs_tol=max(leeway, _FLOAT_TOLERANCE * then[1])) for a, b in pairs)
