"""Other loaders on the same work: shuffle, random crop, antialiased resize, flip, uint8, onto JAX's device."""

from __future__ import annotations

import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.work import BATCH, RATIO, SCALE, SIDE, THREADS, delivered, listing, random_window


def crop_and_flip(stored: Image.Image) -> np.ndarray:
    left, top, width, height = random_window(*stored.size)
    image = stored if stored.mode == "RGB" else stored.convert("RGB")
    image = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, (left, top, left + width, top + height))
    return np.asarray(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if random.random() < 0.5 else image)


def with_pillow(item: tuple[str, int]) -> dict[str, Any]:
    with Image.open(item[0]) as stored:
        return {"image": crop_and_flip(stored), "label": item[1]}


def grain_loader(folder: Path, *, processes: bool) -> Iterator[int]:
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    records = grain.MapDataset.source(list(zip(*listing(folder), strict=True))).shuffle(0).repeat().map(with_pillow)
    reading = grain.ReadOptions(0, 0) if processes else grain.ReadOptions(THREADS, 2 * BATCH)
    batches = records.to_iter_dataset(reading).batch(BATCH)
    return delivered(batches.mp_prefetch(grain.MultiprocessingOptions(THREADS, 2)) if processes else batches, BATCH)


class TorchPhotos:
    """torchvision's own decoder and its SIMD resize of uint8 tensors, which beat its Pillow path."""

    def __init__(self, folder: Path) -> None:
        from torchvision.transforms import v2

        self.files, self.labels = listing(folder)
        self.augment = v2.Compose([v2.RandomResizedCrop(SIDE, SCALE, RATIO, antialias=True), v2.RandomHorizontalFlip()])

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        from torchvision.io import decode_image

        return self.augment(decode_image(self.files[index], mode="RGB")).permute(1, 2, 0), self.labels[index]


def torch_loader(folder: Path) -> Iterator[int]:
    from torch.utils.data import DataLoader, RandomSampler

    photos = TorchPhotos(folder)
    endless = RandomSampler(photos, num_samples=10**9)
    loader = DataLoader(photos, BATCH, sampler=endless, num_workers=THREADS, multiprocessing_context="spawn")
    return delivered(([part.numpy() for part in batch] for batch in loader), BATCH)


def tf_data(folder: Path) -> Iterator[int]:
    import tensorflow as tf

    tf.config.set_visible_devices([], "GPU")

    def load(path: Any, label: Any) -> tuple[Any, Any]:
        data = tf.io.read_file(path)
        start, size, _ = tf.image.sample_distorted_bounding_box(
            tf.io.extract_jpeg_shape(data),
            tf.zeros((0, 0, 4)),
            min_object_covered=0,
            aspect_ratio_range=RATIO,
            area_range=SCALE,
            use_image_if_no_bounding_boxes=True,
        )
        image = tf.io.decode_and_crop_jpeg(data, tf.concat([start[:2], size[:2]], 0), channels=3)
        image = tf.cast(tf.image.resize(image, (SIDE, SIDE), antialias=True), tf.uint8)
        return tf.image.random_flip_left_right(image), label

    files, labels = listing(folder)
    records = tf.data.Dataset.from_tensor_slices((files, labels)).shuffle(len(files)).repeat()
    batches = records.map(load, tf.data.AUTOTUNE, deterministic=False).batch(BATCH).prefetch(2)
    return delivered(batches.as_numpy_iterator(), BATCH)
