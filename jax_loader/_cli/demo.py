"""Train a small Flax network on a folder of images, with exact resume.

Stop it at any moment and run it again: it carries on from its last checkpoint with the very same batches.
"""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np

import jax_loader as jl
from jax_loader._base.checks import require, whole_number
from jax_loader._base.markup import printable
from jax_loader._storage.cache_folder import cache_folder, file_lock

_HELD_OUT = ("test", "val", "valid", "validation")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder",
        metavar="FOLDER",
        nargs="?",
        help="a subfolder of images for each class, or train/ beside test/ or val/ (default: scikit-learn's digits)",
    )
    parser.add_argument("--checkpoints", metavar="DIR", help="where to save (default: checkpoints/ and FOLDER's name)")
    parser.add_argument(
        "--steps", type=int, default=600, metavar="N", help="the step to stop at (default: %(default)s)"
    )
    parser.add_argument("--save-every", type=int, default=100, metavar="N", help="default: %(default)s steps")


def run(args: argparse.Namespace) -> int:
    steps, save_every = whole_number("--steps", args.steps), whole_number("--save-every", args.save_every, 1)
    for module in ("flax", "optax"):
        require(module, extra="demo", purpose="The demo")
    from jax_loader._cli import demo_training

    folder = Path(args.folder).expanduser() if args.folder else _digits()
    train, held_out = _sources(folder)
    checkpoints = Path(args.checkpoints or Path("checkpoints", folder.resolve().name)).expanduser()
    print(f"{len(train):,} images to train on, {len(held_out):,} held out, {len(train.classes or ())} classes.")
    print(f"Checkpoints go to {printable(checkpoints)}. Stop at any time, and run this again to carry on.", flush=True)
    model = demo_training.train(train, checkpoints.resolve(), steps, save_every, flip=bool(args.folder))
    print(f"Held-out accuracy: {demo_training.accuracy(model, held_out):.1%}")
    print(f"Weights digest: {demo_training.weights_digest(model)}")
    return 0


def _sources(folder: Path) -> tuple[jl.Source, jl.Source]:
    inside = {child.name.lower(): child for child in folder.iterdir() if child.is_dir()} if folder.is_dir() else {}
    held_out = next((inside[name] for name in _HELD_OUT if name in inside), None)
    has_splits = "train" in inside and (held_out or len(inside) == 1)
    source = jl.read_images(inside["train"] if has_splits else folder)
    if len(source.classes or ()) < 2:
        raise ValueError(f"The demo needs two classes or more. In {folder}, put each class's images in a subfolder")
    if has_splits and held_out:
        return source, jl.read_images(held_out, classes=source.classes)
    parts = source.split({"train": 0.8, "test": 0.2})
    return parts["train"], parts["test"]


def _digits() -> Path:
    """Written once, and whole or not at all."""
    from PIL import Image

    folder = cache_folder("demo") / "digits"
    with file_lock(folder):
        if not folder.exists():
            digits = require("sklearn.datasets", extra="demo", purpose="The demo's own images").load_digits()
            draft = Path(tempfile.mkdtemp(dir=folder.parent))
            for number, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
                (draft / str(label)).mkdir(exist_ok=True)
                image = Image.fromarray((pixels * 255 / 16).astype(np.uint8)).resize((32, 32))
                image.save(draft / str(label) / f"{number:04d}.jpg", quality=95)
            os.replace(draft, folder)
    return folder
