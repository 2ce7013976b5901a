"""Random runs of changes, against a count of every token: none comes twice in an epoch, and none is lost.

A token is `(source * 1000 + document) * 100 + position`, so each one is unlike all others.
"""

import collections
import copy
import dataclasses
import random

import jax
import numpy as np
import pytest

import jax_loader as jl


def document(source, number):
    return (source * 1000 + number) * 100 + np.arange(1 + (number * 7 + source) % 23)


@dataclasses.dataclass(frozen=True)
class Corpus:
    number: int
    size: int
    order: tuple | None  # The arguments of `shuffle`.
    excluded: frozenset | None = None
    weight: int = 1

    def source(self):
        source = jl.from_sequence([{"tokens": document(self.number, at)} for at in range(self.size)])
        source = source if self.order is None else source.shuffle(**dict(self.order))
        return source if self.excluded is None else source.exclude(self.excluded)


@dataclasses.dataclass(frozen=True)
class Run:
    corpora: dict
    mixed: bool
    packing: dict | None
    packs_each: bool

    def source(self):
        def packed(source):
            return source.pack(**self.packing) if self.packing else source.pad(23)

        sources = {name: it.source() for name, it in self.corpora.items()}
        if not self.mixed:
            return packed(*sources.values())
        weights = {name: it.weight for name, it in self.corpora.items()}
        if self.packs_each:
            return jl.mix({name: packed(source) for name, source in sources.items()}, weights)
        return packed(jl.mix(sources, weights))


def corpus(rng, number):
    orders = [None, (), (), (("block", 4),), (("block", 4), ("stripes", 2), ("batch_size", 4))]
    return Corpus(number, rng.randint(150, 300), rng.choice(orders), weight=rng.randint(1, 3))


def packing(rng):
    window = {"window": rng.choice([1, 7, 16, 32])}
    whole, split = {"strategy": "best_fit"}, {"strategy": "best_fit", "overlong": "split"}
    return window | rng.choice(
        [
            {"length": rng.randint(4, 40)},
            {"length": rng.randint(4, 40), "bos": 1},
            {"length": rng.randint(23, 50), **whole},
            {"length": rng.randint(23, 50), "max_segments": 3},
            {"length": rng.randint(4, 12), **split},
            {"length": rng.randint(4, 12), "bos": 1, **split},
        ]
    )


def changed(run, rng, numbers):
    corpora, name = dict(run.corpora), rng.choice(sorted(run.corpora))
    own, kind = (
        corpora[name],
        rng.choice(["pack", "pack", "join", "leave", "grow", "grow", "exclude", "exclude", "weigh"]),
    )
    if kind == "pack" and run.packing:
        return dataclasses.replace(run, packing=packing(rng))
    if kind == "join":
        new = corpus(rng, next(numbers))
        corpora[f"{rng.choice('amz')}{new.number}"] = new
    elif kind == "leave" and len(corpora) > 1:
        del corpora[name]
    elif kind == "grow":
        corpora[name] = dataclasses.replace(own, size=own.size + rng.choice([1, 9, 120]))
    elif kind == "exclude":
        more = rng.sample(range(own.size), rng.choice([1, 30]))
        corpora[name] = dataclasses.replace(own, excluded=(own.excluded or frozenset()).union(more))
    else:
        corpora[name] = dataclasses.replace(own, weight=rng.randint(1, 3))
    return dataclasses.replace(run, corpora=corpora, mixed=run.mixed or kind == "join")


def tokens_of(batch):
    tokens = np.asarray(batch["tokens"]).ravel()
    return tokens[tokens > 1].tolist()


def stored(state):
    return jax.tree.map(np.array, state)


def assert_hosts_make_the_same_batch(loader, state, hosts):
    """Each plans for itself and reads only its own rows, as in a job of that size."""
    shares = []
    for rows in np.array_split(np.arange(loader.batch_size), hosts):
        with copy.copy(loader) as own:
            plan = own._compiled.opened().delivery.work.plan(own._compiled.place_of(stored(state))[0])
            shares.append(plan.spans[0].at(rows, 0).read(None)["tokens"])
    np.testing.assert_array_equal(np.concatenate(shares), loader.step(state)[0]["tokens"])


def follow(case):
    """Returns the size of the largest state."""
    rng, numbers = random.Random(case), iter(range(2, 99))
    run = Run(
        {"first": corpus(rng, 1)}, rng.random() < 0.3, packing(rng) if rng.random() < 0.85 else None, rng.random() < 0.3
    )
    seen, state, largest = collections.Counter(), None, 0
    for _ in range(rng.randint(2, 6)):
        print(case, run)
        loader = run.source().compiled(rng.randint(1, 3), prefetch=0, threads=1)
        state = loader.init(case) if state is None else loader.restore(stored(state), allow_changed=True)
        assert loader.restore(stored(state)) == state
        barred = {(it.number, at) for it in run.corpora.values() for at in it.excluded or ()}
        allowed = {it.number for it in run.corpora.values()}
        assert_hosts_make_the_same_batch(loader, state, rng.randint(1, loader.batch_size))
        start, steps = state, rng.choice([0, 1, 1, 2, 4])
        for batch, state in loader.iterate(start, steps):
            seen.update(tokens := tokens_of(batch))
            assert not {divmod(token // 100, 1000) for token in tokens} & barred
            assert {token // 100_000 for token in tokens} <= allowed
            largest = max(largest, sum(leaf.nbytes for leaf in jax.tree.leaves(state)))
        sought = loader.seek(start, step=start.step + steps)
        assert (sought, loader.progress(sought)) == (state, loader.progress(state))
        last, run = run, changed(run, rng, numbers)
    assert max(seen.values(), default=1) == 1, "a token came twice"
    assert_the_rest_of_each_epoch(last, state, seen)
    return largest


def assert_the_rest_of_each_epoch(run, state, seen):
    wanted = {
        it.number: {
            token for at in set(range(it.size)) - (it.excluded or set()) for token in document(it.number, at).tolist()
        }
        for it in run.corpora.values()
    }
    left = {number: tokens - seen.keys() for number, tokens in wanted.items()}
    loader = run.source().compiled(16, prefetch=0, threads=1)
    state = loader.restore(stored(state))
    if not run.mixed:
        rest = [token for batch, _ in loader.epoch(state) for token in tokens_of(batch)]
        assert sorted(rest) == sorted(*left.values())
        return
    # Only a window that holds the end of one epoch and the start of the next may give them out of order.
    slack = 23 * run.packing["window"] if run.packing and not run.packs_each else 0
    early = collections.Counter()
    while any(left.values()):
        batch, state = loader.step(state)
        for token in tokens_of(batch):
            own = left[number := token // 100_000]
            early[number] += bool(own) and token not in own
            own.discard(token)
            assert early[number] <= slack * ("strategy" in (run.packing or ()) or "max_segments" in (run.packing or ()))


@pytest.mark.parametrize("group", range(4))
def test_no_token_is_repeated_or_lost(group):
    assert max(map(follow, range(20 * group, 20 * group + 20))) < 1500
