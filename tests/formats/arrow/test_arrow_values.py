"""Each Arrow type, through Parquet, Arrow files and Arrow streams."""

import datetime
import decimal
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jax_loader._base.errors import BadRecord, LoaderError
from jax_loader._formats.arrow.ipc import ArrowReader
from jax_loader._formats.arrow.parquet import ParquetReader
from jax_loader._formats.arrow.table import TableSettings
from tests.formats.tables import flat_rows, rows


@pytest.fixture(params=["parquet", "file", "stream"])
def saved(request, tmp_path):
    """Writes each table as a shard with blocks of two rows, and opens them all."""

    def save(*tables, **settings):
        for number, table in enumerate(tables):
            table = pa.table(table)
            if request.param == "parquet":
                pq.write_table(table, tmp_path / f"{number}.parquet", row_group_size=2)
            else:
                new = pa.ipc.new_file if request.param == "file" else pa.ipc.new_stream
                with new(tmp_path / f"{number}.arrow", table.schema) as writer:
                    writer.write_table(table, max_chunksize=2)
        return (ParquetReader if request.param == "parquet" else ArrowReader)(tmp_path, None, TableSettings(**settings))

    return save


def column(reader, name, *indices):
    return reader.read(np.array(indices), (name,))[name]


def test_types_give_what_pyarrow_gives(saved):
    lists = [[1, 2], [], None, [3, None], [4]]
    words = ["é", "", None, "b", "é"]
    table = pa.table(
        {
            "int": pa.array([1, None, -3, 4, 5], pa.int8()),
            "big": pa.array([2**63, 1, 2, 3, 4], pa.uint64()),
            "half": pa.array(np.arange(5, dtype=np.float16)),
            "truth": [True, False, None, True, True],
            "text": words,
            "large_text": pa.array(words, pa.large_string()),
            "text_view": pa.array(words, pa.string_view()),
            "coded": pa.array(words).dictionary_encode(),
            "bytes": [b"\xff", b"", None, b"\0", b"a"],
            "fixed_bytes": pa.array([b"a\0"] * 5, pa.binary(2)),
            "list": lists,
            "large_list": pa.array(lists, pa.large_list(pa.int16())),
            "pair": pa.array([[n, -n] for n in range(5)], pa.list_(pa.float32(), 2)),
            "ragged": [[[1], [2, 3]], [], [[]], [None], [[4], [5]]],
            "texts": [["a", None], [], None, ["b"], ["c", "d"]],
            "map": pa.array([[("a", 1)], [], None, [("b", 2)], []], pa.map_(pa.string(), pa.int32())),
            "struct": [{"a": 1, "b": {"c": "x"}}, None, {"a": None, "b": None}, {"a": 2, "b": {"c": "y"}}, None],
            "day": [datetime.date(2024, 1, day) for day in range(1, 6)],
            "time": [datetime.datetime(2024, 1, 1, hour) for hour in range(5)],
            "nothing": [None] * 5,
            "last.one": range(5),
        }
    )
    reader, expected = saved(table), flat_rows(table)
    assert rows(reader) == expected
    for name in reader.fields():
        assert rows(reader, (name,)) == [{name: row[name]} for row in expected]
    kinds = {"int": "number", "coded": "text", "fixed_bytes": "bytes", "list": "number", "map": "object"}
    assert kinds.items() <= reader.fields().items()
    assert reader.fields()["texts"] == "object"


def test_dense_where_the_schema_says_so(saved):
    tensors = np.arange(18, dtype=np.float32).reshape(3, 2, 3)
    reader = saved(
        {
            "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(tensors),
            "even": [[1, 2]] * 3,
            "price": [decimal.Decimal("1.25")] * 3,
        }
    )
    np.testing.assert_array_equal(column(reader, "tensor", 2, 0), tensors[[2, 0]], strict=True)
    np.testing.assert_array_equal(column(reader, "price", 1), np.array([1.25]), strict=True)
    assert isinstance(column(reader, "even", 0, 1), list)


def test_a_permuted_tensor_reads_as_it_was_written(saved):
    tensors = np.arange(72).reshape(3, 2, 3, 4).transpose(0, 2, 1, 3)
    array = pa.FixedShapeTensorArray.from_numpy_ndarray(tensors)
    np.testing.assert_array_equal(column(saved({"x": array}), "x", 0, 1, 2), tensors)


def test_a_null_is_never_a_number(saved):
    reader = saved({"x": pa.array([1, None, 3], pa.int16()), "list": [[1.0, None], [2.0], [3.0]]})
    first, null = column(reader, "x", 0, 1)
    assert null is None
    assert first.dtype == column(reader, "x", 0, 2).dtype == np.int16
    holed, whole = column(reader, "list", 0, 1)
    assert (holed, whole.dtype) == ([1.0, None], np.float64)


def test_lists_of_structs_become_parallel_lists(saved):
    objects = [[{"box": [0.0, 1.0], "name": "a"}, {"box": [2.0, 3.0], "name": "b"}], []]
    reader = saved({"objects": objects})
    assert [boxes.shape for boxes in column(reader, "objects/box", 0, 1)] == [(2, 2), (0, 2)]
    assert column(reader, "objects/name", 0, 1) == [["a", "b"], []]


def test_shards_may_differ_in_order_width_and_columns(saved):
    reader = saved(
        {"a": pa.array([1], pa.int32()), "b": pa.array([[1]], pa.list_(pa.int8())), "c": [None]},
        {"c": ["x"], "d": [0.5], "b": pa.array([[300]], pa.large_list(pa.int32())), "a": [2**40]},
    )
    assert rows(reader) == [{"a": 1, "b": [1], "c": None}, {"a": 2**40, "b": [300], "c": "x", "d": 0.5}]
    assert (column(reader, "a", 0).dtype, column(reader, "b", 0)[0].dtype) == (np.int64, np.int32)


def test_a_column_that_cannot_be_joined_matters_only_when_read(saved):
    reader = saved({"id": [1], "x": [1]}, {"id": ["a"], "x": [2]})
    assert rows(reader, ("x",)) == [{"x": 1}, {"x": 2}]
    with pytest.raises(LoaderError, match=r"'id' holds int64 in .*0\.\w+, but text in .*1\.\w+"):
        rows(reader)


def test_media_arrives_as_bytes_whether_stored_or_named(saved, tmp_path):
    (tmp_path / "b.jpg").write_bytes(b"named")
    paths = ["unused.jpg", "b.jpg", str(tmp_path / "b.jpg"), None, "gone.jpg", "reference://x"]
    reader = saved({"image": [{"bytes": b"stored" if path == "unused.jpg" else None, "path": path} for path in paths]})
    assert reader.fields() == {"image": "bytes"}
    assert column(reader, "image", 0, 1, 2, 3) == [b"stored", b"named", b"named", None]
    with pytest.raises(BadRecord, match=r"gone\.jpg does not exist"):
        column(reader, "image", 4)
    with pytest.raises(BadRecord, match="on reference storage"):
        column(reader, "image", 5)


def labelled(**names):
    features = {name: {"_type": "ClassLabel", "names": classes} for name, classes in names.items()}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    return pa.table({name: [0] for name in names}).replace_schema_metadata(metadata)


def test_class_labels(saved):
    assert saved(labelled(coarse=["pet"], label=["cat", "dog"])).classes == ("cat", "dog")
    with pytest.raises(LoaderError, match="'label' numbers its classes differently"):
        rows(saved(labelled(label=["cat", "dog"]), labelled(label=["dog", "cat"])))


def test_lengths_of_lists(saved):
    reader = saved({"ids": [[1], [], [1, 2, 3]], "holed": [[1], None, [2]], "n": [1, 2, 3]}, {"ids": [[5, 6]]})
    assert reader.lengths(np.array([3, 0, 2, 1]), "ids").tolist() == [2, 1, 3, 0]
    assert reader.lengths(np.array([0]), "holed") is None
    assert reader.lengths(np.array([0]), "n") is None


def test_text_that_is_not_utf8_is_one_bad_record(saved):
    reader = saved({"text": pa.array([b"fine", b"\xff"]).view(pa.string())})
    assert column(reader, "text", 0) == ["fine"]
    with pytest.raises(BadRecord, match="not UTF-8"):
        column(reader, "text", 1)


def test_changing_a_record_leaves_the_cache_alone(saved):
    reader = saved({"ids": [[1, 2]]})
    column(reader, "ids", 0)[0][:] = 0
    assert rows(reader) == [{"ids": [1, 2]}]


def test_a_key_names_the_file_and_its_row(saved):
    reader = saved({"x": range(3)}, {"x": pa.array([], pa.int64())}, {"x": range(4)})
    assert reader.key(6).endswith(("2.parquet, row 3", "2.arrow, row 3"))


def test_wide_decimals_and_times_keep_every_digit(saved):
    ids, share = [2**53 + 1, None, 10**30 + 1], decimal.Decimal("0.123456789012345678")
    table = {
        "id": pa.array([it and decimal.Decimal(it) for it in ids], pa.decimal128(38, 0)),
        "shares": pa.array([[share], [], None], pa.list_(pa.decimal128(38, 18))),
        "time": pa.array([1001, None, 0], pa.time64("ns")),
    }
    reader = saved(table)
    assert column(reader, "id", 0, 1, 2) == ids and type(column(reader, "id", 0)[0]) is int
    assert column(reader, "shares", 0, 1, 2) == [[share], [], None]
    assert column(reader, "time", 0, 1) == [np.timedelta64(1001, "ns"), None]
    assert column(saved(table, python_values=False), "id", 0).tolist() == [2.0**53]


def test_integers_are_not_rounded_to_match_another_file(saved):
    assert column(saved({"x": [2**53]}, {"x": [0.5]}), "x", 0, 1).tolist() == [2**53, 0.5]
    with pytest.raises(LoaderError, match=r"integers past 2\*\*53 in .*python_values=False"):
        column(saved({"x": [[2**53 + 1]]}, {"x": [[0.5]]}), "x", 0)


def test_json_features_are_decoded_at_any_depth(saved):
    feature = {"_type": "Json", "decode": True}
    features = {
        "any": feature,
        "calls": {"_type": "List", "feature": {"args": feature}},
        "kept": feature | {"decode": False},
    }
    texts = ['{"a/b": {}, "c": null}', None, "{"]
    table = pa.table({"any": texts, "calls": [[{"args": "[1]"}, {"args": '"2"'}], [], None], "kept": texts})
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    reader = saved(table)
    assert reader.fields() == {"any": "object", "calls/args": "object", "kept": "text"}
    assert column(reader, "any", 0, 1) == [{"a/b": {}, "c": None}, None]
    assert column(reader, "calls/args", 0, 1, 2) == [[[1], "2"], [], None]
    with pytest.raises(BadRecord, match="not valid JSON"):
        column(reader, "any", 2)
    assert column(saved(table, python_values=False), "any", 0, 1, 2) == texts


@pytest.mark.parametrize("arguments", [{"stops": [{"town": "Bath"}, {"hour": 9}]}, {"km/h": 30}])
def test_tool_calls_that_flat_names_cannot_describe_stay_whole(saved, arguments):
    functions = [{"name": "plan", "arguments": arguments}, {"name": "wait", "arguments": {}}]
    turns = [{"role": "user"}, {"role": "assistant", "tool_calls": [{"function": it} for it in functions]}]
    expected = {"messages/role": ["user", "assistant"], "messages/tool_calls/function": [None, functions]}
    assert rows(saved({"messages": [turns]})) == [expected]
    assert "messages/tool_calls/function/name" in saved({"messages": [turns]}, python_values=False).fields()


def test_a_media_path_stays_in_the_folder(saved, tmp_path, tmp_path_factory):
    (private := tmp_path_factory.mktemp("outside") / "private").write_bytes(b"private")
    (tmp_path / "link.jpg").symlink_to(private)
    paths = [str(private), f"../{private.parent.name}/private", "link.jpg", "http://127.0.0.1:9/a.jpg"]
    table = {"image": pa.array([{"path": it} for it in paths], pa.struct({"bytes": pa.binary(), "path": pa.string()}))}
    for row in range(4):
        with pytest.raises(LoaderError, match=r"outside the dataset's folder.*trust_paths=True"):
            column(saved(table), "image", row)
    assert column(saved(table, trust_paths=True), "image", 0, 1, 2) == [b"private"] * 3


def test_a_reader_depends_on_just_the_media_that_rows_name(saved, tmp_path):
    (tmp_path / "a.jpg").write_bytes(b"named")
    reader = saved({"image": [{"bytes": b"stored", "path": "gone.jpg"}, None, {"bytes": None, "path": "a.jpg"}]})
    (named,) = reader._depends_on()[-1].parts()
    assert (list(named.names), named.sizes.tolist()) == (["a.jpg"], [5])
