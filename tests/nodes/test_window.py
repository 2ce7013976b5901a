"""`window`, `explode` and `group`."""

import jax
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import jax_loader as jl
from tests.support import assert_same, encoded, first_batch, numbers, run

SERIES = np.arange(120, dtype=np.float32).reshape(40, 3)


class Noting(jl.Reader):
    def __init__(self):
        self.reads = []

    def __len__(self):
        return 100

    def fields(self):
        return dict.fromkeys(["image", "action", "task"], "number")

    def read(self, indices, wanted):
        self.reads.append((indices.tolist(), set(wanted)))
        return dict.fromkeys(wanted, indices)


@pytest.mark.parametrize(("length", "stride"), [(1, 1), (5, 1), (7, 3), (40, 9)])
def test_windows_equal_numpys(length, stride, tmp_path):
    np.savez(tmp_path / "a.npz", x=SERIES)
    expected = {"x": sliding_window_view(SERIES, length, axis=0)[::stride].swapaxes(1, 2)}
    arrays = jl.from_arrays({"x": SERIES})
    for source in arrays, arrays.map(dict), jl.read_numpy(tmp_path / "a.npz"), arrays.cache(tmp_path / "cache"):
        assert_same(first_batch(source.window(length, stride=stride)), expected)


def test_edges_repeat_and_are_marked_also_under_jit():
    source = jl.from_arrays({"obs": {"x": np.arange(5)}, "episode": np.array([7, 7, 7, 2, 2])})
    source = source.window({"obs": [-1, 0, 2]}, by="episode", edge="repeat")
    batch = first_batch(source)
    assert batch["obs/x"].tolist() == [[0, 0, 2], [0, 1, 2], [1, 2, 2], [3, 3, 4], [3, 4, 4]]
    assert batch["obs/x_valid"].astype(int).tolist() == [[0, 1, 1], [1, 1, 0], [1, 1, 0], [0, 1, 0], [1, 1, 0]]
    assert batch["episode"].tolist() == [7, 7, 7, 2, 2]
    assert_same(first_batch(source.select("obs/x_valid")), {"obs/x_valid": batch["obs/x_valid"]})
    loader = source.shuffle().compiled(3)
    assert_same(jax.jit(loader.step)(loader.init())[0], loader.step(loader.init())[0])


def test_each_record_is_read_once_with_only_the_fields_that_it_gives():
    source = jl.from_reader(reader := Noting()).window({"image": [-1, 0], "action": range(4)})[[9, 10, 49]]
    batch = first_batch(source, prefetch=0)
    assert (batch["image"][2].tolist(), batch["action"][1].tolist()) == ([49, 50], [11, 12, 13, 14])
    expected = [([9, 49], {"image"}), ([10, 11, 50], set(reader.fields())), ([12, 13, 14, 51, 52, 53], {"action"})]
    assert sorted(reader.reads, key=lambda read: read[0]) == expected


def test_fields_with_equal_offsets_share_one_read_of_their_episodes():
    class Episodes(Noting):
        def read(self, indices, wanted):
            return {name: 10 * column[:, None] + np.arange(5) for name, column in super().read(indices, wanted).items()}

    steps = jl.from_reader(reader := Episodes()).explode("image", "action", "task")
    loader = steps.window({"image": 2, "action": [0, 1]}, by="parent").compiled(2, prefetch=0)
    _, state = loader.step(loader.init())
    reader.reads.clear()
    batch, _ = loader.step(state)
    assert batch["image"].tolist() == batch["action"].tolist() == [[2, 3], [3, 4]]
    assert reader.reads == [([0], {"image", "action"}), ([0], {"task"})]


def test_randomness_before_a_window_follows_each_rows_epoch():
    source = numbers(4).random_map(lambda r, rng: {"x": rng.random()})
    plain, windows = source.compiled(8), source.window(2).compiled(6)
    values = run(plain, plain.init(), 1)[0]["x"].reshape(2, 4)
    np.testing.assert_array_equal(
        run(windows, windows.init(), 1)[0]["x"], sliding_window_view(values, 2, 1).reshape(6, 2)
    )


def test_no_window_crosses_a_real_episode(shared):
    source = jl.read_arrow(shared / "arrow/hf_pusht_image")
    source = jl.concat([source, source.map(lambda r: {**r, "episode_index": r["episode_index"] + 100})])
    offsets = {"episode_index": range(-1, 16), "frame_index": range(-1, 16), "observation.image": [-1, 0]}
    windows = source.window(offsets, by="episode_index").shuffle()
    batch = first_batch(windows, jl.vision.train(8, field="observation.image"))
    assert batch["observation.image"].shape == (2 * (161 - 16), 2, 8, 8, 3)
    assert not np.diff(batch["episode_index"]).any()
    assert (np.diff(batch["frame_index"]) == 1).all()


@pytest.mark.parametrize("as_given", [encoded, np.asarray])
@pytest.mark.parametrize("preset", [jl.vision.train(8, augment="rand_augment"), jl.vision.eval(8)])
@pytest.mark.parametrize("on_host", [True, False])
def test_all_frames_of_a_row_get_its_draws(as_given, preset, on_host):
    pixels = np.random.default_rng(0).integers(0, 256, (9, 20, 24, 3), np.uint8)
    source = jl.from_sequence([{"image": as_given(image), "at": at} for at, image in enumerate(pixels)])
    transform = preset if on_host else lambda s: preset(s)
    batch = first_batch(source.window({"image": 3}), transform)
    assert batch["at"].tolist() == list(range(7))
    for frame in (0, 2):
        np.testing.assert_array_equal(
            batch["image"][:, frame], first_batch(source[frame : frame + 7], transform)["image"]
        )


def test_cameras_have_windows_of_their_own_lengths_in_a_batch_of_several_runs():
    pixels = np.random.default_rng(0).integers(0, 256, (42, 2, 12, 12, 3), np.uint8)
    files = [{"a": encoded(a, "BMP"), "b": encoded(b, "BMP")} for a, b in pixels]  # DALI takes 31 of these at a time.
    windows = jl.from_sequence(files).window({"a": 3, "b": [0, 2]})
    batch = first_batch(windows, lambda s: {name: jl.vision.resize(s[name], 12, dtype="uint8") for name in "ab"})
    np.testing.assert_array_equal(batch["a"], pixels[np.arange(40)[:, None] + [0, 1, 2], 0])
    np.testing.assert_array_equal(batch["b"], pixels[np.arange(40)[:, None] + [0, 2], 1])


def test_explode_gives_elements_beside_their_parents():
    items = [{"s": {"a": np.arange(n) + 10 * n, "t": ["x"] * n}, "id": n} for n in (2, 0, 1)]
    assert list(jl.from_sequence(items).explode("s")) == [
        {"s/a": a, "s/t": "x", "id": n, "parent": parent} for a, n, parent in ((20, 2, 0), (21, 2, 0), (10, 1, 2))
    ]
    assert_same(first_batch(jl.from_arrays({"x": SERIES}).explode("x").select("x")), {"x": SERIES.ravel()})


def test_groups_share_a_value_and_rotate_their_remainders():
    source = jl.from_arrays({"x": np.arange(700), "k": np.repeat([5, 1, 9], [7, 390, 303])}).shuffle().group("k", 4)
    loader = source.compiled(len(source))
    rows = run(loader, loader.init(), 12)[0]
    assert len(source) == 4 + 388 + 300
    assert not np.diff(rows["k"].reshape(-1, 4)).any()
    assert all(len(set(epoch)) == len(source) for epoch in rows["x"].reshape(12, -1))
    assert len(set(rows["x"])) == 700
    assert np.count_nonzero(np.diff(rows["k"][: len(source) : 4])) > 50


@pytest.mark.filterwarnings("ignore:Replaced")
def test_a_substitute_comes_from_the_same_run():
    source = jl.from_arrays({"x": np.arange(40), "k": np.arange(40) % 10}).shuffle().group("k", 4)
    batch = first_batch(source.map(lambda r: {**r, "y": 1 // int(r["x"] % 7)}), on_error="replace")
    assert not np.diff(batch["k"].reshape(-1, 4)).any()


def test_a_value_that_would_never_be_given_is_refused():
    source = jl.from_arrays({"k": [0, 0, 1]})
    with pytest.raises(ValueError, match=r'never give 1 record.*remainder="repeat"'):
        len(source.group("k", 2))
    assert first_batch(source.group("k", 2, remainder="repeat"))["k"].tolist() == [0, 0, 1, 1]
    loader = source.group("k", 2, remainder="drop").compiled(2, prefetch=0)
    assert loader.step(loader.init())[0]["k"].tolist() == [0, 0]
    assert loader.stats().dropped == {"group_by": 1}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: numbers(5).window(6), "spans 6 records, and the longest run has 5"),
        (lambda: numbers(5).window({"y": 2}), "no field 'y'"),
        (lambda: numbers(5).map(dict).window({"y": 2}), "no field 'y'"),
        (lambda: numbers(5).window({"x": [0.5]}), "offsets for 'x' must be"),
        (lambda: numbers(5).shuffle().window(2), "Shuffle afterwards"),
        (lambda: jl.mix({"a": numbers(5)}).window(2), "needs an index"),
        (lambda: jl.from_arrays({"x": [1], "x_valid": [1]}).window(1, edge="repeat"), "already have"),
        (lambda: numbers(5).explode("x"), r"record 0 .*'x', which is a single"),
        (lambda: jl.from_sequence([{"a": [1], "b": [1, 2]}]).explode("a", "b"), "'b' has 2 elements"),
        (lambda: jl.from_arrays({"x": SERIES}).explode("x").explode("x"), "'parent', which the records already"),
        (lambda: numbers(5).group("x", 2), "is empty: no value has more than 1"),
        (lambda: numbers(5).random_map(lambda r, _: r).group("x", 1), "cannot follow random_map"),
    ],
)
def test_refusals(build, message):
    with pytest.raises((ValueError, TypeError, jl.RecordError), match=message):
        first_batch(build())
