"""JSON files whose records are a list under one key, which the card names as its `field`."""

import functools
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_loader._base.columns import MISSING, Columns, Indices, Kind, Wanted
from jax_loader._base.errors import LoaderError
from jax_loader._base.limits import beyond_limit, limits
from jax_loader._formats.arrow.schema import FieldType
from jax_loader._formats.manifest.jsonl import flat_items, holds_of, joined, to_column
from jax_loader._formats.text_encoding import sniff
from jax_loader._nodes.leaves.reader import FileReader
from jax_loader._storage.arrays import Strings
from jax_loader._storage.files import FileSet
from jax_loader._storage.index import Found, shard_index
from jax_loader._storage.json_values import parse_json
from jax_loader._storage.unpack import Unpacked


class JsonMemberReader(FileReader):
    """Each file is parsed whole, once, and its records are kept in the index."""

    kind = "read_manifest"

    def __init__(self, files: FileSet, encoding: str | None, member: str) -> None:
        super().__init__(files)
        self._settings = encoding, member
        scan = functools.partial(_scan, Unpacked(files), encoding, member)
        self._index = shard_index(f"json member {encoding} {member!a}", 1, files, scan)
        self.bounds = np.array(self._index.bounds("records"))
        self._types: dict[str, FieldType] = {}
        for name, stored in map(json.loads, self._index["types"]):
            self._types[name] = joined(self._types.get(name, FieldType(*stored)), FieldType(*stored))

    def _depends_on(self) -> tuple[Any, ...]:
        return self.files, self._settings

    def fields(self) -> Mapping[str, Kind]:
        return {name: holds.field_kind for name, holds in self._types.items()}

    def read(self, indices: Indices, wanted: Wanted) -> Columns:
        records = list(map(json.loads, self._index["records"].take(indices)))
        names = [name for name in self._types if wanted is None or name in wanted]
        return {name: to_column([it.get(name, MISSING) for it in records], self._types[name], 0) for name in names}


def _scan(data: Unpacked, declared: str | None, member: str, files: FileSet, number: int) -> Found:
    if (size := data.size(number)) > limits.unpacked_shard_bytes:
        raise LoaderError(beyond_limit("unpacked_shard_bytes", files.path(number), size))
    encoding, _ = sniff(data, number, declared)
    try:
        whole = parse_json(data.read(number, encoding.mark_bytes).decode(encoding.name))
    except ValueError as error:
        raise LoaderError(f"{files.path(number)} is not valid JSON: {error}. Copy it again") from None
    if not isinstance(whole, dict) or not isinstance(items := whole.get(member), list):
        raise LoaderError(
            f"{files.path(number)} has no list under {member!r}, which its card names as the field. Correct the card"
        )
    records = [dict(flat_items(item)) if isinstance(item, dict) else {"text": item} for item in items]
    types = dict.fromkeys((name, holds_of(value)) for record in records for name, value in record.items())
    return {"records": Strings.of(map(json.dumps, records)), "types": Strings.of(map(json.dumps, types))}
