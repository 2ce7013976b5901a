import numpy as np
import pandas as pd
import pytest
import xarray

import jax_loader as jl
from tests.formats.chunked.test_zarr import chunk_reads  # noqa: F401
from tests.support import first_batch

TIMES = np.datetime64("2020-01-01") + np.arange(30) * np.timedelta64(6, "h")
WEATHER = xarray.Dataset(
    {
        "x": (("time", "place"), np.arange(30 * 4, dtype=np.float32).reshape(30, 4)),
        "wind": (("level", "time", "place"), np.random.default_rng(0).random((2, 30, 4), np.float32)),
        "height": ("place", np.float32([1, 2, 3, 4])),
    },
    {"time": TIMES, "level": [500, 850]},
)


def stored(folder, url=None, **options):
    chunks = {"x": {"chunks": (8, 4)}, "wind": {"chunks": (1, 8, 4)}}
    WEATHER.to_zarr(folder, mode="w", consolidated=False, encoding=chunks)
    return xarray.open_zarr(url or folder, chunks=None, consolidated=False, **options)


def assert_rows_equal(source, dataset, dim):
    assert len(source) == dataset.sizes[dim]
    for index, record in enumerate(source):
        assert record.keys() == dataset.data_vars.keys()
        for name, value in record.items():
            np.testing.assert_array_equal(value, dataset[name].isel({dim: index}, missing_dims="ignore"), strict=True)


@pytest.mark.parametrize("dim", ["level", "latitude"])
def test_era5_equals_xarrays_own_reading(shared, dim):
    with xarray.open_dataset(shared / "netcdf/era5_tl31_19590102T00.nc") as dataset:
        assert_rows_equal(jl.from_xarray(dataset, dim), dataset, dim)


def test_rows_along_any_dimension(tmp_path):
    source = jl.from_xarray(stored(tmp_path), "time")
    assert_rows_equal(source, WEATHER, "time")
    assert source._node.reader.chunk_rows == 8
    assert jl.from_xarray(WEATHER, "time", coords=["time"])[5]["time"] == TIMES[5]
    assert jl.from_xarray(WEATHER.wind, "place")[1]["wind"].shape == (2, 30)
    np.testing.assert_array_equal(first_batch(jl.from_arrays({"x": stored(tmp_path).x}))["x"], WEATHER.x)


def test_a_slice_reads_only_its_chunks_and_each_once(tmp_path, chunk_reads):  # noqa: F811
    dataset = stored(tmp_path).isel(time=slice(3, None))
    chunk_reads.clear()
    source = jl.from_xarray(dataset, "time")
    assert not chunk_reads
    np.testing.assert_array_equal(source._node.reader.read(np.arange(12), None)["x"], WEATHER.x[3:15])
    assert set(chunk_reads.values()) == {1} and "x/c/3/0" not in chunk_reads


def test_mistakes_are_named(tmp_path):
    with pytest.raises(ValueError, match=r"dimension 'step'.*'time': 30"):
        jl.from_xarray(WEATHER, "step")
    with pytest.raises(TypeError, match="open_dataset"):
        jl.from_xarray("era5.nc", "time")
    first, second = (jl.from_xarray(WEATHER.isel(time=slice(at, at + 9)), "time").compiled(2) for at in (0, 9))
    with pytest.raises(jl.StateMismatchError):
        second.step(first.init())
    source = jl.from_xarray(stored(tmp_path), "time")
    (tmp_path / "x/c/1/0").write_bytes(b"junk")
    with pytest.raises(jl.RecordError, match=r"time 2020-01-03 .*its chunk of 'x' is damaged"):
        first_batch(source)


def test_forecast_pairs_conform_locally_and_on_s3(bucket):
    folder = bucket.folder / "a.zarr"
    local = jl.from_xarray(stored(folder), "time")
    remote = jl.from_xarray(stored(folder, f"{bucket.url}/a.zarr", storage_options=bucket.options), "time")
    assert_rows_equal(remote, WEATHER, "time")
    batch = first_batch(local.window({"x": [0, 4]}).shuffle())
    starts = (batch["x"][:, 0, 0] // 4).astype(int)
    assert sorted(starts) == list(range(26)) != starts.tolist()
    np.testing.assert_array_equal(batch["x"], WEATHER.x.values[starts[:, None] + [0, 4]])
    pairs = [source.select("x").window([0, 4]) for source in (local[:9], remote[5:12])]
    jl.testing.check_source(jl.concat(pairs).shuffle(), steps=2)


def test_pandas_types_give_xarrays_values():
    hours = pd.date_range("2020", periods=3, freq="h", tz="Europe/Paris", name="time")
    columns = {"kind": pd.Categorical(["b", "a", "b"]), "size": pd.Categorical([3, 5, 3]), "when": hours}
    columns |= {"name": ["x", "y", "z"], "count": pd.array([1, None, 3], "Int64"), "span": pd.interval_range(0, 3)}
    dataset = xarray.Dataset.from_dataframe(pd.DataFrame(columns, hours))
    source = jl.from_xarray(dataset, "time", coords=["time"])
    assert source[1]["time"] == np.datetime64("2020-01-01T00:00")
    for name in columns:
        assert [str(record[name]) for record in source] == list(map(str, dataset[name].values)), name
    assert source._node.fields()["kind"] == source._node.fields()["name"] == "text"
    assert first_batch(source.select("size"))["size"].tolist() == [3, 5, 3]


def test_a_chunk_that_changes_in_a_run_is_refused(tmp_path, limit):
    limit("block_cache_bytes", 1)
    source = jl.from_xarray(stored(tmp_path), "time")
    source[3]
    (WEATHER[["x"]] + 1).to_zarr(tmp_path, mode="r+", consolidated=False)
    with pytest.raises(jl.LoaderError, match=r"'x' in .* has changed"):
        source[3]


@pytest.mark.parametrize(
    ("times", "starts"),
    [
        (TIMES, [0]),
        (TIMES[::-1], [0]),
        (np.delete(TIMES, [4, 5, 20]), [0, 4, 18]),
        (np.concatenate([TIMES[:9], TIMES[:9]]), [0, 9]),
        (pd.date_range("2020", periods=30, freq="MS").delete(12), [0, 12]),
        (pd.bdate_range("2020", periods=30).delete(7), [0, 7]),
        (pd.date_range("2020-03-20", periods=30, tz="Europe/Paris").delete(3), [0, 3]),
        (xarray.date_range("2020", periods=90, calendar="noleap", use_cftime=True).delete(70), [0, 70]),
        ([0.0, 0.1, 0.2, 0.3, 0.7, 0.8], [0, 4]),
    ],
)
def test_sequences_end_at_gaps_in_time(times, starts):
    dataset = xarray.Dataset({"x": ("time", np.arange(len(times)))}, {"time": times})
    assert jl.from_xarray(dataset, "time")._node.facts().starts().tolist() == starts


def test_other_labels_have_no_gaps_and_only_dates_and_text_name_records():
    assert jl.from_xarray(WEATHER.isel(level=[0, 1, 1]), "level")._node.facts().starts().tolist() == [0]
    rows = np.array([1])
    assert jl.from_xarray(WEATHER, "time")._node.reader._record_names(rows) == ["2020-01-01T06:00"]
    assert jl.from_xarray(WEATHER, "level")._node.reader._record_names(rows) is None
