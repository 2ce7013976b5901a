import json
import sys

import numpy as np
import pyarrow as pa
import pytest

from jax_loader._base.errors import LoaderError
from jax_loader._formats.arrow.ipc import ArrowReader, read_arrow
from jax_loader._formats.arrow.values import values_of
from tests.formats.tables import flat_rows, records, rows


def write(path, *batches, new=pa.ipc.new_stream, **options):
    path.parent.mkdir(exist_ok=True)
    batches = [pa.record_batch(batch) for batch in batches]
    with new(path, batches[0].schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        for batch in batches:
            writer.write_batch(batch)
    return path


def test_shared_files_match_pyarrow(shared):
    for name in ("hf_pusht_image", "hf_text"):
        table = pa.ipc.open_stream(shared / "arrow" / name / "data-00000-of-00001.arrow").read_all()
        assert rows(ArrowReader(shared / "arrow" / name)) == flat_rows(table)
    paths = sorted(shared.glob("arrow/ipc_file/*"))
    assert len(paths) == 3
    for path in paths:
        assert rows(ArrowReader(path)) == flat_rows(pa.ipc.open_file(path).read_all())


@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
@pytest.mark.parametrize("options", [{"compression": "lz4"}, {"compression": "zstd"}, {"use_legacy_format": True}])
def test_ways_of_writing(tmp_path, new, options):
    empty = {"text": pa.array([], pa.string())}
    path = write(tmp_path / "a.feather", {"text": ["a", "b"]}, empty, {"text": ["c"]}, new=new, **options)
    assert records(read_arrow(path)) == [{"text": text} for text in "abc"]


@pytest.mark.parametrize("type_", [pa.binary(), pa.large_binary()])
def test_bytes_of_a_sliced_array(type_):
    values = values_of(pa.array([b"skipped", b"a\0", None, b"", b"bc"], type_)[1:], (), None, None)
    assert values.take(np.array([3, 0, 1, 2])) == [b"bc", b"a\0", None, b""]


def test_layouts_that_only_arrow_has(tmp_path):
    import pyarrow.compute

    batch = {
        "runs": pyarrow.compute.run_end_encode(pa.array([7, 7, None])),
        "view": pa.ListViewArray.from_arrays([2, 0, 0], [1, 3, 0], [1, 2, 3]),
        "pair": pa.array([[1, 2], None, [3, None]], pa.list_(pa.int8(), 2)),
        "union": pa.UnionArray.from_sparse(
            pa.array([0, 1, 0], pa.int8()), [pa.array([1, 2, 3]), pa.array(list("abc"))]
        ),
    }
    assert rows(ArrowReader(write(tmp_path / "a.arrow", batch))) == pa.table(batch).to_pylist()


@pytest.mark.parametrize("deltas", [False, True])
def test_dictionaries_that_change_along_a_stream(tmp_path, deltas):
    def batch(words):
        coded = pa.DictionaryArray.from_arrays([len(words) - 1, 0], list(words))
        return {"word": coded, "same": pa.array(["x", "y"]).dictionary_encode()}

    path = write(tmp_path / "a.arrow", *map(batch, ["ab", "abc", "abc", "zy", "zyx"]), emit_dictionary_deltas=deltas)
    assert rows(ArrowReader(path)) == pa.ipc.open_stream(path).read_all().to_pylist()


def test_a_save_to_disk_folder(tmp_path):
    for split in ("train", "test"):
        write(tmp_path / split / "data-0.arrow", {"x": [1]})
        write(tmp_path / split / "cache-1f.arrow", {"mapped": [2]})
        (tmp_path / split / "state.json").write_text(json.dumps({"_data_files": [{"filename": "data-0.arrow"}]}))
    (tmp_path / "dataset_dict.json").write_text('{"splits": ["train", "test"]}')
    assert records(read_arrow(tmp_path / "train")) == [{"x": 1}]
    with pytest.raises(ValueError, match=r"several splits.*test.*train"):
        read_arrow(tmp_path)
    (tmp_path / "test/data-0.arrow").unlink()
    with pytest.raises(FileNotFoundError, match=r"lists data-0\.arrow, which is missing"):
        read_arrow(tmp_path / "test")


@pytest.mark.parametrize(
    ("new", "damage", "cause"),
    [
        (pa.ipc.new_stream, lambda data: data[:-100], r"truncated, in the message at byte \d+"),
        (pa.ipc.new_stream, lambda data: data[:8] + b"\xff" * 4 + data[12:], "message at byte 0 is damaged"),
        (pa.ipc.new_stream, lambda data: b"", "has no bytes"),
        (pa.ipc.new_stream, lambda data: b"<html>" * 9, "no Arrow header"),
        (pa.ipc.new_stream, lambda data: b"PAR1" + data, "read_parquet"),
        (pa.ipc.new_file, lambda data: data[:-100], "cannot be read as Arrow"),
    ],
)
def test_damaged_files(tmp_path, new, damage, cause):
    path = write(tmp_path / "a.arrow", {"x": range(100)}, new=new)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(LoaderError, match=rf"a\.arrow .*{cause}"):
        read_arrow(path)


def test_damaged_offsets_are_not_followed(tmp_path):
    path = write(tmp_path / "a.arrow", {"text": ["a" * 77, "b", "c"]})
    path.write_bytes(path.read_bytes().replace(np.int32([77, 78]).tobytes(), np.int32([2**30, 78]).tobytes()))
    with pytest.raises(LoaderError, match="offset for slot 1 out of bounds"):
        rows(ArrowReader(path))


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    path = write(tmp_path / "a.arrow", {"x": [1]})
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[arrow\]"'):
        read_arrow(path)


def test_a_column_name_that_is_not_utf8(tmp_path):
    path = write(tmp_path / "a.arrow", {"column": [1]})
    path.write_bytes(path.read_bytes().replace(b"column", b"\xc3olumn"))
    with pytest.raises(LoaderError, match=r"a\.arrow is damaged.*not UTF-8"):
        read_arrow(path)
