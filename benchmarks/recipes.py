"""Whole training recipes, to normalised float32: in jax_loader, and as bare DALI graphs."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import jax_loader as jl
from benchmarks import dali
from benchmarks.work import BATCH, RATIO, SCALE, SIDE, THREADS, listing, on_gpu, stepped
from jax_loader.vision._augment.steps import NAMED
from jax_loader.vision._output import MEAN, STD, checked_output

STEPS = {
    "crop and flip": (),
    "RandAugment": ("rand_augment",),
    "TrivialAugment": ("trivial_augment",),
    "jitter and erasing": ("color_jitter", "erase"),
    "two views": ("color_jitter", "grayscale", "blur"),
}
SCENE, SCENE_BATCH, LARGE_BATCH = 512, 16, 8
_OUTPUT, _SCENE_OUTPUT = (checked_output(side, "float32", MEAN, STD) for side in (SIDE, SCENE))


def ours(folder: Path, recipe: str) -> Iterator[int]:
    preset = jl.vision.views(SIDE) if recipe == "two views" else jl.vision.train(SIDE, augment=STEPS[recipe])
    return stepped(jl.read_images(folder).shuffle().compiled(BATCH, transform=preset))


def _bare(define: Callable[[str], Any], batch: int) -> Iterator[int]:
    from nvidia.dali import pipeline_def

    make = pipeline_def(define, enable_conditionals=True, exec_dynamic=True, batch_size=batch, num_threads=THREADS)
    pipeline = make("mixed" if on_gpu() else "cpu", device_id=0 if on_gpu() else None)
    while True:
        pipeline.run()
        yield batch


def bare(folder: Path, recipe: str) -> Iterator[int]:
    from nvidia.dali import fn

    files, labels = listing(folder)

    def view(window: Any) -> Any:
        image = _OUTPUT.resized(window)
        for name in STEPS[recipe]:
            image = NAMED[name].in_dali(image, _OUTPUT, *NAMED[name].draw(_OUTPUT))
        return _OUTPUT.finished(image, fn.random.coin_flip())

    def define(device: str) -> Any:
        encoded, label = fn.readers.file(files=files, labels=labels, shuffle_after_epoch=True)
        if recipe != "two views":
            return view(dali.cropped(encoded, device)), label
        image, views = fn.decoders.image(encoded, device=device), []
        for _ in range(2):
            start, shape = fn.random_crop_generator(image.shape(), random_area=SCALE, random_aspect_ratio=RATIO)
            views.append(view(fn.slice(image, start=start, shape=shape, axes=(0, 1))))
        return views[0], views[1], label

    return _bare(define, BATCH)


def own_graph(encoded: Any, device: str) -> Any:
    from nvidia.dali import fn

    return jl.vision.resize(dali.cropped(encoded, device), SIDE, flip=fn.random.coin_flip())


def write_scenes(photos: Path, scratch: Path) -> Path:
    """Seven random boxes for each photo, as COCO averages, and a PNG mask of its brightness in eight classes."""
    (folder := scratch / "scenes").mkdir(exist_ok=True)
    images, boxes, rows, rng = [], [], ["image,mask"], np.random.default_rng(0)
    for number, file in enumerate(listing(photos)[0]):
        with Image.open(file) as photo:
            coarse = photo.convert("L").reduce(16).resize(photo.size, Image.Resampling.BICUBIC)
        coarse.point(lambda level: level // 32).save(folder / f"{number}.png", icc_profile=None)
        rows.append(f'"{file}",{number}.png')
        name = str(Path(file).relative_to(photos))
        images.append({"id": number, "file_name": name, "width": coarse.width, "height": coarse.height})
        for box in (rng.uniform(0.05, 0.5, (7, 4)) * (coarse.size * 2)).tolist():
            boxes.append({"id": len(boxes), "image_id": number, "category_id": 1, "bbox": box})
    coco = {"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "thing"}]}
    (folder / "boxes.json").write_text(json.dumps(coco))
    (folder / "masks.csv").write_text("\n".join(rows))
    return folder


def our_detection(photos: Path, scenes: Path) -> Iterator[int]:
    source = jl.read_coco(scenes / "boxes.json", photos).shuffle()
    return stepped(source.compiled(SCENE_BATCH, transform=jl.vision.detection(SCENE)))


def bare_detection(photos: Path, scenes: Path) -> Iterator[int]:
    """It decodes only the crop."""
    from nvidia.dali import fn

    def define(device: str) -> Any:
        encoded, boxes, labels = fn.readers.coco(
            file_root=str(photos), annotations_file=str(scenes / "boxes.json"), ltrb=True, ratio=True
        )
        start, extent, boxes, labels = fn.random_bbox_crop(
            boxes, labels, bbox_layout="xyXY", scaling=(0.1**0.5, 1), aspect_ratio=(0.5, 2), thresholds=[0.0] * 3
        )
        window, flip = fn.decoders.image_slice(encoded, start, extent, device=device), fn.random.coin_flip()
        boxes = fn.pad(fn.bb_flip(boxes, horizontal=flip, ltrb=True), shape=(100, 4), axes=(0, 1))
        return _SCENE_OUTPUT.finished(_SCENE_OUTPUT.resized(window), flip), boxes, fn.pad(labels, shape=(100,), axes=0)

    return _bare(define, SCENE_BATCH)


def our_segmentation(scenes: Path) -> Iterator[int]:
    source = jl.read_manifest(scenes / "masks.csv", files=["image", "mask"]).shuffle()
    return stepped(source.compiled(SCENE_BATCH, transform=jl.vision.segmentation(SCENE)))


def bare_segmentation(photos: Path, scenes: Path) -> Iterator[int]:
    """It decodes only the crop."""
    from nvidia.dali import fn, types

    files = listing(photos)[0]

    def define(device: str) -> Any:
        encoded = fn.readers.file(files=files)[0]
        mask = fn.readers.file(files=[str(scenes / f"{number}.png") for number in range(len(files))])[0]
        start, shape = fn.random_crop_generator(fn.peek_image_shape(encoded), random_area=(0.25, 1))
        window, flip = {"start": fn.cast(start, dtype=types.INT32), "axes": (0, 1)}, fn.random.coin_flip()
        window["shape"] = fn.cast(shape, dtype=types.INT32)
        image = fn.decoders.image_slice(encoded, device=device, **window)
        mask = fn.decoders.image_slice(mask, device=device, output_type=types.GRAY, **window)
        mask = fn.flip(
            fn.resize(mask, size=(SCENE, SCENE), interp_type=types.INTERP_NN, antialias=False), horizontal=flip
        )
        return _SCENE_OUTPUT.finished(_SCENE_OUTPUT.resized(image), flip), fn.cast(mask, dtype=types.INT32)

    return _bare(define, SCENE_BATCH)


def write_large(photos: Path, scratch: Path) -> Path:
    """Eight JPEGs of 4,000 by 3,000, each a mosaic of 16 photos at about twice their size."""
    (folder := scratch / "large").mkdir(exist_ok=True)
    files = listing(photos)[0]
    for number in range(8):
        mosaic = Image.new("RGB", (4000, 3000))
        for at in range(16):
            with Image.open(files[(16 * number + at) % len(files)]) as photo:
                mosaic.paste(photo.convert("RGB").resize((1000, 750)), (at % 4 * 1000, at // 4 * 750))
        mosaic.save(folder / f"{number}.jpg", quality=92)
    return folder


def our_large(folder: Path) -> Iterator[int]:
    return stepped(jl.read_images(folder).compiled(LARGE_BATCH, transform=jl.vision.eval(SIDE)))


def bare_large(folder: Path) -> Iterator[int]:
    from nvidia.dali import fn

    def graph(encoded: Any, device: str) -> Any:
        image = fn.resize(fn.decoders.image(encoded, device=device), resize_shorter=256)
        return fn.crop_mirror_normalize(image, crop=(SIDE, SIDE), mean=128, std=64, output_layout="HWC")

    return dali.bare(folder, graph, LARGE_BATCH)


def large_error(folder: Path) -> float:
    """The worst photo's mean difference from Pillow's full decode and antialiased resize, in levels of 255."""
    loader = jl.read_images(folder).compiled(LARGE_BATCH, transform=jl.vision.eval(SIDE, dtype="uint8"))
    full = [Image.open(file).resize((341, 256), Image.Resampling.BILINEAR) for file in listing(folder)[0]]
    expected = np.array([picture.crop((58, 16, 282, 240)) for picture in full], float)
    return float(np.abs(loader.step(loader.init())[0]["image"] - expected).mean((1, 2, 3)).max())
