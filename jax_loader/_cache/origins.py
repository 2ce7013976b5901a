"""Origins as a shard stores them: a short JSON list for each record, and the sources' names in the header."""

from __future__ import annotations

import json

from jax_loader._base.errors import Origin
from jax_loader._plan.rows import Origins


def encode_origins(origins: Origins, sources: dict[str, int]) -> str:
    if isinstance(origins, list):
        return f"[{','.join(encode_origins(origin, sources) for origin in origins)}]"
    return f"[{sources.setdefault(origins.source, len(sources))},{origins.index},{json.dumps(origins.key)}]"


def decode_origins(text: str, sources: list[str]) -> Origins:
    stored = json.loads(text)
    if stored and isinstance(stored[0], int):
        return Origin(sources[stored[0]], *stored[1:])
    return [Origin(sources[source], index, key) for source, index, key in stored]
