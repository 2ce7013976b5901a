"""Budgets, segments, padding values, BOS, indexes and stored lengths."""

import itertools
import threading

import numpy as np
import pytest

import jax_loader as jl
from tests.support import assert_same, first_batch, run

READS = []


def pairs(count=200):
    rng = np.random.default_rng(0)
    sizes = zip(rng.integers(0, 12, count), rng.integers(1, 6, count), strict=True)
    return [
        {"inputs": np.full(n, at), "targets": np.full((m, 2), -at), "targets_mask": [True] * m, "id": at}
        for at, (n, m) in enumerate(sizes)
    ]


def documents(count=60, start=0):
    def tokens(record):
        READS.append(int(record["n"]))
        return {"tokens": np.arange(record["n"] * 7 % 13) + 100 * record["n"] + 1}

    return jl.from_arrays({"n": np.arange(start, start + count)}).map(tokens)


def rows_of(source):
    return [{name: np.asarray(value).tolist() for name, value in row.items()} for row in iter(source)]


def test_each_record_is_whole_in_one_row_under_every_budget():
    items = pairs()
    packed = jl.from_sequence(items).pack({"inputs": 24, "targets": 10}, max_segments=5, value={"id": -1}, window=64)
    batch, seen = first_batch(packed), []
    assert (batch["targets"].shape[1:], batch["id"].shape[1:]) == ((10, 2), (5,))
    for row, ids in enumerate(batch["id"]):
        for segment, at in enumerate(ids[ids >= 0].tolist(), 1):
            seen.append(at)
            for name, budget in ("inputs", "inputs"), ("targets", "targets"), ("targets_mask", "targets"):
                own = batch[f"{budget}_segment_ids"][row] == segment
                np.testing.assert_array_equal(batch[name][row][own], items[at][name])
                assert batch[f"{budget}_positions"][row][own].tolist() == list(range(own.sum()))
    assert sorted(seen) == list(range(200))
    assert np.mean(batch["targets_segment_ids"] > 0) > 0.92


def test_a_field_with_no_budget_is_not_guessed_at():
    with pytest.raises(ValueError, match=r"cannot tell which of .* 'id' goes with"):
        first_batch(jl.from_sequence(pairs(5)).pack({"inputs": 24, "targets": 10}))


def test_overlong_records_under_budgets():
    source = jl.from_sequence([{"a": [1] * 3, "b": [2] * 5}, {"a": [3], "b": [4]}])
    with pytest.raises(jl.RecordError, match=r"record 0 .*5 tokens in 'b', and a row holds 4"):
        len(source.pack({"a": 4, "b": 4}))
    assert first_batch(source.pack({"a": 2, "b": 4}, overlong="drop"))["a"].tolist() == [[3, 0]]
    assert first_batch(source.pack({"a": 4, "b": 4}, overlong="truncate"))["b"].tolist() == [[2] * 4, [4, 0, 0, 0]]


@pytest.mark.parametrize("step", [lambda s, **o: s.pack(3, **o), lambda s, **o: s.pad(3, **o)])
def test_padded_labels_carry_no_loss(step):
    source = jl.from_sequence([{"tokens": [5, 6], "labels": np.array([5, 6], np.uint16)}])
    assert first_batch(step(source, value={"labels": 0}))["labels"].tolist() == [[5, 6, 0]]
    rows = step(source).compiled(2, last_batch="pad")
    assert rows.step(rows.init())[0]["labels"].tolist() == [[5, 6, -100], [-100] * 3]
    batch = first_batch(step(source))
    assert (batch["tokens"].tolist(), batch["labels"].tolist()) == ([[5, 6, 0]], [[5, 6, -100]])


def test_padding_on_the_left():
    source = jl.from_sequence([{"x": [1]}, {"x": [1, 2]}, {"x": [1, 2, 3, 4, 5]}])
    loader = source.pad(4, side="left", truncate=True, buckets=[2]).compiled(2, last_batch="partial")
    assert [batch["x"].tolist() for batch, _ in loader.epoch(loader.init())] == [[[0, 1], [1, 2]], [[2, 3, 4, 5]]]


@pytest.mark.parametrize("window", [1, 4, 100])
def test_a_row_that_continues_a_document_begins_with_bos(window):
    expected = [[]]
    for record in documents():
        for at, token in enumerate(record["tokens"].tolist()):
            if len(expected[-1]) == 5:
                expected.append([7] * (at > 0))
            expected[-1].append(token)
    expected[-1] += [0] * (5 - len(expected[-1]))
    batch = first_batch(documents().pack(5, bos=7, window=window))
    assert batch["tokens"].tolist() == expected
    assert (batch["positions"][batch["tokens"][:, 0] == 7, :2] == [0, 1]).all()
    split = jl.from_sequence([{"tokens": range(1, 7), "on": [True] * 6}]).map(lambda r: {**r, "tokens": [*r["tokens"]]})
    batch = first_batch(split.pack(3, strategy="best_fit", overlong="split", bos=7))
    assert batch["tokens"].tolist() == [[1, 2, 3], [7, 4, 5], [7, 6, 0]]
    assert batch["on"][:, 0].tolist() == [True, False, False]


@pytest.mark.parametrize("options", [{}, {"bos": 7}, {"strategy": "best_fit"}, {"max_segments": 2}])
def test_unshuffled_rows_have_an_index(options):
    expected, packed = rows_of(documents().pack(16, window=7, **options)), documents().pack(16, window=7, **options)
    assert rows_of(packed[::-1]) == expected[::-1]
    assert sorted(map(str, rows_of(packed.select("tokens").shuffle()))) == sorted(
        str({"tokens": r["tokens"]}) for r in expected
    )
    assert (
        sum(map(len, packed.split({"a": 0.5, "b": 0.5}, allow_overlap=True).values())) == len(packed) == len(expected)
    )
    for policy in ("fill", "pad"):
        loader = packed.compiled(3, last_batch=policy, prefetch=0)
        assert loader.steps_per_epoch == -(-len(expected) // 3)
        states = [loader.init(), *(state for _, state in loader.iterate(loader.init(), 30))]
        READS.clear()
        assert [loader.seek(states[9], step=step) for step in range(31)] == states
        assert loader.seek(states[0], step=10**9).epoch > 10**7
        assert not READS


@pytest.mark.parametrize(
    "build",
    [
        lambda: documents(300).shuffle(),
        lambda: jl.mix({"a": documents(70).shuffle(), "b": documents(30, 70).sample(np.arange(30))}).map(dict),
    ],
)
def test_with_stored_lengths_planning_reads_nothing(build):
    plain = build().pack(16, window=32).compiled(2, prefetch=0)
    expected, after = run(plain, plain.init(), 40)
    stored = build().pack(16, window=32, version=1).compiled(2, prefetch=0)
    assert_same(run(stored, stored.init(), 40)[0], expected)
    restarted = build().pack(16, window=32, version=1).compiled(2, prefetch=0, deterministic=False)
    READS.clear()
    assert restarted.seek(restarted.init(), step=40) == after
    assert len(READS) <= 2 * 16  # The stored lengths are checked on a few records.
    READS.clear()
    origins = restarted.origins(after)
    assert not READS
    restarted.step(after)
    assert len(READS) <= sum(map(len, origins))


@pytest.mark.parametrize("window", [1, 5, 64])
def test_a_far_seek_in_a_pack_of_a_mix_equals_stepping(window, tmp_path):
    children = {name: documents(40, 40 * at).cache(tmp_path / name).shuffle() for at, name in enumerate("ab")}
    early, late = (jl.mix(children, {"a": share, "b": 1}).pack(8, window=window).compiled(16) for share in (1, 3))
    start = late.restore(early.step(early.init())[1])
    for _, state in itertools.islice(late.iterate(start, 25), 0, None, 6):
        assert late.seek(start, step=state.step) == state


def test_a_stream_is_measured_on_the_thread_pool():
    together = threading.Barrier(2, timeout=60)
    source = jl.from_iterable(lambda seed: range(2)).map(lambda r: {"tokens": [together.wait() * 0 + 1]})
    loader = source.pack(2).compiled(1, threads=2, prefetch=0, deterministic=False)
    assert loader.step(loader.init())[0]["tokens"].tolist() == [[1, 1]]


@pytest.mark.parametrize("version", [None, 1])
def test_a_bad_record_costs_only_its_own_row(version):
    source = jl.from_arrays({"n": np.arange(6)}).map(lambda r: {"tokens": [12 // int(r["n"])] * 2})
    packed = source.pack(4, strategy="best_fit", version=version)
    with pytest.raises(jl.RecordError, match="record 0 "):
        first_batch(packed)
    with pytest.warns(UserWarning, match="Masked"):
        batch = first_batch(packed, on_error="mask")
    assert set(batch["tokens"].ravel()) == {0, 12, 6, 4, 3, 2}


@pytest.mark.parametrize(
    "step", [lambda s: s.pack(4, strategy="best_fit", overlong="truncate"), lambda s: s.pad(4, truncate=True)]
)
def test_stats_and_show_tell_which_tokens_carry_loss(step):
    masks = [[0, 0, 0, 0, 1], [0, 1, 1]]
    loader = step(jl.from_sequence([{"tokens": [9] * len(it), "loss_mask": it} for it in masks])).compiled(
        2, prefetch=0
    )
    picture = loader.show(loader.init())
    stats = loader.stats()
    assert (stats.fill, stats.loss_share, stats.lost_targets) == (7 / 8, 2 / 7, 1)
    assert "2 tokens with loss" in repr(picture)
    pale, dark, also, _ = np.asarray(picture._tiles[1].image)[0, 100::240].tolist()
    assert dark == also
    assert sum(pale) > sum(dark)


def test_zipping_separate_packs_is_refused():
    source = jl.from_sequence(pairs(9))
    with pytest.raises(ValueError, match=r"packed separately.*budget"):
        jl.zip({name: source.select(name).pack(16) for name in ("inputs", "targets")})
