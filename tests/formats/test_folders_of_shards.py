"""What every reader of shards does with a folder: several splits in it, or shards that hold nothing."""

import ast
import contextlib
import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

import jax_loader as jl
from tests.formats.shard_files import example, write_array_record, write_tar, write_tfrecord
from tests.formats.tables import records


def examples(write):
    return lambda path, values: write(path, [example(x=value) for value in values])


def lines(header, line):
    return lambda path, values: path.write_text(
        (header if values else "other,names\n" * bool(header)) + "".join(map(line, values))
    )


def save(path, values):
    np.save(path, np.array(values))  # With no values, it is float64.


def table(values):
    return pa.table({"x": pa.array(values, None if values else pa.float64())})


# By extension: how to read, how to write some numbers, and whether a file of no bytes is valid.
FORMATS = {
    "tar": (jl.read_webdataset, lambda path, values: write_tar(path, {f"{v}.cls": b"%d" % v for v in values}), False),
    "tfrecord": (jl.read_tfrecord, examples(write_tfrecord), True),
    "array_record": (jl.read_array_record, examples(write_array_record), False),
    "parquet": (jl.read_parquet, lambda path, values: pq.write_table(table(values), path), False),
    "arrow": (jl.read_arrow, lambda path, values: feather.write_feather(table(values), path), False),
    "csv": (jl.read_manifest, lines("x\n", "{}\n".format), True),
    "jsonl": (jl.read_manifest, lines("", '{{"x": {}}}\n'.format), True),
    "txt": (jl.read_text, lines("", "{}\n".format), True),
    "npy": (jl.read_numpy, save, False),
    "tokens.npy": (lambda path: jl.read_tokens(path, 1), save, True),
}


def values_of(source):
    return [str(np.ravel(*record.values())[0]) for record in records(source)]


def globs_in(caught):
    (warning,) = caught
    return {split: ast.literal_eval(glob) for split, glob in re.findall(r"(\w+): ('.*?')", str(warning.message))}


@pytest.mark.parametrize("kind", FORMATS)
def test_a_folder_of_several_splits_warns_with_a_glob_for_each(kind, tmp_path):
    read, write, _ = FORMATS[kind]
    for name, value in {"c4-train-0": 1, "c4-train-1": 2, "c4-validation-0": 3}.items():
        write(tmp_path / f"{name}.{kind}", [value])
    with pytest.warns(UserWarning, match="several splits") as caught:
        assert values_of(read(tmp_path)) == ["1", "2", "3"]
    assert {split: values_of(read(glob)) for split, glob in globs_in(caught).items()} == {
        "train": ["1", "2"],
        "validation": ["3"],
    }
    assert len(read(tmp_path / "*")) == len(read(sorted(tmp_path.iterdir()))) == len(read([tmp_path])) == 3


@pytest.mark.parametrize(
    "names",
    [
        {"train": ["train/0", "train/1"], "test": ["test/0"]},
        {"train": ["en/train-0", "fr/train-0"], "val": ["en/val-0"], "eval": ["en/eval-0"]},
        {"train": ["split=train/a"], "test": ["split=test/a"]},
        {"train": ["0_train", "Train9"], "dev": ["0_dev"]},
    ],
)
def test_each_glob_takes_just_its_split(names, tmp_path):
    for split, own in names.items():
        for name in own:
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / f"{name}.txt").write_text(split)
    with pytest.warns(UserWarning, match="several splits") as caught:
        jl.read_text(tmp_path)
    assert {split: values_of(jl.read_text(glob)) for split, glob in globs_in(caught).items()} == {
        split: [split] * len(own) for split, own in names.items()
    }


def test_one_split_needs_no_word(tmp_path):
    for name in "train_test_split-0", "train_test_split-1", "latest-interval":
        (tmp_path / f"{name}.txt").write_text("x")
    assert len(jl.read_text(tmp_path)) == 3


def test_the_splits_of_c4(shared):
    with pytest.warns(UserWarning, match="several splits") as caught:
        assert len(jl.read_array_record(shared / "arrayrecord/c4")) == 1200
    counts = {split: len(jl.read_array_record(glob)) for split, glob in globs_in(caught).items()}
    assert counts == {"train": 1000, "validation": 200}


@pytest.mark.parametrize("no_bytes", [False, True])
@pytest.mark.parametrize("kind", FORMATS)
def test_an_empty_shard_stops_no_reader_and_changes_no_type(kind, no_bytes, tmp_path):
    read, write, may_have_no_bytes = FORMATS[kind]
    write(tmp_path / f"1.{kind}", [16777217, 2])
    for path in tmp_path / f"0.{kind}", tmp_path / f"2.{kind}":
        path.touch() if no_bytes else write(path, [])
    warns = pytest.warns(UserWarning, match=r"Left out .*0\..* and 1 more, for having no bytes")
    with warns if no_bytes and not may_have_no_bytes else contextlib.nullcontext():
        assert values_of(read(tmp_path)) == ["16777217", "2"]


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
@pytest.mark.parametrize(
    ("blank", "values"),
    [
        (pa.array([None], pa.float64()), [16777217]),
        (pa.array([None], pa.string()), [16777217]),
        (pa.array([[]], pa.list_(pa.float64())), [[16777217]]),
        (pa.array([{"y": None}], pa.struct({"y": pa.float64()})), [{"y": 16777217}]),
    ],
)
def test_a_column_with_no_values_has_no_say_in_a_type(kind, blank, values, tmp_path):
    write = pq.write_table if kind == "parquet" else feather.write_feather
    write(pa.table({"x": blank}), tmp_path / f"0.{kind}")
    write(pa.table({"x": values}), tmp_path / f"1.{kind}")
    source = FORMATS[kind][0](tmp_path)
    assert values_of(source[1:]) == ["16777217"]
    assert list(records(source)[0].values()) in ([None], [[]])


def test_identifiers_in_partition_folders_keep_their_zeros(tmp_path):
    for user, month, year in ("007", "01", "9"), ("7", "11", "10"):
        (folder := tmp_path / f"user={user}/month={month}/n={year}").mkdir(parents=True)
        pq.write_table(table([1]), folder / "part.parquet")
    found = [(record["user"], record["month"], record["n"]) for record in jl.read_parquet(tmp_path)]
    assert found == [("007", 1, 9), ("7", 11, 10)]


def test_decimal_identifiers_are_not_rounded_in_silence(tmp_path):
    pq.write_table(pa.table({"id": pa.array([2**53 + 1], pa.decimal128(20))}), tmp_path / "a.parquet")
    with pytest.warns(UserWarning, match="integers past 2"):
        jl.read_parquet(tmp_path)[0]


@pytest.mark.parametrize(
    ("ids", "referred_as"), [(["a7", "007"], "007"), (["7", "007"], "007"), (["008", "007"], 7), ([8, 7], "007")]
)
def test_coco_ids_come_back_as_written(ids, referred_as, tmp_path):
    document = {
        "images": [{"id": id_, "file_name": "a.json", "width": 9, "height": 9} for id_ in ids],
        "categories": [{"id": "010", "name": "ten"}, {"id": 9, "name": "nine"}, {"id": "011", "name": "eleven"}],
        "annotations": [{"image_id": referred_as, "category_id": 10, "bbox": [0, 0, 1, 1]}],
    }
    (tmp_path / "a.json").write_text(json.dumps(document))
    source = jl.read_coco(tmp_path / "a.json", tmp_path).select("image_id", "labels")
    assert records(source) == [{"image_id": ids[0], "labels": []}, {"image_id": ids[1], "labels": [1]}]
