"""On a CPU the presets decode plain JPEGs themselves, and only where they need to."""

import io
import re

import numpy as np
import pytest
from nvidia.dali import fn
from PIL import Image, ImageOps

import jax_loader as jl
from jax_loader._native import library
from jax_loader.vision._pictures import Opener
from tests.support import first_batch
from tests.vision.test_host_path import RAW, jpeg, textured

PRESETS = {
    "cut": jl.vision.train((20, 24), scale=(0.001, 1), **RAW),
    "views": jl.vision.views(20, 3, augment=None, **RAW),
    "bicubic": jl.vision.eval(10, resize=40, interpolation="bicubic", **RAW),
    "enlarged": jl.vision.eval(50, resize=300, interpolation="bicubic", **RAW),
}


def batch_of(images, preset):
    return np.asarray(first_batch(jl.from_sequence([{"image": it} for it in images]), preset)["image"])


def by_pillow(data):
    return np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB"))


def saved(pixels, kind, mode="RGB"):
    Image.fromarray(pixels).convert(mode).save(file := io.BytesIO(), kind)
    return file.getvalue()


@pytest.fixture
def sent_to_dali(monkeypatch):
    sent, run = set(), Opener._decoded
    monkeypatch.setattr(Opener, "_decoded", lambda *given: sent.update(given[-1]) or run(*given))
    return sent


@pytest.fixture(scope="module")
def noisy():
    """Noise, in which any wrong neighbour shows, of every kind of sampling, scan and orientation."""
    rng = np.random.default_rng(0)
    kinds = [{}, {"progressive": True}, {"restart_marker_blocks": 3}, {"mode": "L"}, {"keep_rgb": True}]

    def file(at):
        pixels = rng.integers(0, 256, (*rng.integers(1, 150 if at % 7 else 12, 2), 3), np.uint8)
        return jpeg(pixels, at % 8 + 1, **{"subsampling": at % 3 if at % 5 < 4 else 0, **kinds[at % 5]})

    return [file(at) for at in range(240)]


@pytest.mark.parametrize("name", PRESETS)
def test_a_region_has_the_bits_of_a_whole_decode(noisy, name, sent_to_dali):
    np.testing.assert_array_equal(batch_of(noisy, PRESETS[name]), batch_of(map(by_pillow, noisy), PRESETS[name]))
    assert not sent_to_dali


@pytest.mark.parametrize(("side", "reduction"), [(400, 1), (360, 2), (180, 4), (90, 8)])
def test_a_large_photo_is_reduced_as_far_as_the_margin_allows(side, reduction):
    data, preset = jpeg(textured(0, 1024, 1024)), jl.vision.eval(side, resize=side, **RAW)
    (reduced := Image.open(io.BytesIO(data))).draft(None, (1024 // reduction,) * 2)
    np.testing.assert_array_equal(batch_of([data], preset), batch_of([np.asarray(reduced)], preset))


@pytest.mark.parametrize("folder", ["exif", "images_jpeg"])
def test_real_files_decode_as_in_dali(shared, folder):
    def by_dali(fields):
        return {"image": jl.vision.resize(fn.decoders.image(fields["image"]), 800, **RAW)}

    source = jl.read_images(shared / folder, classes=[]).map(lambda it: {**it, "mask": np.zeros((1, 1), np.uint8)})
    found = first_batch(source, jl.vision.segmentation(800, train=False, upright=True, **RAW), prefetch=0)["image"]
    np.testing.assert_array_equal(found, first_batch(source, by_dali, prefetch=0)["image"])


def test_dali_decodes_the_other_files_of_a_batch(noisy, sent_to_dali):
    pixels = textured(0, 40, 50)
    others = [saved(pixels, "PNG"), saved(pixels, "JPEG", "CMYK"), saved(pixels, "GIF"), saved(pixels, "BMP")] * 10
    unended = [noisy[1] + b"trailer", noisy[2][:-2]]
    files = [file for pair in zip(others, noisy[:38] + unended, strict=True) for file in pair]
    expected = batch_of([by_pillow(data + b"\xff\xd9") for data in files], PRESETS["cut"])
    assert np.abs(batch_of(files, PRESETS["cut"]) - expected.astype(int)).max() <= 1
    assert sent_to_dali == set(others)


def test_an_error_after_a_warning_names_the_file():
    good = jpeg(textured(0, 60, 80), progressive=True)
    scan = [found.start() for found in re.finditer(b"\xff\xda", good)][3]
    bad = good[:scan] + b"stray" + good[scan : scan + 4] + b"\x09" + good[scan + 5 :]
    with pytest.raises(jl.RecordError, match=r"the JPEG is damaged \(Bogus marker length") as caught:
        batch_of([good, good, bad, good], PRESETS["cut"])
    assert caught.value.origin.index == 2


def test_without_libjpeg_turbo_dali_decodes_and_says_so(noisy, monkeypatch, sent_to_dali):
    expected = batch_of(noisy[:20], PRESETS["cut"])
    monkeypatch.setattr(library, "_LIBJPEG", ("no_such_function",))
    monkeypatch.setattr(library, "_link_libjpeg", library._link_libjpeg.__wrapped__)
    with pytest.warns(UserWarning, match="only-binary pillow"):
        np.testing.assert_array_equal(batch_of(noisy[:20], PRESETS["cut"]), expected)
    assert sent_to_dali == set(noisy[:20])
