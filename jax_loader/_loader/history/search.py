"""`Loader.find`: the steps whose batches held a record."""

import bisect
import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jax_loader._base.errors import Origin
from jax_loader._base.reporting import progress_bar
from jax_loader._nodes.shuffle import unshuffled
from jax_loader._plan.batches import Batching
from jax_loader._plan.finding import Finder, records_named
from jax_loader._plan.growth import Growth
from jax_loader._plan.indexed import fixed_length, locate_records
from jax_loader._plan.rows import flat_origins
from jax_loader._plan.scope import Runtime, Scope
from jax_loader._plan.sources import Placed, placed_inputs, placed_sources, placed_steps
from jax_loader._plan.stage import split_stages
from jax_loader._state.cursor import Place


def steps_holding(batching: Batching, runtime: Runtime, place: Place, steps: range, record: Any) -> list[int]:
    """`place` stands at `steps.stop`."""

    @functools.cache
    def place_at(step: int) -> Place:
        return batching.move(runtime, place, step - steps.stop)

    def root(step: int) -> Placed:
        return Placed(batching.root, Scope(runtime, place.seed), place_at(step).cursors[0])

    sources = list({it.scope.path: it for it in placed_sources(root(steps.stop))}.values())  # Stripes share paths.
    origin = record if isinstance(record, Origin) else _numbered(sources, operator.index(record))
    number = _source_of(sources, origin)
    lone = not sources[number].scope.path and not split_stages(sources[number].node)[1].children

    def holds(plan: Any) -> bool:
        found = flat_origins(plan.spans[0].whole().origins())
        return any(
            it.index == origin.index and (it.source == origin.source or (lone and it.key == origin.key)) for it in found
        )

    if not _moves_in_step(root(steps.stop)) or not sources[number].node.indexed:
        return list(_walked(batching, runtime, place_at(steps.start), steps, holds))
    found: set[int] = set()
    for step in _reaching(lambda step: placed_sources(root(step))[number], steps, origin):
        for near in range(step, steps.start - 1, -1), range(step + 1, steps.stop):  # Copies of a row may span steps.
            found.update(itertools.takewhile(lambda at: holds(batching.plan(runtime, place_at(at))), near))
    return sorted(found)


def _numbered(sources: list[Placed], number: int) -> Origin:
    if sources[1:]:
        names = [it.scope.path[:-1] for it in sources]
        raise ValueError(
            f"This loader has the sources {names}, so a number is not enough. Pass jl.Origin(name, number)"
        )
    records, scope = unshuffled(sources[0].node.facts().whole or sources[0].node), sources[0].scope
    while (top := split_stages(records)[1]).upstream and top.facts().copies > top.upstream.facts().copies:
        records = unshuffled(top.upstream)  # Copies go by their original's number.
    if not records.indexed:
        return Origin(scope.path[:-1] or split_stages(records)[1].kind, number)
    if not 0 <= number < (length := fixed_length(records, "find by number")):
        raise IndexError(f"There is no record {number} in a source of {length:,}")
    return flat_origins(locate_records(records, scope, np.array([number])).origins())[0]


def _source_of(sources: list[Placed], origin: Origin) -> int:
    for number, source in enumerate(sources):
        if f"{origin.source}/".startswith(source.scope.path):
            return number
    raise ValueError(
        f"This loader has no source {origin.source!r}. Its sources are {[it.scope.path[:-1] for it in sources]}"
    )


def _moves_in_step(root: Placed) -> bool:
    """Whether each source's cursor passes a record in the very step that gives it, and seeking is arithmetic."""
    traits = [split_stages(it.node)[1].traits for it in placed_steps(root) if placed_inputs(it)]
    return all(it.selects and not it.reorders and not it.reads_to_plan for it in traits)


def _reaching(source_at: Callable[[int], Placed], steps: range, origin: Origin) -> Iterator[int]:
    """The steps in which the source's cursor passed a row that comes from the record."""
    first, last = source_at(steps.start).cursor, source_at(steps.stop)
    finder = Finder(last.scope, records_named(last.node, [origin]))
    for epoch in range(first.epoch, last.cursor.epoch + 1):
        for offset in finder.rows(last.node, Growth.of(last.cursor.extra), epoch).tolist():
            if first[:2] <= (epoch, offset) < last.cursor[:2]:
                yield steps[bisect.bisect_right(steps, (epoch, offset), key=lambda at: source_at(at + 1).cursor[:2])]


def _walked(
    batching: Batching, runtime: Runtime, place: Place, steps: range, holds: Callable[[Any], bool]
) -> Iterator[int]:
    with progress_bar("Searching", len(steps), unit="batch") as bar:
        for step in steps:
            if holds(plan := batching.plan(runtime, place)):
                yield step
            place = plan.after
            bar.update()
