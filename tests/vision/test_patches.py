"""`jl.vision.patches` without text."""

import io

import numpy as np
import pytest
from PIL import Image

import jax_loader as jl
from jax_loader.vision._patching import grids, pixels
from tests import image_chats
from tests.image_chats import picture
from tests.support import encoded, first_batch, write_photos


def patched(image, size=4, **options):
    return jl.from_sequence([{"image": image}]).map(jl.vision.patches(size, **options))[0]


def test_real_photos_equal_siglip_2s_processor(shared):
    """The digests are printed by `python -m benchmarks --only chat_images_reference`."""
    source = jl.from_sequence([{"image": image} for image in image_chats.sample_images(shared)])
    records = list(source.map(jl.vision.patches(**image_chats.SIGLIP)))
    assert image_chats.digests(records, image_chats.SIGLIP) == {"grid": 2837199469, "patches": 938867347}


@pytest.mark.parametrize("channels_first", [False, True])
def test_patches_come_cell_by_cell(channels_first):
    image = picture(8, 16)
    found = patched(image, 2, merge=2, frames=2, channels_first=channels_first, dtype="uint8")
    corners = [(y + dy, x + dx) for y in (0, 4) for x in range(0, 16, 4) for dy in (0, 2) for dx in (0, 2)]
    squares = [np.stack([image[y : y + 2, x : x + 2]] * 2) for y, x in corners]
    np.testing.assert_array_equal(
        found["patches"], [np.moveaxis(it, 3, 0 if channels_first else 3).ravel() for it in squares]
    )
    assert found["grid"].tolist() == [[4, 8]]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("built", [True, False])
def test_a_turned_jpeg_is_resized_upright_and_normalised(dtype, built, monkeypatch):
    monkeypatch.setattr(pixels, "is_built", lambda: built)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(picture(30, 70)).save(file := io.BytesIO(), "JPEG", exif=exif)
    found = patched(file.getvalue(), max_patches=12, interpolation="bilinear", mean=0.5, std=0.25, dtype=dtype)
    expected = np.asarray(Image.open(file).rotate(-90, expand=True).resize((8, 20), Image.Resampling.BILINEAR))
    assert (found["grid"].tolist(), found["patches"].dtype.name) == ([[5, 2]], dtype)
    levels = image_chats.levels(found["patches"].astype(np.float32), {"mean": 0.5, "std": 0.25})
    np.testing.assert_allclose(levels.reshape(5, 2, 4, 4, 3).swapaxes(1, 2).reshape(20, 8, 3), expected, atol=1.3)


def test_no_shape_of_image_passes_the_limit():
    rng = np.random.default_rng(0)
    for height, width, most, fewest in (2 ** rng.uniform(0, [14, 14, 10, 10], (3000, 4))).astype(int).tolist():
        for rows, columns in (
            grids.nearest_grid(height, width, 14, min(fewest, most), most),
            grids.largest_grid(height, width, 14, most),
        ):
            assert 1 <= rows * columns <= most
            assert (rows - columns) * (height - width) >= 0


def test_a_packed_row_has_a_label_and_a_grid_for_each_image(tmp_path):
    photos = jl.read_images(write_photos(tmp_path, 9, size=(20, 15))).map(jl.vision.patches(4, max_patches=32))
    alone, batch = list(photos), first_batch(photos.pack(80, max_segments=4))
    found = []
    for patches, ids, grid, labels in zip(*map(batch.get, ["patches", "segment_ids", "grid", "label"]), strict=True):
        assert np.bincount(ids, minlength=5)[1:].tolist() == grid.prod(1).tolist()
        found += [(labels[at], patches[ids == at + 1].tobytes()) for at in range(ids.max())]
    assert sorted(found) == sorted((it["label"], it["patches"].tobytes()) for it in alone)
    padded = first_batch(photos.pad(32))
    assert (padded["patches"].shape, padded["grid"].shape) == ((9, 32, 48), (9, 1, 2))
    assert padded["patches_length"].tolist() == padded["grid"].prod((1, 2)).tolist()


def test_an_image_is_never_cut():
    source = jl.from_sequence([{"image": encoded(picture(16, 16))}]).map(jl.vision.patches(4))
    for rows in source.pack(8, overlong="truncate"), source.pad(8, truncate=True):
        with pytest.raises(jl.RecordError, match="lower max_patches"):
            rows[0]
    with pytest.raises(jl.RecordError, match="it has 16 tokens, and a row holds 8"):
        source.pack(8)[0]


def test_an_image_past_the_limit_is_refused_from_its_header(monkeypatch):
    monkeypatch.setattr(jl.limits, "image_pixels", 100)
    for kind in "JPEG", "PNG":
        with pytest.raises(jl.RecordError, match="image_pixels"):
            patched(encoded(picture(16, 16), kind))


@pytest.mark.parametrize(
    "options",
    [{"max_patches": 3, "merge": 2}, {"min_patches": 300}, {"upscale": True, "min_patches": 4}, {"mean": 128}],
)
def test_bad_settings_are_refused(options):
    with pytest.raises(ValueError, match=r"patches|mean"):
        jl.vision.patches(16, **options)
