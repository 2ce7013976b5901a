import io
import struct

import numpy as np
import pytest
from PIL import Image

from jax_loader._images.header import is_whole_jpeg, jpeg_header
from jax_loader._images.many_headers import plain_jpeg_headers
from jax_loader._native.library import spans_of


def pixels_of(files):
    headers = plain_jpeg_headers(spans_of(files))
    return headers["sides"].prod(1) * headers["ended"]


def jpeg(width, **options):
    Image.new("RGB", (width, 9)).save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


def test_it_vouches_only_for_what_the_walk_by_file_finds_too():
    good = [jpeg(5), jpeg(700, progressive=True), jpeg(3, comment=b"x" * 5000)]
    rng, files = np.random.default_rng(0), good * 10
    for number in range(6000):
        data = bytearray(good[number % 2])
        for at in rng.integers(0, 200, rng.integers(1, 4)):
            data[at] = rng.choice([0, 0xFF, 0xC0, 0xC1, 12, rng.integers(256)])
        files.append(bytes(data[: rng.integers(300)] + b"\xff\xd9" * (number % 8 > 0) if number % 4 == 0 else data))
    found = pixels_of(files)
    assert found[:3].tolist() == [45, 6300, 27]
    assert 1000 < np.count_nonzero(found) < 5000
    for row in np.flatnonzero(found):
        header = jpeg_header(files[row])
        assert (is_whole_jpeg(files[row]), header.bits, header.width * header.height) == (True, 8, found[row])


def test_another_precision_or_a_second_frame_is_not_plain():
    data = jpeg(5)
    at = jpeg_header(data).frame
    twelve_bits, twice = data[: at + 4] + b"\x0c" + data[at + 5 :], data[: at + 19] + data[at:]
    assert pixels_of([data, twelve_bits, twice, b""]).tolist() == [45, 0, 0, 0]


@pytest.mark.parametrize("order", ["<", ">"])
def test_the_orientation_is_exifs_or_else_unknown(order):
    def exif(value, kind=3, directory=8, entries=2):
        tiff = (b"II" if order == "<" else b"MM") + struct.pack(order + "HIH", 42, directory, entries)
        tiff += struct.pack(order + "HHII", 0x100, 4, 1, 6) + struct.pack(order + "HHIHH", 0x112, kind, 1, value, 0)
        return b"\xff\xe1" + (len(tiff) + 8).to_bytes(2) + b"Exif\0\0" + tiff

    cases = {b"": 1, exif(0): 1, exif(9): 1, exif(6, entries=1): 1, **{exif(value): value for value in range(1, 9)}}
    cases |= {exif(6, kind=4): 0, exif(6, directory=2**32 - 1): 0, exif(6, directory=22): 0, exif(6) * 2: 0}
    files = [b"\xff\xd8" + segments + jpeg(5)[2:] for segments in cases]
    assert plain_jpeg_headers(spans_of(files))["orientation"].tolist() == list(cases.values())
