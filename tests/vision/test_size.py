import io

import numpy as np
import pytest
from PIL import Image

import jax_loader as jl
from tests.support import first_batch


def saved(kind, tag):
    (exif := Image.Exif())[0x0112] = tag
    Image.new("RGB", (48, 20)).save(file := io.BytesIO(), kind, exif=exif)
    return file.getvalue()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "BMP", "GIF"])
def test_it_is_the_size_that_the_presets_see(kind):
    files = [saved(kind, tag) for tag in range(1, 9)]
    preset = jl.vision.eval(48, fit="pad", fill=255, dtype="uint8")
    dark = first_batch(jl.from_sequence([{"image": file} for file in files]), preset)["image"][..., 0] < 128
    assert list(map(jl.vision.size, files)) == [(it.any(1).sum(), it.any(0).sum()) for it in dark]
    assert jl.vision.size(files[5]) == ((20, 48) if kind in ("BMP", "GIF") else (48, 20))


def test_it_takes_any_form_of_image():
    file = saved("JPEG", 1)
    forms = file[:-10], memoryview(file), np.frombuffer(file, np.uint8), np.zeros((20, 48, 3)), Image.new("L", (48, 20))
    assert set(map(jl.vision.size, forms)) == {(20, 48)}
    with pytest.raises(TypeError, match=r"bytes or an array of pixels, not 'cat\.jpg'"):
        jl.vision.size("cat.jpg")
    with pytest.raises(jl.RecordError, match=r"record 1.*HTML"):
        jl.from_sequence([file, b"<html>"]).map(lambda record: {"size": jl.vision.size(record["value"])})[1]
