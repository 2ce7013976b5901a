"""The keys by which `split` knows a leaf's records: names, content, origins or numbers. They never change."""

import functools
import posixpath
import re
from typing import Any

import numpy as np

from jax_loader._base.columns import Columns, Indices, Wanted, is_present
from jax_loader._base.errors import Origin, isolate_bad_rows
from jax_loader._nodes.keys import key_of
from jax_loader._nodes.leaves.leaf import Leaf, dataset_of
from jax_loader._nodes.passes import Pass, Version
from jax_loader._nodes.split.content import content_keys
from jax_loader._nodes.subset import Listed
from jax_loader._plan.facts import RecordKeys, UnitKeys
from jax_loader._plan.indexed import locate_records
from jax_loader._plan.node import Node
from jax_loader._plan.rows import Rows, flat_origins
from jax_loader._plan.scope import Runtime, Scope

_IN_A_FILE = re.compile(r"(.*)(, (?:row|line|tokens) \d[^/]*)", re.DOTALL)
_IN_A_TAR = re.compile(r".*?\.(?:tar[.\w]*|tgz):(.*)", re.DOTALL)
_READ_TWICE = 8


def lasting_keys(leaf: Leaf, records: Indices, version: Version) -> UnitKeys:
    """From each record's own name or else its content, as it is stored: no later step moves a record."""
    leaf, (distinct, at) = leaf.as_opened(), np.unique(records, return_inverse=True)
    needed = leaf if len(distinct) == leaf.length() else Listed(leaf, distinct, "indices")
    if leaf.reader._record_names(distinct[:1]) is not None:
        return Pass(needed, "split by own name", functools.partial(_name_keys, leaf), None).result().each()[at]
    measure = functools.partial(_content_keys, leaf.facts().fields, leaf.reader._traits.content)
    if leaf.traits.calls_user_code:
        _refuse_if_random(needed, measure)
    return Pass(needed, "split by content", measure, version).result().each()[at]


def row_keys(node: Node, version: Version) -> UnitKeys:
    """From the content of each row, whatever it came from."""
    return Pass(node, "split by content", functools.partial(_content_keys, {}, None), version).result().each()


def _name_keys(leaf: Leaf, scope: Scope, rows: Any) -> UnitKeys:
    return np.array(list(map(key_of, leaf.reader._record_names(rows.indices) or ())), np.uint64)


def _content_keys(fields: Any, wanted: Wanted, scope: Scope, rows: Rows) -> UnitKeys:
    keys = np.zeros(len(rows), np.uint64)  # Bad records keep 0. The step that holds one reports it.
    for own, columns in isolate_bad_rows(lambda own: rows.pick(own).read(wanted), len(rows)):
        if not isinstance(columns, Exception):
            keys[own] = content_keys(_with_class_names(columns, fields), own.stop - own.start)
    return keys


def _with_class_names(columns: Columns, fields: Any) -> Columns:
    """A new class renumbers the others, and must not move their records."""

    def named(value: Any, classes: tuple[str, ...]) -> Any:
        if np.ndim(value):
            return [named(item, classes) for item in value]
        return classes[int(value)] if is_present(value) and 0 <= value < len(classes) else value

    numbered = {name: own.classes for name, own in fields.items() if own.classes and name in columns}
    return columns | {name: [named(value, classes) for value in columns[name]] for name, classes in numbered.items()}


def _refuse_if_random(node: Node, measure: Any) -> None:
    with Runtime(1) as runtime:
        rows = locate_records(node, scope := Scope(runtime), np.arange(min(node.length() or 0, _READ_TWICE)))
        if not np.array_equal(measure(scope, rows), measure(scope, rows)):
            raise ValueError(
                "split chooses a record's part from its content, and this source gives other values each time that "
                'a record is read. Move its randomness into random_map, name a field with by="id", or pass stable=False'
            )


def origin_keys(node: Node) -> UnitKeys:
    """From each row's file name with its line or row, or its tar key. Where it has neither, from its number."""

    def keys(scope: Scope, rows: Rows) -> UnitKeys:
        return np.array([key_of(_name(flat_origins([origins])[0])) for origins in rows.origins()], np.uint64)

    return Pass(node, "split by name", keys, None).result().each()


def _name(origin: Origin) -> str | int:
    if origin.key is None:
        return origin.index
    if row := _IN_A_FILE.fullmatch(origin.key):
        return posixpath.basename(row[1]) + row[2]
    return member[1] if (member := _IN_A_TAR.fullmatch(origin.key)) else origin.key


def numbered_keys() -> RecordKeys:
    """Keys that differ for any two records, and that take no reading."""
    datasets: dict[Any, int] = {}

    def keys(leaf: Leaf, records: Indices) -> UnitKeys:
        return records.astype(np.uint64) + np.uint64(datasets.setdefault(dataset_of(leaf), len(datasets)) << 48)

    return keys
