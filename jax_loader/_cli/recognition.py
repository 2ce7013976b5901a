"""Which reader a path needs, judged by its files' names, and which of its fields hold images, sound or video."""

from __future__ import annotations

import argparse
import json
import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax_loader as jl
from jax_loader._base.columns import Record, kind_of
from jax_loader._cache.caching import image_fields
from jax_loader._cache.manifest import MANIFEST, sample
from jax_loader._formats.folders import AUDIO, IMAGES
from jax_loader._formats.shards import splits_among
from jax_loader._plan.scope import Runtime, Scope
from jax_loader._source import Source
from jax_loader._storage.listing import find_files
from jax_loader._storage.remote import redact

_PACKED = r"(\.(gz|bz2|xz))?$"
# Of two formats in one folder, the earlier is the data, and the later its labels, notes or previews.
_FORMATS = {
    "webdataset": r"\.(tar|tgz)" + _PACKED,
    "array_record": r"\.array_?record",
    "tfrecord": r"\.(tfrecords?|tfrec|record)\b|tfrecord|-\d{5}-of-\d{5}" + _PACKED,
    "parquet": r"\.(parquet|pq)$",
    "arrow": r"\.(arrow|feather|ipc)$",
    "images": rf"\.({IMAGES.suffixes.replace(' ', '|')})$",
    "audio": rf"\.({AUDIO.suffixes.replace(' ', '|')})$",
    "numpy": r"\.np[yz]$",
    "tokens": r"\.(bin|idx)$",
    "manifest": r"\.(csv|tsv|jsonl|ndjson)" + _PACKED,
    "text": r"\.txt" + _PACKED,
    "coco": r"\.json$",
}
_BY_NAME = {
    **dict.fromkeys(["image", *IMAGES.suffixes.split()], "image"),
    **dict.fromkeys(["audio", *AUDIO.suffixes.split()], "audio"),
    **dict.fromkeys(["video", "mp4", "webm", "mkv", "avi", "mov"], "video"),
}
_SOUND = re.compile(rb"RIFF....WAVE|fLaC|OggS", re.DOTALL)


class Reading(NamedTuple):
    """A call of `jl.read_<format>`."""

    format: str
    path: str
    arguments: dict[str, Any]
    storage_options: dict[str, Any] | None
    splits: Sequence[str] = ()  # Subfolders such as train and val, which are read one at a time.

    def open(self, **more: Any) -> jl.Source:
        reader = getattr(jl, f"read_{self.format}")
        source: jl.Source = reader(self.path, **self.arguments, **more, storage_options=self.storage_options)
        return source

    def whole(self) -> jl.Source:
        """Every file, where labels do not matter."""
        return self.open(classes=[]) if self.format in ("images", "audio") else self.open()

    def split(self, name: str) -> Reading:
        return self._replace(path=posixpath.join(self.path, name), splits=())

    def code(self) -> str:
        arguments = [f"{name}={value!r}" for name, value in self.arguments.items()]
        arguments += ["storage_options=options"] * bool(self.storage_options)
        return f"jl.read_{self.format}({', '.join([repr(redact(self.path)), *arguments])})"


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a file, a folder, a quoted glob or brace pattern, or a URL")
    group = parser.add_argument_group("reading PATH")
    group.add_argument("--format", choices=[*_FORMATS, "cache"], help="instead of judging by the files' names")
    group.add_argument("--files", metavar="COLUMN", action="append", help="a manifest's column of paths; repeatable")
    group.add_argument("--images", metavar="FOLDER", help="the images of a COCO annotation file")
    group.add_argument("--raw", action="store_true", help="TFRecord or ArrayRecord records that are not tf.Example")
    group.add_argument("--dtype", help="the dtype of flat token files, such as uint16")
    group.add_argument("--length", type=int, metavar="N", help="tokens in a window (default: documents, or else 1024)")
    group.add_argument("--storage-options", type=_json_object, metavar="JSON", help="passed to fsspec")


def recognise(args: argparse.Namespace) -> Reading:
    names = list(find_files(args.path, args.storage_options).names)
    if not args.format and (pair := _coco_pair(names)):
        annotations, images = (posixpath.join(args.path, name) for name in pair)
        return Reading("coco", annotations, {"images": images}, args.storage_options)
    kind = args.format or _format_of(names, args.path)
    arguments: dict[str, Any] = {}
    if kind == "manifest" and args.files:
        arguments["files"] = args.files
    elif kind in ("tfrecord", "array_record") and args.raw:
        arguments["raw"] = True
    elif kind == "tokens":
        has_documents = any(name.endswith(".idx") for name in names)
        arguments = {"length": args.length or (None if has_documents else 1024)}
        arguments |= {"dtype": args.dtype} if args.dtype else {}
    elif kind == "coco":
        if not args.images:
            raise ValueError(f"If {redact(args.path)} holds COCO annotations, name the photos' folder with --images")
        arguments["images"] = args.images
    return Reading(kind, args.path, arguments, args.storage_options, _splits(names, kind))


def _coco_pair(names: Sequence[str]) -> tuple[str, str] | None:
    """The annotations and their folder of photos, in a folder laid out as COCO ships."""
    folders = {posixpath.dirname(name) for name in names}
    found = (re.search(r"(?:^|/)instances_(\w+)\.json$", name) for name in names if name.endswith(".json"))
    return next(((match.string, match[1]) for match in found if match and match[1] in folders), None)


def _splits(names: Sequence[str], kind: str) -> list[str]:
    if kind not in ("images", "audio", "arrow"):
        return []
    is_data = re.compile(_FORMATS[kind], re.IGNORECASE).search
    return splits_among(sorted({name.partition("/")[0] for name in names if "/" in name and is_data(name)}))


def _format_of(names: Sequence[str], path: str) -> str:
    if MANIFEST in names:
        return "cache"
    endings = Counter(posixpath.basename(name).lower() for name in names[:: 1 + len(names) // 10_000])
    counts = {
        kind: sum(count for name, count in endings.items() if re.search(pattern, name))
        for kind, pattern in _FORMATS.items()
    }
    if not (most := max(counts.values())):
        raise ValueError(f"{redact(path)} is in no format known by name: it has {names[0]!r}. Name one with --format")
    return next(kind for kind, count in counts.items() if 10 * count >= most)


def _json_object(text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError):
        # argparse's own message would repeat the text, credentials and all.
        raise argparse.ArgumentTypeError("it must be a JSON object, such as '{\"anon\": true}'") from None


def samples_of(source: Source) -> list[Record]:
    """A few readable records, spread over the source."""
    with Runtime(1) as runtime:
        return list(filter(None, sample(source._node, Scope(runtime))))


def media_of(source: Source) -> dict[str, str]:
    """By field: "image", "audio" or "video". Contents decide, or else the name, since the samples may be bad."""
    samples = samples_of(source)
    found = dict.fromkeys(image_fields(samples), "image")
    for record in samples:
        found |= {name: "audio" for name, value in record.items() if kind_of(value) == "bytes" and _SOUND.match(value)}
    for name, kind in (source._node.fields() or {}).items():
        if kind == "bytes" and (medium := _BY_NAME.get(name.rpartition(".")[2])):
            found.setdefault(name, medium)
    return found
