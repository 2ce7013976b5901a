"""The counts of records that WebDataset's writers leave beside their shards."""

import contextlib
import posixpath
from typing import Any

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._base.errors import LoaderError
from jax_loader._storage.arrays import encode
from jax_loader._storage.files import FileSet
from jax_loader._storage.json_values import parse_json


def _open_clip(stored: Any) -> dict[str, Any]:
    return dict(stored.items())


def _wids(stored: Any) -> dict[str, Any]:
    return {shard["url"]: shard["nsamples"] for shard in stored["shardlist"]}


def _timm(stored: Any) -> dict[str, Any]:
    splits = stored["splits"].values()
    return {name: count for it in splits for name, count in zip(it["filenames"], it["shard_lengths"], strict=True)}


_SIZE_FILES = {"sizes.json": _open_clip, "shardindex.json": _wids, "_info.json": _timm}


def listed_counts(files: FileSet) -> tuple[str, Indices] | None:
    """The first size file that has every shard, and their counts. Any other file of such a name is passed over."""
    for name, parse in _SIZE_FILES.items():
        with contextlib.suppress(LoaderError, ValueError, TypeError, KeyError, AttributeError):
            (file,) = files.store.look([posixpath.join(files.root, encode(name))])
            if not 0 < file.size <= 256 << 20:
                continue
            (data,) = files.store.read_spans([(file, 0, file.size)])
            listed = parse(parse_json(bytes(data)))
            counts = [listed[shard] for shard in files.names]
            if all(type(count) is int and 0 <= count < 2**31 for count in counts) and any(counts):
                return files.store.shown(file.path), np.array(counts, np.int64)
    return None
