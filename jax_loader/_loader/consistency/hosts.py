"""The one place where hosts talk: an explicit check that they agree."""

from collections import Counter
from collections.abc import Sequence

import jax
import numpy as np

from jax_loader._base.errors import StateMismatchError
from jax_loader._base.jax_settings import jax_settings
from jax_loader._loader.compiled import Compiled
from jax_loader._plan.graph import walk
from jax_loader._state import table
from jax_loader._state.cursor import digest, flat_outlines
from jax_loader._state.state import LoaderState

_NAMED = 8


def check_hosts(compiled: Compiled, state: LoaderState) -> None:
    from jax.experimental import multihost_utils

    compiled.prepare()
    outlines = [row for root in compiled.outlines for row in flat_outlines(root)]
    tunables = [step.tunables for node in compiled.batching.nodes.values() for step in walk(node) if step.tunables]
    nodes, settings = np.asarray(state._leaves.nodes), compiled.settings
    aspects = {
        "number of records": digest(*(outline.identity.records for outline in outlines)),
        "file or field names": digest(*(outline.identity.names for outline in outlines)),
        "file sizes or shapes": digest(*(outline.identity.sizes for outline in outlines)),
        "content, classes or tokenizer": digest(repr([outline.marks for outline in outlines])),
        "graph": digest(*(text for outline in outlines for text in (outline.name, *outline.steps))),
        "mixing weights": digest(repr(tunables)),
        "batch_size, last_batch or on_error": digest(compiled.batching.pace, settings.last_batch, settings.on_error),
        "seed": digest(state.seed),
        "step": digest(state.step),
        "place in the stream": digest(nodes[:, table.EPOCH :], np.asarray(state._leaves.payload)),
    }
    with jax_settings(off_mesh=True):
        gathered = multihost_utils.process_allgather(np.array(list(aspects.values()), np.uint32))
    if differences := disagreements(list(aspects), np.asarray(gathered).reshape(-1, len(aspects)).tolist()):
        raise StateMismatchError(
            f"The hosts disagree: {'; '.join(differences)}. Here, process {jax.process_index()} has {state!r} and "
            f"{sum(outline.identity.records for outline in outlines):,} records. "
            "Give every host the same files, seed and checkpoint"
        )


def disagreements(aspects: Sequence[str], by_host: Sequence[Sequence[int]]) -> list[str]:
    """The hosts that differ from the most common answer, and how. In a tie, the first host counts as right."""
    answers = list(map(tuple, by_host))
    usual = Counter(answers).most_common(1)[0][0]
    odd: dict[str, list[int]] = {}
    for host, own in enumerate(answers):
        if own != usual:
            how = ", ".join(name for name, a, b in zip(aspects, own, usual, strict=True) if a != b)
            odd.setdefault(how, []).append(host)
    return [f"{_subject(hosts)} from process {answers.index(usual)} in the {how}" for how, hosts in odd.items()]


def _subject(hosts: list[int]) -> str:
    more = f" and {len(hosts) - _NAMED:,} more" if len(hosts) > _NAMED else ""
    listed = ", ".join(map(str, hosts[:_NAMED])) + more
    return f"process {listed} differs" if len(hosts) == 1 else f"processes {listed} differ"
