"""Windows of RLDS episodes beside TFDS with tf.data, and a Hub dataset of photos beside `datasets` with PyTorch."""

from __future__ import annotations

import io
import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import jax_loader as jl
from benchmarks.harness import Setting, alone
from benchmarks.hub_references import offline, prepare_tfds
from benchmarks.image_peers import crop_and_flip
from benchmarks.results import Result, ratio
from benchmarks.shards import BLOCK, PER_SHARD, RECORDS
from benchmarks.work import BATCH, RATIO, SCALE, SIDE, THREADS, delivered, listing, stepped

_EPISODES, _STEPS, _FRAME = 200, 40, 256
_HISTORY, _CHUNK, _AREA = 2, 8, (0.8, 1.0)
_CAMERA = "steps/observation/image"


def _write_episodes(photos: Path, root: Path) -> Path:
    features = offline("tensorflow_datasets").features
    frames = []
    for file in listing(photos)[0]:
        pixels = np.asarray(Image.open(file).convert("RGB").resize((_FRAME, _FRAME)))  # A camera's have no metadata.
        Image.fromarray(pixels).save(frame := io.BytesIO(), "JPEG", quality=95)
        frames.append(frame.getvalue())
    camera, vector = features.Image(shape=(_FRAME, _FRAME, 3), encoding_format="jpeg"), (7,)
    numbers = features.Tensor(shape=vector, dtype=np.float32)
    step = {"observation": {"image": camera, "wrist_image": camera, "state": numbers}, "action": numbers}

    def episode(number: int) -> dict[str, Any]:
        rng = np.random.default_rng(number)

        def made() -> dict[str, Any]:
            seen = {name: io.BytesIO(frames[rng.integers(len(frames))]) for name in ("image", "wrist_image")}
            state, action = rng.random((2, *vector), np.float32)
            return {"observation": {**seen, "state": state}, "action": action}

        return {"steps": [made() for _ in range(_STEPS)]}

    return prepare_tfds(root, "robot", {"steps": features.Dataset(step)}, {"train": _EPISODES}, episode, shards=8)


def our_windows(folder: Path) -> Iterator[int]:
    steps = jl.read_tfds(folder, "train").explode("steps")
    windows = steps.window({_CAMERA: range(1 - _HISTORY, 1), "steps/action": range(_CHUNK)}, by="parent")
    preset = jl.vision.train(SIDE, field=_CAMERA, scale=_AREA, flip=0, dtype="uint8")
    chosen = windows.select(_CAMERA, "steps/action", "steps/observation/state")
    return stepped(chosen.shuffle().compiled(BATCH, transform=preset))


def tfds_windows(folder: Path, *, whole_episodes: bool, calls: int | None = None) -> Iterator[int]:
    """Frames stay encoded through a shuffle buffer. Episodes are cut up by a gather, or by `Dataset.window`.

    Without a number of parallel `calls`, tf.data tunes it.
    """
    tfds = offline("tensorflow_datasets")
    import tensorflow as tf

    tf.config.set_visible_devices([], "GPU")
    tf.config.threading.set_intra_op_parallelism_threads(1)  # The cores are busy with other rows.
    parallel = {"num_parallel_calls": calls or tf.data.AUTOTUNE, "deterministic": False}
    span, encoded = _HISTORY - 1 + _CHUNK, tfds.decode.SkipDecoding()

    class WithoutWrist(tfds.decode.PartialDecoding):  # The base class cannot look inside a `Dataset` feature.
        def extract_features(self, features: Any) -> Any:
            step = features["steps"].feature
            seen = {name: step["observation"][name] for name in ("image", "state")}
            steps = tfds.features.Dataset({"observation": seen, "action": step["action"]})
            return tfds.features.FeaturesDict({"steps": steps})

    decoders = WithoutWrist({}, {"steps": encoded if whole_episodes else {"observation": {"image": encoded}}})
    episodes = tfds.builder_from_directory(folder).as_dataset("train", shuffle_files=True, decoders=decoders)

    def cut(episode: Any) -> Any:
        if not whole_episodes:
            runs = episode["steps"].window(span, 1, drop_remainder=True)
            return runs.flat_map(lambda run: tf.data.Dataset.zip(run).batch(span))
        places = tf.range(tf.shape(episode["steps"]["action"])[0] - span + 1)[:, None] + tf.range(span)
        seen = episode["steps"]["observation"]
        now = {name: tf.gather(value, places[:, :_HISTORY]) for name, value in seen.items()}
        actions = tf.gather(episode["steps"]["action"], places)
        return tf.data.Dataset.from_tensor_slices({"observation": now, "action": actions})

    def finish(run: Any) -> Any:
        start, size, _ = tf.image.sample_distorted_bounding_box(
            [_FRAME, _FRAME, 3],
            tf.zeros((0, 0, 4)),
            min_object_covered=0,
            aspect_ratio_range=RATIO,
            area_range=_AREA,
            use_image_if_no_bounding_boxes=True,
        )
        window, seen = tf.concat([start[:2], size[:2]], 0), run["observation"]
        frames = tf.stack([tf.io.decode_and_crop_jpeg(seen["image"][at], window, 3) for at in range(_HISTORY)])
        images = tf.cast(tf.image.resize(frames, (SIDE, SIDE)), tf.uint8)
        return images, seen["state"][_HISTORY - 1], run["action"][_HISTORY - 1 :]

    runs = episodes.repeat().interleave(cut, max(8, calls or 0), **parallel).shuffle(2048)
    batches = runs.map(finish, **parallel).batch(BATCH).prefetch(2)
    return delivered(batches.as_numpy_iterator(), BATCH)


def rlds_windows(at: Setting) -> Result:
    folder = alone(partial(_write_episodes, at.photos, at.scratch / "rlds"))
    rates = at.interleaved(
        {
            "jax_loader": partial(our_windows, folder),
            "TFDS, a gather": partial(tfds_windows, folder, whole_episodes=True),
            "TFDS, a gather, 4 calls a core": partial(tfds_windows, folder, whole_episodes=True, calls=4 * THREADS),
            "TFDS, `Dataset.window`": partial(tfds_windows, folder, whole_episodes=False),
        }
    )
    return Result([ratio(rates, "jax_loader", "TFDS", 1.5)], rates, "windows")


def _write_repository(photos: Path, folder: Path) -> None:
    datasets, (files, labels) = offline("datasets"), listing(photos)
    records = [
        {"image": {"bytes": Path(file).read_bytes(), "path": None}, "label": label}
        for file, label in itertools.islice(itertools.cycle(zip(files, labels, strict=True)), RECORDS)
    ]
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(num_classes=max(labels) + 1))
    whole, count = datasets.Dataset.from_list(records, features), RECORDS // PER_SHARD
    for shard in range(count):
        whole.shard(count, shard).to_parquet(folder / f"data/train-{shard:05}-of-{count:05}.parquet", BLOCK)


def our_photos(folder: Path) -> Iterator[int]:
    jl.limits.block_cache_bytes = sum(file.stat().st_size for file in folder.glob("data/*")) // 3
    source = jl.read_huggingface(folder, "train").shuffle(block=BLOCK)
    return stepped(source.compiled(BATCH, transform=jl.vision.train(SIDE, dtype="uint8")))


def _by_pillow(records: list[dict[str, Any]]) -> Any:
    import torch

    images = np.stack([crop_and_flip(record["image"]) for record in records])
    return torch.from_numpy(images), torch.tensor([record["label"] for record in records])


def _by_torchvision(records: list[dict[str, Any]]) -> Any:
    import torch
    from torchvision.io import decode_image
    from torchvision.transforms import v2

    augment = v2.Compose([v2.RandomResizedCrop(SIDE, SCALE, RATIO, antialias=True), v2.RandomHorizontalFlip()])
    files = (torch.frombuffer(bytearray(record["image"]["bytes"]), dtype=torch.uint8) for record in records)
    images = torch.stack([augment(decode_image(file, mode="RGB")).permute(1, 2, 0) for file in files])
    return images, torch.tensor([record["label"] for record in records])


def datasets_photos(folder: Path, cache: Path, *, pillow: bool) -> Iterator[int]:
    """From the Arrow copy that `load_dataset` makes first."""
    from torch.utils.data import DataLoader, RandomSampler

    datasets = offline("datasets")
    photos = datasets.load_dataset(str(folder), split="train", cache_dir=str(cache))
    photos = photos if pillow else photos.cast_column("image", datasets.Image(decode=False))
    options = {"collate_fn": _by_pillow if pillow else _by_torchvision, "multiprocessing_context": "spawn"}
    loader = DataLoader(photos, BATCH, sampler=RandomSampler(photos, num_samples=10**9), num_workers=THREADS, **options)
    return delivered(([part.numpy() for part in batch] for batch in loader), BATCH)


def hub_photos(at: Setting) -> Result:
    alone(partial(_write_repository, at.photos, folder := at.scratch / "hub"))
    peer = partial(datasets_photos, folder, at.scratch / "hub-cache")
    rates = at.interleaved(
        {
            "jax_loader": partial(our_photos, folder),
            "`datasets`, Pillow": partial(peer, pillow=True),
            "`datasets`, torchvision": partial(peer, pillow=False),
        }
    )
    return Result([ratio(rates, "jax_loader", "`datasets`", 2)], rates, "images")


SUITES = {suite.__name__: suite for suite in (rlds_windows, hub_photos)}
