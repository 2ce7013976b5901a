"""A card's features and settings, CSV cells, and the checks on a split's files."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jax_loader as jl
from jax_loader._formats.huggingface import passages
from tests.formats import hub_cards
from tests.formats.hub_cards import card, feature, label
from tests.formats.hub_files import lines, picture, rows, write_files
from tests.support import first_batch

REFUSALS = (jl.LoaderError, ValueError, FileNotFoundError)
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
EXPECTED = json.loads(hub_cards.VALUES.read_text())


def parquet(classes=None, **columns):
    table = pa.table(columns)
    if classes:
        features = {"label": {"_type": "ClassLabel", "names": classes}}
        table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    pq.write_table(table, sink := pa.BufferOutputStream())
    return sink.getvalue().to_pybytes()


def read(root, files, split="train", **arguments):
    return jl.read_huggingface(write_files(root, files), split, **arguments)


def column(source, name):
    return [record[name] for record in source]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return hub_cards.write(tmp_path_factory.mktemp("cards"))


@pytest.mark.parametrize(("name", "split"), hub_cards.CASES)
def test_values_equal_those_of_datasets(written, name, split):
    source = jl.read_huggingface(hub_cards.folder(name, written), split)
    assert list(map(hub_cards.comparable, source)) == EXPECTED[f"{name} {split}"]


def test_typed_fields_batch_in_their_dtypes_and_have_their_classes(written):
    source = jl.read_huggingface(written / "typed_json", "train")
    batch = first_batch(source.select("small", "real", "count", "inner/kind", "tags").pad(2))
    assert [batch[name].dtype.name for name in ("small", "real", "count")] == ["int8", "float32", "int32"]
    assert batch["tags"][0].tolist() == [1, 0] and source.classes == ["pos", "neg"]
    assert source._node.facts().field("tags").classes == ("O", "B")
    jl.testing.check_source(source.shuffle(block=2), steps=2)


@pytest.mark.parametrize(
    ("dtype", "value", "message"),
    [
        (label("a", "b"), "c", "'c' is not one of its classes"),
        (label("a", "b"), 2, "2 is not the number of one of its 2 classes"),
        ("int8", 300, "300 does not fit int8"),
        ("int64", 1.5, "1.5 does not fit int64"),
        ("float32", 1e39, "does not fit float32"),
        ("int64", "many", "many"),
        ("date32", "today", "today"),
    ],
)
def test_a_value_that_does_not_fit_its_feature_is_a_bad_record(tmp_path, dtype, value, message):
    source = read(tmp_path, card([feature("x", dtype)]) | {"a.jsonl": lines({"x": value})})
    with pytest.raises(jl.RecordError, match=rf"a.jsonl, line 1.*card says that 'x' is.*{message}"):
        source[0]


def test_paragraphs_do_not_depend_on_where_chunks_end(tmp_path, monkeypatch):
    for size in range(7, 12):
        monkeypatch.setattr(passages, "_CHUNK_BYTES", size)
        source = read(tmp_path / str(size), hub_cards.REPOSITORIES["paragraphs"])
        assert list(source) == EXPECTED["paragraphs train"]


def test_a_card_chooses_columns_and_numbers_the_labels_of_parquet(tmp_path):
    files = card([feature("label", label("pos", "neg"))], data_files="*.parquet", columns=["label"])
    assert list(read(tmp_path, files | {"a.parquet": parquet(label=["neg"], x=[1])})) == [{"label": 1}]


@pytest.mark.parametrize("described", [{}, card([feature("label", label("cat", "dog", "fox"))])])
def test_a_class_has_one_number_in_all_splits(tmp_path, described):
    files = {"train.parquet": parquet(["cat", "dog", "fox"], label=[0, 1, 2])}
    test = read(tmp_path, described | files | {"test.parquet": parquet(["cat", "fox"], label=[1, 0, -1])}, "test")
    assert column(test, "label") == [2, 0, -1] and test.classes == ["cat", "dog", "fox"]


def test_a_long_integer_among_floats_in_json_is_rounded_only_on_request(tmp_path):
    with pytest.raises(jl.LoaderError, match="python_values=False"):
        read(tmp_path, {"a.jsonl": lines({"x": 2**53 + 1}, {"x": 0.5})})[0]
    assert read(tmp_path, {}, python_values=False)[0]["x"] == 2**53


def test_a_csv_column_has_one_type_in_all_shards(tmp_path):
    source = read(tmp_path, {"a.csv": "x,y\n007,2\n", "b.csv": "", "c.csv": "y,x\n1.5,z\n"})
    assert list(source) == [{"x": "007", "y": 2}, {"x": "z", "y": 1.5}]


def test_long_integers_in_csv_keep_their_digits_or_are_refused(tmp_path):
    source = read(tmp_path, {"a.csv": f"gap,huge,mixed\n{2**53 + 1},{2**70},{2**53 + 1}\n,1,0.5\n"})
    assert list(source.select("gap", "huge")) == [{"gap": 2**53 + 1, "huge": str(2**70)}, {"gap": None, "huge": "1"}]
    with pytest.raises(jl.LoaderError, match=f"{2**53 + 1} would be rounded"):
        source[0]


@pytest.mark.parametrize(
    ("files", "message", "unchecked"),
    [
        (card(counts={"train": 5}) | {"a.jsonl": rows(0, 3)}, "has 3 records, but its card counts 5", 3),
        ({"data/train-00000-of-00002.parquet": parquet(x=[1])}, "train-00001-of-00002.parquet is missing", 1),
        ({"a.parquet": parquet(x=[1]), "b.parquet": b""}, "b.parquet has no bytes", 1),
        (
            {f"data/train-00000-of-0000{n}.jsonl": rows(0, 1) for n in "12"} | {"data/train-00001-of-00002.jsonl": ""},
            "two exports",
            2,
        ),
        ({"a.csv": "x\n1\n", "b.csv": "x\n2\n", "c.jsonl": rows(0, 1)}, "c.jsonl would be left out", 2),
        ({"Train.jsonl": rows(0, 2), "Test.jsonl": rows(2, 3)}, r"several splits \(test, train\)", 3),
        ({f"snapshots/{it * 40}/a.jsonl": rows(0, 2) for it in "ab"}, "several revisions", 4),
        ({"index.json": '{"version": 2}', "shard.00000.mds.zstd": "x"}, "holds MDS data", 1),
        ({"a.lance/data/0.lance": "x", "a.lance/_versions/hint.json": '{"version": 1}'}, "holds Lance data", 1),
        ({"a.h5": "x", "b.h5": "x", "stats.json": '{"mean": 1}'}, "HDF5 data.*jl.read_hdf5", 1),
        ({"train/a.png": "a", "metadata.csv": "file_name\ntrain/a.png\n"}, "metadata.csv lies outside the splits", 1),
        ({"a.png": POINTER}, "a.png is a Git LFS pointer", 1),
    ],
)
def test_files_that_are_not_one_whole_split_are_refused(tmp_path, files, message, unchecked):
    with pytest.raises(REFUSALS, match=message):
        read(tmp_path, files)
    assert len(jl.read_huggingface(tmp_path, "train", check_files=False)) == unchecked


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (card(data_files="*", filters=[["x", "==", 1]]) | {"a.parquet": parquet(x=[1])}, "sets filters"),
        (card(data_files="*", sample_by="word") | {"a.txt": "a"}, "sets sample_by to 'word'"),
        (card(data_files="*", field="rows") | {"a.json": '{"data": []}'}, "no list under 'rows'"),
        (card([{"dtype": "string"}]) | {"a.txt": "a"}, "features or splits.*malformed"),
        ({"a.csv": "x,y\n1,2,\n3,4,\n"}, "more cells than its header"),
        ({"a.csv": 'x,y\n1,"2\n'}, "a.csv cannot be read as CSV"),
        ({"a.txt": POINTER}, "a.txt is a Git LFS pointer"),
        ({"a.csv": POINTER}, "a.csv is a Git LFS pointer"),
        ({"a.npy": "x"}, "NumPy data.*jl.read_numpy"),
    ],
)
def test_what_cannot_be_applied_is_refused(tmp_path, files, message):
    with pytest.raises(REFUSALS, match=message):
        read(tmp_path, files)


def test_ordinary_repositories_pass_the_checks(tmp_path):
    first = card(data_files="data/train-00000-*") | {"data/train-00000-of-00009.parquet": parquet(x=[1])}
    twins = {"train.csv": "x\n1\n", "train.parquet": parquet(x=[1]), "train_stats.json": "{}"}
    banner = {"train/cat/1.ppm": picture(1), "assets/banner.png": picture(2)}
    assert [len(read(tmp_path / str(at), files)) for at, files in enumerate([first, twins, banner])] == [1, 1, 1]


def test_a_folder_of_the_hubs_cache_is_read_at_its_current_revision(tmp_path):
    write_files(tmp_path, {"refs/main": "b" * 40, "blobs/a": rows(0, 2), "blobs/b": rows(5, 7)})
    for name in "ab":
        (snapshot := tmp_path / "snapshots" / (name * 40)).mkdir(parents=True)
        (snapshot / "train.jsonl").symlink_to(f"../../blobs/{name}")
    assert column(jl.read_huggingface(tmp_path, "train"), "id") == [5, 6]


@pytest.mark.parametrize(
    "splits",
    [
        {"train": ["train/bus/1.png", "train/train/1.png"], "test": ["test/bus/1.png", "test/train/1.png"]},
        {"train": ["train_test_split/train/1.png"], "test": ["train_test_split/test/1.png"]},
        {"train": ["train.txt"], "test": ["train_test.txt"]},
        {"train": ["train/1.png"], "test": ["test set/1.png"]},
        {"train": ["train/1.png"], "test": ["test_public/1.png"]},
        {"train": ["blood test.png", "toy train.png"]},
        {"train": ["test tube/1.png", "train/1.png"]},
        {"train": ["moby dick.txt", "the train robbery.txt"]},
    ],
)
def test_each_file_is_in_its_one_split(tmp_path, splits):
    write_files(tmp_path, {name: name for names in splits.values() for name in names})
    for split, names in splits.items():
        source = jl.read_huggingface(tmp_path, split)
        assert [record.get("text") or record["image"].decode() for record in source] == names


def test_everyday_words_are_not_splits(tmp_path):
    names = ["red barn.ppm", "toy train.ppm", "blue lake.ppm"]
    files = dict.fromkeys(names, picture(0)) | {
        "metadata.jsonl": lines(*({"file_name": it, "text": it} for it in names))
    }
    assert column(read(tmp_path / "captions", files), "text") == names
    vehicles = read(tmp_path / "vehicles", {f"{name}/0.ppm": picture(0) for name in ("bus", "train", "test tube")})
    assert vehicles.classes == ["bus", "test tube", "train"] and len(vehicles) == 3
    with pytest.raises(ValueError, match="no split 'train'"):
        read(tmp_path / "held out", {f"{name}/0.ppm": picture(0) for name in ("photos", "test")})


@pytest.mark.parametrize(
    "files",
    [
        card(data_dir="{..,..}/outside", data_files="a.jsonl"),
        card(data_dir="../outside"),
        card(data_files="data/../../outside/*.jsonl"),
        card([feature("image", "image")]) | {"a.jsonl": lines({"image": "../outside/a.jsonl"})},
        {
            "a.parquet": parquet(
                image=pa.array(
                    [{"bytes": None, "path": "../outside/a.jsonl"}],
                    pa.struct({"bytes": pa.binary(), "path": pa.string()}),
                )
            )
        },
        {"a.ppm": picture(0), "metadata.csv": "file_name\n../outside/a.jsonl\n"},
        {},
    ],
)
def test_a_dataset_stays_in_its_folder_unless_it_is_trusted(tmp_path, files):
    write_files(tmp_path, {"outside/a.jsonl": lines({"text": "private"}), "set/README.md": ""})
    if not files:
        (tmp_path / "set/a.jsonl").symlink_to("../outside/a.jsonl")
    with pytest.raises(jl.LoaderError, match="trust_paths=True"):
        read(tmp_path / "set", files)[0]
    assert "private" in str(jl.read_huggingface(tmp_path / "set", "train", trust_paths=True)[0])


DESCRIBED = {"a.ppm": picture(1), "b.ppm": picture(2), "metadata.csv": "file_name,x\na.ppm,1\nb.ppm,2\n"}


@pytest.mark.parametrize(
    ("files", "change"),
    [
        (DESCRIBED, {"metadata.csv": "file_name,x\nb.ppm,1\na.ppm,2\n"}),
        (DESCRIBED, {"b.ppm": picture(3)}),
        ({"a.ppm": picture(1), "b.ppm": picture(2)}, {"b.ppm": picture(3)}),
        (hub_cards.REPOSITORIES["typed_csv"], {"pictures/a.dat": picture(3)}),
        (hub_cards.REPOSITORIES["typed_csv"], card([feature("x", "int8"), feature("image", "image")])),
        (hub_cards.REPOSITORIES["paragraphs"], card(data_files="*.txt", sample_by="document")),
    ],
)
def test_a_cache_is_kept_until_something_that_decides_its_values_changes(tmp_path, files, change):
    for _ in range(2):
        read(tmp_path / "set", {} if (tmp_path / "set").exists() else files).cache(tmp_path / "cache")
    with pytest.raises(REFUSALS, match="rebuild=True"):
        read(tmp_path / "set", change).cache(tmp_path / "cache")


def test_the_captions_of_a_photo_share_its_name(tmp_path):
    files = DESCRIBED | {"metadata.csv": "file_name,x\nb.ppm,1\n./a.ppm,2\nb.ppm,3\n"}
    assert read(tmp_path, files)._node.reader._record_names(np.arange(3)) == ["b.ppm", "a.ppm", "b.ppm"]
