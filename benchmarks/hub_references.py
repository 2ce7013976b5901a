"""What `tensorflow_datasets` and `datasets` read from the tests' files, which the tests hold as digests.

`python -m benchmarks.hub_references` has those libraries write their files again, and then the digests.
"""

from __future__ import annotations

import contextlib
import datetime
import decimal
import importlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tests.formats import hub_cards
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


def write_every_feature(root: Path) -> None:
    """A row of values and a row of nulls, for every type of feature that `datasets` has."""
    ds = offline("datasets")
    file, day = {"bytes": b"encoded", "path": None}, datetime.datetime(2024, 2, 29, 1, 2, 3)
    numbers = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
    values = {
        **dict.fromkeys(numbers, 7),
        **dict.fromkeys(("float16", "float32", "float64"), 1.5),
        **dict.fromkeys(("string", "large_string", "string_view"), "é"),
        **dict.fromkeys(("binary", "large_binary", "binary_view"), b"\xff"),
        **dict.fromkeys(("timestamp[s]", "timestamp[ns]", "timestamp[us, tz=UTC]"), day),
        **dict.fromkeys(("date32", "date64"), day.date()),
        **dict.fromkeys(("time32[s]", "time64[us]"), day.time()),
        "duration[ms]": datetime.timedelta(seconds=1.5),
        "decimal128(5, 2)": decimal.Decimal("1.25"),
        "decimal256(40, 0)": decimal.Decimal(2**70 + 1),
        "bool": True,
        "null": None,
    }
    columns: dict[str, Any] = {name: (ds.Value(name), value) for name, value in values.items()}
    for rank in 2, 3, 4, 5:
        array = getattr(ds, f"Array{rank}D")
        columns[f"rank {rank}"] = array((2,) * rank, "int16"), np.arange(2**rank).reshape((2,) * rank).tolist()
    for name in "Image", "Audio", "Video", "Pdf", "Nifti", "Mesh", "BioSequence", "BioStructure":
        columns[name] = getattr(ds, name)(decode=False), file
    call = {"name": "sky", "arguments": {"a/b": [{"x": 1}, {}], "none": {}}}
    columns |= {
        "any rows": (ds.Array2D((None, 2), "float32"), [[1, 2], [3, 4], [5, 6]]),
        "label": (ds.ClassLabel(names=["b", "a"]), "a"),
        "tags": (ds.List(ds.ClassLabel(names=["O", "B"])), ["B", "O"]),
        "pair": (ds.List(ds.Value("float32"), length=2), [1, 2]),
        "large": (ds.LargeList(ds.List(ds.Value("string"))), [["a"], []]),
        "photos": (ds.List(ds.Image(decode=False)), [file, file]),
        "struct": ({"a": ds.Value("int8"), "b": {"c": ds.Value("string")}}, {"a": 1, "b": {"c": "x"}}),
        "structs": (ds.List({"a": ds.Value("int8"), "b": ds.Json()}), [{"a": 1, "b": call}, {"a": 2, "b": [1]}]),
        "both": (ds.Translation(["en", "fr"]), {"en": "one", "fr": "un"}),
        "many": (ds.TranslationVariableLanguages(["en", "fr"]), {"en": ["a", "b"], "fr": "c"}),
        "json": (ds.Json(), call),
        "jsons": (ds.List(ds.Json()), [call, "text", 3]),
    }
    features = ds.Features({name: feature for name, (feature, _) in columns.items()})
    # As Arrow's own table, since encoding sound needs a codec. `datasets` mishandles nulls in two columns.
    rows = {name: [value, value if name in ("pair", "any rows") else None] for name, (_, value) in columns.items()}
    sound = rows.pop("Audio")
    dataset = ds.Dataset.from_dict(rows, ds.Features({name: features[name] for name in rows}))
    dataset = dataset.add_column("Audio", sound).cast_column("Audio", features["Audio"])
    dataset.remove_columns(["both", "many"]).save_to_disk(root / "every_saved")  # It fails on translations.
    dataset.to_parquet(root / "every_pushed/train.parquet", batch_size=2)


def values_by_datasets() -> dict[str, Any]:
    """The records of each case in `hub_cards`, with media left encoded."""
    ds, found = offline("datasets"), {}
    with tempfile.TemporaryDirectory() as scratch:
        written = hub_cards.write(Path(scratch))
        for name, split in hub_cards.CASES:
            with contextlib.chdir(folder := hub_cards.folder(name, written)):  # It looks there for media.
                if (folder / "state.json").exists():
                    dataset = ds.load_from_disk(folder)
                else:
                    dataset = ds.load_dataset(str(folder), split=split, cache_dir=f"{scratch}/cache")
                for column, feature in dataset.features.items():
                    if isinstance(feature, ds.Image) and feature.decode:
                        dataset = dataset.cast_column(column, ds.Image(decode=False))
                found[f"{name} {split}"] = [hub_cards.comparable(record) for record in dataset]
    return found


def write_entries(path: Path, entries: dict[str, Any]) -> None:
    lines = (f"{json.dumps(name)}: {json.dumps(found)}" for name, found in entries.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write_rare_tfds(root: Path) -> None:
    """The features that `zoo` lacks. Record `n` has none of the optional ones if `n` is odd."""
    f = offline("tensorflow_datasets").features
    features = {
        "note": f.Text(optional=True),
        "score": f.Scalar(np.float32, optional=True),
        "nothing": f.FeaturesDict({}),
        "mask": f.LabeledImage(labels=["sky", "sea"], shape=(2, 2, 1)),
        "image": f.Image(shape=(16, 16, 3)),
        "objects": f.Sequence({"bbox": f.BBoxFeature(), "label": f.ClassLabel(names=["square", "disc"])}),
        "corners": f.BBoxFeature(bbox_format="REL_XYXY"),
    }

    def example(n: int) -> dict[str, Any]:
        image = np.zeros((16, 16, 3), np.uint8)
        image[:4, 8:] = 255
        return {
            "note": None if n % 2 else "é",
            "score": None if n % 2 else 0.5,
            "nothing": {},
            "mask": np.eye(2, dtype=np.uint8)[..., None],
            "image": image,
            "objects": [{"bbox": f.BBox(ymin=0.0, xmin=0.5, ymax=0.25, xmax=1.0), "label": "square"}],
            "corners": np.array([0.5, 0, 1, 0.25]),
        }

    prepare_tfds(root / "tfrecord", "rare", features, {"train": 2}, example)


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
    write_rare_tfds(DATA / "tfds")
    write_every_feature(DATA / "hub")
    write_entries(DIGESTS, references())
    write_entries(hub_cards.VALUES, values_by_datasets())
