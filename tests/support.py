"""Small datasets and comparisons that many tests share."""

import io

import numpy as np
from PIL import Image

import jax_loader as jl


def numbers(count, start=0):
    return jl.from_arrays({"x": np.arange(start, start + count)})


def write_photos(root, count=12, classes=("cat", "dog", "emu"), size=(64, 48)):
    """JPEGs written by Pillow, each a different smooth picture of a slightly different size."""
    for at in range(count):
        coarse = np.random.default_rng(at).integers(0, 256, (6, 8, 3), np.uint8)
        folder = root / classes[at % len(classes)]
        folder.mkdir(parents=True, exist_ok=True)
        picture = Image.fromarray(coarse).resize((size[0] + at % 5, size[1] + at % 3), Image.Resampling.BICUBIC)
        picture.save(folder / f"{at:04d}.jpg", quality=90)
    return root


def encoded(pixels, kind="PNG"):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return file.getvalue()


def first_batch(source, transform=None, seed=0, **options):
    """A whole epoch as one batch of NumPy arrays."""
    with source.compiled(len(source), transform=transform, **options) as loader:
        return run(loader, loader.init(seed), 1)[0]


def run(loader, state, steps):
    """The rows of `steps` batches, joined by field, and the state after them."""
    batches = []
    for _ in range(steps):
        batch, state = loader.step(state)
        batches.append(batch)
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}, state


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(found[name], expected[name], err_msg=name, strict=True)


class Counting:
    """A sequence of `{"x": index}` that notes every read."""

    def __init__(self, count):
        self.count, self.reads = count, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.reads.append(index)
        return {"x": index % 2**31}
