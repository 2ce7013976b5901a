"""What every reader of shards does with a folder: several splits in it, or shards that hold nothing."""

import functools
import gzip
import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

import jax_loader as jl
from jax_loader._formats.finding.data_files import SeveralSplits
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
    "tokens.npy": (lambda path: jl.read_tokens(path, 1), save, False),
}
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"


def values_of(source):
    return [str(np.ravel(*record.values())[0]) for record in records(source)]


def refusal(read, path, error=SeveralSplits, match="several splits"):
    with pytest.raises(error, match=match) as caught:
        read(path)
    return caught.value


def texts(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    return folder


@pytest.mark.parametrize("kind", FORMATS)
def test_several_splits_are_refused_with_a_pattern_for_each(kind, tmp_path):
    read, write, _ = FORMATS[kind]
    (folder := tmp_path / "c4").mkdir()
    for name, value in {"c4-train-0": 1, "c4-train-1": 2, "c4-validation-0": 3}.items():
        write(folder / f"{name}.{kind}", [value])
    for path in folder, tmp_path, folder / "*", [folder], f"{tmp_path}/**/*.{kind}":
        error = refusal(read, path)
        assert {split: values_of(read(own)) for split, own in error.splits.items()} == {
            "train": ["1", "2"],
            "validation": ["3"],
        }
        assert all(repr(own[0]) in str(error) for own in error.splits.values())
    for path in sorted(folder.iterdir()), [folder / "*train*", folder / "*val*"], error.everything:
        assert values_of(read(path)) == ["1", "2", "3"]


@pytest.mark.parametrize(
    "names",
    [
        {"train": ["train/0", "train/1"], "test": ["test/0"]},
        {"train": ["en/train-0", "fr/train-0"], "val": ["en/val-0", "fr/val-0"], "eval": ["en/eval-0"]},
        {"train": ["split=train/a"], "test": ["split=test/a"]},
        {"train": ["0_train", "Train9"], "dev": ["0_dev"]},
        {"train": ["wiki.train"], "valid": ["wiki.valid"]},
        {"train": ["myTrainData"], "holdout": ["myHoldoutData"]},
        {"training": ["Training Set/a"], "test": ["Test Set/a"]},
        {"train": ["train_v2_final"], "test": ["more/test"]},
        {"train": ["train-clean-100/a", "train-other-500/a"], "dev": ["dev-clean/a"]},
        {"train": ["train_test_split/train"], "test": ["train_test_split/test"]},
        {"val": ["val"], "test": ["test"]},
    ],
)
def test_each_pattern_takes_just_its_split(names, tmp_path):
    names = {split: sorted(f"{name}.txt" for name in own) for split, own in names.items()}
    error = refusal(jl.read_text, texts(tmp_path, [name for own in names.values() for name in own]))
    assert {split: values_of(jl.read_text(own)) for split, own in error.splits.items()} == names


@pytest.mark.parametrize(
    "names",
    [
        ["train_test_split-0", "train_test_split-1", "latest-interval"],
        ["bus", "train", "car"],
        ["how to train a dragon", "the turing test"],
        ["train-0", "training-1"],
        ["test_run/train-0", "test_run/train-1"],
        ["a", "b", "c", "bullet_train", "test_tube"],
    ],
)
def test_one_split_is_read(names, tmp_path):
    assert len(jl.read_text(texts(tmp_path, [f"{name}.txt" for name in names]))) == len(names)


def test_the_splits_of_c4(shared):
    splits = refusal(jl.read_array_record, shared / "arrayrecord/c4").splits
    assert {split: len(jl.read_array_record(own)) for split, own in splits.items()} == {
        "train": 1000,
        "validation": 200,
    }


def test_a_hub_cache_with_two_revisions_is_refused(tmp_path):
    texts(tmp_path, [f"snapshots/{digit * 40}/a.txt" for digit in "12"])
    for path in tmp_path, tmp_path / "snapshots", tmp_path / "snapshots/*/*.txt":
        refusal(jl.read_text, path, ValueError, f"several revisions.*snapshots/{'1' * 40}'")
    assert len(jl.read_text(tmp_path / "snapshots" / ("2" * 40))) == 1


@pytest.mark.parametrize("kind", FORMATS)
def test_a_missing_numbered_shard_is_named(kind, tmp_path):
    read, write, _ = FORMATS[kind]
    for number in 0, 2:
        write(tmp_path / f"x-{number:05}-of-00003.{kind}", [number])
    for path in tmp_path, tmp_path / "x-*":
        refusal(read, path, jl.LoaderError, f"x-00001-of-00003.{kind} is missing")
    assert values_of(read(sorted(tmp_path.iterdir()))) == values_of(read(tmp_path / "x-0000[02]-*")) == ["0", "2"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("x-1-of-2 x-2-of-2", None),
        ("x-0-of-2-ab12cd34 x-1-of-2-ef56ab78", None),
        ("a/x-0-of-2 b/x-1-of-2", None),
        ("x-2-of-3 x-3-of-3", "x-1-of-3.txt is missing"),
        ("x_00_of_12", "x_01_of_12.txt and 10 more are missing"),
        ("en/x-0-of-2 fr/x-0-of-2 fr/x-1-of-2", "en/x-1-of-2.txt is missing"),
        ("x-0-of-1 x-0-of-2 x-1-of-2", "two exports"),
    ],
)
def test_ways_to_number_shards(names, message, tmp_path):
    texts(tmp_path, [f"{name}.txt" for name in names.split()])
    if message:
        refusal(jl.read_text, tmp_path, (FileNotFoundError, ValueError), message)
    else:
        assert len(jl.read_text(tmp_path)) == 2


def test_a_shard_beside_its_compressed_copy_is_refused(tmp_path):
    (texts(tmp_path, ["a.txt"]) / "a.txt.gz").write_bytes(gzip.compress(b"a.txt"))
    refusal(jl.read_text, tmp_path, ValueError, r"both a\.txt and a\.txt\.gz")
    assert values_of(jl.read_text(tmp_path / "*.gz")) == ["a.txt"]


@pytest.mark.parametrize("kind", FORMATS)
def test_no_shard_is_left_out_for_its_extension(kind, tmp_path):
    read, write, _ = FORMATS[kind]
    write(tmp_path / f"a.{kind}", [1])
    write(tmp_path / f"b.{kind}", [2])
    (tmp_path / f"b.{kind}").rename(tmp_path / "b")
    texts(tmp_path, ["README.md", "LICENSE", "stats.json"])
    if kind in ("tar", "tfrecord", "array_record"):  # These go by any name.
        assert values_of(read(tmp_path)) == ["1", "2"]
        return
    error = refusal(read, tmp_path, ValueError, "/b seems to hold data")
    assert values_of(read(re.search("pass '(.*)'$", str(error))[1])) == ["1"]
    assert values_of(read([tmp_path / f"a.{kind}", tmp_path / "b"])) == ["1", "2"]


@pytest.mark.parametrize("readme", ["README.txt", "README.md", "LICENSE"])
def test_a_readme_is_not_data_and_hides_none(readme, tmp_path):
    assert values_of(jl.read_text(texts(tmp_path, [readme]))) == [readme]
    assert values_of(jl.read_text(texts(tmp_path, ["part-0", "part-1"]))) == ["part-0", "part-1"]


@pytest.mark.parametrize("kind", FORMATS)
def test_a_git_lfs_pointer_is_named(kind, tmp_path):
    read, write, _ = FORMATS[kind]
    write(tmp_path / f"a.{kind}", [1])
    (tmp_path / f"b.{kind}").write_text(POINTER)
    for path in tmp_path, tmp_path / f"b.{kind}":
        refusal(read, path, jl.LoaderError, rf"b\.{kind} is a Git LFS pointer.*git lfs pull")


def test_data_that_is_named_like_a_notice_is_read(tmp_path):
    for name in "a.txt", "license_plates.txt", "readme-corpus.txt", "LICENSE-APACHE-2.0.txt", "README_zh.md":
        (tmp_path / name).write_text(name)
    assert [record["text"] for record in jl.read_text(tmp_path)] == ["a.txt", "license_plates.txt", "readme-corpus.txt"]


def test_one_pointer_among_many_small_files_is_found(tmp_path):
    for number in range(40):
        (tmp_path / f"{number:02}.txt").write_text(POINTER if number == 1 else "x" * 130)
    refusal(jl.read_text, tmp_path, jl.LoaderError, r"01\.txt.*Git LFS pointer")


@pytest.mark.parametrize("no_bytes", [False, True])
@pytest.mark.parametrize("kind", FORMATS)
def test_an_empty_shard_changes_no_type_and_a_failed_copy_is_refused(kind, no_bytes, tmp_path):
    read, write, may_have_no_bytes = FORMATS[kind]
    write(tmp_path / f"1.{kind}", [16777217, 2])
    for path in tmp_path / f"0.{kind}", tmp_path / f"2.{kind}":
        path.touch() if no_bytes else write(path, [])
    if no_bytes and not may_have_no_bytes:
        for path in tmp_path, sorted(tmp_path.iterdir()):
            refusal(read, path, jl.LoaderError, rf"0\.{kind} has no bytes")
    else:
        assert values_of(read(tmp_path)) == ["16777217", "2"]


def test_a_megatron_index_without_its_tokens_is_refused(tmp_path):
    texts(tmp_path, ["ab.bin", "b.idx"])
    read = functools.partial(jl.read_tokens, length=1, dtype="uint16")
    error = refusal(read, tmp_path, FileNotFoundError, r"b\.bin is missing")
    assert len(read(re.search("pass '(.*)'$", str(error))[1])) == 3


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
