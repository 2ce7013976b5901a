import io

import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import jax_loader as jl
from jax_loader.vision import _host
from tests.support import assert_same, encoded, first_batch, run, write_photos


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return jl.read_images(write_photos(tmp_path_factory.mktemp("photos"), 10, size=(150, 110)))


@pytest.fixture(params=["host", "dali"])
def path(request, monkeypatch):
    if request.param == "dali":
        monkeypatch.setattr(_host, "is_built", lambda: False)


def as_torchvision_does(data, size, resize, method):
    image = Image.open(io.BytesIO(data)).convert("RGB")
    width, height = (int(resize * side / min(image.size)) for side in image.size)
    left, top = round((width - size) / 2), round((height - size) / 2)
    return np.asarray(image.resize((width, height), method).crop((left, top, left + size, top + size)))


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_eval_is_within_one_level_of_pillow(shared, path, interpolation):
    source = jl.read_images(shared / "imagenet/photos")[::10]
    batch = first_batch(source, jl.vision.eval(224, dtype="uint8", interpolation=interpolation))
    method = Image.Resampling[interpolation.upper()]
    expected = np.stack([as_torchvision_does(record["image"], 224, 256, method) for record in source])
    assert np.abs(batch["image"].astype(int) - expected).mean() < 1


def test_train_is_within_one_level_of_pillow(shared, path):
    source = jl.read_images(shared / "imagenet/photos")[::10]
    preset = jl.vision.train(224, dtype="uint8")
    batch = first_batch(source, preset)
    padded = first_batch(source, lambda s: _drawn(preset, s))
    errors = []
    for found, crop, shape, flip in zip(batch["image"], padded["crop"], padded["shape"], padded["flip"], strict=True):
        expected = np.asarray(Image.fromarray(crop[: shape[0], : shape[1]]).resize((224, 224), Image.BILINEAR))
        errors.append(np.abs(found.astype(int) - (expected[:, ::-1] if flip else expected)).mean())
    assert np.mean(errors) < 1
    assert 0 < padded["flip"].sum() < len(source)


def _drawn(preset, s):
    from nvidia.dali import fn

    crop, flip = preset.crop.decoded(s["image"]), preset.crop.flips()
    return {"crop": fn.pad(crop, shape=(2000, 2000), axes=(0, 1)), "shape": crop.shape(), "flip": flip}


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_floats_are_the_normalised_pixels(photos, path, dtype):
    raw = first_batch(photos, jl.vision.train((20, 24), dtype="uint8"))
    batch = first_batch(photos, jl.vision.train((20, 24), dtype=dtype))
    assert (batch["image"].dtype, batch["image"].shape) == (jnp.dtype(dtype), (10, 20, 24, 3))
    expected = (raw["image"] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    np.testing.assert_allclose(batch["image"].astype(float), expected, atol=1e-5 if dtype == "float32" else 1e-2)
    assert batch["label"].tolist() == [record["label"] for record in photos]


def test_each_path_conforms(photos, path):
    jl.testing.check_source(photos.shuffle(), transform=jl.vision.train(24), steps=3)


@pytest.mark.parametrize("augment", ["rand_augment", "trivial_augment", "color_jitter", "grayscale", "blur", "erase"])
def test_augmentations_change_pixels_alike_at_any_batch_size(photos, augment):
    def pixels(size, augment):
        loader = photos.compiled(size, transform=jl.vision.train(40, dtype="uint8", augment=augment))
        return run(loader, loader.init(3), 24 // size)[0]

    whole = pixels(24, augment)
    assert_same(pixels(3, augment), whole)
    changed = (whole["image"] != pixels(24, lambda image: image)["image"]).any((1, 2, 3))
    assert changed.any()


@pytest.mark.parametrize("shape", [(30, 40), (30, 40, 1), (30, 40, 3), (30, 40, 4)])
def test_arrays_give_what_their_files_give(shape):
    pixels = np.random.default_rng(0).integers(0, 256, (3, *shape), np.uint8)
    files = jl.from_sequence([{"image": encoded(image.squeeze())} for image in pixels])
    preset = jl.vision.eval(16, dtype="uint8")
    assert_same(first_batch(jl.from_arrays({"image": pixels}), preset), first_batch(files, preset))


def test_text_is_left_behind_and_another_field_can_be_named(photos):
    source = photos.map(lambda record: {"jpg": record["image"], "weight": 0.5, "name": "a"})
    assert set(first_batch(source, jl.vision.eval(8, field="jpg"))) == {"jpg", "weight"}
    with pytest.raises(ValueError, match=r"only \['jpg', 'weight', 'name'\].*field="):
        first_batch(source, jl.vision.eval(8))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jl.vision.train(0), "size must be at least 1"),
        (lambda: jl.vision.train(8, dtype="int32"), "dtype must be one of"),
        (lambda: jl.vision.train(8, augment="auto"), "augment must be one of"),
        (lambda: jl.vision.train(8, mean=(124, 116, 104)), "Divide it and std by 255"),
        (lambda: jl.vision.train(8, scale=(0.5, 0.1)), "lowest <= highest"),
        (lambda: jl.vision.eval(8, resize=4), "at least as large"),
        (lambda: jl.vision.detection(8, augment="rand_augment"), "away from their boxes"),
        (lambda: jl.vision.segmentation(8, augment="blur", train=False), "for training"),
    ],
)
def test_wrong_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_views_differ_from_each_other_and_are_elastic(photos):
    views = first_batch(photos, jl.vision.views(16, 3, dtype="bfloat16"))["image"]
    assert (views.shape, views.dtype) == ((10, 3, 16, 16, 3), jnp.bfloat16)
    assert len({view.tobytes() for view in views.reshape(30, -1)}) == 30
    jl.testing.check_source(photos, transform=jl.vision.views(16), steps=2)
