"""Which reader a path needs, judged by its metadata and its files' names."""

import argparse
import json
import posixpath
import re
from collections.abc import Sequence
from typing import Any

from jax_loader._cache.manifest import MANIFEST
from jax_loader._cli.reading import WITH_SPLITS, Reading, open_netcdf
from jax_loader._formats.huggingface.card import CARD
from jax_loader._formats.huggingface.media_folders import METADATA
from jax_loader._formats.huggingface.reader import open_dataset
from jax_loader._formats.huggingface.repository import SHARDED
from jax_loader._formats.huggingface.tables import Choices
from jax_loader._formats.recognition import FORMATS, main_format, unsupported
from jax_loader._formats.text_encoding import sniff
from jax_loader._formats.tfds.folder import FEATURES, INFO, TfdsFolder
from jax_loader._storage.confinement import DatasetFolder
from jax_loader._storage.files import FileSet
from jax_loader._storage.listing import find_files, named_files
from jax_loader._storage.remote import redact
from jax_loader._storage.unpack import Unpacked

_READERS = list(dict.fromkeys(it.reader for it in FORMATS if it.reader))
_LAYOUTS = ("tfds", "huggingface", "lerobot", "zarr", "cache")
_MARKERS = {"meta/info.json": "lerobot", "zarr.json": "zarr", ".zgroup": "zarr", ".zarray": "zarr"}
_MEDIA = ("images", "audio", "videos")
_ON_THE_HUB = ("parquet", "arrow", "manifest", "coco", "text", "webdataset", *_MEDIA)
_JSON_RECORDS = re.compile(r"\s*(\[|\{.*\}\s*\n\s*\{)")  # An array, or an object on each line.
_HEAD_BYTES = 4096
# The formats that each flag applies to.
_FLAGS = {
    "split": (*WITH_SPLITS, "lerobot"),
    "config": WITH_SPLITS,
    "group": ("zarr", "hdf5"),
    "keys": ("zarr", "hdf5"),
    "dim": ("netcdf",),
    "files": ("manifest",),
    "images": ("coco",),
    "raw": ("tfrecord", "array_record"),
    "dtype": ("tokens",),
    "length": ("tokens",),
    "partial": ("huggingface", "lerobot"),
    "index": (*"webdataset tfrecord array_record parquet arrow manifest text tokens numpy huggingface".split(),),  # noqa: SIM905
    "trust_paths": ("huggingface", "lerobot", "parquet", "arrow", "coco", "hdf5"),
}
_FOR_PLAIN_FILES = ("files", "images", "raw", "dtype", "length")  # With these, a dataset's metadata is passed over.


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a file, a folder, a quoted glob or brace pattern, or a URL")
    group = parser.add_argument_group("reading PATH")
    group.add_argument("--format", choices=[*_READERS, *_LAYOUTS], help="instead of judging by the files' names")
    group.add_argument("--split", help="of a TFDS, Hugging Face or LeRobot dataset, such as train or 'train[:10%%]'")
    group.add_argument("--config", help="of a TFDS or Hugging Face dataset")
    group.add_argument("--group", help="of a Zarr store or an HDF5 file")
    group.add_argument("--keys", metavar="ARRAY", action="append", help="an array of that group; repeatable")
    group.add_argument("--dim", help="the dimension of a NetCDF file that records lie along (default: time)")
    group.add_argument("--files", metavar="COLUMN", action="append", help="a manifest's column of paths; repeatable")
    group.add_argument("--images", metavar="FOLDER", help="the images of a COCO annotation file")
    group.add_argument("--raw", action="store_true", help="TFRecord or ArrayRecord records that are not tf.Example")
    group.add_argument("--dtype", help="the dtype of flat token files, such as uint16")
    group.add_argument("--length", type=int, metavar="N", help="tokens in a window (default: documents, or else 1024)")
    group.add_argument("--partial", action="store_true", help="what is there of a Hugging Face or LeRobot dataset")
    group.add_argument("--trust-paths", action="store_true", help="follow a dataset's paths out of its folder")
    group.add_argument("--index", metavar="FOLDER", help="a folder or URL for the index, if not beside the data")
    group.add_argument("--storage-options", type=_json_object, metavar="JSON", help="passed to fsspec")


def recognise(args: argparse.Namespace) -> Reading:
    plain = any(flag in _given(args) for flag in _FOR_PLAIN_FILES)
    kind = args.format or (None if plain else _marked(args))
    if kind and kind in _MARKERS.values():  # They are not listed: a Zarr store may have millions of files.
        return Reading(kind, args.path, _arguments(args, kind), args.storage_options)
    files = find_files(args.path, args.storage_options)
    names = list(files.names)
    kind = kind or ("cache" if MANIFEST in names else None if plain else _layout_of(files))
    if not kind and (pair := _coco_pair(names)):
        annotations, images = (posixpath.join(args.path, name) for name in pair)
        return Reading("coco", annotations, {"images": images} | _arguments(args, "coco"), args.storage_options)
    kind = kind or _format_of(files, args)
    arguments = _arguments(args, kind)
    if kind in WITH_SPLITS and not args.split:
        return _with_splits(Reading(kind, args.path, arguments, args.storage_options))
    if kind == "tokens":
        arguments = {"length": None if any(name.endswith(".idx") for name in names) else 1024} | arguments
    elif kind == "netcdf" and not args.dim:
        with open_netcdf(Reading(kind, args.path, {}, None).files()[0]) as dataset:
            if "time" not in dataset.sizes:
                raise ValueError(f"{args.path} has the dimensions {dict(dataset.sizes)}. Choose one with --dim")
        arguments["dim"] = "time"
    elif kind == "coco" and not args.images:
        raise ValueError(f"If {redact(args.path)} holds COCO annotations, name the photos' folder with --images")
    return Reading(kind, args.path, arguments, args.storage_options)


def _given(args: argparse.Namespace) -> dict[str, Any]:
    return {flag: value for flag in _FLAGS if (value := getattr(args, flag)) is not None and value is not False}


def _arguments(args: argparse.Namespace, kind: str) -> dict[str, Any]:
    given = _given(args)
    if other := next((flag for flag in given if kind not in _FLAGS[flag]), None):
        raise ValueError(
            f"--{other.replace('_', '-')} is for {' and '.join(_FLAGS[other])} data, but {redact(args.path)} is read "
            f"as {kind}. Leave it out, or pass --format"
        )
    if kind == "huggingface" and given.pop("partial", False):
        given["check_files"] = False
    return given


def _marked(args: argparse.Namespace) -> str | None:
    if re.search(r"[*{]", args.path):
        return None
    sizes = named_files(args.path, list(_MARKERS), args.storage_options).sizes
    return next((kind for kind, size in zip(_MARKERS.values(), sizes, strict=True) if size > 0), None)


def _layout_of(files: FileSet) -> str | None:
    """The kind of dataset, if the folder has metadata that says more than its files' names."""
    if not files.whole_folder:
        return None
    numbers = {name: number for number, name in enumerate(files.names)}
    if any(name.endswith(INFO) and name.removesuffix(INFO) + FEATURES in numbers for name in numbers):
        return "tfds"
    card = files.read(numbers[CARD], 0, _HEAD_BYTES) if CARD in numbers else b""
    table = next((number for name, number in numbers.items() if posixpath.basename(name) in METADATA), None)
    described = table is not None and re.search(rb"file_name|^PAR1", files.read(table, 0, _HEAD_BYTES))
    kind = (found := main_format(list(numbers))) and found.reader
    if kind in _ON_THE_HUB and (card.startswith(b"---") or any(map(SHARDED.fullmatch, numbers))):
        return "huggingface"
    return "huggingface" if described and kind in _MEDIA else None


def _with_splits(reading: Reading) -> Reading:
    path, options, given = reading.path, reading.storage_options, reading.arguments
    if reading.format == "tfds":
        splits = list(TfdsFolder(path, given.get("config"), None, options).splits)
    else:
        folder = DatasetFolder(path, options, given.get("trust_paths", False))
        splits = list(open_dataset(folder, given.get("config"), Choices(check_files="check_files" not in given)).splits)
    return reading.split(splits[0]) if len(splits) == 1 else reading._replace(splits=splits)


def _coco_pair(names: Sequence[str]) -> tuple[str, str] | None:
    """The annotations and their folder of photos, in a folder laid out as COCO ships."""
    folders = {posixpath.dirname(name) for name in names}
    found = (re.search(r"(?:^|/)instances_(\w+)\.json$", name) for name in names if name.endswith(".json"))
    return next(((match.string, match[1]) for match in found if match and match[1] in folders), None)


def _format_of(files: FileSet, args: argparse.Namespace) -> str:
    if not (found := main_format(list(files.names))):
        raise ValueError(
            f"{files.location} is in no format that its file names reveal: it has {files.names[0]!r}. Name the format "
            "with --format"
        )
    if found.reader is None:
        raise ValueError(unsupported(found.name, files.location))
    if found.reader == "coco" and not args.images:
        first = next(at for at, name in enumerate(files.names) if re.search(found.pattern, name.lower()))
        if _JSON_RECORDS.match(sniff(Unpacked(files.subset([first])), 0, None)[1]):
            return "manifest"
    return found.reader


def _json_object(text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError):
        # argparse's own message would repeat the text, credentials and all.
        raise argparse.ArgumentTypeError("it must be a JSON object, such as '{\"anon\": true}'") from None
