"""Other loaders on whole training recipes. Each ends with normalised float32 on JAX's device."""

from __future__ import annotations

import os
import random
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.harness import NotRun
from benchmarks.recipes import LARGE_BATCH
from benchmarks.work import BATCH, RATIO, SCALE, SIDE, THREADS, delivered, listing, random_window
from jax_loader.vision._augment.canvas import Canvas, cv2
from jax_loader.vision._augment.steps import RandAugment, TrivialAugment, host_suite
from jax_loader.vision._output import MEAN, STD, checked_output
from jax_loader.vision._resample import levels

Load = Callable[[str], np.ndarray]  # From a file's path.
_OUTPUT = checked_output(SIDE, "float32", MEAN, STD)
_VIEWS = {"two views": 2}


def normalised(pixels: Any) -> np.ndarray:
    """OpenCV's lookup is several times faster than NumPy's or PyTorch's arithmetic, so every peer gets it."""
    return cv2.LUT(np.ascontiguousarray(pixels), levels(_OUTPUT)[None])


class Torchvision:
    """Version 2 of its transforms, on Pillow's images or on its own decoder's uint8 tensors."""

    def __init__(self, recipe: str, *, pillow: bool) -> None:
        from torchvision.transforms import v2

        jitter = v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8)
        steps = {
            "RandAugment": [v2.RandAugment(2, 9, interpolation=v2.InterpolationMode.BILINEAR)],
            "TrivialAugment": [v2.TrivialAugmentWide(interpolation=v2.InterpolationMode.BILINEAR)],
            "jitter and erasing": [jitter, v2.ToImage(), v2.RandomErasing(0.25)],
            "two views": [
                jitter,
                v2.RandomGrayscale(0.2),
                v2.RandomApply([PillowBlur() if pillow else v2.GaussianBlur(13)]),
            ],
        }
        self.view = v2.Compose([v2.RandomResizedCrop(SIDE, SCALE, RATIO), v2.RandomHorizontalFlip(), *steps[recipe]])
        self.count, self.pillow = _VIEWS.get(recipe, 1), pillow

    def __call__(self, path: str) -> np.ndarray:
        import torch
        from torchvision.io import decode_image

        torch.set_num_threads(1)
        image = Image.open(path).convert("RGB") if self.pillow else decode_image(path, mode="RGB")
        views = [self.view(image) for _ in range(self.count)]
        return _stacked([normalised(it if isinstance(it, Image.Image) else it.permute(1, 2, 0)) for it in views])


class PillowBlur:
    def __call__(self, image: Any) -> Any:
        from PIL import ImageFilter

        return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))


def _stacked(views: list[np.ndarray]) -> np.ndarray:
    return np.stack(views) if views[1:] else views[0]


class OpenCv:
    """Written by hand, with the very kernels that jax_loader calls for the operations."""

    def __init__(self, recipe: str) -> None:
        self.recipe = recipe
        self.rand, self.trivial = (host_suite(it, _OUTPUT.size) for it in (RandAugment(), TrivialAugment()))
        cv2.setNumThreads(0)

    def __call__(self, path: str) -> np.ndarray:
        image = cv2.imread(path, cv2.IMREAD_COLOR_RGB)
        return _stacked([self._view(image) for _ in range(_VIEWS.get(self.recipe, 1))])

    def _view(self, image: np.ndarray) -> np.ndarray:
        left, top, width, height = random_window(*image.shape[1::-1])
        method = cv2.INTER_AREA if min(width, height) > SIDE else cv2.INTER_LINEAR
        image = cv2.resize(image[top : top + height, left : left + width], (SIDE, SIDE), interpolation=method)
        canvas = Canvas(cv2.flip(image, 1) if random.random() < 0.5 else image, False)
        if self.recipe == "RandAugment":
            for apply, parameters in random.choices(self.rand, k=2):
                apply(canvas, random.choice(parameters[9]))
        elif self.recipe == "TrivialAugment":
            apply, parameters = random.choice(self.trivial)
            apply(canvas, random.choice(random.choice(parameters)))
        elif random.random() < 0.8:
            canvas.twist(*(random.uniform(0.6, 1.4) for _ in range(3)), random.uniform(-36, 36))
        if self.recipe == "jitter and erasing" and random.random() < 0.25:
            canvas.erase((0.3, 0.3), (0.4, 0.4), _OUTPUT.blank)
        if self.recipe == "two views" and random.random() < 0.2:
            canvas.color(0)
        if self.recipe == "two views" and random.random() < 0.5:
            canvas.blur(random.uniform(0.1, 2))
        return normalised(canvas.pixels)


class Albumentations:
    def __init__(self, recipe: str) -> None:
        os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Or importing it asks the network for its newest version.
        import albumentations as a

        jitter = a.ColorJitter(0.4, 0.4, 0.4, 0.1, p=0.8)
        steps = {
            "jitter and erasing": [jitter, a.Erasing(p=0.25)],
            "two views": [jitter, a.ToGray(p=0.2), a.GaussianBlur(sigma_limit=(0.1, 2), p=0.5)],
        }
        if recipe not in steps:
            raise NotRun("it lacks this policy")
        crop = a.RandomResizedCrop((SIDE, SIDE), SCALE, RATIO, area_for_downscale="image")
        self.view, self.count = a.Compose([crop, a.HorizontalFlip(), *steps[recipe]]), _VIEWS.get(recipe, 1)
        cv2.setNumThreads(0)

    def __call__(self, path: str) -> np.ndarray:
        image = cv2.imread(path, cv2.IMREAD_COLOR_RGB)
        return _stacked([normalised(self.view(image=image)["image"]) for _ in range(self.count)])


def with_draft(path: str) -> np.ndarray:
    with Image.open(path) as photo:
        photo.draft("RGB", (341, 256))
        return normalised(photo.resize((341, 256), Image.Resampling.BILINEAR).crop((58, 16, 282, 240)))


def on_threads(folder: Path, make: Callable[[], Load], batch: int = BATCH) -> Iterator[int]:
    """The least that a loader can do: a thread for each core makes whole batches, a few ahead."""
    files, load = listing(folder)[0], make()

    def batches() -> Iterator[np.ndarray]:
        with ThreadPoolExecutor(THREADS) as pool:
            ahead: deque[Any] = deque()
            while True:
                ahead.append(pool.submit(lambda: np.stack([load(file) for file in random.choices(files, k=batch)])))
                if len(ahead) > THREADS:
                    yield ahead.popleft().result()

    return delivered(batches(), batch)


def pillow_with_draft(folder: Path) -> Iterator[int]:
    return on_threads(folder, lambda: with_draft, LARGE_BATCH)


def in_grain(folder: Path, recipe: str) -> Iterator[int]:
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    records = grain.MapDataset.source(listing(folder)[0]).shuffle(0).repeat().map(Torchvision(recipe, pillow=True))
    batches = records.to_iter_dataset(grain.ReadOptions(0, 0)).batch(BATCH)
    return delivered(batches.mp_prefetch(grain.MultiprocessingOptions(THREADS, 2)), BATCH)


class Mapped:
    def __init__(self, files: list[str], load: Load) -> None:
        self.files, self.load = files, load

    def __getitem__(self, index: int) -> np.ndarray:
        return self.load(self.files[index])

    def __len__(self) -> int:
        return len(self.files)


def in_torch(folder: Path, recipe: str, *, pillow: bool) -> Iterator[int]:
    from torch.utils.data import DataLoader, RandomSampler

    photos = Mapped(listing(folder)[0], Torchvision(recipe, pillow=pillow))
    endless = RandomSampler(photos, num_samples=10**9)
    loader = DataLoader(photos, BATCH, sampler=endless, num_workers=THREADS, multiprocessing_context="spawn")
    return delivered((batch.numpy() for batch in loader), BATCH)


def tf_data(folder: Path, recipe: str) -> Iterator[int]:
    if recipe.endswith("Augment"):
        raise NotRun("`tf.image` lacks this policy")
    import tensorflow as tf

    tf.config.set_visible_devices([], "GPU")

    def sometimes(probability: float, change: Callable[[Any], Any], image: Any) -> Any:
        return tf.cond(tf.random.uniform(()) < probability, lambda: change(image), lambda: image)

    def jitter(image: Any) -> Any:
        image = tf.image.random_contrast(image * tf.random.uniform((), 0.6, 1.4), 0.6, 1.4)
        return tf.clip_by_value(tf.image.random_hue(tf.image.random_saturation(image, 0.6, 1.4), 0.1), 0, 255)

    def blur(image: Any) -> Any:
        weights = tf.nn.softmax(-(tf.range(-6.0, 7) ** 2) / (2 * tf.random.uniform((), 0.1, 2) ** 2))
        for shape in (13, 1, 1, 1), (1, 13, 1, 1):
            image = tf.nn.depthwise_conv2d(
                image[None], tf.tile(tf.reshape(weights, shape), (1, 1, 3, 1)), [1] * 4, "SAME"
            )[0]
        return image

    def window(shape: Any) -> Any:
        where = {"aspect_ratio_range": RATIO, "area_range": SCALE, "use_image_if_no_bounding_boxes": True}
        return tf.image.sample_distorted_bounding_box(shape, tf.zeros((0, 0, 4)), min_object_covered=0, **where)[:2]

    def view(crop: Any) -> Any:
        image = tf.ensure_shape(tf.image.resize(crop, (SIDE, SIDE), antialias=True), (SIDE, SIDE, 3))
        image = tf.image.random_flip_left_right(image)
        if recipe == "two views":
            image = sometimes(
                0.2, lambda it: tf.tile(tf.image.rgb_to_grayscale(it), (1, 1, 3)), sometimes(0.8, jitter, image)
            )
            return sometimes(0.5, blur, image)
        if recipe == "jitter and erasing":
            hole = np.pad(np.zeros((90, 90, 1), np.float32), ((67, 67), (67, 67), (0, 0)), constant_values=1)
            return sometimes(0.25, partial(tf.multiply, hole), sometimes(0.8, jitter, image))
        return image

    def load(path: Any) -> Any:
        data = tf.io.read_file(path)
        if recipe == "two views":
            image = tf.io.decode_jpeg(data, 3)
            return tf.stack([view(tf.slice(image, *window(tf.shape(image)))) for _ in range(2)])
        start, size = window(tf.io.extract_jpeg_shape(data))
        return view(tf.io.decode_and_crop_jpeg(data, tf.concat([start[:2], size[:2]], 0), channels=3))

    files = listing(folder)[0]
    records = tf.data.Dataset.from_tensor_slices(files).shuffle(len(files)).repeat()
    batches = records.map(load, tf.data.AUTOTUNE, deterministic=False).batch(BATCH)
    mean, scale = 255 * np.float32(MEAN), 1 / (255 * np.float32(STD))
    return delivered(batches.map(lambda it: (it - mean) * scale).prefetch(2).as_numpy_iterator(), BATCH)
