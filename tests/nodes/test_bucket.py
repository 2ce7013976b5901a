import collections
import pickle

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from nvidia.dali import fn
from PIL import Image

import jax_loader as jl
from tests.support import Counting, assert_same, numbers

EDGES, SIZES = [2, 5, 9, 20], {2: 8, 5: 4, 9: 3, 20: 5}
POLICIES = ["fill", "pad", "drop", "partial"]


def clips(count=101, start=0, longest=10):
    """The bucket 20 has one record."""
    seconds = np.random.default_rng(start).integers(1, longest, count) - 0.5
    seconds[7] += 10 * (longest == 10)
    return jl.from_arrays({"x": np.arange(start, start + count), "seconds": seconds})


def mixture(weights=None, **more):
    children = {"a": clips().shuffle(), "b": clips(40, 1000, 6).shuffle(), **more}
    return jl.mix(children, weights or {"a": 3, "b": 1}).bucket("seconds", EDGES)


def real(batch, field="x"):
    return np.asarray(batch[field])[np.asarray(batch.get("valid", True)) | np.zeros(len(batch[field]), bool)].tolist()


def bucket_of(batch):
    (at,) = set(np.searchsorted(EDGES, real(batch, "seconds")))
    return EDGES[at]


def steps(loader, state, count):
    batches, states = zip(*loader.iterate(state, count), strict=True)
    return batches, [state, *states]


def by_bucket(batches, field="x"):
    found = collections.defaultdict(list)
    for batch in batches:
        found[bucket_of(batch)] += real(batch, field)
    return found


@pytest.mark.parametrize("policy", [None, "pad", "drop", "partial"])
def test_each_record_comes_once_an_epoch_and_tails_follow_last_batch(policy):
    counts = collections.Counter(EDGES[np.searchsorted(EDGES, it["seconds"])] for it in clips())
    kept = {edge: count - count % SIZES[edge] * (policy == "drop") for edge, count in counts.items()}
    with clips().shuffle().bucket("seconds", EDGES).compiled(SIZES, last_batch=policy) as loader:
        state, orders = loader.init(1), []
        for epoch in range(3):
            batches, states = zip(*loader.epoch(state), strict=True)
            state, found = states[-1], by_bucket(batches)
            assert (state.epoch, state.offset, len(batches)) == (epoch + 1, 0, loader.steps_per_epoch)
            assert {edge: (len(own), len(set(own))) for edge, own in found.items()} == {
                edge: (count, count) for edge, count in kept.items() if count
            }
            short = [batch for batch in batches if len(batch["x"]) != SIZES[bucket_of(batch)]]
            assert len(short) == sum(count % SIZES[edge] > 0 for edge, count in kept.items()) * (policy != "pad")
            orders.append(([*map(bucket_of, batches)], found[5]))
        assert all(a != b for a, b in zip(orders[0], orders[1], strict=True))
        assert sum(loader.stats().dropped.values()) == 101 - sum(kept.values())
        assert loader.seek(state, step=1) == loader.step(loader.init(1))[1]


def test_fill_runs_each_bucket_on_into_its_next_epoch():
    with clips().shuffle().bucket("seconds", EDGES).compiled(SIZES) as loader:
        batches, states = steps(loader, loader.init(), 120)
        assert all(len(batch["x"]) == SIZES[bucket_of(batch)] for batch in batches)
        for records in by_bucket(batches).values():
            count = len(set(records))
            assert len(records) // count in (states[-1].epoch, states[-1].epoch + 1) or count == 1
            assert all(len(set(own := records[at : at + count])) == len(own) for at in range(0, len(records), count))
        counts = collections.Counter(x for batch in loader.iterator(loader.init(), epochs=3) for x in real(batch))
        assert counts == dict.fromkeys(range(101), 3)


def test_buckets_keep_their_proportions_throughout_an_epoch():
    values = np.random.default_rng(0).choice([2, 5, 9], 4000, p=[0.6, 0.3, 0.1])
    with jl.from_arrays({"seconds": values}).shuffle().bucket("seconds").compiled(SIZES) as loader:
        found = by_bucket(steps(loader, loader.init(), loader.steps_per_epoch // 4)[0], "seconds")
    for value, rows in found.items():
        assert abs(len(rows) - (values == value).sum() / 4) <= 2 * SIZES[value]


SCHEDULE = {0: {"a": 1, "b": 0}, 70: {"a": 1, "b": 1}, 130: {"a": 0, "b": 1}}


@pytest.mark.parametrize("case", [*POLICIES, "mix", "schedule"])
def test_seek_equals_stepping(case):
    source = clips().shuffle().bucket("seconds", EDGES)
    source = source if case in POLICIES else mixture(SCHEDULE if case == "schedule" else None)
    with source.compiled(SIZES, last_batch=case if case in POLICIES else None) as loader:
        states = steps(loader, loader.init(2), 70)[1]
        for start, stop in np.random.default_rng(0).integers(0, 71, (60, 2)).tolist():
            start, stop = sorted((start, stop)) if case == "schedule" else (start, stop)
            assert loader.seek(states[start], step=stop) == states[stop]
        far = loader.seek(states[0], step=10**9)
        assert loader.step(far)[1] == loader.seek(states[5], step=10**9 + 1)
        if case in POLICIES[1:]:
            second = states[loader.steps_per_epoch]
            assert loader.seek(states[3], epoch=1) == loader.seek(states[-1], epoch=1) == second
            assert loader.reset(second) == second
            assert loader.step(loader.reset(states[1]))[0]["x"].tolist() == loader.step(second)[0]["x"].tolist()
        if case == "schedule":
            assert min(real(loader.step(states[-1])[0])) >= 1000 > max(real(loader.step(states[5])[0]))
            with pytest.raises(ValueError, match=r"Seek from"):
                loader.seek(states[-1], step=1)


@pytest.mark.parametrize("source", [clips().shuffle().bucket("seconds", EDGES), mixture()])
def test_other_batch_sizes_keep_the_place_and_each_row_its_randomness(source):
    source = source.random_map(lambda record, rng: {**record, "x": record["x"] + rng.random()})

    def noisy(batch):
        return {**batch, "x": batch["x"] + fn.random.uniform()}

    with source.compiled(SIZES, transform=noisy) as first, source.compiled(7, transform=noisy) as second:
        whole, states = steps(first, first.init(), 90)
        rest, later = steps(second, second.restore(states[11]), 30)
        expected, found = by_bucket(whole), by_bucket(whole[:11] + rest)
        for edge in EDGES[:3]:
            assert found[edge] == expected[edge][: len(found[edge])]
        assert len({x for batch in whole for x in real(batch)}) == sum(len(batch["x"]) for batch in whole)
        with pytest.raises(ValueError, match="other batch sizes or records before step 11"):
            second.seek(later[3], step=12)


def test_a_state_from_other_buckets_is_refused():
    state = clips().shuffle().bucket("seconds", EDGES).compiled(4).init()
    for other in (clips().shuffle().bucket("seconds", [3, 5, 9, 20]), clips().bucket("seconds", EDGES), clips()):
        with pytest.raises(jl.StateMismatchError):
            other.compiled(4).restore(state)


def test_a_mixture_keeps_its_weights_and_each_source_its_epochs():
    with mixture().compiled(SIZES) as loader:
        batches, _ = steps(loader, loader.init(), 400)
        assert {origin.source for origin in loader.origins(loader.init())} <= {"a", "b"}
    counts = collections.Counter(x for batch in batches for x in real(batch))
    assert sum(n for x, n in counts.items() if x >= 1000) / counts.total() == pytest.approx(0.25, abs=0.01)
    for own in (range(8, 101), range(1000, 1040)):
        assert np.ptp([counts[x] for x in own]) <= 2


def test_new_weights_and_sources_keep_every_other_place():
    with mixture().compiled(SIZES) as old, mixture({"a": 1, "b": 0}).compiled(SIZES) as alone:
        before, states = steps(old, old.init(), 9)
        expected = by_bucket(steps(alone, alone.init(), 60)[0])
    with mixture({"a": 1, "b": 0, "c": 1}, c=clips(30, 2000).shuffle()).compiled(SIZES) as new:
        after, _ = steps(new, new.restore(states[-1], allow_changed=["c"]), 40)
    assert {x // 1000 for batch in after for x in real(batch)} == {0, 2}
    for edge in EDGES[:3]:
        own = [x for x in by_bucket(before + after)[edge] if x < 1000]
        assert own == expected[edge][: len(own)]


@pytest.mark.parametrize(("block", "copies"), [(None, 1), (8, 1), (None, 3)])
def test_other_excluded_records_keep_the_place(block, copies):
    def loader(excluded):
        source = clips().shuffle(block=block)
        source = source if excluded is None else source.exclude(excluded)
        return source.repeat_each(copies).bucket("seconds", EDGES).compiled(6, last_batch="pad")

    def rest(loader, state):
        return by_bucket(batch for batch, _ in loader.epoch(loader.restore(state)))

    with loader(None) as whole, loader([7, *range(20, 50)]) as first, loader(range(40, 90)) as second:
        order = rest(whole, whole.init())
        assert rest(first, whole.init()) == {
            edge: [x for x in own if not 20 <= x < 50] for edge, own in order.items() if edge != 20
        }
        before, states = steps(first, first.init(), 5)
        assert first.seek(states[0], step=5) == states[-1]
        before, after = by_bucket(before), rest(second, states[-1])
        for edge, own in order.items():
            passed = own.index(before[edge][-1]) + copies if before[edge] else 0
            assert after[edge] == [x for x in own[passed:] if not 40 <= x < 90]


def test_progress_and_find():
    with mixture().compiled(SIZES) as loader:
        batches, states = steps(loader, loader.init(), 100)
        given = [x for batch in batches for x in real(batch)]
        progress = loader.progress(states[-1])
        assert progress["a"].records == (count := sum(x < 1000 for x in given))
        assert progress["b"].epochs == (len(given) - count) / 40
        assert loader.find(states[-1], jl.Origin("b", 3)) == [at for at, it in enumerate(batches) if 1003 in real(it)]
    with clips().shuffle().bucket("seconds", EDGES).compiled(SIZES) as loader:
        batches, states = steps(loader, loader.init(), 60)
        assert loader.progress(states[-1])["from_arrays"].records == sum(len(batch["x"]) for batch in batches)
        assert loader.find(states[-1], 3) == [at for at, batch in enumerate(batches) if 3 in real(batch)]


def test_steps_after_a_mixture_and_nested_mixtures_decide_the_buckets():
    inner = jl.mix({"p": numbers(20).shuffle(), "q": numbers(20, 100)})
    source = jl.mix({"a": inner, "b": numbers(20, 200).shuffle()}).map(lambda it: {**it, "kind": "eo"[it["x"] % 2]})
    with source.bucket("kind").select("x").compiled({"e": 4, "o": 8}) as loader:
        batches, _ = steps(loader, loader.init(), 30)
    assert all({4 + x % 2 * 4 for x in real(batch)} == {len(batch["x"])} for batch in batches)
    counts = np.bincount([x // 100 for batch in batches for x in real(batch)])
    np.testing.assert_allclose(counts / counts.sum(), [0.25, 0.25, 0.5], atol=0.02)


@pytest.mark.parametrize("mixed", [False, True])
def test_runs_of_copies_stay_together(mixed):
    source = jl.mix({"a": clips().shuffle(), "b": clips(9, 1000)}) if mixed else clips().shuffle()
    with source.repeat_each(3).bucket("seconds", EDGES).compiled(6) as loader:
        runs = np.array([real(batch) for batch in steps(loader, loader.init(), 20)[0]]).reshape(-1, 3)
    assert (runs == runs[:, :1]).all()
    assert len(set(runs[:, 0])) > 20


def documents():
    return jl.from_sequence([{"tokens": np.arange(1, 2 + at % 8)} for at in range(40)]).shuffle()


def shapes(batch):
    return tuple(sorted((name, it.shape, it.dtype) for name, it in batch.items()))


def test_pad_gives_each_bucket_its_edge_and_a_step_compiles_once_for_each_spec():
    source = documents().bucket(lambda it: len(it["tokens"]), [2, 4, 8]).pad(8, buckets=[2, 4])
    traced = []
    step = jax.jit(lambda batch: traced.append(shapes(batch)))
    with source.compiled({2: 8, 4: 4, 8: 1}, last_batch="pad") as loader:
        assert [spec["tokens"].shape for spec in loader.specs] == [(8, 2), (4, 4), (1, 8)]
        for batch, _ in loader.epoch(loader.init()):
            step(batch)
        assert sorted(traced) == sorted(map(shapes, loader.specs))


def test_a_row_that_does_not_fit_its_bucket_is_never_cut():
    loader = documents().bucket(lambda it: 2).pad(8, buckets=[2]).compiled(8)
    with loader, pytest.raises(jl.LoaderError, match="bucket 2 is longer"):
        loader.step(loader.init())


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "cat").mkdir()
    for at in range(10):
        pixels = np.random.default_rng(at).integers(0, 256, (24, 48, 3) if at % 3 else (48, 24, 3), np.uint8)
        Image.fromarray(pixels).save(tmp_path / "cat" / f"{at}.jpg")
    return jl.read_images(tmp_path).shuffle().bucket(lambda record: jl.vision.size(record["image"]))


def test_each_bucket_has_its_own_transform_also_in_workers(photos):
    sizes, transforms = (
        {(48, 24): 2, (24, 48): 4},
        {(48, 24): jl.vision.train((16, 8)), (24, 48): jl.vision.train((8, 16))},
    )
    with photos.compiled(sizes, transform=transforms, last_batch="pad") as loader:
        assert [spec["image"].shape for spec in loader.specs] == [(4, 8, 16, 3), (2, 16, 8, 3)]
        batches, states = steps(loader, loader.init(), 4)
        for batch, state in zip(batches, states, strict=False):
            files = [origin.index for origin in loader.origins(state) if origin]
            assert {(8, 16) if at % 3 else (16, 8) for at in files} == {batch["image"].shape[1:3]}
            assert loader.show(state)._repr_html_().count(".jpg") >= len(files)
        assert loader.batch_size == sizes
        assert "(48, 24): 2" in repr(loader) and loader._repr_html_()
    with photos.compiled(sizes, transform=transforms, last_batch="pad", workers=1) as loader:
        for (found, _), expected in zip(loader.iterate(loader.init(), 4), batches, strict=True):
            assert_same(found, expected)


def test_it_conforms_with_sizes_and_transforms_by_bucket(photos):
    transforms = {(48, 24): jl.vision.train((16, 8)), (24, 48): jl.vision.train((8, 16))}
    jl.testing.check_source(photos, transform=transforms, batch_size={(48, 24): 2, (24, 48): 4}, steps=3)


def test_all_buckets_share_a_co_source():
    noise = numbers(1000)
    transforms = {
        edge: lambda batch, edge=edge: {"noise": noise()["x"], "edge": batch["x"] * 0 + edge} for edge in EDGES
    }
    with clips().shuffle().bucket("seconds", EDGES).compiled(SIZES, transform=transforms) as loader:
        batches, states = steps(loader, loader.init(), 12)
        assert loader.seek(states[0], step=12) == states[-1]
    assert all(SIZES[int(batch["edge"][0])] == len(batch["edge"]) for batch in batches)
    assert (found := [x for batch in batches for x in real(batch, "noise")]) == list(range(len(found)))


def test_a_sharding_must_divide_every_size_and_tail():
    sharding = NamedSharding(Mesh(np.array(jax.devices()[:2]), "data"), PartitionSpec("data"))
    source = clips().shuffle().bucket("seconds", EDGES)
    with pytest.raises(ValueError, match="batch of 3 rows"):
        source.compiled(SIZES, sharding=sharding)
    with source.compiled(4, sharding=sharding) as loader, pytest.raises(ValueError, match='last_batch="pad"'):
        loader.epoch(loader.init())


@pytest.mark.filterwarnings("ignore:(Masked|Replaced) a bad record")
def test_a_record_without_a_value_is_a_bad_record():
    records = [{"x": at, "seconds": None if at == 5 else 1.0 + at % 2 * 3} for at in range(20)]
    source = jl.from_sequence(records).shuffle().bucket("seconds", EDGES)
    with source.compiled(4) as loader, pytest.raises(jl.RecordError, match=r"record 5 .*bucket\(seconds\) is null"):
        list(loader.epoch(loader.init()))
    for policy, count in (("mask", 19), ("replace", 20)):
        with source.compiled(4, on_error=policy) as loader:
            found = by_bucket(batch for batch, _ in loader.epoch(loader.init()))
        assert len(rows := found[2] + found[5]) == count
        assert set(rows) == set(range(20)) - {5}


def test_the_pass_is_stored_and_planning_reads_nothing():
    def source(items):
        return jl.from_sequence(items).shuffle().bucket("x", [100, 200, 500], version=1)

    state = source(Counting(500)).compiled(4).init()
    with source(items := Counting(500)).compiled(4, prefetch=0) as loader:
        loader.init()
        assert len(items.reads) < 50
        items.reads.clear()
        state = loader.seek(loader.restore(pickle.loads(pickle.dumps(state))), step=10**6)
        origins = loader.origins(state)
        assert not items.reads
        assert real(loader.step(state)[0]) == items.reads == [origin.index for origin in origins]


def test_a_float32_value_does_not_pass_the_edge_that_it_was_written_as():
    with jl.from_arrays({"seconds": np.float32([0.1, 0.3])}).bucket("seconds", [0.1, 0.3]).compiled(1) as loader:
        assert len(loader.specs) == 2


def test_the_order_for_a_seed_never_changes():
    def first(source):
        with source.bucket("x", [3, 11]).compiled({3: 2, 11: 3}) as loader:
            return [real(batch) for batch in steps(loader, loader.init(5), 6)[0]]

    assert first(numbers(12).shuffle()) == [[3, 0], [5, 9, 11], [2, 1], [7, 4, 10], [6, 8, 6], [3, 1]]
    mixed = jl.mix({"a": numbers(12).shuffle(), "b": numbers(6, 4)})
    assert first(mixed) == [[4, 4, 5], [2, 1], [6, 6, 7], [9, 8, 11], [9, 4, 8], [5, 7, 6]]


def test_blocks_keep_reads_local():
    with numbers(20_000).shuffle(block=100).bucket(lambda it: it["x"] % 2).compiled(200) as loader:
        assert len({x // 100 for x in real(loader.step(loader.init())[0])}) <= 16


def test_iterating_gives_each_record_once():
    assert sorted(record["x"] for record in clips().shuffle().bucket("seconds", EDGES)) == list(range(101))


@pytest.mark.parametrize(
    ("build", "error", "text"),
    [
        (lambda: clips().bucket("seconds", [4, 9]).compiled(4), ValueError, r"1 records pass .* 9.*record 7 "),
        (lambda: clips().bucket("secs"), ValueError, "secs"),
        (lambda: clips().bucket(lambda it: it["secs"]).compiled(4), jl.RecordError, "secs"),
        (lambda: clips().bucket("seconds", []), ValueError, "edges must"),
        (lambda: clips().bucket("seconds", 8), ValueError, "edges must"),
        (lambda: documents().bucket("tokens", [8]).compiled(4), jl.LoaderError, "one number, such as len"),
        (lambda: numbers(2000).bucket("x").compiled(4), ValueError, "2,000 buckets.*edges="),
        (lambda: numbers(3).bucket("x").compiled({0: 1, 1: 1}), ValueError, r"no entry for the buckets \[2\]"),
        (lambda: clips().bucket("seconds", EDGES).compiled({**SIZES, 3: 1}), ValueError, "their edges are"),
        (lambda: clips().bucket("seconds", EDGES).compiled({**SIZES, 2: 0}), ValueError, r"batch_size\[2\]"),
        (lambda: clips().bucket("seconds", EDGES).compiled(99, last_batch="drop"), ValueError, "from a bucket"),
        (lambda: clips().compiled(SIZES), TypeError, "has no buckets"),
        (lambda: jl.mix({"a": clips().bucket("x")}).compiled(4), ValueError, "Put mix"),
        (lambda: clips().random_map(lambda it, rng: it).bucket("x"), ValueError, "Bucket first"),
        (lambda: jl.mix({"a": clips()}).take(9).bucket("x"), TypeError, "has no epochs"),
        (lambda: jl.from_iterable(lambda seed: [1]).bucket("value"), TypeError, r"\.cache"),
    ],
)
def test_mistakes_are_named(build, error, text):
    with pytest.raises(error, match=text):
        build()
