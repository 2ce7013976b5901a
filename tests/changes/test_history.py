"""`progress`, `find` and the spans of packed origins, against the batches themselves."""

import collections

import numpy as np
import pytest

import jax_loader as jl
from jax_loader._plan.rows import flat_origins
from tests.changes.test_restoring import documents
from tests.support import Counting, numbers, run


def mixture():
    small = jl.concat([numbers(5), numbers(4, 50)]).shuffle()
    return jl.mix({"small": small, "large": numbers(300)[7:].shuffle().exclude([1, 2])}, {"small": 1, "large": 5})


SOURCES = {
    "plain": lambda: numbers(23),
    "shuffled": lambda: numbers(301).shuffle(),
    "blocks": lambda: numbers(301).shuffle(block=7),
    "stripes": lambda: numbers(301).shuffle(block=7, stripes=2, batch_size=8),
    "split": lambda: numbers(90).split({"a": 0.7, "b": 0.3}, stable=False)["a"].shuffle().take(40),
    "repeats": lambda: numbers(30)[[3, 3, 9, 4]].shuffle().repeat_each(11),
    "windows": lambda: numbers(40).window(3).shuffle(),
    "zip": lambda: jl.zip({"a": numbers(40).shuffle(), "b": numbers(40)}),
    "mixture": mixture,
    "repeated mixture": lambda: mixture().repeat_each(3),
    "sample": lambda: numbers(9).sample(np.arange(9)),
    "packed": lambda: documents(0, 60).shuffle().pack(16, window=8),
}


@pytest.mark.parametrize("name", SOURCES)
@pytest.mark.parametrize("policy", ["fill", "drop"])
def test_find_agrees_with_brute_force(name, policy):
    source = SOURCES[name]()
    loader = source.compiled(8, last_batch="fill" if source._node.endless else policy, prefetch=0)
    state, steps = loader.init(5), collections.defaultdict(set)
    for step in range(45):
        for origin in flat_origins(loader.origins(state)):
            steps[origin].add(step)
        state = loader.seek(state, step=step + 1)
    for origin in list(steps)[:: len(steps) // 6 + 1]:
        assert loader.find(state, origin) == sorted(steps[origin])
    assert loader.find(loader.init(5), origin) == []


def test_find_inverts_a_shuffle_of_a_billion_records():
    loader = jl.from_sequence(records := Counting(10**9)).shuffle().compiled(1000, prefetch=0)
    origin = loader.origins(loader.seek(loader.init(), step=654_321))[17]
    first, second = loader.find(loader.seek(loader.init(), epoch=2), origin.index)
    assert first == 654_321 and origin in loader.origins(loader.seek(loader.init(), step=second))
    assert not records.reads


def test_find_says_when_it_cannot_see_the_whole_run():
    old, new = (numbers(count).shuffle().compiled(4) for count in (30, 50))
    rows, state = run(new, new.restore(run(old, old.init(), 3)[1], allow_changed=True), 20)
    with pytest.raises(ValueError, match="since=3"):
        new.find(state, 40)
    for record in range(0, 50, 7):
        assert new.find(state, record, since=3) == sorted({*(3 + np.flatnonzero(rows["x"] == record) // 4)})


def test_progress_shows_a_small_source_wrap():
    loader = jl.mix({"small": numbers(4), "large": numbers(100).shuffle()}).compiled(10)
    state = run(loader, loader.init(), 2)[1]
    assert state.epoch == 0
    assert {name: dict(it) for name, it in loader.progress(state).items()} == {
        "small": {"epochs": 2.5, "records": 10},
        "large": {"epochs": 0.1, "records": 10},
    }


@pytest.mark.parametrize("options", [{}, {"bos": 0}, {"strategy": "best_fit"}])
@pytest.mark.parametrize("packs_each", [False, True])
def test_progress_counts_each_sources_tokens(options, packs_each):
    def loader_of(length):
        sources = {"a": documents(0, 30).shuffle(), "b": documents(5000).shuffle()}
        if packs_each:
            return jl.mix({name: it.pack(length, window=16, **options) for name, it in sources.items()}).compiled(4)
        return jl.mix(sources).pack(length, window=16, **options).compiled(4)

    rows, state = run(loader := loader_of(40), loader.init(), 3)
    more, state = run(loader := loader_of(64), loader.restore(state, allow_changed=True), 12)
    tokens, progress = np.append(rows["tokens"], more["tokens"]), loader.progress(state)
    for name, own in {"a": tokens[(tokens > 0) & (tokens < 500_000)], "b": tokens[tokens > 500_000]}.items():
        document, position = np.divmod(own - 1, 100)
        assert (progress[name].tokens, progress[name].records) == (
            len(own),
            np.sum(position == 4 + document % 5000 % 30),
        )
    assert progress["a"].epochs > 1 > progress["b"].epochs


@pytest.mark.parametrize("options", [{}, {"bos": 7}, {"strategy": "best_fit", "overlong": "split"}])
def test_packed_origins_say_which_tokens_stand_where(options):
    old, new = (documents().shuffle().pack(length, **options).compiled(4) for length in (16, 24))
    state = new.restore(run(old, old.init(), 3)[1], allow_changed=True)
    for row, origins in zip(new.step(state)[0]["tokens"].tolist(), new.origins(state), strict=True):
        for it in origins:
            assert row[slice(*it.row_span)] == documents()[it.index]["tokens"][slice(*it.span)].tolist()
        assert sum(stop - start for start, stop in (it.span for it in origins)) == sum(
            token not in (0, 7) for token in row
        )
