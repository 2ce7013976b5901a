"""Draws docs/show.jpg. It needs scikit-image, for four of its sample photos, which are CC0 or in the public domain."""

import shutil
import tempfile
from pathlib import Path

import skimage

import jax_loader as jl

PHOTOS = {"astronaut": "astronaut.png", "cat": "chelsea.png", "coffee": "coffee.png", "rocket": "rocket.jpg"}

with tempfile.TemporaryDirectory() as folder:
    for name, file in PHOTOS.items():
        Path(folder, name).mkdir()
        shutil.copy(Path(skimage.__file__).parent / "data" / file, Path(folder, name))
    loader = jl.read_images(folder).shuffle().compiled(6, transform=jl.vision.train(168, scale=(0.3, 1)))
    loader.show(loader.init(seed=0)).save(Path(__file__).resolve().parents[1] / "docs/show.jpg")
