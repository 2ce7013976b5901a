"""A cache knows what its source knew about its rows, with or without that source."""

import numpy as np
import pytest

import jax_loader as jl
from tests.frozen.release_2_stores import STORED
from tests.support import first_batch

SHARES = {"train": 0.5, "val": 0.5}


@pytest.fixture(params=["cache", "read_cache"])
def cached(request, tmp_path):
    def through(source, **options):
        written = source.cache(tmp_path / "cache", shard_records=16, **options)
        return written if request.param == "cache" else jl.read_cache(tmp_path / "cache")

    return through


def episodes():
    return jl.from_sequence([{"x": np.arange(6) + 100 * at} for at in range(20)]).explode("x")


def windows(source):
    return [record["x"].tolist() for record in source.window({"x": [0, 1, 2]})]


@pytest.mark.parametrize("stable", [True, False])
@pytest.mark.parametrize("source", [episodes, lambda: episodes().window({"x": [0, 1]})], ids=["steps", "windows"])
def test_a_split_keeps_each_episode_on_one_side(source, stable, cached):
    parts = cached(source()).split(SHARES, stable=stable).values()
    train, val = ({int(np.min(record["x"])) // 100 for record in part} for part in parts)
    assert train and val and not train & val and len(train | val) == 20


def test_packed_rows_are_not_split(cached):
    documents = jl.from_sequence([{"tokens": np.arange(1, 3 + at % 9)} for at in range(60)])
    with pytest.raises(ValueError, match="split after pack"):
        cached(documents.pack(8)).split(SHARES)


def test_nor_are_those_that_the_second_release_cached():
    with pytest.raises(ValueError, match="split after pack"):
        jl.read_cache(STORED / "caches/packed").split(SHARES)


def test_windows_stay_within_episodes(cached):
    assert windows(cached(episodes())) == windows(episodes())


def test_windows_do_not_span_a_skipped_record(cached):
    with pytest.warns(UserWarning, match="Left a bad record out"):
        source = cached(
            episodes().map(lambda record: {"x": record["x"] + 0 // int(record["x"] - 203)}), on_error="skip"
        )
    assert windows(source) == [window for window in windows(episodes()) if 203 not in window]


def test_rows_out_of_sequence_stay_so(cached):
    with pytest.raises(ValueError, match="split"):
        windows(cached(jl.from_arrays({"x": np.arange(50)}).split(SHARES)["val"]))


def test_runs_stay_together(cached):
    groups = jl.from_arrays({"x": np.arange(32), "key": np.arange(32) % 4}).group("key", 4)
    with pytest.raises(ValueError, match="runs of 4 rows"):
        cached(groups).take(6)


def test_a_cut_document_keeps_its_end(cached):
    source = jl.from_arrays({"text": ["ab", "cdef", "g"]}).tokenize(lambda text: list(text.encode()), eos=2)
    assert cached(source).pad(3, truncate=True)[1]["tokens"].tolist() == [99, 100, 2]


def test_added_rows_are_padded_as_the_source_was(cached):
    loader = cached(jl.from_sequence([{"tokens": [1, 2]}]).pad(3, value=9)).compiled(2, last_batch="pad")
    assert loader.step(loader.init())[0]["tokens"].tolist() == [[1, 2, 9], [9, 9, 9]]


def test_classes_of_any_field_are_joined_by_name(cached, tmp_path):
    def read(name, text):
        (tmp_path / name).write_text(text)
        return jl.read_manifest(tmp_path / name, label="label").rename({"label": "kind"})

    first, second = read("a.csv", "label\nb\nc\n"), read("b.csv", "label\na\nb\n")
    expected = first_batch(jl.concat([first, second]))["kind"].tolist()
    assert first_batch(jl.concat([cached(first), second]))["kind"].tolist() == expected and expected[0] == expected[3]


def test_other_episodes_of_the_same_rows_are_stale(tmp_path):
    def source(length):
        return jl.from_sequence([{"x": row} for row in np.arange(24).reshape(-1, length)]).explode("x")

    source(4).cache(tmp_path)
    with pytest.raises(jl.LoaderError, match="stale"):
        source(6).cache(tmp_path)
