"""Scan a dataset once and publish its index beside it, so that no host has to.

The index goes into a folder called .jax_loader among the shards. Run this again after adding or changing shards: only
those are scanned. Give it the settings that the data is read with. With --index FOLDER it goes there instead, and
readers take index=.

With --tokenizer, each document's number of tokens is published too. pack then plans its rows from those, and each host
tokenises only the documents of its own rows.
"""

import argparse
import functools
from pathlib import Path
from typing import Any

import numpy as np

from jax_loader._base.checks import require, whole_number
from jax_loader._base.pool.local import Processes
from jax_loader._base.pool.mapping import map_on
from jax_loader._base.pool.ray import ray_workers, whole_cluster
from jax_loader._base.processes import usable_cores
from jax_loader._base.ray_cluster import import_ray
from jax_loader._cli.printing import print_facts, print_json
from jax_loader._cli.reading import Reading
from jax_loader._cli.recognition import add_source_arguments, recognise
from jax_loader._formats.manifest.table_files import is_sheet
from jax_loader._nodes.leaves.leaf import leaves_of
from jax_loader._nodes.pack.layout import BAD
from jax_loader._nodes.pack.published import index_lengths
from jax_loader._nodes.tokenize import Tokenize
from jax_loader._source import Source
from jax_loader._storage import scanning
from jax_loader._storage.index import publishing
from jax_loader._storage.listing import find_files

_SETTINGS = {"label": ("manifest",), "encoding": ("manifest", "text"), "skip_blank": ("text",)}
_INDEXED = "webdataset tfrecord array_record parquet arrow manifest text tokens numpy huggingface".split()  # noqa: SIM905


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument("--label", metavar="FIELD", help="as label= of read_manifest")
    parser.add_argument("--encoding", help="as encoding= of read_manifest and read_text")
    parser.add_argument("--skip-blank", action="store_true", help="as skip_blank= of read_text")
    parser.add_argument("--tokenizer", metavar="FILE", help="a tokenizer.json, or its folder, to count tokens with")
    parser.add_argument("--field", help="the text that --tokenizer is for (default: text)")
    parser.add_argument(
        "--workers",
        type=int,
        metavar="N",
        help="processes (default: one a core, of this machine or the cluster); 0 stays in this one",
    )
    parser.add_argument("--ray", metavar="ADDRESS", help="scan on this Ray cluster; 'local' starts one")


def run(args: argparse.Namespace) -> int:
    reading = recognise(args)
    if reading.format not in _INDEXED:
        raise ValueError(f"{reading.format} data has no index to publish. These have: {', '.join(_INDEXED)}")
    if reading.format == "manifest" and any(map(is_sheet, find_files(args.path, args.storage_options).names)):
        raise ValueError(
            "The index of a CSV file holds every cell, so publishing it would not reduce downloads. Save the table as "
            "Parquet"
        )
    settings = {name: value for name in _SETTINGS if (value := getattr(args, name))}
    if others := [name for name in settings if reading.format not in _SETTINGS[name]]:
        raise ValueError(f"--{others[0].replace('_', '-')} is not for {reading.format} data. Leave it out")
    reading = reading._replace(arguments=reading.arguments | settings)
    tokenizer = _tokenizer(args)
    with scanning.on_workers(_mapper(args)):
        with publishing() as written:
            parts = reading.each_split(Reading.open)
        # Only now, so that workers on other machines find the index and need not scan.
        with publishing() as more:
            sources = [source for _, source in parts.values()]
            counted = _count_tokens(sources, tokenizer, args.field or "text") if tokenizer else {}
    sizes = {file.path(0): file.size(0) for file in written + more}
    report = {
        "records": sum(map(len, sources)),
        **counted,
        "code": max(parts.values(), key=lambda part: len(part[1]))[0].code(),
        "bytes": sum(sizes.values()),
    }
    if args.json:
        print_json(report | {"written": list(sizes)})
    else:
        print_facts(report | {"written": ", ".join(sizes) or "nothing, as these files open without an index"})
    return 0


def _tokenizer(args: argparse.Namespace) -> Any:
    if not args.tokenizer:
        if args.field:
            raise ValueError("--field names the text for --tokenizer. Pass that too, or leave it out")
        return None
    path = Path(args.tokenizer).expanduser()
    if not (path := path / "tokenizer.json" if path.is_dir() else path).is_file():
        raise ValueError(f"There is no file {path}. Give --tokenizer a tokenizer.json on this machine, or its folder")
    tokenizers = require("tokenizers", extra="chat", purpose="--tokenizer")
    try:
        return tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:
        raise ValueError(f"{path} is not a Hugging Face tokenizer.json: {error}") from None


def _count_tokens(sources: list[Source], tokenizer: Any, field: str) -> dict[str, int]:
    leaves = [leaf for source in sources for leaf in leaves_of(source._node)]
    counts = [index_lengths(Tokenize(leaf, tokenizer, field, None, None)) for leaf in leaves]
    bad = sum(int((own == BAD).sum()) for own in counts)
    return {"tokens": sum(int(own.sum(dtype=np.int64)) for own in counts) - BAD * bad, "unreadable": bad}


def _mapper(args: argparse.Namespace) -> scanning.Map | None:
    if args.workers == 0:
        return None
    count = args.workers and whole_number("--workers", args.workers, 0)
    if not args.ray:
        return functools.partial(map_on, Processes(count or usable_cores()))
    if args.ray != "local":
        import_ray().init(args.ray, ignore_reinit_error=True)
    return functools.partial(map_on, ray_workers(count, num_cpus=1) if count else whole_cluster())
