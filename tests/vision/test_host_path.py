"""On a CPU the presets run on the loader's threads. They must give what their DALI graphs give, on the same draws."""

import io
import sys

import numpy as np
import pytest
from nvidia.dali import fn
from nvidia.dali.auto_aug import trivial_augment
from PIL import Image, ImageOps

import jax_loader as jl
from jax_loader.vision._augment.canvas import Canvas
from jax_loader.vision._augment.steps import NAMED, host_suite
from tests.support import assert_same, first_batch, run

RAW = {"dtype": "uint8"}
SIZE = 72, 96


def textured(seed, height, width):
    """Smooth colours, with hard edges and some grain, so that a wrong place or kernel shows."""
    rng = np.random.default_rng(seed)
    smooth = np.array(Image.fromarray(rng.integers(20, 236, (6, 8, 3), np.uint8)).resize((width, height)))
    blocks = Image.fromarray(rng.integers(0, 60, (24, 32, 3), np.uint8)).resize((width, height), Image.NEAREST)
    return (0.7 * smooth + np.array(blocks) + rng.integers(0, 10, (height, width, 1))).astype(np.uint8)


def jpeg(pixels, orientation=1, mode="RGB", **options):
    (exif := Image.Exif())[0x0112] = orientation
    Image.fromarray(pixels).convert(mode).save(file := io.BytesIO(), "JPEG", quality=92, exif=exif, **options)
    return file.getvalue()


def scenes(images):
    mask = np.arange(48, dtype=np.uint8).reshape(6, 8)
    others = {"boxes": [[0.1, 0.2, 0.5, 0.9], [0.6, 0.1, 0.9, 0.4]], "labels": [3, 4], "mask": mask}
    return jl.from_sequence([{"image": image, **others} for image in images])


@pytest.fixture(scope="module")
def small():
    return scenes([jpeg(textured(at, 150 + at, 200 - at)) for at in range(8)] * 6)


@pytest.fixture(scope="module")
def large():
    """No side is a whole number of blocks. One photo of each orientation, some other kinds, and a small one."""
    pixels = textured(0, 1011, 1389)
    others = jpeg(pixels, mode="L"), jpeg(pixels, progressive=True), jpeg(pixels) + b"trailer", jpeg(pixels[:99, :99])
    return scenes([*(jpeg(pixels, orientation) for orientation in range(1, 9)), *others])


def both(source, preset):
    """Inside another transform, a preset is its DALI graph."""
    source = source if "Detection" in repr(preset) else source.select("image", "mask")
    return first_batch(source, preset, seed=3), first_batch(source, lambda fields: preset(fields), seed=3)


def errors(found, expected):
    """The mean difference of each image."""
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    return np.abs(found.astype(float) - expected).mean((-3, -2, -1))


def presets(size):
    return {
        "train": jl.vision.train(size, **RAW),
        "eval": jl.vision.eval(size, **RAW),
        "views": jl.vision.views(size, 3, augment=["erase", "grayscale"], **RAW),
        "detection": jl.vision.detection(size, augment="erase", **RAW),
        "whole detection": jl.vision.detection(size, train=False, upright=False, **RAW),
        "segmentation": jl.vision.segmentation(size, augment="erase", upright=True, **RAW),
        "whole segmentation": jl.vision.segmentation(size, train=False, upright=True, **RAW),
    }


@pytest.mark.parametrize("name", presets(8))
def test_a_preset_gives_what_its_graph_gives(small, name):
    found, expected = both(small, presets(SIZE)[name])
    assert errors(found.pop("image"), expected.pop("image")).max() < 1
    assert_same(found, expected)


@pytest.mark.parametrize("augment", [*NAMED, ["color_jitter", "trivial_augment", "blur", "erase"]], ids=str)
def test_augmentations_are_drawn_as_in_the_graph(small, augment):
    # Without a resize, so that operations which stretch the contrast have no rounding to magnify.
    source = jl.from_arrays({"image": np.stack([textured(at % 4, *SIZE) for at in range(150)])})
    preset = jl.vision.train(SIZE, augment=augment, scale=(1, 1), ratio=(4 / 3, 4 / 3), **RAW)
    found, expected = first_batch(source, preset), first_batch(source, lambda fields: preset(fields))
    each = errors(found["image"], expected["image"])
    assert each.mean() < 0.3
    assert each.max() < (1 if augment in ("trivial_augment", *list(NAMED)[2:]) else 4)
    plain = first_batch(source, jl.vision.train(SIZE, scale=(1, 1), ratio=(4 / 3, 4 / 3), **RAW))
    assert errors(found["image"], plain["image"]).max() > 3


@pytest.mark.parametrize("number", range(14))
def test_each_operation_at_each_strength_is_dalis(number):
    theirs = trivial_augment.get_trivial_augment_wide_suite()[number]
    ours = host_suite(NAMED["trivial_augment"], SIZE)[number]
    images = np.stack([textured(at, *SIZE) for at in range(31)])
    images[0, ..., 1] = 77  # A channel with no contrast.
    source = jl.from_arrays({"image": images, "bin": np.arange(31, dtype=np.int32)})

    def graph(fields):
        from nvidia.dali.auto_aug.core import signed_bin

        strength, image = signed_bin(fields["bin"], fields["bin"] & 1), fn.reshape(fields["image"], layout="HWC")
        return {"image": theirs(image, magnitude_bin=strength, num_magnitude_bins=31)}

    expected = first_batch(source, graph)["image"]
    for mirrored in False, True:
        way = slice(None, None, -1 if mirrored else 1)
        for at, image in enumerate(images):
            ours.apply(canvas := Canvas(image[:, way].copy(), mirrored), ours.parameters[at][at & 1])
            assert errors(canvas.pixels[:, way], expected[at]) < 1, (theirs.name, at)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_floats_are_the_raw_pixels_normalised(small, dtype):
    source, options = small.select("image"), {"augment": "rand_augment", "mean": (0.4, 0.5, 0.6), "std": 0.25}
    raw = first_batch(source, jl.vision.train(SIZE, **options, **RAW))["image"]
    found = first_batch(source, jl.vision.train(SIZE, dtype=dtype, **options))["image"]
    assert found.dtype.name == dtype
    np.testing.assert_allclose(found.astype(float), (raw / 255 - (0.4, 0.5, 0.6)) / 0.25, atol=1e-5, rtol=2**-8)


@pytest.mark.parametrize("name", presets(8))
def test_large_photos_are_reduced_and_get_the_same_crops(large, name):
    found, expected = both(large, presets((45, 60))[name])
    assert errors(found.pop("image"), expected.pop("image")).max() < 2
    assert_same(found, expected)


@pytest.mark.parametrize("side", [76, 150, 224])
def test_a_reduced_decode_is_within_two_levels_of_pillows_full_one(shared, side):
    photos = sorted((shared / "imagenet/photos").rglob("*.JPEG"))[:16]
    tiles = np.array([Image.open(path).convert("RGB").resize((256, 256), Image.LANCZOS) for path in photos])
    sharp = jpeg(tiles.reshape(4, 4, 256, 256, 3).swapaxes(1, 2).reshape(1024, 1024, 3))  # Sharper than any camera's.
    files = [sharp, *((shared / f"exif/Landscape_{at}.jpg").read_bytes() for at in (1, 3, 6, 7))]
    found = first_batch(scenes(files), jl.vision.segmentation(side + 15, train=False, upright=True, **RAW))["image"]
    for own, data in zip(found, files, strict=True):
        full = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        assert errors(own, np.array(full.resize(own.shape[:2], Image.BILINEAR))) < 2


def test_a_large_photo_that_is_cut_short_or_past_the_limit_is_named(large, monkeypatch):
    whole = large[0]["image"]
    for data, reason in (whole[:-9000], "truncated"), (whole, "image_pixels"):
        source = jl.from_sequence([{"image": it} for it in (large[11]["image"], data)])
        with pytest.raises(jl.RecordError, match=reason) as caught:
            first_batch(source, jl.vision.train(16))
        assert caught.value.origin.index == 1
        monkeypatch.setattr(jl.limits, "image_pixels", 10**6)


def own_graph(resize):
    def transform(fields):
        window = fn.decoders.image_random_crop(fields["image"], device=jl.decoder_device())
        return {"image": resize(window, fn.random.coin_flip()), "after": fn.random.uniform()}

    return transform


def test_resize_is_dalis_three_operators_only_faster(small, monkeypatch):
    def slow(image, flip):
        return fn.crop_mirror_normalize(fn.resize(image, size=SIZE), mirror=flip, std=255, output_layout="HWC")

    def fast(image, flip):
        return jl.vision.resize(image, SIZE, flip=flip, mean=0, std=1)

    expected = first_batch(small, own_graph(slow))
    for resize, on_host in (fast, True), (lambda *both: fast(*both) * 1.0, False):
        loader = small.compiled(len(small), transform=own_graph(resize))
        found, _ = run(loader, loader.init(), 1)
        assert ("image" in loader._compiled._graphs[None].on_host) == on_host
        assert errors(found["image"], expected["image"]).max() < 1 / 255
        np.testing.assert_array_equal(found["after"], expected["after"])


@pytest.mark.parametrize("flip", [True, False, None, "field"])
def test_resize_takes_fields_and_constants(flip):
    image = textured(0, *SIZE)

    def transform(fields):
        return {"x": jl.vision.resize(fields["image"], SIZE, flip=fields["flip"] if flip == "field" else flip, **RAW)}

    found = first_batch(jl.from_sequence([{"image": image, "flip": True}] * 2), transform)["x"]
    np.testing.assert_array_equal(found[1], image[:, ::-1] if flip else image)


def test_resize_refuses_what_is_not_rgb():
    source = jl.from_arrays({"x": np.zeros((2, 8, 8, 3), np.uint8)})
    with pytest.raises(jl.LoaderError, match=r"must be uint8 RGB.*not float"):
        first_batch(source, lambda fields: {"x": jl.vision.resize(fields["x"] * 0.5, 4)})


@pytest.mark.parametrize(
    "transform",
    [
        jl.vision.train(24, augment=list(NAMED)),
        jl.vision.views(24),
        jl.vision.detection(24, augment="blur"),
        jl.vision.segmentation(24, augment="color_jitter", upright=True),
        own_graph(lambda image, flip: jl.vision.resize(image, 24, flip=flip)),
    ],
    ids=["train", "views", "detection", "segmentation", "resize"],
)
def test_every_fast_path_conforms(small, large, transform):
    source = jl.concat([small[:7], large[5:7]]).shuffle()
    source = source if "Detection" in repr(transform) else source.select("image", "mask")
    jl.testing.check_source(source, transform=transform, steps=2)


def test_no_preset_needs_dalis_if_on_a_cpu(small):
    loader = small.select("image").compiled(4, transform=jl.vision.train(16, augment=list(NAMED)))
    loader.init()
    assert not loader._compiled._graphs[None].pipeline._conditionals_enabled


def test_without_opencv_dali_augments_and_says_so(small, monkeypatch):
    preset, source = jl.vision.train(SIZE, augment="color_jitter", **RAW), small.select("image")
    expected = first_batch(source, preset)["image"]
    monkeypatch.setitem(sys.modules, "cv2", None)
    with pytest.warns(UserWarning, match="pip install opencv-python-headless"):
        assert errors(first_batch(source, preset)["image"], expected).max() < 1
