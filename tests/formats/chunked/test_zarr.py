import collections
import shutil
import time
import tracemalloc

import numcodecs
import numpy as np
import pytest
import zarr

import jax_loader as jl
from tests.support import first_batch

X = np.arange(60 * 6, dtype=np.float32).reshape(60, 2, 3)


def write(path, version=3, **options):
    root = zarr.open_group(path, mode="w", zarr_format=version)
    root.create_array("x", data=X, chunks=(8, 1, 3), **options)
    root.create_array("meta/label", data=np.arange(60, dtype=">i4"), chunks=(60,))
    return root


@pytest.fixture
def chunk_reads(monkeypatch):
    counts, get = collections.Counter(), zarr.storage.LocalStore.get

    async def counted(self, key, *arguments, **options):
        counts.update([key] * key.startswith("x/c/"))
        return await get(self, key, *arguments, **options)

    monkeypatch.setattr(zarr.storage.LocalStore, "get", counted)
    return counts


def test_real_stores_equal_zarrs_own_reading(shared):
    for version in 2, 3:
        for path in (shared / f"zarr/v{version}").glob("array*"):
            expected = zarr.open_array(path, mode="r", zarr_format=version)[:]
            np.testing.assert_array_equal(first_batch(jl.read_zarr(path))["value"], expected, strict=True)
    path = shared / "zarr/v3/sharded_array_write_read.zarr/group"
    np.testing.assert_array_equal(first_batch(jl.read_zarr(path))["array"], zarr.open(path, mode="r")["array"][:])


@pytest.mark.parametrize("options", [{"version": 2, "order": "F"}, {}, {"shards": (16, 2, 3)}])
def test_groups_give_a_field_for_each_array(tmp_path, options):
    write(tmp_path, **options).create_array("text", shape=(60,), dtype=str)[:] = [f"é{n}" for n in range(60)]
    source = jl.read_zarr(tmp_path)
    assert source._node.fields() == {"meta/label": "number", "text": "text", "x": "number"}
    assert (source[41]["text"], source._node.reader.chunk_rows) == ("é41", 8)
    batch = first_batch(source.select("x", "meta/label").shuffle())
    np.testing.assert_array_equal(batch["x"], X[batch["meta/label"]], strict=True)
    assert jl.read_zarr(tmp_path, group="meta")[3] == {"label": 3}
    assert jl.read_zarr(tmp_path, group="/meta/label")[3] == {"value": 3}


@pytest.mark.parametrize("cache_bytes", [1, 8 * 24 * 16, 2**30])
@pytest.mark.parametrize("lazy", [False, True])
def test_a_batch_reads_each_chunk_once(tmp_path, chunk_reads, limit, cache_bytes, lazy):
    limit("block_cache_bytes", cache_bytes)
    root = write(tmp_path)
    source = jl.from_arrays({"x": root["x"]}) if lazy else jl.read_zarr(tmp_path)
    assert not chunk_reads
    rows = np.array([59, 1, 9, 1, 3, 57, 10])
    np.testing.assert_array_equal(source._node.reader.read(rows, ("x",))["x"], X[rows])
    assert chunk_reads == {f"x/c/{chunk}/{half}/0": 1 for chunk in (0, 1, 7) for half in (0, 1)}


def test_a_plain_shuffle_keeps_to_a_few_chunks_at_a_time(tmp_path):
    zarr.create_array(tmp_path, data=np.arange(400), chunks=(20,))
    order = first_batch(jl.read_zarr(tmp_path).shuffle())["value"]
    assert sorted(order) == list(range(400)) and len(set(order[:160] // 20)) == 8


def test_a_damaged_chunk_spoils_only_its_own_rows(tmp_path):
    write(tmp_path)
    (tmp_path / "x/c/1/0/0").write_bytes(b"junk")
    with pytest.raises(jl.RecordError, match=r"row 8 .*its chunk of 'x' is damaged"):
        first_batch(jl.read_zarr(tmp_path))
    with pytest.warns(UserWarning, match="Masked"):
        valid = first_batch(jl.read_zarr(tmp_path), on_error="mask", max_bad_share=1)["valid"]
    assert np.flatnonzero(~valid).tolist() == list(range(8, 16))


def test_mistakes_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="not a Zarr store"):
        jl.read_zarr(tmp_path)
    root = write(tmp_path, 2)
    root.create_array("latitude", data=np.zeros(7))
    with pytest.raises(jl.LoaderError, match=r"latitude \(7,\), meta/label \(60,\).*keys="):
        jl.read_zarr(tmp_path)
    with pytest.raises(ValueError, match=r"no group 'train'.*meta/label"):
        jl.read_zarr(tmp_path, group="train")
    with pytest.raises(ValueError, match="keys= names 'y'"):
        jl.read_zarr(tmp_path, keys=["y"])
    source = jl.read_zarr(tmp_path, keys=["x", "meta"])
    shutil.rmtree(tmp_path)
    with pytest.raises(jl.LoaderError, match="vanished"):
        source[0]


@pytest.mark.filterwarnings("ignore:The Pickle codec")
@pytest.mark.parametrize("stage", ["filters", "compressors"])
def test_pickles_are_never_loaded(tmp_path, stage):
    zarr.create_array(tmp_path, shape=(3,), dtype="i4", zarr_format=2, **{stage: [numcodecs.Pickle()]})
    with pytest.raises(jl.LoaderError, match=r"stored as pickles|'pickle'"):
        jl.read_zarr(tmp_path)


def test_it_conforms_locally_and_on_s3(bucket):
    write(bucket.folder / "a.zarr")
    local, remote = (
        jl.read_zarr(bucket.folder / "a.zarr"),
        jl.read_zarr(f"{bucket.url}/a.zarr", storage_options=bucket.options),
    )
    assert local._node.identity() == remote._node.identity()
    np.testing.assert_array_equal(first_batch(remote)["x"], X)
    jl.testing.check_source(jl.concat([local[:9], remote[5:12]]).shuffle(), steps=2)


@pytest.mark.filterwarnings("ignore:The data type")
@pytest.mark.parametrize("version", [2, 3])
def test_every_type_equals_zarrs(tmp_path, version):
    root = zarr.open_group(tmp_path, mode="w", zarr_format=version)
    for name in "?", "i1", ">u2", "i8", "f2", "f8", "c16", "M8[s]", "m8[ms]", "U3", "S3", "T":
        root.create_array(np.dtype(name).name, shape=(3,), dtype=np.dtype(name), chunks=(2,))[:] = np.arange(3).astype(
            name
        )
    root.create_array("ragged", shape=(3,), dtype=zarr.dtype.VariableLengthBytes())[:] = np.array(
        [b"", b"a\0", b"bc"], object
    )
    root.create_array("point", data=np.array([(1, 0.5)] * 3, [("id", "i4"), ("at", "f4")]))
    records = list(jl.read_zarr(tmp_path))
    for name in records[0]:
        key, _, member = name.partition("/")
        assert [record[name] for record in records] == list(root[key][:][member] if member else root[key][:]), name
    assert len(records[0]) == 15


def test_a_path_may_hold_two_colons(tmp_path):
    write(tmp_path / "run::1")
    assert jl.read_zarr(tmp_path / "run::1")[7]["meta/label"] == 7


def test_huge_arrays_cost_no_memory(tmp_path):
    zarr.create_array(tmp_path / "long", shape=(10**9, 4), chunks=(10, 4), dtype="f4", fill_value=3)
    loader = jl.read_zarr(tmp_path / "long").shuffle().compiled(8, prefetch=0)
    tracemalloc.start()
    try:
        assert (np.asarray(loader.step(loader.init())[0]["value"]) == 3).all()
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()
    zarr.create_array(tmp_path / "wide", shape=(4, 10**5, 10**5), chunks=(1, 64, 64), dtype="u1")
    with pytest.raises(jl.RecordError, match=r"10,000,000,000, past .*record_bytes"):
        first_batch(jl.read_zarr(tmp_path / "wide"))


@pytest.mark.parametrize("value", [-1, 0], ids=["rewritten", "deleted"])
@pytest.mark.parametrize("way", ["version 2", "version 3", "shards", "from_arrays", "remote"])
def test_a_chunk_that_changes_in_a_run_is_refused(bucket, limit, way, value):
    limit("block_cache_bytes", 1)
    options = {"version 2": {"version": 2}, "shards": {"shards": (16, 2, 3)}}.get(way, {})
    root = write(path := bucket.folder / "a.zarr", **options)
    source = jl.from_arrays({"x": root["x"]}) if way == "from_arrays" else jl.read_zarr(path)
    source = jl.read_zarr(f"{bucket.url}/a.zarr", storage_options=bucket.options) if way == "remote" else source
    np.testing.assert_array_equal(source[20]["x"], X[20])
    time.sleep(0.01)  # The clock that stamps files is coarse.
    root["x"][16:32] = value
    with pytest.raises(jl.LoaderError, match="has changed"):
        source[20]


def test_a_state_fits_the_same_values_however_they_are_stored(tmp_path):
    def loader(name, values, **options):
        zarr.create_array(tmp_path / name, data=values, **options)
        return jl.read_zarr(tmp_path / name).shuffle(block=4).compiled(4)

    state = loader("a", X, chunks=(8, 2, 3)).init()
    loader("b", X, chunks=(5, 1, 3), compressors=None).step(state)
    with pytest.raises(jl.StateMismatchError, match="content differs"):
        loader("c", X[::-1], chunks=(8, 2, 3)).step(state)
