"""What a cache keeps of its source's `Facts`: some in its manifest, and two numbers for each row in its shards."""

import contextlib
import functools
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._nodes.split.record_keys import numbered_keys
from jax_loader._plan.facts import Facts, FieldFacts, ImageFacts, NoUnits, RecordKeys, UnitKeys, mixed_keys
from jax_loader._plan.node import Node

UNITS = "@units"  # Equal for rows that share data.
POSITIONS = "@positions"  # They rise by one within a sequence, and by more between two or over a skipped record.
Marks = Mapping[str, np.ndarray]
_AS_THEY_ARE = ("overlap", "repeats", "run", "copies", "splits", "packed_records")


def describe(node: Node) -> dict[str, Any]:
    facts = node.facts()
    described = {
        **{name: getattr(facts, name) for name in _AS_THEY_ARE},
        "disorder": facts.starts if isinstance(facts.starts, str) else "",
        "padding": {name: np.asarray(value).tolist() for name, value in facts.padding().items()},
        "fields": {
            name: {"classes": own.classes, "ends": sorted(own.ends), "mapped": own.mapped, "images": own.images}
            for name, own in facts.fields.items()
            if own.classes or own.ends or own.images
        },
    }
    return dict(json.loads(json.dumps(described, default=lambda scalar: scalar.item())))


def describe_format_1(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """It kept no facts, but its list of steps tells where rows share data."""
    names = (str(step).partition("(")[0] for chain in recipe.get("steps", ()) for step in chain)
    overlap = next((name for name in names if name in ("window", "pack", "explode")), "")
    return {"overlap": overlap, "repeats": bool(overlap)}


def marks_of(node: Node, *, skips: bool) -> Marks:
    """For all the source's rows. A mark that would tell nothing is left out."""
    facts, marks = node.facts(), dict[str, np.ndarray]()
    if not node.indexed:
        return marks
    if facts.overlap and facts.units:
        with contextlib.suppress(NoUnits):
            marks[UNITS] = facts.units(np.arange(node.length() or 0), numbered_keys())
    if callable(facts.starts) and (len(starts := facts.starts()) > 1 or skips):
        rows = np.arange(node.length() or 0)
        marks[POSITIONS] = rows + starts.searchsorted(rows, "right")
    return marks


def _field_facts(stored: Mapping[str, Any]) -> FieldFacts:
    images = ImageFacts._make([*own[:-1], tuple(own[-1])]) if (own := stored.get("images")) else None
    classes = stored["classes"] and tuple(stored["classes"])
    return FieldFacts(classes, frozenset(stored["ends"]), None, stored["mapped"], images)


def restored(own: Facts, leaf: Node, described: Mapping[str, Any], marks: Marks) -> Facts:
    """The facts of a cache's `leaf`, which are `own` but for what it kept."""
    fields = {name: _field_facts(it) for name, it in described.get("fields", {}).items()}
    facts = own.but(
        **{name: described[name] for name in _AS_THEY_ARE if name in described},
        fields={**own.fields, **fields},
        padding=lambda: described.get("padding", {}),
    )
    if facts.overlap:
        facts = facts.but(units=functools.partial(_units, leaf, marks[UNITS]) if UNITS in marks else None)
    if POSITIONS in marks:
        return facts.but(starts=lambda: np.append(0, np.flatnonzero(np.diff(marks[POSITIONS]) != 1) + 1))
    return facts.but(starts=described.get("disorder") or facts.starts)


def _units(leaf: Node, stored: UnitKeys, offsets: Indices, record_keys: RecordKeys) -> UnitKeys:
    """A unit goes by the keys of all its rows, so other units can be added without moving it."""
    distinct, unit_of = np.unique(stored, return_inverse=True)
    np.add.at(keys := np.zeros_like(distinct), unit_of, mixed_keys(record_keys(leaf, np.arange(len(stored)))))
    return keys[unit_of[offsets]]
