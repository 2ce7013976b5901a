import itertools
import random

import numpy as np
import pytest
from nvidia.dali import fn, types

import jax_loader as jl
from jax_loader._transform import graph_executor
from tests.support import Counting, first_batch, numbers, run


def test_the_transform_is_traced_once_at_init():
    traces = []

    def transform(s):
        traces.append(jl.decoder_device())
        return {"x": s["x"] * 2}

    loader = numbers(5).compiled(2, transform=transform)
    assert not traces
    rows, state = run(loader, loader.init(), 6)
    loader.close()
    loader.step(state)
    assert (traces, rows["x"].tolist()) == (["cpu"], [2 * (at % 5) for at in range(12)])


def test_a_co_source_cycles_by_itself_and_is_read_once_a_step():
    items = Counting(3)
    extra = jl.from_sequence(items)
    loader = numbers(5).compiled(2, transform=lambda s: {"sum": 10 * s["x"] + extra()["x"]}, prefetch=0, threads=1)
    state = loader.init()
    items.reads.clear()
    rows, state = run(loader, state, 4)
    assert rows["sum"].tolist() == [10 * (at % 5) + at % 3 for at in range(8)]
    assert items.reads == [at % 3 for at in range(8)]
    assert first_batch(extra)["x"].tolist() == [0, 1, 2]
    with pytest.raises(jl.StateMismatchError, match="co-source 0"):
        numbers(5).compiled(2).step(state)


def test_co_sources_conform():
    noise = jl.from_step(lambda key: 0, lambda at: ({"n": at}, at + 1)).map(dict)
    other = numbers(3).shuffle()
    jl.testing.check_source(numbers(7).shuffle(), transform=lambda s: {"x": s["x"] + noise()["n"], "y": other()["x"]})


def test_a_co_source_is_called_once_and_only_in_a_transform():
    extra = numbers(3)
    with pytest.raises(RuntimeError, match=r"called twice.*Keep the first"):
        first_batch(numbers(4), lambda s: {"x": extra()["x"] + extra()["x"]})
    with pytest.raises(RuntimeError, match="only inside the function given as transform="):
        extra()
    with pytest.raises(RuntimeError, match="inside the transform"):
        jl.decoder_device()


def test_constants_reach_every_row():
    batch = first_batch(
        numbers(3), lambda s: {"a": 7, "b": np.ones(2), "c": types.Constant([1, 2]), "x": s["x"] + np.int32(5)}
    )
    assert {name: array.tolist() for name, array in batch.items()} == {
        "a": [7] * 3,
        "b": [[1, 1]] * 3,
        "c": [[1, 2]] * 3,
        "x": [5, 6, 7],
    }


def test_only_the_fields_that_the_graph_reaches_are_read(tmp_path):
    (tmp_path / "cat").mkdir()
    (tmp_path / "cat/a.jpg").write_bytes(b"never opened")
    source = jl.read_images(tmp_path)
    source.compiled(1, host="image").init()  # Takes the fingerprint, which samples the files.
    (tmp_path / "cat/a.jpg").unlink()
    assert first_batch(source, lambda s: {"label": s["label"] + 1})["label"].tolist() == [1]


def test_a_cpu_output_reaches_jax_without_a_copy(monkeypatch):
    addresses, dense_output = [], graph_executor.dense_output
    monkeypatch.setattr(
        graph_executor, "dense_output", lambda name, out: addresses.append(out.data_ptr()) or dense_output(name, out)
    )
    loader = jl.from_arrays({"x": np.ones((4, 4096), np.float32)}).compiled(
        4, transform=lambda s: {"x": s["x"] + 1}, prefetch=0
    )
    assert [loader.step(loader.init())[0]["x"].unsafe_buffer_pointer()] == addresses


@pytest.mark.parametrize(
    ("source", "transform", "error", "message"),
    [
        (numbers(3), lambda s: s["x"], TypeError, "must return a dict"),
        (numbers(3), lambda s: {"y": s["y"]}, ValueError, r"'y', but the source has only \['x'\]"),
        (numbers(3), lambda s: {"x": fn.cast(s["x"], dtype=types.INT64) * 2**30}, ValueError, "would wrap to 32 bits"),
        (jl.from_sequence([[1], [1, 2]]), lambda s: {"v": s["value"] + 1}, ValueError, "'v' has rows of different"),
        (jl.from_sequence(["a"]), lambda s: {"v": s["value"] + 1}, ValueError, "holds text"),
    ],
)
def test_mistakes(source, transform, error, message):
    with pytest.raises(error, match=message):
        first_batch(source, transform)


CALLS = itertools.count()
IMPURE = {
    "another 'x' when it was made a second time": lambda x: np.array(x + np.random.rand()),
    "draws from a global random generator": lambda x: np.array(x + (random.random() < 1e-9)),
    "another 'x'": lambda x: np.array(x + next(CALLS)),
}


def with_python(function, **options):
    return lambda s: {"x": fn.python_function(s["x"], function=function, **options)}


@pytest.mark.parametrize("message", IMPURE)
def test_python_that_does_not_repeat_is_refused_at_first_use(message):
    with pytest.raises(ValueError, match=rf"fn\.python_function .*{message}.*random_map.*deterministic=False"):
        numbers(4).compiled(2, transform=with_python(IMPURE[message])).init()
    assert first_batch(numbers(4), with_python(IMPURE[message]), deterministic=False)["x"].shape == (4,)


def test_python_may_take_whole_batches_but_not_mix_their_rows():
    doubled = with_python(lambda rows: [np.array(2 * row) for row in rows], batch_processing=True)
    assert first_batch(numbers(3), doubled)["x"].tolist() == [0, 2, 4]
    with pytest.raises(ValueError, match="alone than beside a second row"):
        first_batch(numbers(3), with_python(lambda rows: rows[::-1], batch_processing=True))
