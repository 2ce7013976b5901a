"""Paths and labels, which work alike in CSV and JSON Lines."""

import csv
import json
import pickle
import unicodedata

import numpy as np
import pytest

from jax_loader._base.errors import LoaderError, RecordError
from jax_loader._formats.manifest.reader import read_manifest
from tests.formats.tables import records, rows


@pytest.fixture(params=["csv", "jsonl"])
def manifest(request, tmp_path):
    """Writes columns so that record `i` is on line `i + 2` in either format."""

    def write(name="train", **columns):
        path = tmp_path / f"{name}.{request.param}"
        path.parent.mkdir(exist_ok=True)
        table = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
        with path.open("w", newline="", encoding="utf-8") as file:
            if request.param == "csv":
                writer = csv.DictWriter(file, list(columns))
                writer.writeheader()
                writer.writerows(table)
            else:
                file.writelines("\n" + json.dumps(row) for row in table)
        return path

    return write


def test_imagenet_labels_match_the_csv_module(shared):
    with (shared / "imagenet/labels.csv").open() as file:
        expected = [
            {"path": (shared / "imagenet" / row["path"]).read_bytes(), "imagenet_index": int(row["imagenet_index"])}
            for row in csv.DictReader(file)
        ]
    assert records(read_manifest(shared / "imagenet/labels.csv", files=["path"])) == expected


def test_paths_as_people_write_them(manifest, tmp_path):
    (tmp_path / "img").mkdir()
    for name in ("a.jpg", "007", "[x]*.jpg", unicodedata.normalize("NFD", "é.jpg"), "ü.jpg"):
        (tmp_path / "img" / name).write_text(unicodedata.normalize("NFC", name))
    paths = [
        "img\\a.jpg",
        "./img/007",
        "img/[x]*.jpg",
        str(tmp_path / "img/a.jpg"),
        None,
        "img/é.jpg",
        "img/u\u0308.jpg",
    ]
    found = [record["path"] for record in records(read_manifest(manifest(path=paths, n=range(7)), files="path"))]
    assert found == [b"a.jpg", b"007", b"[x]*.jpg", b"a.jpg", None, "é.jpg".encode(), "ü.jpg".encode()]
    assert read_manifest(manifest(path=["007"]), files=["path"], root=tmp_path / "img")[0] == {"path": b"007"}


def test_each_manifest_has_its_own_folder(manifest, tmp_path):
    for name in "ab":
        manifest(f"{name}/metadata", path=["x.jpg"])
        (tmp_path / name / "x.jpg").write_text(name)
    assert records(read_manifest(tmp_path, files=["path"])) == [{"path": b"a"}, {"path": b"b"}]


def test_a_missing_file_is_named_with_its_line(manifest, tmp_path):
    path = manifest(path=["a.jpg", "b.jpg"])
    with pytest.raises(FileNotFoundError, match=r"line 2: .*a\.jpg does not exist, nor does any other.*root="):
        read_manifest(path, files=["path"])
    (tmp_path / "a.jpg").write_text("a")
    source = read_manifest(path, files=["path"])
    assert source[0] == {"path": b"a"}
    with pytest.raises(RecordError, match=r"train\.\w+, line 3.*b\.jpg does not exist"):
        source[1]


def test_labels_have_a_mapping_that_can_be_reused(manifest):
    train = read_manifest(manifest(label=["dog", "café", " dog", "cafe\u0301", None], n=range(5)), label="label")
    assert train.classes == ["café", "dog"]
    assert [record["label"] for record in records(train)] == [1, 0, 1, 0, None]
    assert train[0]["label"].dtype == np.int32
    assert records(read_manifest(manifest("val", label=["dog"]), classes=train.classes)) == [{"label": 1}]
    assert records(read_manifest(manifest("val", label=["dog"]))) == [{"label": "dog"}]
    with pytest.raises(LoaderError, match="line 3: the label 'eel' is not in classes="):
        read_manifest(manifest("test", label=["dog", "eel"]), classes=train.classes)


def test_numbers_that_float64_would_change_are_refused(manifest):
    for values, lost in ([0.5, 2**53 + 1], "9007199254740993"), ([0.5, -(2**62) - 1], "-4611686018427387905"):
        path = manifest(id=values, n=[1, 2])
        with pytest.raises(ValueError, match=rf"line 3: 'id' is a column of floats, in which {lost} would.*round_num"):
            records(read_manifest(path))
        assert records(read_manifest(path).select("n")) == [{"n": 1}, {"n": 2}]
        assert read_manifest(path, round_numbers=True)[1]["id"] == float(values[1])


@pytest.mark.parametrize(
    ("number", "kept"),
    [
        ("9007199254740993.0", False),
        ("1700000000.123456789", False),
        ("1e999", False),
        ("9007199254740992", True),
        ("1700000000.1234567", True),
        (f"{1700000000.1:.12f}", True),
        ("1.234567890123456789e+20", True),
        ("0.33333333333333333333", True),
    ],
)
def test_which_numbers_float64_keeps(manifest, number, kept):
    path = manifest(t=[0.5, 4.25])
    path.write_text(path.read_text().replace("4.25", number))
    if kept:
        assert read_manifest(path)[1]["t"] == float(number)
    else:
        with pytest.raises(ValueError, match="round_numbers=True"):
            read_manifest(path)[1]


def test_a_pointer_in_place_of_every_linked_file(manifest, tmp_path):
    (tmp_path / "a.jpg").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    with pytest.raises(LoaderError, match=r"a\.jpg is a Git LFS pointer"):
        read_manifest(manifest(path=["a.jpg"]), files=["path"])


@pytest.mark.parametrize("other", ["Cat", "cat.", "\uff43\uff41\uff54"])
def test_a_misspelt_label_does_not_become_a_class(manifest, other):
    path = manifest(label=["cat", other])
    with pytest.raises(LoaderError, match=r"line 3: .* another spelling of 'cat' \(.*line 2\)"):
        read_manifest(path, label="label")
    assert read_manifest(path, classes=["cat", other])[1] == {"label": 1}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"files": ["image"]}, ValueError, r"files= names the column 'image', but .* has \['path'\]"),
        ({"classes": ["a"]}, ValueError, "label= names the column 'label'"),
        ({"text": ["id"]}, ValueError, "text= names the column 'id'"),
        ({"files": [0]}, TypeError, "files takes the names of columns"),
        ({"files": ["path"], "label": "path"}, ValueError, "both files and label"),
        ({"classes": {"a"}}, TypeError, "classes must be a list"),
        ({"delimiter": "::"}, ValueError, "delimiter must be one character"),
        ({"decimal": ";"}, ValueError, "decimal must be"),
        ({"header": 0}, ValueError, "header must be a line number from 1"),
    ],
)
def test_wrong_arguments(manifest, options, error, message):
    with pytest.raises(error, match=message):
        read_manifest(manifest(path=["a"]), **options)


def test_lists_of_paths_give_lists_of_bytes(manifest, tmp_path):
    lists = [["a.jpg", "it's.jpg", "a.jpg"], [], "a.jpg", None, ["it's.jpg"]]
    for folder in "xy":
        manifest(f"{folder}/rows", images=lists, id=range(5))
        for name in "a", "it's":
            (tmp_path / folder / f"{name}.jpg").write_text(folder + name[0])
    source = pickle.loads(pickle.dumps(read_manifest(tmp_path, files=["images"])))
    expected = [own for x in (b"x", b"y") for own in ([x + b"a", x + b"i", x + b"a"], [], [x + b"a"], [], [x + b"i"])]
    assert [row["images"] for row in rows(source._node.reader)] == expected
    assert set(map(type, source[0]["images"])) == {bytes}
    assert source._node.reader.lengths(np.arange(10), "images").tolist() == list(map(len, expected))
    with source.map(lambda record: {"size": len(b"".join(record["images"]))}).compiled(5) as loader:
        assert loader.step(loader.init())[0]["size"].tolist() == [6, 0, 2, 0, 2]


@pytest.mark.parametrize("cell", ['["a", "b"]', "['a', 'b']", "['a' 'b']", "['a'\n 'b']"])
def test_a_list_in_a_cell_as_json_pandas_or_numpy_writes_it(tmp_path, cell):
    for name in "ab":
        (tmp_path / name).write_text(name)
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["id", "images"], [1, cell]])
    assert read_manifest(tmp_path / "rows.csv", files=["images"])[0]["images"] == [b"a", b"b"]


def test_faults_in_a_list_of_paths_name_their_line(manifest, tmp_path):
    (tmp_path / "a.jpg").write_text("a")
    source = read_manifest(manifest(images=[["a.jpg"], ["a.jpg", "b.jpg"]], id=[1, 2]), files=["images"])
    assert source[0]["images"] == [b"a"]
    with pytest.raises(RecordError, match=r"line 3.*b\.jpg does not exist"):
        source[1]
    with pytest.raises(LoaderError, match="line 3: 'images' is not a path or a list of paths"):
        read_manifest(manifest("other", images=[["a.jpg"], ["a.jpg", 7, "a.jpg"]], id=[1, 2]), files=["images"])


def test_a_bad_line_among_lists_of_paths_is_one_bad_record(tmp_path):
    (tmp_path / "a").write_text("a")
    (tmp_path / "rows.jsonl").write_text('{"images": []}\n{"images": [\n{"images": ["a"]}\n')
    source = read_manifest(tmp_path / "rows.jsonl", files=["images"])
    assert (source[0], source[2]) == ({"images": []}, {"images": [b"a"]})
    with pytest.raises(RecordError, match=r"line 2.*not valid JSON"):
        source[1]


def test_a_record_keeps_its_name_when_the_manifest_changes(manifest, tmp_path):
    def names(name, **columns):
        reader = read_manifest(manifest(name, **columns), files=["path"])._node.reader
        return reader._record_names(np.arange(len(reader)))

    for name in "a", "é":
        (tmp_path / name).write_text(name)
    assert names("full", path=["a", "é"], x=[1, 2]) == ["a", "é"]
    before = names("before", path=["a", "é", None, None], x=[1, 2, 3, 4])
    paths = [[], [str(tmp_path / "a")], [unicodedata.normalize("NFD", "./é"), "a"], [], []]
    after = names("after", path=paths, x=[0.5, 9, 9, 3, 4], note=["new", None, None, None, None])
    assert len(set(before)) == 4
    assert after[1:] == before
