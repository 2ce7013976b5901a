import contextlib
import io
import os
import struct

import numpy as np
import pytest
from PIL import Image

from jax_loader._images.header import is_whole_jpeg, jpeg_header
from jax_loader._images.many_headers import plain_jpeg_headers
from jax_loader._native.library import spans_of
from jax_loader._transform.runner import Runner
from jax_loader._transform.screening import shapes_graph
from jax_loader._transform.tensors import Files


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


def test_dalis_parser_takes_every_file_that_it_vouches_for():
    """They reach the decoder unchecked, where one that failed to parse could crash the process."""
    (exif := Image.Exif()).update({0x10F: "A maker", 0x112: 6, 0x11A: 72.0, 0x13E: (0.3, 0.3), 0x132: "2020:01:01"})
    good = [jpeg(5, exif=exif), jpeg(7, exif=exif, progressive=True, keep_rgb=True), jpeg(3, xmp=b"<x/>")]
    rng, files = np.random.default_rng(0), []
    for number in range(int(os.environ.get("MUTANTS", 20000))):
        data = bytearray(good[number % 3])
        for at in rng.integers(2, data.index(b"\xff\xc4") + 4, rng.integers(1, 5)):
            data[at] = (0, 0xFF, 0x7F, 1, 0xE1, 0xEE, number % 256, at % 32)[rng.integers(8)]
        files.append(data[: data.find(b"\xff\xda") + number % 16] + b"\xff\xd9" if number % 5 == 0 else data)
    pixels = pixels_of(files)
    vouched = [files[row] for row in np.flatnonzero(pixels)]
    assert len(files) / 4 < len(vouched) < len(files) * 3 / 4
    with contextlib.closing(Runner(graph := shapes_graph(), len(vouched), 1, None)) as runner:
        (shapes,) = runner.run({graph.feeds[0].name: Files(vouched)}, 0, 0, len(vouched))
    np.testing.assert_array_equal(shapes.as_array()[:, :2].prod(1), pixels[pixels > 0])


def test_another_precision_or_a_second_frame_is_not_plain():
    data = jpeg(5)
    at = data.index(b"\xff\xc0")
    twelve_bits, twice = data[: at + 4] + b"\x0c" + data[at + 5 :], data[: at + 19] + data[at:]
    assert pixels_of([data, twelve_bits, twice, b""]).tolist() == [45, 0, 0, 0]


@pytest.mark.parametrize("order", ["<", ">"])
def test_the_orientation_is_exifs_or_else_the_file_is_not_plain(order):
    def exif(value, kind=3, directory=8, entries=2):
        tiff = (b"II" if order == "<" else b"MM") + struct.pack(order + "HIH", 42, directory, entries)
        tiff += struct.pack(order + "HHII", 0x100, 4, 1, 6) + struct.pack(order + "HHIHH", 0x112, kind, 1, value, 0)
        return b"\xff\xe1" + (len(tiff) + 8).to_bytes(2) + b"Exif\0\0" + tiff

    cases = {b"": 1, exif(0): 1, exif(9): 1, exif(6, entries=1): 1, **{exif(value): value for value in range(1, 9)}}
    cases |= {exif(6, kind=4): 0, exif(6, directory=2**32 - 1): 0, exif(6, directory=22): 0, exif(6) * 2: 0}
    files = [b"\xff\xd8" + segments + jpeg(5)[2:] for segments in cases]
    assert plain_jpeg_headers(spans_of(files))["orientation"].tolist() == list(cases.values())
