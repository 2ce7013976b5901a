import ctypes
import mmap

import numpy as np
import pytest
from PIL import Image

import jax_loader as jl
from jax_loader._base.errors import BadRecord
from jax_loader._base.threads import Workers
from jax_loader._native import library
from jax_loader.vision import _resample
from jax_loader.vision._geometry import Window
from jax_loader.vision._output import checked_output
from jax_loader.vision._rendering import Renderer, View, add_views
from tests.support import first_batch

SIDES = [1, 2, 3, 10, 11, 31, 32, 33, 64, 97, 224, 500]


def resample(images, size, interpolation="bilinear", dtype="uint8", flips=None, windows=None):
    from nvidia.dali.tensors import TensorCPU, TensorListCPU

    ragged = TensorListCPU([TensorCPU(image) for image in images], contiguous=False)
    assert [image.data_ptr() for image in ragged] == [image.ctypes.data for image in images]
    window = None
    if windows:
        first, last = np.split(np.array(windows, float), 2, axis=1)
        window = Window(TensorListCPU(first.copy()), TensorListCPU(last - first), "pixels")
    output, renderer = checked_output(size, dtype, 0.5, 0.25, interpolation), Renderer(Workers(1, ""))
    out = add_views(output, renderer, np.empty, ragged, View(window, flips and TensorListCPU(np.array(flips))))
    renderer.render()
    return out


def cases(count):
    rng = np.random.default_rng(0)
    for _ in range(count):
        height, width, *size = rng.choice(SIDES, 4).tolist()
        corners = np.sort(rng.random((2, 2)), axis=0) * (height, width)
        window = corners.ravel().astype(np.float32) if rng.random() < 0.5 else np.float32([0, 0, height, width])
        yield rng.integers(0, 256, (height, width, 3), np.uint8), tuple(size), window, int(rng.integers(2))


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_every_pixel_is_pillows_but_for_rounding(interpolation):
    for image, size, window, flip in cases(150):
        # Bicubic overshoots, and Pillow clips that after its first pass, which is along the other axis.
        image = image // 2 + 64 if interpolation == "bicubic" else image
        (found,) = resample([image], size, interpolation, flips=[flip], windows=[window])
        method, box = Image.Resampling[interpolation.upper()], window[[1, 0, 3, 2]].tolist()
        expected = np.asarray(Image.fromarray(image).resize(size[::-1], method, box))
        assert np.abs(found.astype(int) - (expected[:, ::-1] if flip else expected)).max() <= 2, (image.shape, size)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_cpus_without_avx2_give_the_same_bits(interpolation, monkeypatch):
    for image, size, window, flip in cases(100):
        results = []
        for plain in False, True:
            monkeypatch.setattr(_resample, "_PLAIN", plain)
            results.append(resample([image], size, interpolation, flips=[flip], windows=[window]))
        np.testing.assert_array_equal(*results)


def test_overshoot_is_clipped_and_not_wrapped():
    edge = np.repeat(np.uint8([0, 255]), 12).reshape(1, 8, 3)
    line = resample([edge], (1, 64), "bicubic")[0, 0, :, 0].astype(int)
    assert (line[0], line[-1]) == (0, 255)
    assert (np.diff(line) >= 0).all()


@pytest.mark.parametrize("shape", [(1, 1), (3, 60_000), (60_000, 3), (700, 700)])
def test_a_flat_colour_stays_itself_at_any_scale(shape):
    for size in 1, 7, 300:
        assert (resample([np.full((*shape, 3), (1, 128, 255), np.uint8)], size, "bicubic") == (1, 128, 255)).all()


def test_an_image_of_the_right_size_is_untouched():
    images = list(np.random.default_rng(0).integers(0, 256, (40, 150, 170, 3), np.uint8))  # More than one task.
    np.testing.assert_array_equal(resample(images, (150, 170)), images)
    np.testing.assert_allclose(resample(images, (150, 170), dtype="float32"), np.array(images) / 63.75 - 2, atol=1e-6)


def test_nothing_beside_an_image_is_read():
    size = 256 * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
    inside = memory[mmap.PAGESIZE : -mmap.PAGESIZE]
    for fence in memory.ctypes.data, inside.ctypes.data + size:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    for image, sides, window, _ in cases(100):
        fenced = [part.reshape(image.shape) for part in (inside[: image.size], inside[-image.size :])]
        for copy in fenced:
            copy[...] = image
            found = resample([copy], sides, "bicubic", windows=[window])
            np.testing.assert_array_equal(found, resample([image], sides, "bicubic", windows=[window]))


@pytest.mark.parametrize("window", [(0, 0, 0, 4), (9, 0, 12, 4), (0, 0, np.nan, 4), (3, 3, 1, 1)])
def test_an_empty_window_is_refused(window):
    with pytest.raises(BadRecord, match="no pixels"):
        resample([np.zeros((4, 4, 3), np.uint8)], 2, windows=[np.float32(window)])


@pytest.mark.parametrize("preset", [jl.vision.train, jl.vision.eval])
def test_an_empty_array_is_a_bad_record(preset):
    source = jl.from_sequence([{"image": np.zeros((rows, 5, 3), np.uint8)} for rows in (4, 0, 4)])
    with pytest.raises(jl.RecordError, match="no pixels") as caught:
        first_batch(source, preset(8))
    assert caught.value.origin.index == 1


def test_without_the_library_dali_resizes_and_says_so(monkeypatch, tmp_path, request):
    source = jl.from_arrays({"image": np.full((2, 20, 20, 3), 77, np.uint8)})
    monkeypatch.setattr(library, "library_path", lambda: tmp_path / "missing.so")
    library.library.cache_clear()
    library.is_built.cache_clear()
    request.addfinalizer(library.is_built.cache_clear)
    with pytest.warns(UserWarning, match="Install jax_loader again") as caught:
        assert (first_batch(source, jl.vision.eval(8, dtype="uint8"))["image"] == 77).all()
    assert sum("Install jax_loader again" in str(it.message) for it in caught) == 1
