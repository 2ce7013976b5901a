"""Runs jax_loader beside its peers, prints every figure with its target, and writes the docs' tables.

A peer that is not installed is listed as not run. The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from pathlib import Path

from benchmarks import report
from benchmarks.harness import NotRun, Setting
from benchmarks.suites import SUITES

_SHARED = Path(__file__).resolve().parents[2] / "shared" / "data"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("photos", nargs="?", type=Path, default=_SHARED / "imagenet/photos", help="a folder of JPEGs")
    parser.add_argument("--small-photos", type=Path, default=_SHARED / "imagefolder/cifar10/train", help="of 32 pixels")
    parser.add_argument(
        "--only", nargs="+", choices=SUITES, default=list(SUITES), metavar="SUITE", help=", ".join(SUITES)
    )
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--seconds", type=float, default=1, help="of each contender in each round")
    parser.add_argument("--no-write", action="store_true", help="leave the docs as they are")
    args = parser.parse_args()
    if not args.photos.is_dir():
        parser.error(f"{args.photos} is not a folder. Name a folder of JPEG photos, with a subfolder for each class")
    missed = False
    with tempfile.TemporaryDirectory(prefix="jax-loader-benchmarks-") as scratch:
        os.environ |= {"JAX_LOADER_CACHE": f"{scratch}/indexes", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        setting = Setting(args.photos.resolve(), args.small_photos.resolve(), Path(scratch), args.rounds, args.seconds)
        sections, machine = {}, report.machine(args.rounds, args.seconds)
        print(machine)
        for name in args.only:
            print(f"\n## {name}\n", flush=True)
            try:
                result = SUITES[name](setting)
            except NotRun as reason:
                sections[name] = printed = f"Not run: {reason}."
            else:
                sections[name], printed = report.manual(result), report.tables(result)
                missed |= any(figure.verdict == "missed" for figure in result.figures)
            print(printed, flush=True)
    for name, text in () if args.no_write else sections.items():
        report.write(name, text, machine)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
