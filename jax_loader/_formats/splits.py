"""The way that TFDS and Hugging Face both write a choice of splits: `train`, `train[:90%]`, `train+test`, `all`."""

import re
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from jax_loader._base.columns import Indices
from jax_loader._nodes.concat import concatenated
from jax_loader._source import Source

_EDGE = r"(-?\d[\d_]*(?:\.\d+(?=%))?)(%|shard)?"
_PART = re.compile(rf"([\w.-]+)(?:\[(?:(?:{_EDGE})?:(?:{_EDGE})?|(\d+)shard)\])?")
_NAMED = 40


class SplitSlice(NamedTuple):
    name: str
    start: float | None = None
    stop: float | None = None
    unit: str | None = None  # "%" or "shard"; `None` counts records.

    def rows(self, count: int, shard_bounds: Indices | None = None) -> range:
        """The chosen records of a split of `count`. An edge past the end stops there."""

        def edge(value: float | None) -> int | None:
            if value is None or self.unit is None:
                return None if value is None else int(value)
            if self.unit == "%":
                return round(value * count / 100)
            if shard_bounds is None:
                raise ValueError("Only TFDS splits are sliced by shard. Use records or percent, as in 'train[:90%]'")
            return int(shard_bounds[len(range(len(shard_bounds) - 1)[: int(value)])])

        return range(count)[edge(self.start) : edge(self.stop)]


def read_splits(spec: str, names: Collection[str], location: str, read: Callable[[SplitSlice], Source]) -> Source:
    """What `spec` chooses among the splits `names`, end to end."""
    if not isinstance(spec, str):
        raise TypeError(f"split must be text such as 'train' or 'train[:90%]', not {spec!r}")
    texts = names if spec == "all" and spec not in names else spec.replace(" ", "").split("+")
    parts = list(map(_parse, texts))
    for part in parts:
        require_choice("split", part.name, names, location)
    if not (sources := [source for part in parts if len(source := read(part))]):
        raise ValueError(f"The split {spec!r} of {location} holds no records")
    return joined(sources)


def joined(sources: list[Source]) -> Source:
    return sources[0] if len(sources) == 1 else Source(concatenated([source._node for source in sources]))


def cut(source: Source, rows: range) -> Source:
    return source if len(rows) == len(source) else source[rows.start : rows.stop]


def require_choice(what: str, name: str | None, names: Collection[str], location: str) -> str:
    """`name`, if it is one of the dataset's splits, configs or versions."""
    if name is None:
        raise ValueError(f"{location} has several {what}s. Choose one with {what}=: {_listed(names)}")
    if name not in names:
        others = f"Its {what}s are {_listed(names)}" if names else f"It has no {what}s, so leave {what}= out"
        raise ValueError(f"{location} has no {what} {name!r}. {others}")
    return name


def _listed(names: Iterable[str]) -> str:
    shown = list(map(repr, names))
    return ", ".join(shown[:_NAMED]) + f" and {len(shown) - _NAMED:,} more" * (len(shown) > _NAMED)


def _parse(text: str) -> SplitSlice:
    if match := _PART.fullmatch(text):
        name, start, start_unit, stop, stop_unit, shard = match.groups()
        if shard:
            return SplitSlice(name, int(shard), int(shard) + 1, "shard")
        edges, unit = [float(edge) if edge else None for edge in (start, stop)], start_unit or stop_unit
        if stop_unit in (None, unit) and (unit != "%" or all(abs(edge or 0) <= 100 for edge in edges)):
            return SplitSlice(name, edges[0], edges[1], unit)
    raise ValueError(f"Cannot read the split {text!r}. Write it as in 'train', 'train[:90%]' or 'train[:500]+test'")
