import pickle

import h5py
import jax
import numpy as np
import pytest

import jax_loader as jl
from tests.support import assert_same, first_batch

X = np.random.default_rng(0).random((40, 3, 2), np.float32)


def write(path, rows=slice(None), **options):
    with h5py.File(path, "w", **options) as file:
        file.create_dataset("train/x", data=X[rows], chunks=(4, 3, 1), compression="gzip")
        file["train/n"] = np.arange(40, dtype=">i2")[rows]
    return path


def test_real_files_equal_h5pys_own_reading(shared):
    with h5py.File(path := shared / "hdf5/compound-dtype-complex.h5") as file:
        records = list(jl.read_hdf5(path))
        for name, dataset in file.items():
            np.testing.assert_array_equal([record[name] for record in records], dataset[:])
    with h5py.File(path := shared / "hdf5/vlen_string_dset.h5") as file:
        assert [record["DS1"] for record in jl.read_hdf5(path)] == file["DS1"].asstr()[:].tolist()


def test_files_are_joined_end_to_end(tmp_path):
    write(tmp_path / "a.h5", slice(10)), write(tmp_path / "b.hdf5", slice(10, None), userblock_size=512)
    source = jl.read_hdf5(tmp_path, group="train")
    batch = first_batch(source.shuffle())
    assert sorted(batch["n"]) == list(range(40)) and source._node.reader.chunk_rows == 4
    np.testing.assert_array_equal(batch["x"], X[batch["n"]], strict=True)
    assert jl.read_hdf5(tmp_path, group="train/n")[11] == {"value": 11}


def test_every_kind_of_dataset(tmp_path):
    write(tmp_path / "other.h5")
    with h5py.File(path := tmp_path / "kinds.h5", "w") as file:
        file["point"] = np.array([(1, (2.0, 3.0)), (4, (5.0, 6.0))], [("id", "i4"), ("at", "f4", 2)])
        file["text"], file["fixed"], file["flag"] = ["a", "é"], np.array([b"ab", b"c"]), [False, True]
        file.create_dataset("ragged", (2,), h5py.vlen_dtype("i4"))[1] = [7, 8, 9]
        file.create_dataset("unwritten", (2,), "f4", fillvalue=5)
        file["alias"], file["loop"] = h5py.SoftLink("/flag"), h5py.SoftLink("/")
        file["far/n"] = h5py.ExternalLink("other.h5", "train/n")
    source = jl.read_hdf5(path, keys=["point", "text", "fixed", "ragged", "unwritten", "alias"])
    found = {name: np.asarray(value).tolist() for name, value in source[1].items()}
    assert found == {
        "point/id": 4,
        "point/at": [5, 6],
        "text": "é",
        "fixed": b"c",
        "ragged": [7, 8, 9],
        "unwritten": 5,
        "alias": True,
    }
    assert [source._node.fields()[name] for name in ("text", "fixed", "ragged")] == ["text", "bytes", "number"]
    assert jl.read_hdf5(path, group="far")[33] == {"n": 33}


def test_a_damaged_chunk_is_named(tmp_path):
    with h5py.File(path := write(tmp_path / "a.h5")) as file:
        offset = file["train/x"].id.get_chunk_info_by_coord((8, 0, 0)).byte_offset
    with path.open("r+b") as file:
        file.seek(offset), file.write(b"junk")
    with pytest.raises(jl.RecordError, match=r"a.h5, row 8 .*its chunk of 'train/x' is damaged"):
        first_batch(jl.read_hdf5(path))


def test_mistakes_are_named(tmp_path):
    source = jl.read_hdf5(path := write(tmp_path / "a.h5"))
    with pytest.raises(ValueError, match=r"no group 'test'. It holds train"):
        jl.read_hdf5(path, group="test")
    with h5py.File(tmp_path / "b.h5", "w") as file:
        file["y"] = [1]
    with pytest.raises(jl.LoaderError, match=r"b\.h5 has rows of y"):
        jl.read_hdf5(tmp_path)
    for data, message in (path.read_bytes()[:900], "truncated"), (b"version https://git-lfs", "git lfs pull"):
        path.write_bytes(data)
        with pytest.raises(jl.LoaderError, match=rf"a\.h5.*{message}"):
            jl.read_hdf5(path)
    with pytest.raises(jl.LoaderError, match="has changed"):
        source[0]


def test_from_arrays_leaves_datasets_on_disk_and_keeps_its_order(tmp_path, monkeypatch):
    loaded = jl.from_arrays({"x": X, "n": np.arange(40, dtype="i2")}).shuffle().compiled(8)
    monkeypatch.delattr(h5py.Dataset, "__array__")
    with h5py.File(write(tmp_path / "a.h5")) as file:
        source = jl.from_arrays(dict(file["train"]))
    loader = pickle.loads(pickle.dumps(source)).shuffle(block=False).compiled(8)
    for step in loader.step, jax.jit(loader.step):
        assert_same(step(loaded.init())[0], loaded.step(loaded.init())[0])


def test_it_conforms_locally_and_on_s3(bucket):
    local = jl.read_hdf5(write(bucket.folder / "a.h5"))
    remote = jl.read_hdf5(bucket.url, storage_options=bucket.options)
    assert local._node.identity() == remote._node.identity()
    assert_same(first_batch(remote), first_batch(local))
    jl.testing.check_source(jl.concat([local[:9], remote[5:12]]).shuffle(), steps=2)


POINT = np.dtype([("id", "i2"), ("at", "f4", (2,)), ("tag", [("name", "S3")])])
VALUES = {
    **{name: np.arange(6).reshape(3, 2).astype(name) for name in ("?", "u1", ">i4", "u8", "f2", ">f8", "g", "c8")},
    "bytes": np.array([b"a", b"", b"abc"]),
    "enum": np.array([0, 2, 1], h5py.enum_dtype({"a": 0, "b": 1, "c": 2}, "i1")),
    "opaque": np.array([b"ab", b"cd", b"\0\0"], "V2"),
    "dates": np.array(["2020", "2021", "NaT"], "M8[s]").astype(h5py.opaque_dtype(np.dtype("M8[s]"))),
    "empty rows": np.zeros((3, 0)),
}


@pytest.mark.parametrize("layout", [{}, {"compression": "lzf", "shuffle": True, "fletcher32": True}])
def test_every_type_equals_h5pys(tmp_path, layout):
    with h5py.File(path := tmp_path / "a.h5", "w", userblock_size=512) as file:
        for name, values in VALUES.items():
            file.create_dataset(name, data=values, **layout if values.size else {})
        file.create_dataset("array type", (3,), np.dtype(("i4", (2, 2))), **layout)[...] = np.arange(12).reshape(
            3, 2, 2
        )
        file.create_dataset("unwritten", (3, 2), "f4", fillvalue=7, **layout)
        file.create_dataset("point", data=np.array([(n, (n, 0.5), (b"ab",)) for n in range(3)], POINT), **layout)
        file["words"] = [["a", "é"], ["", "b"], ["c", "d"]]
        expected = {name: file[name][:] for name in file}
    point = expected.pop("point")
    expected |= {"point/id": point["id"], "point/at": point["at"], "point/tag/name": point["tag"]["name"]}
    expected["words"] = np.char.decode(expected["words"].astype(bytes))
    records = list(jl.read_hdf5(path))
    assert records[0].keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_array_equal([record[name] for record in records], values, err_msg=name)


def test_references_are_refused(tmp_path):
    with h5py.File(path := write(tmp_path / "a.h5"), "a") as file:
        file.create_dataset("refs", (40,), h5py.ref_dtype)[0] = file["train"].ref
    with pytest.raises(jl.LoaderError, match=r"'refs' .*holds references"):
        jl.read_hdf5(path)[0]
    assert jl.read_hdf5(path).select("train/n")[3] == {"train/n": 3}


def test_text_in_another_encoding_is_named(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["name"] = ["café".encode("latin-1")]
    with pytest.raises(jl.LoaderError, match=r"not utf-8.*encoding='latin-1'"):
        jl.read_hdf5(path)[0]
    assert [jl.read_hdf5(path, encoding=it)[0]["name"] for it in ("latin-1", None)] == ["café", b"caf\xe9"]


def test_a_declared_row_past_the_limit_is_not_allocated(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (4, 10**5, 10**5), "u1", chunks=(1, 64, 64))
    with pytest.raises(jl.RecordError, match=r"10,000,000,000, past .*record_bytes"):
        first_batch(jl.read_hdf5(path))


def test_sequences_end_with_their_files(tmp_path):
    write(tmp_path / "a.h5", slice(10)), write(tmp_path / "b.h5", slice(10, None))
    assert jl.read_hdf5(tmp_path)._node.facts().starts().tolist() == [0, 10]


@pytest.mark.parametrize("shuffle", [False, True])
def test_large_gzip_chunks_equal_h5pys_reading(tmp_path, monkeypatch, shuffle):
    with h5py.File(path := tmp_path / "a.h5", "w", userblock_size=512) as file:
        options = {"chunks": (2, 48, 48), "compression": "gzip", "shuffle": shuffle, "fillvalue": 7}
        dataset = file.create_dataset("x", (7, 100, 50), ">i4", **options)
        dataset[:4] = dataset[6:] = np.random.default_rng(0).integers(0, 10**6, (100, 50))
        dataset.id.write_direct_chunk((2, 0, 0), np.ones((2, 48, 48), ">i4").tobytes(), filter_mask=3)
    with h5py.File(path) as file:
        expected, offset = file["x"][:], file["x"].id.get_chunk_info_by_coord((0, 0, 0)).byte_offset
    np.testing.assert_array_equal(first_batch(jl.read_hdf5(path))["x"], expected)
    for at, row in enumerate(jl.read_hdf5(path).patches((60, 9))):
        top, left = row["patch_start"]
        np.testing.assert_array_equal(row["x"], expected[at, top : top + 60, left : left + 9])
    with monkeypatch.context() as patch:
        patch.delattr(h5py.Dataset, "__getitem__")
        np.testing.assert_array_equal(jl.read_hdf5(path)[6]["x"], expected[6])
    with path.open("r+b") as file:
        file.seek(offset + 1000), file.write(b"junk")
    with pytest.raises(jl.RecordError, match="is damaged"):
        jl.read_hdf5(path)[0]
