import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jax_loader._base.errors import LoaderError
from jax_loader._base.limits import limits
from jax_loader._formats.arrow import parquet
from jax_loader._formats.arrow.parquet import ParquetReader, read_parquet
from tests.formats.tables import flat_rows, records, rows


def test_shared_files_match_pyarrow(shared):
    paths = sorted(shared.glob("parquet/*/*.parquet"))
    assert len(paths) == 26
    for path in paths:
        table = pq.read_table(path)
        if "timestamp_col" in table.column_names:  # NumPy gives nanoseconds as integers.
            at = table.column_names.index("timestamp_col")
            table = table.set_column(at, "timestamp_col", table["timestamp_col"].cast(pa.int64()))
        assert rows(ParquetReader(path)) == flat_rows(table), path
    assert read_parquet(shared / "parquet/hf_audio").classes == list("0123456789")


def test_a_folder_as_spark_leaves_it(tmp_path):
    with pq.ParquetWriter(tmp_path / "part-0.snappy.parquet", pa.schema({"x": pa.int64()})) as writer:
        for values in ([], [1, 2], [], [3]):
            writer.write_table(pa.table({"x": pa.array(values, pa.int64())}))
    (tmp_path / "_temporary").mkdir()
    for name in ("_SUCCESS", "_metadata", ".part-0.snappy.parquet.crc", "README.md", "_temporary/part-1.parquet"):
        (tmp_path / name).write_text("not data")
    assert records(read_parquet(tmp_path)) == [{"x": 1}, {"x": 2}, {"x": 3}]


def test_partition_folders_are_columns(tmp_path):
    table = pa.table({"x": [1, 2, 3], "year": [2023, 2024, 2024], "kind": ["a b", "c/d", None]})
    pq.write_to_dataset(table, tmp_path, partition_cols=["year", "kind"])
    reader = ParquetReader(tmp_path)
    assert sorted(rows(reader), key=lambda row: row["x"]) == table.to_pylist()
    assert reader.fields() == {"x": "number", "year": "number", "kind": "text"}
    assert rows(reader, ("year",)) == [{"year": 2023}, {"year": 2024}, {"year": 2024}]


def test_only_the_columns_in_use_are_read_and_damage_names_the_file(tmp_path):
    path = tmp_path / "a.parquet"
    table = pa.table({"s": [{"good": n, "bad": str(n) * 50} for n in range(100)]})
    pq.write_table(table, path, write_page_checksum=True, compression="none", use_dictionary=False)
    data = bytearray(path.read_bytes())
    data[pq.read_metadata(path).row_group(0).column(1).data_page_offset + 1000] ^= 1
    path.write_bytes(data)
    reader = ParquetReader(path)
    assert rows(reader, ("s/good",)) == [{"s/good": n} for n in range(100)]
    with pytest.raises(LoaderError, match=r"a\.parquet cannot be read as Parquet: .*checksum"):
        rows(reader)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-9], "magic bytes"),
        (lambda data: b"", "no bytes"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_file_that_is_not_parquet(tmp_path, damage, cause):
    pq.write_table(pa.table({"x": [1]}), path := tmp_path / "a.parquet")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(LoaderError, match=rf"a\.parquet .*{cause}"):
        read_parquet(path)


@pytest.fixture
def groups(tmp_path):
    pq.write_table(pa.table({"x": np.arange(4000)}), tmp_path / "a.parquet", row_group_size=100)
    return ParquetReader(tmp_path)


def test_a_row_group_is_decoded_once(groups, monkeypatch):
    decoded, decode = [], groups.decode
    monkeypatch.setattr(groups, "decode", lambda *arguments: decoded.append(arguments[1]) or decode(*arguments))
    for index in (5, 250, 7, 299):
        assert groups.read(np.array([index]), None)["x"] == [index]
    assert decoded == [0, 2]


def test_thrashing_names_the_setting_once(groups, monkeypatch):
    monkeypatch.setattr(limits, "block_cache_bytes", 2000)
    with pytest.warns(UserWarning, match=r"shuffle\(block=100\)") as caught:
        for indices in np.random.default_rng(0).permutation(4000)[:320].reshape(-1, 16):
            np.testing.assert_array_equal(groups.read(indices, None)["x"], indices)
    assert len(caught) == 1


def test_a_large_row_group_is_decoded_in_pieces(groups, monkeypatch):
    monkeypatch.setattr(parquet, "_CHUNK_BYTES", 300)
    assert len(groups.decode(0, 0, list(groups._schemas.of_file(0).values()))[0]) > 1
    assert rows(groups) == [{"x": n} for n in range(4000)]


def test_a_row_group_past_the_limit(groups, monkeypatch):
    monkeypatch.setattr(limits, "unpacked_shard_bytes", 100)
    with pytest.raises(LoaderError, match=r"Row group 0 of .*limits\.unpacked_shard_bytes"):
        groups.read(np.array([0]), None)
