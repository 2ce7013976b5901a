import io
import struct
import warnings

import numpy as np
import pytest
from nvidia.dali import fn
from PIL import Image, ImageOps

import jax_loader as jl
from tests.robustness.support import python
from tests.support import encoded, first_batch, write_photos

PICTURE = np.asarray(Image.fromarray(np.random.default_rng(0).integers(0, 256, (4, 4, 3), np.uint8)).resize((96, 80)))
JPEG = encoded(PICTURE, "JPEG")


def decode(s):
    return {"image": fn.decoders.image(s["image"], device=jl.decoder_device())}


def by_pillow(data):
    with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(data)) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I;16"):
            return np.dstack([np.asarray(image) // 257] * 3)
        return np.asarray(image.convert("RGB"))


@pytest.mark.parametrize("folder", ["exif", "pngsuite", "images", "images_jpeg"])
def test_real_images_decode_upright_and_agree_with_pillow(shared, folder):
    source = jl.read_images(shared / folder, classes=[])
    assert len(source) == {"exif": 18, "pngsuite": 161, "images": 27, "images_jpeg": 19}[folder]
    loader = source.compiled(1, transform=decode)
    state, wrong = loader.init(), {}
    for record in source:
        (origin,), expected = loader.origins(state), by_pillow(record["image"])
        batch, state = loader.step(state)
        found = np.asarray(batch["image"][0], int)
        if found.shape != expected.shape or np.abs(found - expected).mean() > 1:
            wrong[origin.key] = found.shape if found.shape != expected.shape else np.abs(found - expected).mean()
    assert not wrong


@pytest.mark.parametrize("kind", ["GIF", "AVIF", "no end marker", "data after the end"])
def test_ordinary_images_that_dali_refuses_still_load(kind):
    data = {"no end marker": JPEG[:-2], "data after the end": JPEG + b"trailer"}.get(kind) or encoded(PICTURE, kind)
    source = jl.from_sequence([{"image": JPEG}, {"image": data}])
    assert np.abs(first_batch(source, decode)["image"][1].astype(int) - PICTURE).mean() < 6
    assert first_batch(source, jl.vision.train(64))["image"].shape == (2, 64, 64, 3)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_every_format_is_turned_upright(kind):
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(PICTURE).save(file := io.BytesIO(), kind, exif=exif)
    found = first_batch(jl.from_sequence([{"image": file.getvalue()}]), decode)["image"][0]
    assert np.abs(found.astype(int) - np.rot90(PICTURE, -1)).mean() < 6


def declaring(side):
    at = JPEG.index(b"\xff\xc0") + 5
    return JPEG[:at] + struct.pack(">HH", side, side) + JPEG[at + 4 :]


BAD = {
    "empty": (b"", "empty"),
    "truncated": (JPEG[: len(JPEG) * 3 // 4], "truncated"),
    "html": (b"<!DOCTYPE html><title>404</title>", "HTML"),
    "huge": (declaring(60000), "60000 x 60000.*jl.limits.image_pixels"),
    "short webp": (b"RIFF\0\0\0\0WEBPVP8X\0\0\0", "header is damaged"),
    "damaged png": (encoded(PICTURE)[:200], "header is damaged"),
}


@pytest.mark.parametrize("kind", BAD)
def test_a_bad_file_under_each_policy(kind, tmp_path):
    victim = write_photos(tmp_path, 6) / "dog/0001.jpg"
    preset = jl.vision.train(64, dtype="uint8")
    clean = first_batch(jl.read_images(tmp_path), preset)
    victim.write_bytes(BAD[kind][0])
    source, good = jl.read_images(tmp_path), np.arange(6) != 2
    for seed in range(4):  # Whatever the crop.
        with pytest.raises(jl.RecordError, match=rf"dog/0001.jpg \(record 2.*{BAD[kind][1]}"):
            first_batch(source, preset, seed)
    for policy in ("mask", "replace"):
        with pytest.warns(UserWarning, match="dog/0001.jpg"):
            batch = first_batch(source, preset, on_error=policy)
        np.testing.assert_array_equal(batch["image"][good], clean["image"][good])
        np.testing.assert_array_equal(batch["label"][good], clean["label"][good])
        assert batch["image"][2].any() == (policy == "replace")
        assert policy == "replace" or batch["valid"].tolist() == good.tolist()


def test_a_huge_image_is_refused_under_a_memory_cap(tmp_path):
    (write_photos(tmp_path, 3) / "dog/0001.jpg").write_bytes(declaring(60000))
    script = """
        import resource, sys, warnings
        import jax_loader as jl
        warnings.simplefilter("ignore")
        resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
        for policy in ("mask", "replace", "raise"):
            loader = jl.read_images(sys.argv[1]).compiled(3, transform=jl.vision.eval(8), on_error=policy, threads=1)
            try:
                print(len(loader.step(loader.init())[0]["image"]))
            except jl.RecordError as error:
                print(error.origin.key)
    """
    done = python(script, tmp_path)
    assert done.stdout.split() == ["3", "3", "dog/0001.jpg"], done.stderr


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF"])
def test_the_limit_on_pixels_is_exact_in_every_format(kind, monkeypatch):
    source = jl.from_sequence([{"image": encoded(PICTURE, kind)}])
    monkeypatch.setattr(jl.limits, "image_pixels", 96 * 80)
    assert first_batch(source, decode)["image"].shape == (1, 80, 96, 3)
    monkeypatch.setattr(jl.limits, "image_pixels", 96 * 80 - 1)
    with pytest.raises(jl.RecordError, match="96 x 80"):
        first_batch(source, decode)
