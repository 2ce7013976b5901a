"""The augmentation of NVIDIA's ResNet-50 and EfficientNet training recipes for DALI, as transforms.

python examples/nvidia_recipes.py FOLDER --recipe efficientnet --check

The settings are NVIDIA's. There is no reader, shard, seed or device to pass, and channels come last, as JAX prefers.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from nvidia.dali import fn, types
from nvidia.dali.auto_aug.auto_augment import auto_augment_image_net
from nvidia.dali.auto_aug.trivial_augment import trivial_augment_wide

import jax_loader as jl

IMAGENET = {"mean": [123.675, 116.28, 103.53], "std": [58.395, 57.12, 57.375]}
POLICIES = {"autoaugment": auto_augment_image_net, "trivialaugment": trivial_augment_wide}


def random_crop(encoded: Any, **ranges: Any) -> Any:
    """Decodes only the window that it draws."""
    return fn.decoders.image_random_crop(encoded, device=jl.decoder_device(), **ranges)


def resnet50(s: dict[str, Any], side: int = 224) -> dict[str, Any]:
    window = random_crop(s["image"], random_area=(0.1, 1), random_aspect_ratio=(0.8, 1.25), num_attempts=100)
    square = fn.resize(window, size=(side, side), interp_type=types.INTERP_TRIANGULAR)
    image = fn.crop_mirror_normalize(square, mirror=fn.random.coin_flip(), output_layout="HWC", **IMAGENET)
    return {"image": image, "label": s["label"]}


def efficientnet(s: dict[str, Any], side: int = 224, policy: str = "autoaugment") -> dict[str, Any]:
    window = random_crop(s["image"], random_area=(0.08, 1), random_aspect_ratio=(3 / 4, 4 / 3))
    square = fn.resize(window, size=(side, side), interp_type=types.INTERP_LINEAR, antialias=False)
    augmented = POLICIES[policy](fn.flip(square, horizontal=fn.random.coin_flip()), shape=(side, side))
    return {"image": fn.crop_mirror_normalize(augmented, output_layout="HWC", **IMAGENET), "label": s["label"]}


RECIPES = {"resnet50": resnet50, "efficientnet": efficientnet}


def main(folder: Path, recipe: str, batch_size: int, check: bool) -> None:
    photos = jl.read_images(folder).shuffle()
    with photos.compiled(batch_size, transform=RECIPES[recipe]) as loader:
        batch, state = loader.step(loader.init(seed=0))
    print(f"{batch['image'].dtype}{list(batch['image'].shape)} with mean {batch['image'].mean():.3f}, then {state}")
    if check:
        jl.testing.check_source(photos, transform=RECIPES[recipe])
        print("It passes the conformance suite")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="of photos, with a subfolder for each class")
    parser.add_argument("--recipe", choices=RECIPES, default="resnet50")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--check", action="store_true", help="also run the conformance suite on it")
    main(**vars(parser.parse_args()))
