import numpy as np
import pytest

import jax_loader as jl
from jax_loader._base.errors import LoaderError
from jax_loader._base.limits import limits
from jax_loader._formats.numpy import NumpyReader, read_numpy
from tests.formats.tables import records, rows

VALUES = np.arange(60, dtype=np.float32).reshape(5, 4, 3)
LAYOUTS = [VALUES, VALUES.astype(">f4"), np.asfortranarray(VALUES), np.asfortranarray(VALUES.astype(">f4"))]


@pytest.mark.parametrize("array", LAYOUTS, ids=["plain", "big-endian", "fortran", "both"])
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_every_layout_gives_native_rows(tmp_path, save, array):
    save(tmp_path / "a", array)
    (column,) = NumpyReader(tmp_path).read(np.array([4, 0, 4]), None).values()
    np.testing.assert_array_equal(column, VALUES[[4, 0, 4]], strict=True)
    assert column.flags.c_contiguous
    assert column.flags.writeable


def test_shards_are_joined_end_to_end(tmp_path):
    np.savez(tmp_path / "0", x=VALUES[:2], name=["a", "bé"], raw=[b"x", b"y"])
    np.savez(tmp_path / "1", x=VALUES[:0], name=np.array([], str), raw=np.array([], bytes))
    np.savez_compressed(tmp_path / "2", raw=[b"z"], name=["longer"], x=VALUES[2:3].astype(">f4"))
    reader = NumpyReader(tmp_path)
    expected = zip(VALUES.tolist(), ["a", "bé", "longer"], [b"x", b"y", b"z"], strict=False)
    assert rows(reader) == [{"x": x, "name": name, "raw": raw} for x, name, raw in expected]
    assert reader.fields() == {"x": "number", "name": "text", "raw": "bytes"}
    assert reader.key(2).endswith("2.npz, row 0")
    assert reader.lengths(np.array([0, 2]), "x").tolist() == [4, 4]
    assert reader.lengths(np.array([0]), "name") is None


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_a_structured_array_has_a_field_for_each_member(tmp_path):
    np.save(tmp_path / "a", np.array([(1, ([2, 3],))], [("名", ">i2"), ("in", [("xy", "f4", 2)])]))
    assert records(read_numpy(tmp_path)) == [{"名": 1, "in/xy": [2, 3]}]


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_object_arrays_are_refused_and_never_unpickled(tmp_path, save):
    save(tmp_path / "a", np.array([Trap(tmp_path / "sprung")]))
    with pytest.raises(LoaderError, match="object array"):
        read_numpy(tmp_path)
    assert not (tmp_path / "sprung").exists()


def test_keys_choose_among_unequal_arrays(tmp_path):
    np.savez(tmp_path / "a", x_train=[1, 2], y_train=[3, 4], x_test=[5], notes={"by": "me"})
    assert records(read_numpy(tmp_path, keys=["x_train", "y_train"]))[1] == {"x_train": 2, "y_train": 4}
    with pytest.raises(LoaderError, match=r"x_train \(2,\), y_train \(2,\), x_test \(1,\).*keys="):
        read_numpy(tmp_path, keys=["x_train", "x_test"])
    with pytest.raises(ValueError, match=r"keys= names 'x', but .* has x_train"):
        read_numpy(tmp_path, keys="x")


def test_files_that_belong_side_by_side(tmp_path):
    np.save(tmp_path / "x", VALUES)
    np.save(tmp_path / "y", np.arange(5))
    with pytest.raises(LoaderError, match=r"y\.npy has rows of value: int64\[\].*jl\.zip"):
        read_numpy(tmp_path)


@pytest.mark.parametrize(
    ("save", "damage", "cause"),
    [
        (np.save, lambda data: data[:-1], "is truncated: it has 367 of 368 bytes"),
        (np.save, lambda data: b"", "has no bytes"),
        (np.save, lambda data: data.replace(b"(5,", b"(-5,"), "no valid .npy header"),
        (np.savez, lambda data: data[:-30], "not a whole .npz"),
        (np.savez_compressed, lambda data: data[:150] + bytes(20) + data[170:], "not a whole .npz"),
    ],
)
def test_damaged_files(tmp_path, save, damage, cause):
    save(tmp_path / "a", VALUES)
    (path,) = tmp_path.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(LoaderError, match=rf"a\.np. .*{cause}"):
        rows(NumpyReader(path))


def test_unpacking_is_limited(tmp_path, monkeypatch):
    np.savez_compressed(tmp_path / "a", x=np.zeros(1000))
    monkeypatch.setattr(limits, "unpacked_shard_bytes", 100)
    with pytest.raises(LoaderError, match=r"limits\.unpacked_shard_bytes"):
        rows(NumpyReader(tmp_path))


def test_text_that_is_not_unicode_is_a_bad_record(tmp_path):
    np.save(tmp_path / "a", np.array([97, 2**31], np.uint32).view("U1"))
    assert jl.read_numpy(tmp_path)[0] == {"value": "a"}
    with pytest.raises(jl.RecordError, match=r"record 1.*not valid Unicode"):
        jl.read_numpy(tmp_path)[1]
