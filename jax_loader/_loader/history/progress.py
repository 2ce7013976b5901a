"""How far a run has come in each of its sources."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from jax_loader._plan.buckets.node import Bucketing
from jax_loader._plan.graph import inputs, walk
from jax_loader._plan.growth import epoch_rows, rows_given
from jax_loader._plan.node import Stream
from jax_loader._plan.sources import Placed, placed_inputs
from jax_loader._plan.stage import split_stages


@dataclass(frozen=True)
class Progress(Mapping[str, Any]):
    """How far a run has come in one source. It is also a mapping of the attributes that are not `None`.

    Attributes:
        epochs: Whole epochs of the source, plus the fraction of the current one if its length is known.
        records: Records delivered or skipped, in all epochs. `None` after the first epoch of unknown length.
        tokens: Tokens given in all epochs, without padding, if the source is packed.
    """

    epochs: float
    records: int | None
    tokens: int | None = None

    def __getitem__(self, name: str) -> Any:
        return {key: value for key, value in vars(self).items() if value is not None}[name]

    def __iter__(self) -> Iterator[str]:
        return (name for name, value in vars(self).items() if value is not None)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def progress_of(at: Placed, waiting: Mapping[str, int] = {}, tokens: Mapping[str, int] = {}) -> dict[str, Progress]:
    """By each source's name. `waiting` and `tokens` are those of a later step's `Buffered`."""
    owner = split_stages(at.node)[1]
    if isinstance(owner, Bucketing) and (length := owner.length()):  # Each bucket is in an epoch of its own.
        return {_name(at): Progress((rows := int(owner.given(at.cursor).sum())) / length, rows)}
    if isinstance(owner, Stream) and not owner.indexed:
        if buffered := owner.buffered(at.scope, at.cursor):
            at = at._replace(cursor=at.cursor._replace(children=(buffered.inner,)))
            waiting, tokens = buffered.waiting, buffered.tokens
        if owner.traits.reorders and owner.endless and owner.upstream:  # It draws, so its input's cursor stands still.
            drawn = at.cursor.offset - waiting.get(at.scope.path, 0)
            return {_name(at): Progress(drawn / (owner.upstream.length() or 1), drawn, tokens.get(at.scope.path))}
    if owner.traits.striped:
        first, *others = placed_inputs(at)
        stripes = [progress_of(first, waiting, tokens), *map(progress_of, others)]
        return {name: _total([own[name] for own in stripes]) for name in stripes[0]}
    if inner := placed_inputs(at):
        return {name: own for it in inner for name, own in progress_of(it, waiting, tokens).items()}
    (epoch, offset, *_), behind, given = at.cursor, waiting.get(at.scope.path, 0), tokens.get(at.scope.path)
    if (length := at.node.length()) is None:
        return {_name(at): Progress(float(epoch), None if epoch else offset - behind, given)}
    if at.node.indexed:
        length, records = epoch_rows(at.node, at.cursor), rows_given(at.node, at.cursor)
    else:
        records = epoch * length + offset
    if whole := at.node.facts().whole:
        return {_name(at): Progress((records - behind) / whole.length(), records - behind, given)}
    return {_name(at): Progress(epoch + (offset - behind) / max(length, 1), records - behind, given)}


def _total(stripes: list[Progress]) -> Progress:
    totals = ([getattr(own, name) for own in stripes] for name in ("epochs", "records", "tokens"))
    return Progress(*(None if None in values else sum(values) for values in totals))  # type: ignore[arg-type]


def _name(at: Placed) -> str:
    """A lone source goes by the function that made it."""
    return at.scope.path[:-1] or next(step.kind for step in walk(at.node) if len(inputs(step)) != 1)
