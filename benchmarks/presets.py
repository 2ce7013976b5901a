"""Composed presets, augmentations with other parameters, and `from_pretrained`, each beside what it replaces."""

from __future__ import annotations

import itertools
import json
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

import jax_loader as jl
from benchmarks.harness import Setting, alone
from benchmarks.recipe_peers import Mapped, PillowBlur, normalised
from benchmarks.results import Figure, Result, ratio
from benchmarks.work import SIDE, THREADS, delivered, listing, stepped

_BATCH, _SMALL, _CAMERA_SCALE = 16, 98, (0.9, 1.0)
_GLOBAL, _LOCAL = (0.32, 1.0), (0.05, 0.32)
_MODELS = "google/vit-base-patch16-224", "facebook/dinov2-small", "microsoft/resnet-50", "timm/resnet50.a1_in1k"
_OURS, _APART = "jax_loader, composed", "jax_loader, a loader for each preset"


def _multi_crop() -> dict[str, Any]:
    """DINOv2's: two large views, of which the first is blurred and the second may be solarised, and eight small."""
    v = jl.vision
    colour = [v.ColorJitter(0.4, 0.4, 0.2, 0.1), v.Grayscale(0.2)]
    large = [[*colour, v.Blur(probability=1)], [*colour, v.Blur(probability=0.1), v.Solarize()]]
    small = [*colour, v.Blur((0.1 * SIDE / _SMALL, 2 * SIDE / _SMALL))]
    return {
        "large": v.views(SIDE, 2, scale=_GLOBAL, augment=large, interpolation="bicubic"),
        "small": v.views(_SMALL, 8, scale=_LOCAL, augment=small, interpolation="bicubic"),
    }


def _cameras() -> dict[str, Any]:
    options: dict[str, Any] = {"fit": "pad", "scale": _CAMERA_SCALE, "ratio": (1, 1), "flip": 0}
    jitter = jl.vision.ColorJitter(0.3, 0.4, 0.5, 0.05, probability=1)
    return {name: jl.vision.train(SIDE, field=f"{name}/image", augment=jitter, **options) for name in ("top", "wrist")}


def _source(folder: Path, cameras: bool) -> jl.Source:
    photos = jl.read_images(folder).select("image")
    if not cameras:
        return photos.shuffle()
    return jl.zip({"top": photos, "wrist": photos[::-1]}).shuffle()


def ours(folder: Path, cameras: bool, *, composed: bool) -> Iterator[int]:
    presets = _cameras() if cameras else _multi_crop()
    transforms = [jl.vision.compose(**presets)] if composed else presets.values()
    loaders = [stepped(_source(folder, cameras).compiled(_BATCH, transform=it)) for it in transforms]
    return (counts[0] for counts in zip(*loaders, strict=True))


class Torchvision:
    """The same recipes in version 2 of its transforms, on Pillow's images or on uint8 tensors."""

    def __init__(self, files: Sequence[str], *, cameras: bool, pillow: bool) -> None:
        from torchvision.transforms import v2

        def view(side: int, scale: tuple[float, float], blur: float, *more: Any) -> Any:
            crop = v2.RandomResizedCrop(side, scale, interpolation=v2.InterpolationMode.BICUBIC)
            colour = v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8), v2.RandomGrayscale(0.2)
            blurred = v2.RandomApply([PillowBlur() if pillow else v2.GaussianBlur(9)], blur)
            return v2.Compose([crop, v2.RandomHorizontalFlip(), *colour, blurred, *more])

        self.large = view(SIDE, _GLOBAL, 1), view(SIDE, _GLOBAL, 0.1, v2.RandomSolarize(128, 0.2))
        self.small, self.jitter = view(_SMALL, _LOCAL, 0.5), v2.ColorJitter(0.3, 0.4, 0.5, 0.05)
        self.other, self.cameras, self.pillow = dict(zip(files, files[::-1], strict=True)), cameras, pillow

    def __call__(self, path: str) -> Any:
        import torch
        from torchvision.io import decode_image

        torch.set_num_threads(1)
        paths = [path, self.other[path]] if self.cameras else [path]
        images = [Image.open(it).convert("RGB") if self.pillow else decode_image(it, mode="RGB") for it in paths]
        if self.cameras:
            return [self._array(self._letterboxed(image)) for image in images]
        groups = self.large, [self.small] * 8
        return [np.stack([self._array(view(images[0])) for view in views]) for views in groups]

    def _letterboxed(self, image: Any) -> Any:
        from torchvision.transforms.v2 import functional

        sides, share = functional.get_size(image), random.uniform(*_CAMERA_SCALE) ** 0.5
        extent = [int(side * share) for side in sides]
        start = [random.randint(0, side - kept) for side, kept in zip(sides, extent, strict=True)]
        size = [max(1, round(side * SIDE / max(extent))) for side in extent]
        return functional.center_crop(self.jitter(functional.resized_crop(image, *start, *extent, size)), [SIDE, SIDE])

    def _array(self, image: Any) -> np.ndarray:
        return normalised(image if self.pillow else image.permute(1, 2, 0))


def in_torch(folder: Path, cameras: bool, *, pillow: bool) -> Iterator[int]:
    from torch.utils.data import DataLoader, RandomSampler

    files = listing(folder)[0]
    photos = Mapped(files, Torchvision(files, cameras=cameras, pillow=pillow))
    endless = RandomSampler(photos, num_samples=10**9)
    loader = DataLoader(photos, _BATCH, sampler=endless, num_workers=THREADS, multiprocessing_context="spawn")
    return delivered(([field.numpy() for field in batch] for batch in loader), _BATCH)


def _composed(at: Setting, cameras: bool) -> Result:
    race = at.interleaved if cameras else at.race  # With two cameras, the ratios lie near their targets.
    rates = race(
        {
            _OURS: partial(ours, at.photos, cameras, composed=True),
            _APART: partial(ours, at.photos, cameras, composed=False),
            "PyTorch, Pillow": partial(in_torch, at.photos, cameras, pillow=True),
            "PyTorch, tensors": partial(in_torch, at.photos, cameras, pillow=False),
        }
    )
    return Result([ratio(rates, _OURS, _APART, 1), ratio(rates, _OURS, "PyTorch", 3)], rates, "records")


def multi_crop(at: Setting) -> Result:
    return _composed(at, cameras=False)


def cameras(at: Setting) -> Result:
    return _composed(at, cameras=True)


def augmented(folder: Path, augment: Any) -> Iterator[int]:
    return stepped(jl.read_images(folder).shuffle().compiled(64, transform=jl.vision.train(SIDE, augment=augment)))


def parameters(at: Setting) -> Result:
    v = jl.vision
    forms = {
        "`RandAugment(2, 10)`": v.RandAugment(2, 10),
        '`"rand_augment"`': "rand_augment",
        "`ColorJitter(0.8, 0.8, 0.8, 0.2)`, `Erase((0.1, 0.2))`": [
            v.ColorJitter(0.8, 0.8, 0.8, 0.2),
            v.Erase((0.1, 0.2)),
        ],
        '`"color_jitter"`, `"erase"`': ["color_jitter", "erase"],
    }
    rates = at.interleaved({name: partial(augmented, at.photos, it) for name, it in forms.items()})
    pairs = list(itertools.pairwise(forms))[::2]
    return Result([ratio(rates, given, named, 0.9) for given, named in pairs], rates, "images")


def _own_processor(folder: str, model: str) -> Callable[[Any], Any]:
    if model.startswith("timm/"):
        import timm.data

        settings = json.loads(Path(folder, "config.json").read_text())["pretrained_cfg"]
        return timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=settings))
    import transformers

    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    return lambda photo: processor(photo)["pixel_values"][0]


def worst_differences(photos: Path) -> dict[str, float]:
    """For each model, the largest of the photos' mean differences from its own processor, in levels of 255."""
    from huggingface_hub import snapshot_download

    worst, files = {}, listing(photos)[0]
    for model in _MODELS:
        folder = snapshot_download(model, allow_patterns="*config.json")
        preset: Any = jl.vision.from_pretrained(folder)
        process, levels = _own_processor(folder, model), 255 * np.array(preset.output.std)
        with jl.read_images(photos).compiled(1, transform=preset) as loader:
            found = (batch["image"][0] for batch, _ in loader.epoch(loader.init()))
            expected = (process(ImageOps.exif_transpose(Image.open(file)).convert("RGB")) for file in files)
            pairs = zip(found, expected, strict=True)
            worst[model] = max(
                float(np.mean(abs(np.asarray(a) - np.moveaxis(np.asarray(b), 0, 2)) * levels)) for a, b in pairs
            )
    return worst


def pretrained(at: Setting) -> Result:
    worst = alone(partial(worst_differences, at.photos))
    return Result([Figure(f"`{model}`", error, at_most=1, unit=" in 255") for model, error in worst.items()])


SUITES: dict[str, Callable[[Setting], Result]] = {
    suite.__name__: suite for suite in (multi_crop, cameras, parameters, pretrained)
}
