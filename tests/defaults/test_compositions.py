"""Random chains of every step under default arguments: each step is refused, or does what a plain model says.

A record's number is `100 * sequence + place`, so a row tells which records and sequences it came from.
"""

import collections
import dataclasses
import itertools
import random

import numpy as np
import pytest

import jax_loader as jl

REFUSALS = ValueError, TypeError, jl.LoaderError


@dataclasses.dataclass(frozen=True)
class Chain:
    source: jl.Source
    text: str
    episodes: bool  # A whole sequence is one unit.
    run: int = 1
    endless: bool = False

    def then(self, text, source, **changes):
        return dataclasses.replace(self, source=source, text=f"{self.text}.{text}", **changes)

    def rows(self):
        found = itertools.islice(self.source, 60 if self.endless else None)
        return [tuple(int(x) for x in np.ravel(row["x"]) if x) for row in found]


def start(rng, first):
    sequences = [100 * (first + at) + np.arange(1, rng.randint(3, 9)) for at in range(rng.randint(5, 8))]
    if rng.random() < 0.5:
        return Chain(jl.from_sequence([{"x": own} for own in sequences]).explode("x").select("x"), "episodes", True)
    return Chain(jl.concat([jl.from_arrays({"x": own}) for own in sequences]), "series", False)


def key(row):
    return row[0] % 2


def records(rows):
    return {x for row in rows for x in row}


def same_rows(text, build):
    def step(chain, rows, rng):
        after = chain.then(text, build(chain.source))
        assert chain.endless or sorted(after.rows()) == sorted(rows)
        return after

    return step


def filtered(chain, rows, rng):
    after = chain.then("filter", chain.source.filter(lambda row: np.ravel(row["x"])[0] % 4 != 3))
    assert chain.endless or sorted(after.rows()) == sorted(row for row in rows if row[0] % 4 != 3)
    return after


def sliced(chain, rows, rng):
    after = chain.then("slice", chain.source[(first := rng.randrange(4)) :])
    assert after.rows() == rows[first:]
    return after


def repeated(chain, rows, rng):
    after = chain.then("indices", chain.source[[*range(len(rows)), 0, 0]])
    assert after.rows() == [*rows, rows[0], rows[0]]
    return after


def taken(chain, rows, rng):
    after = chain.then("take", chain.source.take(count := rng.randint(9, 30)), endless=False)
    assert after.rows()[: len(rows)] == rows[:count]  # A stream of unknown length runs on into its next epoch.
    return after


def concatenated(chain, rows, rng):
    other = rng.choice([chain, start(rng, 20 + 10 * len(chain.text))])
    source = jl.concat([chain.source, other.source])
    after = chain.then(f"concat({other.text})", source, episodes=chain.episodes and other.episodes)
    assert sorted(after.rows()) == sorted(rows + other.rows())
    return after


def zipped(chain, rows, rng):
    after = chain.then("zip", jl.zip({"a": chain.source, "b": chain.source}).select("a/x").rename({"a/x": "x"}))
    assert chain.endless or sorted(after.rows()) == sorted(rows)
    return after


def mixed(chain, rows, rng):
    return chain.then("mix", jl.mix({"a": chain.source, "b": chain.source}, {"a": 2, "b": 1}), endless=True)


def sampled(chain, rows, rng):
    after = chain.then("sample", chain.source.sample(np.ones(len(chain.source))), endless=True)
    assert set(after.rows()) <= set(rows)
    return after


def windowed(chain, rows, rng):
    if any(len(row) != 1 for row in rows) or "pack" in chain.text:
        return chain
    after = chain.then("window", chain.source.window(2, stride=rng.choice([1, 1, 2])), run=1)
    assert all(second == first + 1 for first, second in after.rows()), "a window crosses a boundary or a gap"
    return after


def grouped(chain, rows, rng):
    source = chain.source.map(lambda row: {**row, "key": np.ravel(row["x"])[0] % 2})
    source = source.group("key", size := rng.choice([2, 3]), remainder="repeat").select("x")
    after = chain.then(f"group({size})", source, run=size)
    assert set(after.rows()) == set(rows)
    return after


def packed(chain, rows, rng):
    source = chain.source.map(lambda row: {"x": np.ravel(row["x"])})
    after = chain.then("pack", source.pack(5, strategy=rng.choice(["concat", "best_fit"])).select("x"), run=1)
    found = after.rows()
    assert chain.endless or sorted(itertools.chain(*found)) == sorted(itertools.chain(*rows))
    return after


def split(chain, rows, rng):
    stable = rng.choice([None, None, False])
    parts = chain.source.split({"a": 0.6, "b": 0.4}, seed=rng.randrange(9), stable=stable)
    first, second = (chain.then(f"split({stable})", part) for part in parts.values())
    assert sorted(first.rows() + second.rows()) == sorted(rows)
    units = [{x // 100 if chain.episodes else x for x in records(part.rows())} for part in (first, second)]
    assert not units[0] & units[1], "a unit is on both sides"
    return first


STEPS = [
    *[same_rows("shuffle", jl.Source.shuffle)] * 2,
    same_rows("map", lambda source: source.map(dict)),
    same_rows("random_map", lambda source: source.random_map(lambda row, rng: row)),
    same_rows("cache", lambda source: source.cache(memory=10**6)),
    *[filtered, sliced, repeated, taken, concatenated, zipped, mixed, sampled, packed],
    *[windowed, grouped, split, split] * 2,
]


def assert_whole_runs(chain):
    keys = [key(row) for row in chain.rows()]
    runs = [set(keys[at : at + chain.run]) for at in range(0, len(keys), chain.run)]
    assert all(len(run) == 1 for run in runs), "a run is broken"


def assert_each_row_once(chain, size):
    def last(row):
        return {"last": max(np.ravel(row["x"]))}

    with chain.source.map(last).compiled(size, prefetch=0, threads=1) as loader:
        found = [x for batch, _ in loader.epoch(loader.init()) for x in batch["last"].tolist()]
    assert found == [max(row) for row in chain.rows()]


@pytest.mark.parametrize("group", range(4))
def test_a_chain_is_refused_or_right(group):
    done = collections.Counter()
    for case in range(60 * group, 60 * group + 60):
        chain = start(rng := random.Random(case), 1)
        for step in rng.choices(STEPS, k=5):
            print(case, chain.text, step.__name__)
            rows = chain.rows()
            try:
                after = step(chain, rows, rng)
                after.rows()
            except REFUSALS as error:
                print("refused:", error)
                continue
            chain = after
            done[step] += 1
            if chain.run > 1 and "concat" not in chain.text.rpartition("group")[2]:
                assert_whole_runs(chain)
        if not chain.endless:
            assert_each_row_once(chain, rng.randint(2, 7))
    assert min(done[step] for step in STEPS) >= 3, "refusing everything would pass too"
