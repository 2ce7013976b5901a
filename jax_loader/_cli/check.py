"""Read and decode every record, and list the bad ones.

The exit status is 0 if all are good, 1 if some are bad, and 2 if the data cannot be read at all.
"""

import argparse
import dataclasses
from collections.abc import Mapping
from typing import Any

import jax_loader as jl
from jax_loader._base.columns import Record
from jax_loader._base.markup import printable
from jax_loader._base.reporting import progress_bar
from jax_loader._base.threads import Lock, run_all
from jax_loader._cli.printing import print_json
from jax_loader._cli.recognition import add_source_arguments, recognise
from jax_loader._cli.samples import media_of
from jax_loader._state.cursor import Cursor, Place
from jax_loader._transform.dali import fn

_BATCH = 64
_ONE_PIXEL = b"P5 1 1 255 \0"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument("--threads", type=int, metavar="N", help="default: every core that the process may use")


def run(args: argparse.Namespace) -> int:
    source = (reading := recognise(args)).whole()
    bad = list(dict(bad_records(reading.steps_of(source), args.threads)).items())  # An episode is listed once.
    if args.json:
        listed = [dataclasses.asdict(origin) | {"reason": reason} for origin, reason in bad]
        print_json({"records": len(source), "bad": listed})
    else:
        for origin, reason in bad:
            print(printable(f"{origin}: {reason}"))
        print(f"{len(bad):,} of {len(source):,} records are bad." if bad else f"All {len(source):,} records are good.")
    return 1 if bad else 0


def bad_records(source: jl.Source, threads: int | None) -> list[tuple[jl.Origin, str]]:
    """By the loader's own path, so that what passes here also loads."""
    media = media_of(source)
    images = [name for name, medium in media.items() if medium == "image"]

    def to_decode(record: Record) -> Record:
        # A shard may hold a .jpg for one record and a .png for the next, but a record needs one of them.
        present = {name: record[name] for name in media if record.get(name) is not None}
        if absent := [name for name in media if name not in present and (name not in images or not present)]:
            raise ValueError(f"it has no {absent[0]!r}")
        return {"read": True, **dict.fromkeys(images, _ONE_PIXEL), **present}

    def decoded(fields: Mapping[str, Any]) -> dict[str, Any]:
        return {name: _decoded(fields[name], medium) for name, medium in media.items()}

    transform = decoded if media else None
    checked = source.map(to_decode)
    loader = checked.compiled(_BATCH, transform=transform, last_batch="pad", on_error="mask", threads=threads)
    with loader, progress_bar("Checking", len(source)) as bar:
        delivery, drawing = loader._compiled.opened().delivery, Lock()

        def check(offset: int) -> list[tuple[jl.Origin, str]]:
            found = delivery.work.make(delivery.plan(Place(0, (Cursor(0, offset),)))).bad
            with drawing:
                bar.update(min(_BATCH, len(source) - offset))
            return [(error.origin, error.reason.removeprefix("map(to_decode) raised ValueError: ")) for error in found]

        return [entry for batch in run_all(check, range(0, len(source), _BATCH), 3) for entry in batch]


def _decoded(node: Any, medium: str) -> Any:
    if medium == "image":
        return fn.decoders.image(node, device=jl.decoder_device()).shape()
    preset = jl.audio.log_mel(1) if medium == "audio" else jl.vision.video(2, 8, train=False)
    return preset({medium: node})[medium]
