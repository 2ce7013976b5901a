"""Under default arguments, values are right, or the call is refused with the argument that settles it."""

import decimal
import random

import jax
import numpy as np
import pytest

import jax_loader as jl
from tests.support import encoded, first_batch, numbers, run


def values(batches):
    return [batch["x"].tolist() for batch in batches]


def stream():
    return jl.from_iterable(lambda seed: ({"x": x} for x in range(10)))


@pytest.mark.filterwarnings("ignore:from_iterable.* has one live iterator")
@pytest.mark.parametrize("build", [lambda: numbers(10), stream])
def test_an_epoch_holds_each_record_once(build):
    once = [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    with build().compiled(4) as loader:
        batches, states = zip(*loader.epoch(loader.init()), strict=True)
        assert values(batches) == once == values(batch for batch, _ in loader.epoch(states[-1]))
        by_epoch = loader.iterator(loader.init(), by_epoch=True)
        assert [values(by_epoch), values(by_epoch)] == [once, once]
        assert np.concatenate(values(loader.iterator(loader.init(), epochs=3))).tolist() == [*range(10)] * 3
        assert loader.step(states[1])[0]["x"].tolist() == [8, 9, 0, 1]
    with build().compiled(4, last_batch="fill") as loader:
        assert values(batch for batch, _ in loader.epoch(loader.init()))[-1] == [8, 9, 0, 1]


def test_a_last_batch_that_the_sharding_cannot_take_is_refused_at_once():
    rows = jax.NamedSharding(jax.make_mesh((4,), ("data",), devices=jax.devices()[:4]), jax.P("data"))
    with pytest.raises(ValueError, match='last_batch="pad"'):
        (loader := numbers(10).compiled(8, sharding=rows)).epoch(loader.init())
    loader = numbers(12).compiled(8, sharding=rows)
    assert values(batch for batch, _ in loader.epoch(loader.init()))[-1] == [8, 9, 10, 11]


@pytest.mark.parametrize("join", [lambda a, b: jl.concat([a, b]), lambda a, b: jl.mix({"a": a, "b": b}).take(4)])
def test_joined_sources_number_their_classes_alike(tmp_path, join):
    for name in "a/cat", "a/dog", "b/dog", "b/fox":
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "0.png").write_bytes(encoded(np.zeros((2, 2), np.uint8)))
    a, b = jl.read_images(tmp_path / "a"), jl.read_images(tmp_path / "b")
    joined = join(a, b)
    assert joined.classes == ["cat", "dog", "fox"]
    batch = first_batch(joined.select("label"), host="origin")
    assert [joined.classes[it] for it in batch["label"]] == [it.key.partition("/")[0] for it in batch["origin"]]
    with pytest.raises(ValueError, match="unify_classes=False"):
        join(a, b.map(dict))


def test_windows_end_where_sequences_do():
    steps = jl.from_sequence([{"x": [0, 1, 2]}, {"x": [10, 11, 12]}]).explode("x").select("x")
    assert values(steps.window(2)) == [[0, 1], [1, 2], [10, 11], [11, 12]]
    assert [2, 10] in values(steps.window(2, cross_boundaries=True))
    assert values(numbers(6).filter(lambda row: row["x"] != 2).window(2)) == [[0, 1], [3, 4], [4, 5]]
    assert values(jl.concat([numbers(2), numbers(2, 7)]).window(2)) == [[0, 1], [7, 8]]
    with pytest.raises(ValueError, match="after split they no longer follow each other"):
        numbers(50).split({"a": 0.5, "b": 0.5})["a"].window(3)


def test_a_mixture_keeps_runs_whole():
    def grouped(first):
        return jl.from_arrays({"k": first + np.arange(64) // 4}).shuffle().group("k", 4)

    loader = jl.mix({"a": grouped(0), "b": grouped(100)}, {"a": 3, "b": 1}).compiled(6)
    keys = run(loader, loader.init(), 40)[0]["k"].reshape(-1, 4)
    assert (keys == keys[:, :1]).all()
    assert (keys[:, 0] >= 100).sum() == 15


@pytest.mark.filterwarnings("ignore:Masked")
def test_padded_and_masked_rows_hold_the_padding_values():
    source = jl.from_sequence([{"ids": [5, 6], "labels": [-100, 6]}, {"ids": [1] * 9, "labels": [1] * 9}])
    loader = source.pad(3, value={"ids": 7}).compiled(3, last_batch="pad", on_error="mask", max_bad_share=1)
    batch = loader.step(loader.init())[0]
    assert batch["ids"].tolist() == [[5, 6, 7], [7, 7, 7], [7, 7, 7]]
    assert batch["labels"].tolist() == [[-100, 6, -100], [-100] * 3, [-100] * 3]


@pytest.mark.parametrize(
    ("cut", "expected"),
    [
        (lambda it: it.pad(4, truncate=True), [1, 97, 98, 2]),
        (lambda it: it.pad(4, truncate=True, side="left"), [1, 100, 101, 2]),
        (lambda it: it.pad(4, truncate=True, keep_ends=False), [1, 97, 98, 99]),
        (lambda it: it.pack(4, strategy="best_fit", overlong="truncate"), [1, 97, 98, 2]),
    ],
)
def test_truncation_keeps_bos_and_eos_and_is_counted(cut, expected):
    source = jl.from_sequence([{"text": "abcde"}]).tokenize(lambda text: list(text.encode()), bos=1, eos=2)
    loader = cut(source).compiled(1, prefetch=0)
    assert loader.step(loader.init())[0]["tokens"].tolist() == [expected]
    assert list(loader.stats().truncated.values()) == [1]


@pytest.mark.parametrize("value", [1.7e9 + 1, 1e39, decimal.Decimal(2**53 + 1)])
def test_a_number_that_would_change_is_refused_and_host_keeps_it(value):
    source = jl.from_sequence([{"x": value}])
    with pytest.raises(jl.LoaderError, match=r"'x'.*host="):
        first_batch(source)
    assert first_batch(source, host="x")["x"].tolist() == [value]


def test_every_batch_of_integers_mixed_with_floats_equals_the_spec():
    loader = jl.concat([numbers(4), jl.from_arrays({"x": np.full(4, 0.5, np.float32)})]).compiled(2)
    batches = [batch for batch, _ in loader.epoch(loader.init())]
    assert {batch["x"].dtype for batch in batches} == {loader.spec["x"].dtype}
    assert values(batches) == [[0, 1], [2, 3], [0.5, 0.5], [0.5, 0.5]]
    unknown = jl.from_sequence([{"x": 1}, {"x": 0.5}]).compiled(1, prefetch=0)
    with pytest.raises(jl.LoaderError, match="int32 in some records and float32 in others"):
        run(unknown, unknown.init(), 2)


SHARED = np.random.default_rng()


@pytest.mark.parametrize(
    "draw",
    [
        lambda row: {"x": np.random.rand()},
        lambda row: {"x": row["x"] + (random.random() < 0.03)},
        lambda row: {"x": row["x"] + (SHARED.random() < 0.03)},
        lambda row: {"x": np.random.default_rng().random()},
    ],
)
def test_a_map_that_draws_from_a_generator_of_its_own_is_refused(draw):
    with pytest.raises(jl.LoaderError, match=r"random_map.*deterministic=False"):
        first_batch(numbers(4).map(draw))
    assert len(first_batch(numbers(4).map(draw), deterministic=False)["x"]) == 4


def test_a_map_may_draw_as_long_as_that_changes_nothing():
    late = False
    loader = numbers(8).map(lambda row: {"x": row["x"] + random.random() * late}).compiled(4, prefetch=0)
    batch, state = loader.step(loader.init())
    assert batch["x"].tolist() == [0, 1, 2, 3]
    late = True
    with pytest.raises(jl.LoaderError, match="draws from a shared random generator"):
        loader.step(state)


def test_a_random_filter_is_refused():
    with pytest.raises((ValueError, jl.LoaderError), match="random"):
        len(numbers(99).filter(lambda row: random.random() < 0.5))


def test_padding_the_bytes_of_a_file_is_refused():
    with pytest.raises(jl.LoaderError, match="'audio'"):
        first_batch(jl.from_sequence([{"audio": b"RIFF1234"}]).pad(16, fields=["audio"]))


def test_under_jit_an_index_out_of_range_is_an_error():
    loader, step = numbers(10).compiled(2), jax.jit(lambda loader, state, at: loader.step(state, at)[0]["x"])
    assert step(loader, loader.init(), np.array([3, 9])).tolist() == [3, 9]
    with pytest.raises(Exception, match="is 99, and the source has the records 0 to 9"):
        step(loader, loader.init(), np.array([3, 99])).tolist()


def test_under_jit_a_state_of_other_data_never_comes_back_usable():
    mine, other = numbers(10).compiled(2), numbers(10, 50).compiled(2)
    with pytest.raises(Exception, match=r"does not fit|other data"):
        mine.step(jax.jit(lambda loader, state: loader.step(state))(mine, other.init())[1])


def test_seek_never_crosses_a_change_of_batch_size():
    small, large = numbers(100).compiled(2), numbers(100).compiled(5)
    changed = run(small, small.init(), 10)[1]
    later = run(large, changed, 3)[1]
    assert large.seek(later, step=10).offset == 20
    with pytest.raises(ValueError, match="cannot seek back past step 10"):
        large.seek(later, step=9)


def test_seek_retraces_a_run_of_epochs():
    loader, states = numbers(10).compiled(4), []
    for _ in range(3):
        states += [state for _, state in loader.epoch(states[-1] if states else loader.init())]
    assert [loader.seek(states[-1], step=step + 1).offset for step in range(9)] == [it.offset for it in states]


def test_records_that_the_user_drops_are_counted():
    source = jl.from_sequence([{"t": [1] * size} for size in (1, 2, 9, 3, 9)]).filter(lambda row: len(row["t"]) > 1)
    loader = source.pack(5, strategy="best_fit", overlong="drop").compiled(1, prefetch=0)
    assert len(list(loader.epoch(loader.init()))) == 1
    assert loader.stats().dropped == {"filter": 1, "pack": 2}
