"""One class has one number in every split, and an integer label keeps its value."""

import json
import shutil

import pytest

import jax_loader as jl

READERS = {"png": jl.read_images, "wav": jl.read_audio, "mp4": jl.read_videos}


def folders(root, classes, suffix="png"):
    for name in classes.split():
        (root / name).mkdir(parents=True)
        (root / name / f"0.{suffix}").write_text(name)
    return root


def table(path, labels):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".csv":
        path.write_text("x,kind\n" + "".join(f"1,{label}\n" for label in labels))
    else:
        path.write_text("".join(json.dumps({"kind": label}) + "\n" for label in labels))
    return path


def labels_of(source, field="label"):
    return [int(record[field]) for record in source.select(field)]


def kinds(path, **options):
    return labels_of(jl.read_manifest(path, label="kind", **options), "kind")


@pytest.mark.parametrize("suffix", READERS)
def test_a_held_out_folder_that_lacks_a_class(suffix, tmp_path):
    train = READERS[suffix](folders(tmp_path / "train", "cat dog fox", suffix))
    (tmp_path / "train/ant").mkdir()
    (tmp_path / "train/ant/notes.txt").touch()
    val = READERS[suffix](folders(tmp_path / "val", "cat fox", suffix))
    assert (labels_of(val), val.classes) == ([0, 2], train.classes)


@pytest.mark.parametrize(
    "paths",
    [
        "Training Testing",
        "train2017 val2017",
        "seg_train/seg_train seg_test/seg_test",
        "train/images valid/images",
        "train_images dev",
        "train_augmented test",
        "train test_ood",
    ],
)
def test_ways_to_name_sibling_folders(paths, tmp_path):
    train, val = paths.split()
    folders(tmp_path / train, "cat dog fox")
    root = folders(tmp_path / val, "cat fox")
    assert labels_of(jl.read_images(root)) == labels_of(jl.read_images(root / "*/*.png")) == [0, 2]


def test_the_closest_name_is_the_sibling(tmp_path):
    folders(tmp_path / "cifar10_train", "cat dog fox")
    folders(tmp_path / "cifar100_train", "ant bee cat fox")
    assert labels_of(jl.read_images(folders(tmp_path / "cifar10_test", "cat fox"))) == [0, 2]
    with pytest.raises(ValueError, match=r"Cannot tell which classes.*classes="):
        jl.read_images(folders(tmp_path / "val", "cat fox"))


def test_classes_that_training_lacks_come_after_its_own(tmp_path):
    for split, classes in {"train": "cat fox", "val": "dog fox", "test": "ant cat"}.items():
        folders(tmp_path / split, classes)
        table(tmp_path / f"{split}.csv", classes.split())
    for split, expected in {"train": [0, 1], "val": [3, 1], "test": [2, 0]}.items():
        assert labels_of(jl.read_images(tmp_path / split)) == kinds(tmp_path / f"{split}.csv") == expected
    assert jl.read_images(tmp_path / "val").classes == ["cat", "fox", "ant", "dog"]


def test_unrelated_or_chosen_classes_are_numbered_alone(tmp_path):
    folders(tmp_path / "train", "cat dog fox")
    assert labels_of(jl.read_images(folders(tmp_path / "test", "oak yew"))) == [0, 1]
    folders(tmp_path / "val", "cat dog fox")
    assert [labels_of(jl.read_images(tmp_path / split / "{cat,fox}")) for split in ("train", "val")] == [[0, 1]] * 2


def test_a_class_that_is_spelt_in_two_ways_is_refused(tmp_path):
    folders(tmp_path / "train", "cat dog")
    with pytest.raises(ValueError, match="the class 'Cat', and its training split has 'cat'"):
        jl.read_images(folders(tmp_path / "val", "Cat dog"))


def test_siblings_in_object_storage(tmp_path, bucket):
    for split, classes in {"train": "cat dog fox", "val": "cat fox"}.items():
        folders(tmp_path / "d" / split, classes)
        table(tmp_path / f"d/{split}.csv", classes.split())
    shutil.copytree(tmp_path / "d", bucket.folder / "d")
    assert labels_of(jl.read_images(f"{bucket.url}/d/val", storage_options=bucket.options)) == [0, 2]
    assert kinds(f"{bucket.url}/d/val.csv", storage_options=bucket.options) == [0, 2]


@pytest.mark.parametrize(
    ("names", "expected"),
    [("0 2 5", [0, 2, 5]), ("1 10 2", [1, 10, 2]), ("2019 2021", [0, 1]), ("01 05", [0, 1]), ("2 5 x", [0, 1, 2])],
)
def test_folders_named_by_numbers(names, expected, tmp_path):
    source = jl.read_images(folders(tmp_path, names))
    assert labels_of(source) == expected
    assert [source.classes[label] for label in expected] == names.split()


@pytest.mark.parametrize(
    ("training", "held_out"),
    [
        (["train.csv"], "val.csv"),
        (["train.jsonl"], "test.csv"),
        (["train/metadata.csv"], "validation/metadata.csv"),
        (["train/train.csv"], "dev/dev.csv"),
        (["x-train-00000-of-00002.jsonl", "x-train-00001-of-00002.jsonl"], "x-test-00000-of-00001.jsonl"),
        (["train/0.jsonl", "train/1.jsonl"], "test/0.jsonl"),
        (["test_data/task1_train.csv"], "test_data/task1_val.csv"),
    ],
)
def test_a_held_out_table_that_lacks_a_class(training, held_out, tmp_path):
    for at, name in enumerate(training):
        table(tmp_path / name, ["cat", "fox", "dog"][at :: len(training)])
    table(tmp_path / "test_data/task2_train.csv", ["ant", "cat"])
    assert kinds(table(tmp_path / held_out, ["fox", "cat"])) == [2, 0]


def test_a_sibling_table_that_cannot_say(tmp_path):
    val = table(tmp_path / "val.csv", ["fox", "cat"])
    (tmp_path / "train.csv").write_text("text\nno labels\n")
    assert kinds(val) == [1, 0]
    (tmp_path / "train.csv").write_text("x,kind\n1,a,b,c\n")
    with pytest.raises(jl.LoaderError, match=r"numbered like those of .*train\.csv.*classes="):
        kinds(val)
    assert kinds(val, classes=["cat", "dog", "fox"]) == [2, 0]


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
@pytest.mark.parametrize(
    ("values", "count"), [([0, 2, 5], 6), ([10, 9, 100], 101), ([1.0, 3.0], 4), ([-1, 1], None), ([7, 10**9], None)]
)
def test_integer_labels_keep_their_values(values, count, suffix, tmp_path):
    source = jl.read_manifest(table(tmp_path / f"train.{suffix}", values), label="kind")
    assert labels_of(source, "kind") == values
    assert source.classes == (count and list(map(str, range(count))))
    val = table(tmp_path / f"val.{suffix}", values[1:])
    assert kinds(val) == kinds(val, classes=source.classes) == values[1:]


def test_integers_among_names_and_past_int32(tmp_path):
    table(tmp_path / "train.csv", [3, 5, "other"])
    assert kinds(table(tmp_path / "val.csv", [5])) == [1]
    with pytest.raises(jl.LoaderError, match=r"line 2: the label 4294967296 does not fit int32.*classes="):
        kinds(table(tmp_path / "wide.csv", [2**32]))


def test_a_coco_split_that_lacks_a_category(tmp_path):
    (tmp_path / "a.jpg").write_text("photo")
    for split, ids in {"train": {1: "fox", 4: "dog", 9: "cat"}, "val": {1: "fox", 9: "cat"}}.items():
        document = {
            "images": [{"id": 1, "file_name": "a.jpg", "width": 4, "height": 4}],
            "annotations": [{"image_id": 1, "category_id": 9, "bbox": [0, 0, 1, 1]}],
            "categories": [{"id": id_, "name": name} for id_, name in ids.items()],
        }
        (tmp_path / f"instances_{split}2017.json").write_text(json.dumps(document))
    val = jl.read_coco(path := tmp_path / "instances_val2017.json", tmp_path)
    assert (val.classes, val[0]["labels"].tolist()) == (["fox", "dog", "cat"], [2])
    assert jl.read_coco(path, tmp_path, classes=["cat"])[0]["labels"].tolist() == [0]
    with pytest.raises(ValueError, match="classes= does not list: cat"):
        jl.read_coco(path, tmp_path, classes=["fox"])
