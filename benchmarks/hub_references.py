"""What `tensorflow_datasets` and `datasets` read from the tests' files, which the tests hold as digests.

`python -m benchmarks.hub_references` has those libraries write their files again, and then the digests.
"""

from __future__ import annotations

import importlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tests.formats.hub_files import (
    DATA,
    DIGESTS,
    HUB_CASES,
    SHARED_HUB_CASES,
    TFDS_CASES,
    digests,
    hub_folder,
    write_repositories,
)
from tests.support import encoded

SHARED = Path(__file__).resolve().parents[2] / "shared" / "data"
BRIDGE = SHARED / "rlds/bridge_dataset/1.0.0"


def offline(name: str) -> Any:
    """`datasets` or `tensorflow_datasets`, kept from reporting downloads and from looking for metadata online."""
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0", "NO_GCE_CHECK": "true"}
    library = importlib.import_module(name)
    if name == "datasets":
        library.disable_progress_bars()
    else:
        library.core.utils.gcs_utils._is_gcs_disabled = True
        library.disable_progress_bar()
    return library


def prepare_tfds(
    root: Path, dataset: str, features: Any, splits: dict[str, int], example: Callable[[int], Any], **options: Any
) -> Path:
    """Runs a TFDS builder whose record `n` is `example(n)`. Its first config is the default."""
    tfds = offline("tensorflow_datasets")

    class Builder(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        name, VERSION = dataset, tfds.core.Version(options.pop("version", "1.0.0"))
        BUILDER_CONFIGS = tuple(tfds.core.BuilderConfig(name=config) for config in options.pop("configs", ()))

        def _info(self) -> Any:
            return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

        def _split_generators(self, _: Any) -> Any:
            return {split: self._generate_examples(count) for split, count in splits.items()}

        def _generate_examples(self, count: int) -> Any:
            return ((number, example(100 * count + number)) for number in range(count))

    shards = tfds.download.DownloadConfig(num_shards=options.pop("shards", 1), try_download_gcs=False)
    (builder := Builder(data_dir=root, **options)).download_and_prepare(download_config=shards)
    shutil.rmtree(root / "downloads", ignore_errors=True)
    return Path(builder.data_dir)


def _write_tfds(root: Path) -> None:
    tfds = offline("tensorflow_datasets")

    f = tfds.features
    zoo = {
        "image": f.Image(shape=(None, None, 3)),
        "depth": f.Image(shape=(2, 3, 1), dtype=np.float32),
        "label": f.ClassLabel(names=["zebra", "ant", "émeu"]),
        "text": f.Text(),
        "blob": np.str_,
        "flag": np.bool_,
        "huge": np.uint64,
        "matrix": f.Tensor(shape=(2, 3), dtype=np.float64),
        "rows": f.Tensor(shape=(None, 2), dtype=np.int16),
        "words": f.Tensor(shape=(2, 2), dtype=np.str_),
        "packed": f.Tensor(shape=(2, None), dtype=np.float16, encoding="bytes"),
        "free": f.Tensor(shape=(None, None), dtype=np.int32, encoding="zlib"),
        "sound": f.Audio(),
        "video": f.Video(shape=(None, 2, 2, 3)),
        "objects": f.Sequence({"box": f.BBoxFeature(), "kind": f.ClassLabel(num_classes=5), "name": f.Text()}),
        "pair": f.Sequence(np.int32, length=2),
        "ragged": f.Sequence(f.Sequence(f.Sequence(np.int64))),
        "both": f.Translation(["en", "fr"]),
        "many": f.TranslationVariableLanguages(["en", "fr"]),
    }
    step = {
        "observation": {
            "image": f.Image(shape=(8, 8, 3)),
            "force": f.Tensor(shape=(2,), dtype=np.float64, encoding="zlib"),
        },
        "action": f.Tensor(shape=(2,), dtype=np.float32),
        "instruction": f.Text(),
        "is_last": np.bool_,
    }

    def animal(n: int) -> dict[str, Any]:
        rng, k = np.random.default_rng(n), n % 3
        return {
            "image": rng.integers(0, 256, (2 + k, 3, 3), np.uint8),
            "depth": rng.random((2, 3, 1), np.float32),
            "label": k,
            "text": f"naïve {n}",
            "blob": b"\xff\0%d" % n,
            "flag": k == 1,
            "huge": np.uint64(2**64 - 1 - n),
            "matrix": rng.random((2, 3)),
            "rows": rng.integers(-300, 300, (k, 2), np.int16),
            "words": [["a", "b"], ["", str(n)]],
            "packed": rng.random((2, k + 1)).astype(np.float16),
            "free": rng.integers(-9, 9, (k + 1, 3 - k), np.int32),
            "sound": rng.integers(-999, 999, 3 + k),
            "video": rng.integers(0, 256, (k + 1, 2, 2, 3), np.uint8),
            "objects": [{"box": f.BBox(0.0, at / 4, 0.5, 1.0), "kind": at, "name": f"o{at}"} for at in range(k)],
            "pair": [n, -n],
            "ragged": [[[n], [], [1, 2]], [], [[3] * k]][: k + 1],
            "both": {"en": f"one {n}", "fr": "un"},
            "many": {"en": ["a", "b"][: k + 1], "fr": "c"},
        }

    def episode(n: int) -> dict[str, Any]:
        count = 3 + n % 4
        steps = [
            {
                "observation": {"image": np.full((8, 8, 3), 20 * at, np.uint8), "force": np.array([n, at / 3])},
                "action": np.array([n, at], np.float32),
                "instruction": f"task {n}",
                "is_last": at == count - 1,
            }
            for at in range(count)
        ]
        return {"steps": steps, "episode_id": n}

    configs = {"configs": ("large", "small")}
    for kind, shards in ("tfrecord", 3), ("array_record", 2), ("parquet", 2):
        splits = {"train": 10, "test": 3} if kind == "tfrecord" else {"train": 5}
        prepare_tfds(
            root / kind, "zoo", zoo, splits, animal, version="1.10.0", shards=shards, file_format=kind, **configs
        )
    for count, options in (2, {"config": "small"}), (1, {"version": "1.9.0"}):
        prepare_tfds(
            root / "tfrecord", "zoo", {"n": np.int64}, {"train": count}, lambda n: {"n": n}, **configs, **options
        )
    prepare_tfds(
        root / "tfrecord", "robot", {"steps": f.Dataset(step), "episode_id": np.int32}, {"train": 8}, episode, shards=4
    )


def _write_hub(root: Path) -> None:
    ds = offline("datasets")

    features = {
        "image": ds.Image(),
        "label": ds.ClassLabel(names=["zebra", "ant"]),
        "grid": ds.Array2D((2, 2), "float32"),
        "answers": {"text": ds.List(ds.Value("string")), "start": ds.List(ds.Value("int32"))},
    }

    def split(numbers: range) -> Any:
        records = [
            {
                "image": {"bytes": encoded(np.full((8, 8, 3), n, np.uint8)), "path": None},
                "label": n % 2,
                "grid": [[n, 0.5], [1, 2]],
                "answers": {"text": ["é"] * (n % 3), "start": [n] * (n % 3)},
            }
            for n in numbers
        ]
        return ds.Dataset.from_list(records, ds.Features(features))

    splits = ds.DatasetDict(train=split(range(9)), test=split(range(20, 23)))
    splits.save_to_disk(root / "saved", num_shards={"train": 2, "test": 1})
    for name, count in ("train", 2), ("test", 1):
        for shard in range(count):
            splits[name].shard(count, shard).to_parquet(root / f"pushed/data/{name}-{shard:05}-of-{count:05}.parquet")


def _flat(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and value.keys() == {"bytes", "path"}:
        yield name, value["bytes"] or Path(value["path"]).read_bytes()
    elif isinstance(value, dict):
        for key, child in value.items():
            if not key.startswith("__"):  # A WebDataset's `__key__` and `__url__`.
                yield from _flat(child, f"{name}/{key}".lstrip("/"))
    else:
        yield name, value


def read_by_tfds(folder: Path, split: str) -> dict[str, Any]:
    tfds = offline("tensorflow_datasets")
    import tensorflow as tf

    def skipped(feature: Any) -> Any:
        """Leaves images encoded."""
        inner = feature.feature if isinstance(feature, tfds.features.Sequence) else feature
        if isinstance(inner, tfds.features.FeaturesDict):
            return {name: found for name, child in inner.items() if (found := skipped(child))}
        return (
            tfds.decode.SkipDecoding()
            if isinstance(inner, tfds.features.Image) and inner.np_dtype == np.uint8
            else None
        )

    def plain(value: Any) -> Any:
        if isinstance(value, tf.data.Dataset):
            value = next(iter(value.batch(10**6)))
        if isinstance(value, dict):
            return {name: plain(child) for name, child in value.items()}
        return value.to_list() if isinstance(value, tf.RaggedTensor) else value.numpy()

    builder = tfds.builder_from_directory(folder)
    features = builder.info.features
    if builder.info.file_format == tfds.core.FileFormat.ARRAY_RECORD:  # TFDS cannot give these to tf.data itself.
        stored = builder.as_data_source(split, deserialize_method=tfds.decode.DeserializeMethod.RAW_BYTES)
        records = [features.deserialize_example(stored[at], decoders=skipped(features)) for at in range(len(stored))]
    else:
        in_order = tfds.ReadConfig(interleave_cycle_length=1)
        records = builder.as_dataset(split, decoders=skipped(features), read_config=in_order)
    classes = features["label"].names if "label" in features else None
    return digests((dict(_flat(plain(record))) for record in records), classes)


def read_by_datasets(folder: Path, config: str | None, split: str, cache: Path) -> dict[str, Any]:
    ds = offline("datasets")

    if (folder / "dataset_dict.json").exists():
        dataset = ds.load_from_disk(folder)[split]
    elif (folder / "state.json").exists():
        dataset = ds.load_from_disk(folder)
    else:
        dataset = ds.load_dataset(str(folder), config, split=split, cache_dir=str(cache))
    classes = getattr(dataset.features.get("label"), "names", None)
    return digests((dict(_flat(record)) for record in dataset.data.to_pylist()), classes)


def references() -> dict[str, Any]:
    """The digests of every case, by its name."""
    tfds, found = offline("tensorflow_datasets"), {}
    for case in TFDS_CASES:
        path, config, version, split = case
        root, name = (DATA / "tfds" / path).parent, Path(path).name
        builder = tfds.core.read_only_builder.builder_from_files(name, data_dir=root, config=config, version=version)
        found[str(case)] = read_by_tfds(builder.data_dir, split)
    with tempfile.TemporaryDirectory() as scratch:
        written, cache = write_repositories(Path(scratch)), Path(scratch, "cache")
        for name, config, split in HUB_CASES:
            found[str((name, config, split))] = read_by_datasets(hub_folder(name, written), config, split, cache)
        found["rlds/bridge_dataset"] = read_by_tfds(BRIDGE, "train")
        for path, split in SHARED_HUB_CASES:
            found[path] = read_by_datasets(SHARED / path, None, split, cache)
    return found


if __name__ == "__main__":
    for folder, write in ("tfds", _write_tfds), ("hub", _write_hub):
        shutil.rmtree(DATA / folder, ignore_errors=True)
        write(DATA / folder)
    entries = (f"{json.dumps(name)}: {json.dumps(found)}" for name, found in references().items())
    DIGESTS.write_text("{\n" + ",\n".join(entries) + "\n}\n")
