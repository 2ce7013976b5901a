"""Write a dataset once as fast shards, with its images optionally made smaller.

Run it again to finish an interrupted cache. Read the result with jl.read_cache(FOLDER).
"""

import argparse
from pathlib import Path

from jax_loader._cache.reader import CacheReader
from jax_loader._cli.printing import print_facts, print_json
from jax_loader._cli.recognition import add_source_arguments, recognise


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument("folder", metavar="FOLDER", help="where to write: new, empty, or an unfinished cache")
    parser.add_argument("--min-side", type=int, metavar="N", help="shrink images whose shorter side is greater")
    parser.add_argument("--max-side", type=int, metavar="N", help="shrink images whose longer side is greater")
    parser.add_argument("--shrink", metavar="FIELD", action="append", help="the photos' field, if a record has several")
    parser.add_argument("--shard", type=_share, metavar="I/N", help="be machine I of N, counting from 0")
    parser.add_argument("--shard-records", type=int, metavar="N", help="default: as many as make up to 512 MiB")
    parser.add_argument("--skip-bad", action="store_true", help="leave out records that cannot be read")
    parser.add_argument("--rebuild", action="store_true", help="replace a stale cache")
    parser.add_argument("--verify", action="store_true", help="afterwards, compare every byte with its checksum")


def run(args: argparse.Namespace) -> int:
    if args.shard and args.verify:
        raise ValueError("--verify needs the whole cache. Run it without --shard once every machine has finished")
    source = recognise(args).open()
    written = source.cache(
        args.folder,
        min_side=args.min_side,
        max_side=args.max_side,
        images=args.shrink,
        on_error="skip" if args.skip_bad else "raise",
        rebuild=args.rebuild,
        shard=args.shard,
        shard_records=args.shard_records,
    )
    if args.verify:
        CacheReader(args.folder).verify()
    sizes = [shard.stat().st_size for shard in Path(args.folder).expanduser().glob("shard-*.npz")]
    report = {"folder": args.folder, "shards": len(sizes), "bytes": sum(sizes)}
    if not args.shard:
        report |= {"records": len(written), "code": f"jl.read_cache({args.folder!r})"}
    (print_json if args.json else print_facts)(report)
    return 0


def _share(text: str) -> tuple[int, int]:
    try:
        machine, machines = map(int, text.split("/"))
    except ValueError:
        raise argparse.ArgumentTypeError(f"write it as in 0/4, not {text!r}") from None
    return machine, machines
