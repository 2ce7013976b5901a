import copy
import io
import json

import numpy as np
import pytest
from PIL import Image, ImageOps

import jax_loader as jl
from jax_loader._base.errors import LoaderError, RecordError
from jax_loader._formats.coco import CocoReader, read_coco
from tests.formats.tables import records

DOCUMENT = {
    "categories": [{"id": 90, "name": "dog"}, {"id": 3, "name": " cat "}],
    "images": [
        {"id": 7, "file_name": "a.jpg", "width": 200, "height": 100},
        {"id": 2, "file_name": "sub\\b.jpg", "width": 10, "height": 10},
    ],
    "annotations": [
        {"image_id": 7, "category_id": 90, "bbox": [50, 25, 100, 25]},
        {"image_id": 2, "category_id": 3, "bbox": [0, 0, 5, 5], "iscrowd": 1},
        {"image_id": 7, "category_id": 3, "bbox": [-1, 50, 202.5, 51], "iscrowd": 0},
        {"image_id": 7, "category_id": 3, "bbox": [300, 0, 10, 10]},
        {"image_id": 7, "category_id": 3, "bbox": [10, 10, 0, 10]},
    ],
}
EXPECTED = [
    {"image": b"a", "boxes": [[0.25, 0.25, 0.75, 0.5], [0, 0.5, 1, 1]], "labels": [1, 0], "image_id": 7},
    {"image": b"b", "boxes": [], "labels": [], "image_id": 2},
]


def write_coco(folder, document=DOCUMENT, encoding="utf-8"):
    (folder / "sub").mkdir(exist_ok=True)
    (folder / "a.jpg").write_bytes(b"a")
    (folder / "sub/b.jpg").write_bytes(b"b")
    (folder / "instances.json").write_text(json.dumps(document), encoding)
    return folder / "instances.json", folder


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_boxes_are_cleaned_and_labels_are_dense(tmp_path, encoding):
    source = read_coco(*write_coco(tmp_path, encoding=encoding))
    assert records(source) == EXPECTED
    assert source.classes == ["cat", "dog"]
    empty = source[1]
    assert (empty["boxes"].shape, empty["boxes"].dtype, empty["labels"].dtype) == ((0, 4), np.float32, np.int32)


def test_crowds_on_request(tmp_path):
    found = records(read_coco(*write_coco(tmp_path), crowd=True))
    assert [record["crowd"] for record in found] == [[False, False], [True]]
    assert found[1]["boxes"] == [[0, 0, 0.5, 0.5]]
    assert CocoReader(*write_coco(tmp_path)).lengths(np.array([1, 0]), "boxes").tolist() == [0, 2]


@pytest.mark.parametrize("number", [str, float])
def test_numbers_as_other_tools_write_them(tmp_path, number):
    assert records(read_coco(*write_coco(tmp_path, json.loads(json.dumps(DOCUMENT), parse_int=number)))) == EXPECTED


def test_text_ids_and_no_annotations(tmp_path):
    document = {"images": [{"id": "frame-1", "file_name": "a.jpg", "width": 1, "height": 1}]}
    assert records(read_coco(*write_coco(tmp_path, document))) == [
        {**EXPECTED[1], "image": b"a", "image_id": "frame-1"}
    ]


@pytest.mark.parametrize("name", ["instances", "person_keypoints"])
def test_shared_files_match_pycocotools(shared, name):
    path, folder = shared / f"coco/annotations/{name}_train2017.json", shared / "coco/train2017"
    coco, source = pytest.importorskip("pycocotools.coco").COCO(path), read_coco(path, folder, crowd=True)
    assert len(source) == len(coco.imgs) == 50
    for index, image in enumerate(coco.imgs.values()):
        record, objects = source[index], coco.imgToAnns[image["id"]]
        assert (record["image_id"], record["image"]) == (image["id"], (folder / image["file_name"]).read_bytes())
        assert [source.classes[label] for label in record["labels"]] == [
            coco.cats[found["category_id"]]["name"] for found in objects
        ]
        assert record["crowd"].tolist() == [found["iscrowd"] for found in objects]
        pixels = record["boxes"] * ([image["width"], image["height"]] * 2)
        pixels[:, 2:] -= pixels[:, :2]
        np.testing.assert_allclose(pixels, np.reshape([found["bbox"] for found in objects], (-1, 4)), atol=0.011)


def test_captions_are_not_boxes(shared):
    with pytest.raises(LoaderError, match=r"annotations\[0\] has no 'bbox'.*instances_"):
        read_coco(shared / "coco/annotations/captions_train2017.json", shared / "coco/train2017")


@pytest.mark.parametrize(
    ("section", "change", "message"),
    [
        ("annotations", {"bbox": [1, 2, 3]}, r"not \[x, y, width, height\]"),
        ("annotations", {"bbox": [1, 2, 3, None]}, "None in its bbox"),
        ("annotations", {"bbox": [1, 2, 3, float("nan")]}, "nan in its bbox"),
        ("annotations", {"image_id": 99}, "image_id 99, which is not in 'images'"),
        ("annotations", {"category_id": 1}, "category_id 1, which is not in 'categories'"),
        ("annotations", {"image_id": [1]}, "neither text nor a 64-bit integer"),
        ("images", {"width": 0}, "is 0 x 10 pixels"),
        ("images", {"id": 7}, "an earlier entry has too"),
    ],
)
def test_a_flawed_entry_is_named(tmp_path, section, change, message):
    document = copy.deepcopy(DOCUMENT)
    document[section][1].update(change)
    with pytest.raises(LoaderError, match=rf"instances\.json: {section}\[1\] .*{message}"):
        read_coco(*write_coco(tmp_path, document))


@pytest.mark.parametrize(
    ("text", "message"), [("[]", "no 'images' list"), ('{"a": 1,}', "line 1 column"), ("[" * 999, "json_depth")]
)
def test_other_json(tmp_path, text, message):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(LoaderError, match=rf"a\.json .*{message}"):
        read_coco(tmp_path / "a.json", tmp_path)


def test_missing_images(tmp_path):
    path, folder = write_coco(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"a\.jpg does not exist, nor does any other.*as images"):
        read_coco(path, folder / "sub")
    (folder / "a.jpg").unlink()
    source = read_coco(path, folder)
    assert source[1]["image"] == b"b"
    with pytest.raises(RecordError, match=r"a\.jpg does not exist"):
        source[0]


def write_turned(folder, orientation, drawn_upright, suffix="jpg", stored=(40, 80)):
    """A photo with a white corner, and a box around that as a tool that turns photos, or does not, would draw it."""
    pixels, exif = np.zeros((*stored, 3), np.uint8), Image.Exif()
    pixels[:16, :24], exif[0x0112] = 255, orientation
    Image.fromarray(pixels).save(path := folder / f"a.{suffix}", exif=exif, quality=95)
    with Image.open(path) as photo:
        seen = ImageOps.exif_transpose(photo) if drawn_upright else Image.fromarray(pixels)
    left, top, right, bottom = seen.convert("L").point(lambda level: level > 128).getbbox()
    document = {
        "categories": [{"id": 1, "name": "corner"}],
        "images": [{"id": 1, "file_name": path.name, "width": seen.width, "height": seen.height}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [left, top, right - left, bottom - top]}],
    }
    (folder / "a.json").write_text(json.dumps(document))
    return folder / "a.json", folder


def level_in_box(pixels, box):
    left, top, right, bottom = np.round(box * np.tile(pixels.shape[1::-1], 2)).astype(int)
    return pixels[top:bottom, left:right].mean()


def fits(record):
    with Image.open(io.BytesIO(record["image"])) as photo:
        return level_in_box(np.asarray(ImageOps.exif_transpose(photo)), record["boxes"][0]) > 230


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize("drawn_upright", [False, True])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_boxes_fit_a_photo_that_exif_turns(orientation, drawn_upright, suffix, tmp_path):
    paths = write_turned(tmp_path, orientation, drawn_upright, suffix)
    assert fits(read_coco(*paths, exif="apply" if drawn_upright else "ignore")[0])
    if orientation in (2, 3, 4):
        with pytest.raises(RecordError, match=rf"orientation is {orientation}.*exif='apply'.*exif='ignore'"):
            read_coco(*paths)[0]
    else:
        assert fits(read_coco(*paths)[0])


def test_a_turned_square_does_not_show_how_it_was_labelled(tmp_path):
    with pytest.raises(RecordError, match="orientation is 6"):
        read_coco(*write_turned(tmp_path, 6, False, stored=(40, 40)))[0]


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff"])
def test_detection_finds_the_object_on_a_turned_photo(suffix, tmp_path):
    source = read_coco(*write_turned(tmp_path, 6, False, suffix))
    with source.compiled(1, transform=jl.vision.detection(40, train=False, dtype="uint8")) as loader:
        batch, _ = loader.step(loader.init())
    assert level_in_box(np.asarray(batch["image"][0]), np.asarray(batch["boxes"][0, 0])) > 200


def test_file_names_stay_inside_the_folder(tmp_path):
    (tmp_path / "private.jpg").write_bytes(b"private")
    (folder := tmp_path / "photos").mkdir()
    (folder / "link.jpg").symlink_to(tmp_path / "private.jpg")
    for name in "../private.jpg", "..\\private.jpg", str(tmp_path / "private.jpg"), "link.jpg":
        document = {"images": [{"id": 1, "file_name": name, "width": 1, "height": 1}]}
        (path := tmp_path / f"{len(name)}{ord(name[2])}.json").write_text(json.dumps(document))
        with pytest.raises(LoaderError, match=r"outside the dataset's folder.*trust_paths=True"):
            read_coco(path, folder)
        assert read_coco(path, folder, trust_paths=True)[0]["image"] == b"private"
