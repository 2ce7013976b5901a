"""Resize, flip and normalise on host threads. On a CPU, DALI's own resize takes as long as its decoder."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_loader._base.columns import empty_aligned
from jax_loader._base.workers import Workers
from jax_loader._deliver.dlpack import samples
from jax_loader.vision._output import Output

# Below this, Python's work for each image costs more than the faster resize saves.
_FEWEST_PIXELS = 48 * 48
_ROWS_PER_TASK = 8


def is_faster(output: Output) -> bool:
    # The resizer has no wheel for ARM or the newest Python.
    return output.size[0] * output.size[1] >= _FEWEST_PIXELS and importlib.util.find_spec("cykooz_resizer") is not None


def finished(output: Output, images: Any, workers: Workers, *, flips: Any = None, windows: Any = None) -> np.ndarray:
    """One batch from DALI's ragged `images`. `windows` holds the top, left, bottom and right to keep of each."""
    import cykooz_resizer as simd

    sources = samples(images)
    mirrored = [False] * len(sources) if flips is None else flips.as_array().tolist()
    corners: list[Any] = [None] * len(sources) if windows is None else windows.as_array().tolist()
    height, width = output.size
    batch = empty_aligned((len(sources), height, width, 3), jnp.dtype(output.dtype))
    kernel = simd.FilterType.bilinear if output.interpolation == "bilinear" else simd.FilterType.catmull_rom

    def work(first: int) -> None:
        resizer, options = simd.Resizer(), simd.ResizeOptions(simd.ResizeAlg.convolution(kernel))
        resized = simd.ImageData(width, height, simd.PixelType.U8x3)
        for row in range(first, min(first + _ROWS_PER_TASK, len(sources))):
            source = sources[row]
            if corners[row]:
                options.crop_box = simd.CropBox(*_box(corners[row], source.shape))
            # Mirroring is slow, so it is done on whichever side of the resize has fewer pixels.
            early = mirrored[row] and source.size < batch[row].size
            source = _mirror(source, np.empty_like(source)) if early else source
            whole = simd.ImageData(source.shape[1], source.shape[0], simd.PixelType.U8x3, source.tobytes())
            resizer.resize(whole, resized, options)
            pixels = np.frombuffer(resized.get_buffer(), np.uint8, height * width * 3).reshape(height, width, 3)
            _store(output, pixels, mirrored[row] and not early, batch[row])

    workers.map(work, range(0, len(sources), _ROWS_PER_TASK))
    return batch


def _box(corners: Sequence[float], shape: tuple[int, ...]) -> tuple[float, float, float, float]:
    top, left, bottom, right = corners
    return left, top, min(right, shape[1]) - left, min(bottom, shape[0]) - top


def _mirror(pixels: np.ndarray, out: np.ndarray) -> np.ndarray:
    for channel in range(3):  # Six times as fast as copying three bytes at a time.
        out[..., channel] = pixels[:, ::-1, channel]
    return out


def _store(output: Output, pixels: np.ndarray, mirror: bool, out: np.ndarray) -> None:
    if mirror:
        pixels = _mirror(pixels, out if out.dtype == np.uint8 else np.empty_like(pixels))
    if pixels is out:
        return
    # NumPy is quick along whole lines, and slow along an axis of three.
    lines, target = pixels.reshape(len(out), -1), out.reshape(len(out), -1)
    if out.dtype == np.uint8:
        target[...] = lines
    elif out.dtype == np.float32:
        mean, scale = _lines(output)
        np.subtract(lines, mean, out=target)
        np.multiply(target, scale, out=target)
    else:  # It is slow to round to 16 bits, too.
        table, offsets = _table(output)
        table.take(lines + offsets, out=target.view(np.uint16), mode="wrap")


@functools.lru_cache(maxsize=16)
def _lines(output: Output) -> tuple[np.ndarray, np.ndarray]:
    mean, std = (
        np.tile(255 * np.array(values), output.size[1]).astype(np.float32) for values in (output.mean, output.std)
    )
    return mean, 1 / std


@functools.lru_cache(maxsize=16)
def _table(output: Output) -> tuple[np.ndarray, np.ndarray]:
    """The bits of each channel's 256 results, and where each value of a line finds its channel's."""
    mean, scale = (line[:3, None] for line in _lines(output))
    results = ((np.arange(256, dtype=np.float32) - mean) * scale).astype(jnp.dtype(output.dtype))
    return results.view(np.uint16).ravel(), np.tile(256 * np.arange(3), output.size[1])
