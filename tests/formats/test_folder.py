import itertools
import os
import shutil
import unicodedata

import numpy as np
import pytest

import jax_loader as jl
from jax_loader._formats.folders import AUDIO, IMAGES, FolderReader
from tests.formats.shard_files import records

CLEAN = ["Zebra/z.jpg", "cat/1.JPG", "cat/b c.jpeg", "cat/nested/deep/猫.PnG", "cat 2/a.webp", "élan/é.jpg"]


def make(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(unicodedata.normalize("NFC", name).encode())
    return root


def read(root, **options):
    return jl.read_images(root, **options)._node.reader


def summary(reader):
    return reader.classes, reader.identity(), records(reader)


@pytest.fixture
def clean(tmp_path):
    return make(tmp_path / "clean", CLEAN)


def test_order_and_labels(clean):
    reader = read(clean)
    assert reader.classes == ("Zebra", "cat", "cat 2", "élan")
    labels = [0, 1, 1, 1, 2, 3]
    assert records(reader) == [{"image": n.encode(), "label": y} for n, y in zip(CLEAN, labels, strict=True)]
    assert reader.read(np.array([5]), ("label",))["label"].dtype == np.int32
    assert reader.key(3) == CLEAN[3]
    assert reader.identity() == (6, 1579912960, 36078311)  # Saved states hold these numbers.


def test_clutter_and_loops_change_nothing(clean, tmp_path):
    clutter = [".DS_Store", "._x.jpg", "Thumbs.db", "__MACOSX/cat/1.jpg", ".ipynb_checkpoints/1.jpg", "notes/a.txt"]
    messy = make(tmp_path / "messy", [*reversed(CLEAN), *clutter, *(f"cat/{name}" for name in clutter)])
    (messy / "empty").mkdir()
    for link, target in {"cat/up": "..", "cat/here": ".", "top": ".", "out": "..", "self": "self"}.items():
        (messy / link).symlink_to(target)
    assert summary(read(messy)) == summary(read(clean))


def test_links_are_followed(clean, tmp_path):
    linked = make(tmp_path / "linked", ["élan/é.jpg"])
    (linked / "cat").symlink_to(clean / "cat")
    (linked / "cat 2").symlink_to(clean / "cat 2")
    (linked / "Zebra").mkdir()
    (linked / "Zebra/z.jpg").symlink_to(clean / "Zebra/z.jpg")
    assert summary(read(linked)) == summary(read(clean))
    (clean / "Zebra/z.jpg").unlink()
    with pytest.raises(FileNotFoundError, match=r"linked/Zebra/z\.jpg is a broken link"):
        read(linked)


def test_a_copy_with_decomposed_accents_is_the_same_data(tmp_path):
    names = [*CLEAN, "fox/a.jpg"]
    decomposed = make(tmp_path / "mac", [unicodedata.normalize("NFD", name) for name in names])
    assert summary(read(decomposed)) == summary(read(make(tmp_path / "linux", names)))


def test_names_that_are_not_utf8_and_empty_files(tmp_path):
    (tmp_path / os.fsdecode(b"caf\xe9.jpg")).touch()
    assert records(read(tmp_path)) == [{"image": b""}]


def test_a_flat_folder_has_no_label(clean):
    reader = read(clean / "Zebra")
    assert (reader.classes, reader.fields()) == (None, {"image": "bytes"})


def test_globs_and_lists(clean):
    assert summary(read(clean / "*")) == summary(read([clean / name for name in CLEAN[::-1]])) == summary(read(clean))
    assert read(clean / "{cat,Zebra}").classes == ("Zebra", "cat")
    assert records(read(clean / "Zebra/*.jpg", classes=["cat", "Zebra"]))[0]["label"] == 1


def test_classes_keep_labels_stable(clean, tmp_path):
    validation = make(tmp_path / "other", ["cat/v.jpg", "élan/v.jpg"])
    reader = read(validation, classes=read(clean).classes)
    assert [record["label"] for record in records(reader)] == [1, 3]
    assert reader.classes == read(clean).classes
    assert reader.identity() != read(validation).identity()


@pytest.mark.parametrize(
    ("classes", "error", "message"),
    [
        (["cat", "élan"], ValueError, "does not list: Zebra, cat 2"),
        (["cat", "cat"], ValueError, "cat more than once"),
        ("cat", TypeError, "list of names"),
        ({"cat"}, TypeError, "label order"),
    ],
)
def test_wrong_classes(clean, classes, error, message):
    with pytest.raises(error, match=message):
        read(clean, classes=classes)


def test_missing_and_empty_folders(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent does not exist"):
        read(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match=r"no image files.*empty"):
        read(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"no image files.*such as a\.tar"):
        read(make(tmp_path, ["a.tar"]))


@pytest.mark.parametrize(
    "folders", ["train val", "Training Testing", "train2017 val2017 extra", "big_train small_test", "train test a b c"]
)
def test_splits_are_not_classes(tmp_path, folders):
    names = folders.split()
    make(tmp_path / "d", [f"{name}/cat/{at}.jpg" for name in names for at in range(3 if name in names[:2] else 1)])
    for path, options in itertools.product([tmp_path, tmp_path / "d", tmp_path / "d/*/*/*.jpg"], [{}, {"classes": []}]):
        with pytest.raises(ValueError, match=rf"holds several splits.*'.*/d/{names[0]}'"):
            read(path, **options)
    assert read(tmp_path / "d", classes=names).classes == tuple(names)
    assert len(read([tmp_path / "d" / name for name in names[:2]], classes=[])) == 6


@pytest.mark.parametrize(
    "names",
    [
        ["cat/train/0.jpg", "cat/test/0.jpg", "dog/train/0.jpg", "dog/test/0.jpg"],
        ["train_001.jpg", "train_002.jpg", "test_001.jpg"],
        ["Final_Training_Input/0.jpg", "Final_Test_Truth/0.jpg"],
    ],
)
def test_splits_at_other_levels(tmp_path, names):
    with pytest.raises(ValueError, match="holds several splits"):
        read(make(tmp_path, names))


@pytest.mark.parametrize(
    "names",
    [
        ["bus/a.jpg", "train/a.jpg"],
        ["toy train/a.jpg", "test tube/a.jpg"],
        ["toy_train/a.jpg", "steam_train/a.jpg", "test_tube/a.jpg"],
        ["toy train.jpg", "blood test.jpg"],
        ["toys/train.jpg", "lab/test.jpg"],
        [f"{name}/a.jpg" for name in ("train", "test", "bus", "car", "van")],
        ["train/cat/train_1.jpg", "train/cat/test_1.jpg"],
    ],
)
def test_everyday_words_are_not_splits(tmp_path, names):
    root = make(tmp_path, names) / ("train" if names[0].count("/") == 2 else "")
    assert len(read(root)) == len(names)


def test_a_photo_is_not_left_out_for_its_name(clean):
    (clean / "cat/download").write_bytes(b"\xff\xd8\xff\xe0")
    with pytest.raises(ValueError, match="cat/download seems to hold data"):
        read(clean)
    assert len(read(clean / "**/*.*")) == len(CLEAN)


def test_git_lfs_pointers_are_named(clean):
    (clean / "cat/1.JPG").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    with pytest.raises(jl.LoaderError, match=r"1\.JPG is a Git LFS pointer"):
        read(clean)


def test_loose_images_beside_classes(clean):
    expected = summary(read(clean))
    make(clean, ["preview.png"])
    with pytest.raises(ValueError, match=r"no class \(preview\.png\).*clean/\*/\*.*classes=\[\]"):
        read(clean)
    assert summary(read(clean / "*/*")) == expected
    assert records(read(clean, classes=[]))[5] == {"image": b"preview.png"}


def test_a_folder_one_level_too_high(clean):
    with pytest.raises(ValueError, match=r"only the folder 'clean'.*Read '.*/clean'.*classes=\['clean'\]"):
        read(clean.parent)
    assert read(clean.parent, classes=["clean"]).classes == ("clean",)
    with pytest.raises(ValueError, match="only the folder 'train'"):
        read(make(clean / "more", ["train/a.jpg"]))


def test_object_storage(clean, bucket):
    shutil.copytree(make(clean, ["cat/._1.JPG"]), bucket.folder / "photos")
    assert summary(read(f"{bucket.url}/photos", storage_options=bucket.options)) == summary(read(clean))


@pytest.mark.parametrize(
    ("media", "folder", "pattern"),
    [
        (IMAGES, "imagefolder/cifar10/test", "*/*.jpg"),
        (IMAGES, "images", "*.*"),
        (IMAGES, "pngsuite", "*.png"),
        (AUDIO, "audio/fsdd", "*.wav"),
        (AUDIO, "audio/librispeech", "*/*"),
    ],
)
def test_real_folders(shared, media, folder, pattern):
    found = records(FolderReader(media, shared / folder, None, None))
    assert [one[media.field] for one in found] == [
        path.read_bytes() for path in sorted((shared / folder).glob(pattern))
    ]


@pytest.mark.parametrize(("source", "suffix"), [(jl.read_images, "jpg"), (jl.read_audio, "WAV")])
def test_conformance(tmp_path, source, suffix):
    jl.testing.check_source(source(make(tmp_path, [f"{i % 3}/{i}.{suffix}" for i in range(10)])).shuffle())
