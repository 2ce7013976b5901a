"""Scan a dataset once and publish its index beside it, so that no host has to.

The index goes into a folder called .jax_loader among the shards. Run this again after adding or changing shards: only
those are scanned. Give it the settings that the data is read with.
"""

import argparse
import functools

from jax_loader._base.checks import whole_number
from jax_loader._base.pool.local import Processes
from jax_loader._base.pool.mapping import map_on
from jax_loader._base.pool.ray import ray_workers, whole_cluster
from jax_loader._base.processes import usable_cores
from jax_loader._base.ray_cluster import import_ray
from jax_loader._cli.printing import print_facts, print_json
from jax_loader._cli.recognition import add_source_arguments, recognise
from jax_loader._formats.manifest.table_files import is_sheet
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
        raise ValueError("The index of a CSV file holds every cell, so it would spare no download. Save it as Parquet")
    settings = {name: value for name in _SETTINGS if (value := getattr(args, name))}
    if others := [name for name in settings if reading.format not in _SETTINGS[name]]:
        raise ValueError(f"--{others[0].replace('_', '-')} is not for {reading.format} data. Leave it out")
    reading = reading._replace(arguments=reading.arguments | settings)
    with scanning.on_workers(_mapper(args)), publishing() as written:
        parts = reading.each_split(lambda part: len(part.open()))
    records = sum(count for _, count in parts.values())
    sizes = {file.path(0): file.size(0) for file in written}
    report = {
        "records": records,
        "code": max(parts.values(), key=lambda part: part[1])[0].code(),
        "bytes": sum(sizes.values()),
    }
    if args.json:
        print_json(report | {"written": list(sizes)})
    else:
        print_facts(report | {"written": ", ".join(sizes) or "nothing, as these files open without an index"})
    return 0


def _mapper(args: argparse.Namespace) -> scanning.Map | None:
    if args.workers == 0:
        return None
    count = args.workers and whole_number("--workers", args.workers, 0)
    if not args.ray:
        return functools.partial(map_on, Processes(count or usable_cores()))
    if args.ray != "local":
        import_ray().init(args.ray, ignore_reinit_error=True)
    return functools.partial(map_on, ray_workers(count, num_cpus=1) if count else whole_cluster())
