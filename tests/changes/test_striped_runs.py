"""Records are added to and excluded from sources whose stripes are mixed and packed apart."""

import collections
import json
import random

import jax
import numpy as np
import pytest

import jax_loader as jl
from jax_loader._nodes.map import Map
from tests.nodes.test_stripes import batches, every_token, shard_fetches, striped, tokens_in, write


def write_plain(folder, shard, documents):
    """A token is `(shard * 1000 + document) * 10 + position`."""
    folder.mkdir(exist_ok=True)
    rows = ((shard * 1000 + at) * 10 + np.arange(1 + at * 7 % 5) for at in range(documents))
    (folder / f"{shard:03}.jsonl").write_text("".join(json.dumps({"tokens": it.tolist()}) + "\n" for it in rows))
    return jl.read_manifest(folder)


def loader_of(source, size=8):
    return source.compiled(size, prefetch=0, threads=1)


def stored(state):
    return jax.tree.map(np.array, state)


def rest_of_epoch(loader, state):
    pairs = list(loader.epoch(state))
    return sorted(token for batch, _ in pairs for token in tokens_in(np.asarray(batch["tokens"]))), pairs[-1][1]


@pytest.mark.parametrize("added", [1, 3, 37, 900])  # Fewer than the stripes, and enough to double the blocks' size.
def test_a_shard_of_any_size_joins_the_epoch(tmp_path, added):
    old = loader_of(striped(write_plain(tmp_path, 1, 999)).pack(64, window=16))
    batch, state = old.step(old.init())
    new = loader_of(striped(source := write_plain(tmp_path, 2, added)).pack(64, window=16))
    rest, state = rest_of_epoch(new, new.restore(stored(state), allow_changed=True))
    assert sorted(rest + tokens_in(np.asarray(batch["tokens"]))) == every_token(source)
    assert rest_of_epoch(new, state)[0] == every_token(source)


def test_stripes_that_stand_in_different_epochs_agree_on_each(tmp_path):
    old = loader_of(striped(before := write(tmp_path, 6, 1)).select("tokens").pack(32, window=4), 1)
    pairs, old_tokens = list(old.epoch(old.init())), set(every_token(before))
    new = loader_of(striped(source := write(tmp_path, 2, 7)).select("tokens").pack(32, window=4), 64)
    apart = 0
    for steps in range(len(pairs) - 4, len(pairs)):
        state = pairs[steps - 1][1]
        apart += len({own.epoch for own in old._compiled.place_of(state)[0].cursors[0].children}) > 1
        rest, state = rest_of_epoch(new, new.restore(stored(state), allow_changed=True))
        given = rest + [token for batch, _ in pairs[:steps] for token in tokens_in(np.asarray(batch["tokens"]))]
        assert len(set(given)) == len(given)
        assert old_tokens <= set(given)
        for _ in range(2):
            whole, state = rest_of_epoch(new, state)
            assert whole == every_token(source)
    assert apart


def test_exclude_keeps_the_stripes(tmp_path):
    web, code = write(tmp_path / "web", 24, 1), write(tmp_path / "code", 16, 500)
    small = jl.from_sequence([{"tokens": np.array([at + 1])} for at in range(3)])
    sources = {"web": striped(web).exclude(range(0, len(web), 3)), "code": striped(code), "small": small.exclude([1])}
    mixture = jl.mix({name: it.select("tokens") for name, it in sources.items()}, {"web": 5, "code": 4, "small": 1})
    tokens = batches(mixture.pack(16, window=8), "tokens", 30)
    assert shard_fetches(tokens // 10_000) < 1.15
    counts = collections.Counter(tokens_in(tokens))
    assert not counts.keys() & {2, *every_token(web[::3])}
    assert min(counts[1], counts[3]) > 10
    assert max(count for token, count in counts.items() if token > 3) == 1


@pytest.mark.parametrize("shape", ["packed", "mixed"])
def test_guarantees(tmp_path, shape):
    source = write(tmp_path, 2)[12:30].shuffle(block="auto", stripes=2, batch_size=4).exclude([0, 1, 2, 9])
    source = jl.mix({"a": source, "b": source}) if shape == "mixed" else source
    source = source.select("tokens")
    jl.testing.check_source(source.pack(32, window=4) if shape == "packed" else source.pad(13), steps=3)


def test_seek_goes_both_ways_through_epochs_of_unequal_length(tmp_path):
    source = write(tmp_path, 3).select("id").shuffle(block="auto", stripes=4, batch_size=8).exclude(range(5, 60))
    loader = jl.mix({"only": source}).compiled(8, prefetch=0)
    states = [loader.init(), *(state for _, state in loader.iterate(loader.init(), 20))]
    assert [loader.seek(states[10], step=step) for step in range(21)] == states


def test_no_excluded_record_replaces_a_bad_one(tmp_path):
    def checked(record):
        if record["id"] % 10 == 0:
            raise ValueError("bad")
        return record

    corpus = write(tmp_path, 4, 1).select("id")
    source = jl.mix({"only": striped(corpus).map(checked).exclude(range(1, len(corpus), 2))})
    with pytest.warns(UserWarning, match="bad"):
        ids = batches(source, "id", 6, on_error="replace")
    assert set(ids.ravel().tolist()) <= {id_ for record in corpus[::2] if (id_ := int(record["id"])) % 10}


def test_a_stripe_that_never_has_a_record_is_named(tmp_path):
    source = write(tmp_path, 1).shuffle(block="auto", stripes=4, batch_size=8).exclude(range(1, 20))
    with pytest.raises(ValueError, match="leaves one of 4 stripes no records"):
        jl.mix({"only": source}).select("id").compiled(8).init()


@pytest.mark.parametrize("case", range(8))
def test_no_token_is_repeated_or_lost(tmp_path, case):
    rng, seen, state, excluded = random.Random(case), collections.Counter(), None, set()
    corpus, mixed = write_plain(tmp_path, 1, 600), case % 3 == 0
    for shard in range(2, 7):
        source = striped(corpus).exclude(excluded) if excluded else striped(corpus)
        packing = {"strategy": rng.choice(["concat", "best_fit"]), "window": rng.choice([1, 5, 16])}
        source = (jl.mix({"web": source}) if mixed else source).pack(rng.randint(5, 12), **packing)
        loader, last = loader_of(source, rng.choice([3, 8])), corpus
        state = loader.restore(stored(state), allow_changed=True) if state else loader.init(case)
        assert loader.restore(stored(state)) == state
        barred = set(every_token(corpus[sorted(excluded)])) if excluded else set()
        for _ in range(rng.choice([0, 1, 2])):
            batch, state = loader.step(state)
            seen.update(tokens := tokens_in(np.asarray(batch["tokens"])))
            assert not barred.intersection(tokens)
        if shard < 6 and rng.random() < 0.6:
            corpus = write_plain(tmp_path, shard, rng.choice([2, 30, 500]))
        if rng.random() < 0.7:
            excluded |= set(rng.sample(range(len(corpus)), rng.choice([1, 80])))
    assert max(seen.values(), default=1) == 1
    wanted, loader = set(every_token(last)) - barred - seen.keys(), loader_of(source, 64)
    if mixed:
        for batch, _ in loader.iterate(loader.restore(state), 100):
            if not (wanted := wanted - set(tokens_in(np.asarray(batch["tokens"])))):
                break
        assert not wanted
    else:
        assert rest_of_epoch(loader, loader.restore(state))[0] == sorted(wanted)


@pytest.mark.parametrize("case", [70, 96])
def test_each_epoch_of_a_small_source_in_a_mixture_has_each_token_once(tmp_path, monkeypatch, case):
    """Its stripes drift apart by whole epochs, and a window holds several."""

    def with_epochs(_, rows, wanted):
        tokens = rows.inner.read(wanted)["tokens"]
        return {"tokens": [own + epoch * 10**6 for own, epoch in zip(tokens, rows.epochs.tolist(), strict=True)]}

    def step(state):
        batch, state = loader.step(state)
        seen.update(np.asarray(batch["tokens"]).ravel().tolist())
        return state

    monkeypatch.setattr(Map, "apply", with_epochs)
    rng, seen, state, excluded = random.Random(case), collections.Counter(), None, set()
    old = every_token(corpus := write_plain(tmp_path, 1, rng.choice([17, 40, 90])))
    for shard in range(2, 7):
        source = striped(corpus).map(dict)
        mixture = jl.mix({"web": source.exclude(excluded) if excluded else source})
        loader = loader_of(mixture.pack(rng.randint(5, 12), window=rng.choice([1, 3, 16])), rng.choice([1, 3, 8]))
        state = loader.restore(stored(state), allow_changed=True) if state else loader.init(case)
        for _ in range(rng.choice([0, 1, 3, 9])):
            state = step(state)
        if rng.random() < 0.7:
            corpus = write_plain(tmp_path, shard, rng.choice([1, 5, 30]))
        if rng.random() < 0.4:
            excluded |= set(rng.sample(range(len(corpus)), 2))
    epochs, loader = max(seen) // 10**6 + 1, loader_of(mixture.pack(50, window=16))
    state = loader.restore(state, allow_changed=True)
    while loader.progress(state)["web"].epochs < 2 * epochs + 2:
        state = step(state)
    assert max(seen.values()) == 1
    kept = set(old) - set(every_token(corpus[sorted(excluded)]) if excluded else ())
    assert {epoch * 10**6 + token for epoch in range(epochs) for token in kept} <= seen.keys()
