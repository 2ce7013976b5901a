"""Boxes and masks must still cover the shapes that were painted under them."""

import io

import numpy as np
import pytest
from PIL import Image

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


@pytest.mark.parametrize("train", [True, False])
def test_boxes_bound_their_objects(train):
    preset = jl.vision.detection((96, 128), train=train, max_boxes=4, dtype="uint8")
    loader = SCENES.select("image", "boxes", "labels").compiled(20, transform=preset)
    rows, _ = run(loader, loader.init(), 4)
    for image, boxes, labels, count in zip(
        *(rows[n] for n in ("image", "boxes", "labels", "boxes_length")), strict=True
    ):
        for box, label in zip(boxes[:count], labels, strict=False):
            down, across = np.nonzero(image[..., label] > 127)
            bounds = [across.min(), down.min(), across.max() + 1, down.max() + 1]
            np.testing.assert_allclose(box * [128, 96, 128, 96], bounds, atol=1.01)
        assert not boxes[count:].any()
        assert (labels[count:] == -1).all()
    assert (rows["boxes_length"] > 0).tolist() == [True, False, True, True, True] * 16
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
