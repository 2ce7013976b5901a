import numpy as np
import pytest

import jax_loader as jl
from tests.support import Counting, numbers, run


def values(source):
    return [int(record["x"]) for record in source]


@pytest.mark.parametrize("shuffle_first", [False, True])
@pytest.mark.parametrize("stable", [None, False])
def test_a_split_keeps_its_members_over_epochs_and_seeds(shuffle_first, stable):
    shares = {"train": 0.75, "val": 0.25}
    parts = (numbers(20).shuffle() if shuffle_first else numbers(20)).split(shares, stable=stable)
    assert stable is None or [len(part) for part in parts.values()] == [15, 5]
    members = {}
    for name in parts:
        size = len(parts[name])
        loader = (parts[name] if shuffle_first else parts[name].shuffle()).compiled(size)
        epochs = [run(loader, loader.init(seed), 5)[0]["x"].reshape(5, size) for seed in (0, 1)]
        (members[name],) = {frozenset(epoch) for epoch in np.concatenate(epochs).tolist()}
        assert len({tuple(epoch) for epoch in epochs[0].tolist()}) > 1
    assert sorted(members["train"] | members["val"]) == list(range(20))
    assert members["val"] == set(values(numbers(20).split({"val": 0.25, "train": 0.75}, stable=stable)["val"]))
    assert members["val"] != set(values(numbers(20).split(shares, seed=1, stable=stable)["val"]))


@pytest.mark.parametrize("part", [slice(2, 7), slice(None, -3), slice(None, None, -3), slice(8, 99), slice(5, 2)])
def test_slices_are_pythons(part):
    assert values(numbers(10)[part]) == list(range(10))[part]
    assert values(numbers(10)[1:][part]) == list(range(10))[1:][part]


def test_indexing():
    assert (numbers(10)[3], numbers(10)[-1], numbers(10)[np.int32(2)]) == ({"x": 3}, {"x": 9}, {"x": 2})
    with pytest.raises(IndexError, match="no record 10"):
        numbers(10)[10]


def test_steps_that_keep_order_leave_the_shuffle_alone():
    assert values(numbers(30).map(dict).shuffle().select("x")) == values(numbers(30).shuffle())


def test_a_source_used_twice_forks():
    shuffled = numbers(30).shuffle()
    loader = jl.zip({"a": shuffled, "b": shuffled}).compiled(30)
    batch, _ = loader.step(loader.init())
    assert batch["a/x"].tolist() != batch["b/x"].tolist()
    assert sorted(batch["a/x"].tolist()) == sorted(batch["b/x"].tolist()) == list(range(30))
    assert [origin.source for origin in loader.origins(loader.init())[0]] == ["a", "b"]


def test_a_record_that_two_uses_need_is_read_once():
    items = Counting(12)
    source = jl.from_sequence(items)
    loader = jl.zip({"a": source, "b": source.map(lambda record: {"y": -record["x"]})}).compiled(4, prefetch=0)
    batch, _ = loader.step(loader.init())
    assert (batch["a/x"].tolist(), batch["b/y"].tolist()) == ([0, 1, 2, 3], [0, -1, -2, -3])
    assert sorted(items.reads) == [0, 1, 2, 3]


def test_zipped_streams_must_end_together():
    loader = jl.zip({"long": numbers(9), "short": jl.from_iterable(lambda seed: range(6))}).compiled(3)
    with pytest.raises(jl.LoaderError, match="'short' ended first, after 6 rows"):
        run(loader, loader.init(), 3)


def stream():
    return jl.from_iterable(lambda seed: range(5))


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: numbers(9).shuffle()[:3], ValueError, r"\.split"),
        (lambda: numbers(9).shuffle().map(dict)[:3], ValueError, r"\.split"),
        (lambda: numbers(9).shuffle().take(5).split({"a": 0.5, "b": 0.5}), ValueError, "Split first"),
        (lambda: numbers(9).split({"a": 0.5, "b": 0.6}), ValueError, "add up to 1"),
        (lambda: numbers(3).split({"a": 0.99, "b": 0.01}), ValueError, "'b' would be empty"),
        (lambda: numbers(3).split([0.5, 0.5]), TypeError, "dict of shares"),
        (lambda: stream().shuffle(), TypeError, r"\.cache"),
        (lambda: stream()[:2], TypeError, r"\.cache"),
        (lambda: stream().split({"a": 1}), TypeError, r"\.cache"),
        (lambda: len(stream()), TypeError, "unknown length"),
        (lambda: numbers(3).take(0), ValueError, "at least 1"),
        (lambda: jl.zip({"a": numbers(3), "b": numbers(4)}), ValueError, "'a': 3, 'b': 4"),
        (lambda: jl.zip({"a": [1]}), TypeError, "from_sequence"),
        (lambda: jl.concat([jl.mix({"a": numbers(3)})]), ValueError, "endless"),
    ],
)
def test_refusals(build, error, message):
    with pytest.raises(error, match=message):
        build()
