"""Boxes and masks must still cover the shapes that were painted under them."""

import io

import numpy as np
import pytest
from PIL import Image, ImageOps

import jax_loader as jl
from tests.support import encoded, first_batch, run

CORNERS = [(10, 10, 50, 40), (90, 20, 150, 60), (30, 70, 70, 110)]  # Left, top, right, bottom, in 160 x 120.


def painted(objects):
    """Object `i` is a rectangle of full brightness in channel `i`."""
    image, mask = np.zeros((120, 160, 3), np.uint8), np.zeros((120, 160), np.uint8)
    for at, (left, top, right, bottom) in enumerate(CORNERS[:objects]):
        image[top:bottom, left:right, at], mask[top:bottom, left:right] = 255, 10 * (at + 1)
    boxes = np.array(CORNERS[:objects]).reshape(-1, 4) / [160, 120, 160, 120]
    return {"image": encoded(image), "boxes": boxes, "labels": list(range(objects)), "mask": mask}


SCENES = jl.from_sequence([painted(objects) for objects in (3, 0, 1, 3, 2)])


@pytest.mark.parametrize("fit", ["stretch", "pad", "crop"])
@pytest.mark.parametrize("train", [True, False])
def test_boxes_bound_their_objects(train, fit):
    preset = jl.vision.detection((112, 128), train=train, max_boxes=4, fit=fit, dtype="uint8")
    loader = SCENES.select("image", "boxes", "labels").compiled(20, transform=preset)
    rows, _ = run(loader, loader.init(), 4)
    for image, boxes, labels, count in zip(
        *(rows[n] for n in ("image", "boxes", "labels", "boxes_length")), strict=True
    ):
        for box, label in zip(boxes[:count], labels, strict=False):
            down, across = np.nonzero(image[..., label] > 127)
            bounds = [across.min(), down.min(), across.max() + 1, down.max() + 1]
            np.testing.assert_allclose(box * [128, 112, 128, 112], bounds, atol=1.01)
        assert not boxes[count:].any()
        assert (labels[count:] == -1).all()
    missing = (rows["boxes_length"] > 0) != [True, False, True, True, True] * 16
    assert missing.sum() <= (4 if fit == "crop" else 0)  # That cuts the window's longer side.
    assert (len(np.unique(rows["boxes"][::5], axis=0)) > 4) == train


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"boxes": [[10, 10, 50, 40]], "labels": [1]}, "as fractions of the image"),
        ({"boxes": [[0.5, 0.5, 0.1, 0.1]], "labels": [1]}, "left, top, right and bottom"),
        ({"boxes": [[0, 0, 1, 1]] * 5, "labels": [1] * 5}, "5 boxes, past max_boxes=4"),
        ({"boxes": [[0, 0, 1, 1]], "labels": [1, 2]}, "transform failed"),
    ],
)
def test_bad_boxes_name_their_record(change, message):
    source = jl.from_sequence([painted(1), painted(1) | change]).select("image", "boxes", "labels")
    with pytest.raises(jl.RecordError, match=f"record 1.*{message}"):
        first_batch(source, jl.vision.detection(16, max_boxes=4, train=False))


def with_palette(mask):
    image = Image.fromarray(mask).convert("P")
    image.putpalette(np.random.default_rng(0).bytes(768))
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


STORED = {
    "array": lambda mask: mask.astype(np.int64),
    "palette": with_palette,
    "16 bits": lambda mask: encoded(mask.astype(np.uint16)),
    "half the size": lambda mask: mask[::2, ::2],
}


@pytest.mark.parametrize("form", STORED)
@pytest.mark.parametrize("train", [True, False])
def test_masks_cover_their_objects(form, train):
    source = SCENES.map(lambda record: {"image": record["image"], "mask": STORED[form](record["mask"])})
    loader = source.compiled(20, transform=jl.vision.segmentation((96, 128), train=train, dtype="uint8"))
    rows, _ = run(loader, loader.init(), 1)
    assert (rows["mask"].dtype, set(np.unique(rows["mask"]))) == (np.int32, {0, 10, 20, 30})
    assert (((rows["image"] > 127) @ [10, 20, 30]) != rows["mask"]).mean((1, 2)).max() < 0.01
    assert (len(np.unique(rows["mask"][::5], axis=0)) == 4) == train


@pytest.mark.parametrize("path", ["host", "graph"])
@pytest.mark.parametrize("train", [True, False])
def test_a_letterbox_is_filled_and_its_mask_is_ignored(train, path):
    preset = jl.vision.segmentation(96, train=train, fit="pad", fill=(1, 2, 3), ignore=255, dtype="uint8")
    rows = first_batch(
        jl.concat([SCENES] * 3).select("image", "mask"), preset if path == "host" else lambda s: preset(s)
    )
    border = rows["mask"] == 255
    assert (rows["image"][border] == (1, 2, 3)).all()
    assert (((rows["image"] > 127) @ [10, 20, 30]) != rows["mask"])[~border].mean() < 0.01
    assert not (rows["image"][~border] == (1, 2, 3)).all(-1).any()
    assert train or border.all(2).tolist() == [[True] * 12 + [False] * 72 + [True] * 12] * 15


def test_rows_that_are_not_valid_carry_no_loss():
    preset = jl.vision.compose(a=jl.vision.detection(8, max_boxes=3), b=jl.vision.segmentation(8, ignore=255))
    loader = SCENES.compiled(6, transform=preset, last_batch="pad")
    last = {name: rows[-1] for name, rows in run(loader, loader.init(), 1)[0].items()}
    assert (last["labels"].tolist(), set(last["mask"].flat), last["boxes_length"]) == ([-1] * 3, {255}, 0)


def tagged(pixels, tag):
    (exif := Image.Exif())[0x0112] = tag
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG" if pixels.ndim == 2 else "JPEG", exif=exif, quality=99)
    return file.getvalue()


@pytest.mark.parametrize("tag", range(2, 9))
def test_a_mask_follows_a_turned_photo_or_is_refused(tag):
    stored = painted(3)["mask"]
    photo = tagged(((stored > 0) * 255).astype(np.uint8)[..., None].repeat(3, 2), tag)
    shown = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(tagged(stored, tag)))))

    def fits(masks, **options):
        source = jl.from_sequence([{"image": photo, "mask": mask} for mask in masks])
        rows = first_batch(source, jl.vision.segmentation(80, train=False, dtype="uint8", **options), on_error="mask")
        return rows["valid"].all() and ((rows["image"][..., 0] > 127) != (rows["mask"] > 0)).mean() < 0.01

    if tag > 4:
        assert fits([stored, shown, encoded(stored), tagged(stored, tag)])
        return
    with pytest.raises(jl.LoaderError, match=r"record 1.*EXIF.*upright=False.*upright=True"):
        fits([tagged(stored, tag), stored])
    assert fits([stored], upright=False)
    assert fits([shown], upright=True)


def test_a_colour_mask_is_refused():
    source = SCENES.map(lambda record: {"image": record["image"], "mask": record["image"]})
    with pytest.raises(jl.RecordError, match="Turn colours into numbers"):
        first_batch(source, jl.vision.segmentation(16))


def test_both_conform():
    detection = jl.vision.detection(16, augment="color_jitter")
    jl.testing.check_source(SCENES.select("image", "boxes", "labels").shuffle(), transform=detection, steps=2)
    jl.testing.check_source(SCENES.select("image", "mask").shuffle(), transform=jl.vision.segmentation(16), steps=2)


def test_real_coco_loads_whole(shared):
    (annotations,) = (shared / "coco").rglob("instances*.json")
    source = jl.read_coco(annotations, next((shared / "coco").rglob("*.jpg")).parent)
    whole, cropped = (first_batch(source, jl.vision.detection(64, train=train)) for train in (False, True))
    assert whole["boxes_length"].sum() == 465
    assert 200 < cropped["boxes_length"].sum() < 465
    assert 0 <= cropped["boxes"].min() <= cropped["boxes"].max() <= 1
