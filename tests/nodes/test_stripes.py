"""`shuffle(block="auto")`, and the stripes that `mix` and `pack` keep."""

import collections
import gzip
import json
import random

import jax
import numpy as np
import pytest

import jax_loader as jl


def write(folder, shards, first=0):
    """A token is `(shard * 100 + document) * 100 + position`. Shards have 20 to 42 documents."""
    folder.mkdir(exist_ok=True)
    for shard in (first + at for at in range(shards)):
        documents = [
            (shard * 100 + at) * 100 + np.arange(1 + (at * 7 + shard) % 13) for at in range(20 + shard * 5 % 23)
        ]
        lines = (json.dumps({"id": int(it[0]) // 100, "tokens": it.tolist()}) + "\n" for it in documents)
        (folder / f"{shard:03}.jsonl.gz").write_bytes(gzip.compress("".join(lines).encode(), mtime=0))
    return jl.read_manifest(folder)


@pytest.fixture
def web(tmp_path):
    return write(tmp_path / "web", 24, 1)


@pytest.fixture
def code(tmp_path):
    return write(tmp_path / "code", 16, 500)


def striped(source):
    return source.shuffle(block="auto", stripes=4, batch_size=8)


def tokens_in(rows):
    return rows[rows > 0].tolist()


def every_token(source):
    return sorted(token for record in source for token in record["tokens"].tolist())


def batches(source, field, steps, size=8, **options):
    with source.compiled(size, prefetch=0, threads=1, **options) as loader:
        return np.stack([batch[field] for batch, _ in loader.iterate(loader.init(3), steps)])


def shard_fetches(shards):
    """For an array of (batch, row, ...): how many shards four hosts need between them, for each that is read."""
    hosts = [set(own.ravel().tolist()) - {0} for own in np.split(shards, 4, axis=1)]
    return sum(map(len, hosts)) / len(set.union(*hosts))


@pytest.mark.parametrize("order", [{}, {"batch_size": 8}, {"batch_size": 12, "stripes": 3}])
def test_each_epoch_is_another_permutation_that_find_inverts(web, order):
    source, ids = web.select("id").shuffle(block="auto", **order), [record["id"] for record in web]
    first, second = batches(source, "id", 2, len(web))
    assert sorted(first) == sorted(second) == ids
    assert (first != second).mean() > 0.9
    loader = source.compiled(1)
    state = loader.seek(loader.init(3), step=2 * len(web))
    for number in range(0, len(web), 97):
        assert loader.find(state, number) == np.flatnonzero(np.append(first, second) == ids[number]).tolist()


def test_the_order_is_frozen(web, code):
    assert batches(striped(web.select("id")), "id", 1)[0].tolist() == [1315, 1309, 2401, 2400, 2422, 2416, 310, 307]
    mixture = jl.mix({"web": striped(web), "code": striped(code)}).select("tokens").pack(16)
    assert batches(mixture, "tokens", 3)[2, :4, 0].tolist() == [72803, 5003502, 10102, 10307]


@pytest.mark.parametrize("part", ["whole", "slice", "split", "concat", "filter"])
def test_a_shard_is_read_by_one_stripe_in_each_epoch(web, code, part):
    source = {
        "whole": lambda: web,
        "slice": lambda: web[50::2],
        "split": lambda: web.split({"train": 0.7, "val": 0.3}, stable="origin")["train"],
        "concat": lambda: jl.concat([code, web]),
        "filter": lambda: web,
    }[part]()
    source = striped(source.select("id"))
    source = source.filter(lambda record: record["id"] % 3 > 0) if part == "filter" else source
    ids = batches(source, "id", -(-2 * len(source) // 8))
    epochs = np.arange(ids.size).reshape(ids.shape) // len(source)
    for epoch in range(2):
        assert shard_fetches(ids // 100 * (epochs == epoch)) < 1.15


def test_stripes_survive_mix_and_pack(web, code):
    small = jl.from_sequence([{"id": 0, "tokens": np.array([at + 1])} for at in range(3)])
    sources = {"web": striped(web), "code": striped(code), "small": small}
    mixture = jl.mix(sources, {"web": 6, "code": 3, "small": 1})
    ids = batches(mixture.select("id"), "id", 120)
    assert shard_fetches(ids // 100) < 1.15
    assert np.bincount((ids > 0).ravel() * 1 + (ids >= 50_000).ravel()).tolist() == [96, 576, 288]
    tokens = batches(mixture.select("tokens").pack(16, window=8), "tokens", 45)
    assert shard_fetches(tokens // 10_000) < 1.15
    counts = collections.Counter(tokens_in(tokens))
    assert max(counts[at] for at in (1, 2, 3)) - min(counts[at] for at in (1, 2, 3)) <= 4
    assert max(count for token, count in counts.items() if token > 3) == 1


@pytest.mark.parametrize("strategy", ["concat", "best_fit"])
def test_a_packed_epoch_has_every_token_once(web, strategy):
    loader = striped(web).select("tokens").pack(16, strategy=strategy, window=8).compiled(8, last_batch="pad")
    *_, (_, state) = epoch = list(loader.epoch(loader.init()))
    tokens = np.stack([batch["tokens"] for batch, _ in epoch])
    assert sorted(tokens_in(tokens)) == every_token(web)
    assert shard_fetches(tokens // 10_000) < 1.5  # Stripes that end early help the others, for a shard or two.
    assert dict(loader.progress(state)["read_manifest"]) == pytest.approx(
        {"epochs": 1, "records": len(web), "tokens": len(tokens_in(tokens))}
    )
    assert loader.find(state, 0) == np.flatnonzero((tokens // 100 == 100).any((1, 2))).tolist()


def test_a_schedule_counts_the_rows_of_all_stripes(web, code):
    weights = {0: {"web": 1, "code": 0}, 24: {"web": 0, "code": 1}}
    ids = batches(jl.mix({"web": striped(web), "code": striped(code)}, weights).select("id"), "id", 5)
    assert (ids >= 50_000).mean(1).tolist() == [0, 0, 0, 1, 1]


def test_each_stripe_has_random_numbers_of_its_own(web):
    source = jl.mix({"web": striped(web)}).random_map(lambda record, rng: {"draw": rng.integers(2**30, size=1)}).pack(1)
    assert len(np.unique(batches(source, "draw", 2))) == 16


@pytest.mark.parametrize("shape", ["packed", "mixed"])
def test_guarantees(tmp_path, shape):
    source = write(tmp_path / "few", 2)[12:30].shuffle(block="auto", stripes=2, batch_size=4).select("tokens")
    if shape == "mixed":
        source = jl.mix({"a": source, "b": source})
    jl.testing.check_source(source.pack(32, window=4) if shape == "packed" else source.pad(13), steps=3)


@pytest.mark.parametrize("case", range(4))
def test_places_are_kept_through_changes(tmp_path, case):
    rng, seen, state = random.Random(case), collections.Counter(), None
    sizes, length = {"web": 8}, 16
    for _ in range(4):
        sources = {
            name: write(tmp_path / name, 0 if (tmp_path / name).exists() else 8, 100 * len(name)) for name in sizes
        }
        each = {name: striped(source).select("tokens") for name, source in sources.items()}
        source = jl.mix(each) if len(each) > 1 or case % 2 else each["web"]
        loader = source.pack(last := length, window=4).compiled(rng.choice([3, 8]), prefetch=0, threads=1)
        state = loader.restore(jax.tree.map(np.array, state), allow_changed=True) if state else loader.init(case)
        for _ in range(rng.choice([1, 2])):
            batch, state = loader.step(state)
            seen.update(tokens_in(np.asarray(batch["tokens"])))
        wanted = {token for own in sources.values() for token in every_token(own)}
        if (change := rng.choice(["pack", "join", "grow"])) == "grow":
            write(tmp_path / "web", 2, 300 + sizes["web"])
            sizes["web"] += 2
        length, sizes = 24 - length if change == "pack" else length, sizes | {"code": 8} if change == "join" else sizes
    assert max(seen.values()) == 1
    loader = source.pack(last, window=4).compiled(8, prefetch=0, threads=1)
    for batch, _ in loader.iterate(loader.restore(state), 100):
        if not (wanted := wanted - seen.keys() - set(tokens_in(np.asarray(batch["tokens"])))):
            break
    assert not wanted


def test_mistakes_are_named(web, code):
    with pytest.raises(ValueError, match='"auto" or False'):
        web.shuffle(block="shards")
    with pytest.raises(ValueError, match="go together"):
        web.shuffle(block="auto", stripes=4)
    with pytest.raises(ValueError, match="same batch_size and stripes"):
        jl.mix({"web": striped(web), "code": code.shuffle(block="auto", batch_size=16)})
    with pytest.warns(UserWarning, match="pack cannot keep its stripes after take"):
        striped(jl.concat([web, code])).take(1100).pack(16)
