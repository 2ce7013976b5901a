"""Crop and flip in SPDL's pipeline, with its own FFmpeg decoder and with torchvision's."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks import dali, shards
from benchmarks.harness import NotRun, Setting
from benchmarks.image_peers import TorchPhotos
from benchmarks.results import Result, ratio
from benchmarks.work import BATCH, SIDE, THREADS, delivered, listing, random_window


def with_ffmpeg(folder: Path, threads: int) -> Iterator[int]:
    import spdl.io

    files, labels = listing(folder)
    sizes = [Image.open(file).size for file in files]  # Its filters are text, so the crop is drawn beforehand.
    try:
        spdl.io.load_image(files[0])
    except RuntimeError:
        raise NotRun("FFmpeg's libraries are not installed") from None

    def decode(index: int) -> tuple[Any, int]:
        left, top, width, height = random_window(*sizes[index])
        flip = "hflip," * (random.random() < 0.5)
        filters = f"crop={width}:{height}:{left}:{top},scale={SIDE}:{SIDE}:flags=bilinear,format=rgb24,{flip}null"
        return spdl.io.decode_packets(spdl.io.demux_image(files[index]), filter_desc=filters), labels[index]

    def collate(items: list[tuple[Any, int]]) -> tuple[Any, Any]:
        frames, own = zip(*items, strict=True)
        return spdl.io.to_numpy(spdl.io.convert_frames(list(frames))), np.array(own)

    return _batches(len(files), decode, collate, threads)


def with_torchvision(folder: Path, threads: int) -> Iterator[int]:
    import torch

    def collate(items: list[tuple[Any, int]]) -> list[np.ndarray]:
        return [part.numpy() for part in torch.utils.data.default_collate(items)]

    torch.set_num_threads(1)
    photos = TorchPhotos(folder)
    return _batches(len(photos), photos.__getitem__, collate, threads)


def _batches(count: int, decode: Callable[[int], Any], collate: Callable[[Any], Any], threads: int) -> Iterator[int]:
    from spdl.pipeline import PipelineBuilder

    order = itertools.chain.from_iterable(random.sample(range(count), count) for _ in itertools.count())
    builder = PipelineBuilder().add_source(order).pipe(decode, concurrency=threads).aggregate(BATCH).pipe(collate)
    pipeline = builder.add_sink(2).build(num_threads=threads + 1)
    with pipeline.auto_stop():
        yield from delivered(pipeline, BATCH)


def spdl_photos(at: Setting) -> Result:
    ours = "jax_loader, preset"
    peers = {
        f"SPDL, {decoder}, {count} threads": partial(loader, at.photos, count)
        for decoder, loader in (("FFmpeg", with_ffmpeg), ("torchvision", with_torchvision))
        for count in (THREADS, 2 * THREADS)
    }
    rates = at.race({ours: partial(dali.preset, partial(shards.from_folder, at.photos)), **peers})
    return Result([ratio(rates, ours, "SPDL", None)], rates, "images")
