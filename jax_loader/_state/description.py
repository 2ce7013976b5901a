"""What a state holds, for people to read, without the loader that it belongs to."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from jax_loader._base import markup
from jax_loader._state import table


def describe(leaves: table.Leaves) -> dict[str, Any]:
    seed, step, roots = table.decode(leaves)
    epoch, offset = roots[0].cursor[:2]
    return {"step": step, "epoch": epoch, "offset": offset, "seed": seed, "nodes": list(_nodes(roots, ""))}


def _nodes(rows: Sequence[table.Saved], path: str) -> Iterator[dict[str, Any]]:
    for row in rows:
        own = "/".join(filter(None, (path, row.label)))
        if row.identity.records or not row.children:
            yield {"name": own, "epoch": row.cursor.epoch, "offset": row.cursor.offset, "records": row.identity.records}
        yield from _nodes(row.children, own)


def state_html(leaves: table.Leaves, epoch_length: int | None) -> str:
    found = describe(leaves)
    place = f"epoch {found['epoch']:,}, row {found['offset']:,}"
    if epoch_length:
        parts = [markup.bar(found["offset"] / epoch_length, f"{place} of {epoch_length:,}")]
    else:
        parts = [f"<div>{place}</div>"]
    if named := [node for node in found["nodes"] if node["name"] and (node["epoch"] or node["offset"])]:
        rows = [(node["name"], node["epoch"], node["offset"]) for node in named]
        parts.append(markup.table(("source", "epoch", "offset"), rows))
    return markup.card(f"LoaderState at step {found['step']:,}, seed {found['seed']}", *parts)
