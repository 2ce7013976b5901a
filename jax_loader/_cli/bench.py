"""Time a loader on your own data, and name its bottleneck.

Records are shuffled, and images, sound and video go through their training presets. Other data is only read.
"""

import argparse
import dataclasses
import time

import jax

import jax_loader as jl
from jax_loader._base.checks import name_of
from jax_loader._cli.printing import print_facts, print_json
from jax_loader._cli.recognition import add_source_arguments, recognise
from jax_loader._cli.samples import media_of

_ADVICE = {
    "transform": "Decoding takes the time. For large photos, `jax-loader cache --min-side` shrinks them once.",
    "read": "Reading takes the time. Try --block on remote or Parquet data, or write it with `jax-loader cache`.",
    "plan": "The data is not the limit. A larger --batch-size spreads each step's fixed cost.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument("--batch-size", type=int, default=64, metavar="N", help="default: %(default)s")
    parser.add_argument("--size", type=int, default=224, metavar="N", help="the side of images (default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=10, metavar="S", help="how long to run (default: %(default)s)")
    parser.add_argument("--threads", type=int, metavar="N", help="default: every core that the process may use")
    parser.add_argument("--block", type=int, metavar="N", help="shuffle in blocks of this many records")


def run(args: argparse.Namespace) -> int:
    reading = recognise(args)
    with _loader(reading.steps_of(reading.whole()), args) as loader:
        batch, state = loader.step(loader.init())
        began, steps = time.perf_counter(), 0
        while not steps or time.perf_counter() - began < args.seconds:
            batch, state = loader.step(state)
            steps += 1
        jax.block_until_ready(batch)
        rate, stats = steps * args.batch_size / (time.perf_counter() - began), loader.stats()
    if args.json:
        nodes = {name: dataclasses.asdict(node) for name, node in stats.items()}
        print_json({"records_per_second": rate, "steps": steps, "bottleneck": stats.bottleneck, "nodes": nodes})
    else:
        transform = loader._compiled.settings.transform
        work = name_of(transform) if transform else "none"
        print_facts({"records a second": round(rate), "device": jax.default_backend(), "transform": work})
        stage = "read" if str(stats.bottleneck).startswith(("read_", "cache")) else stats.bottleneck
        print("", stats, "", _ADVICE.get(str(stage), _ADVICE["plan"]), sep="\n")
    return 0


def _loader(source: jl.Source, args: argparse.Namespace) -> jl.Loader:
    field, medium = next(iter(media_of(source).items()), ("", None))
    source, transform = source.shuffle(block=args.block), None
    if medium == "image":
        transform = jl.vision.train(args.size, dtype="uint8", field=field)
    elif medium == "audio":
        transform = jl.audio.log_mel(300, train=True, field=field)
    elif medium == "video":
        transform = jl.vision.video(8, args.size, dtype="uint8", field=field)
    source = source.select(field) if transform else source if _is_dense(source) else source.map(lambda _: {"read": 1})
    return source.compiled(args.batch_size, transform=transform, on_error="mask", threads=args.threads)


def _is_dense(source: jl.Source) -> bool:
    try:
        with source.compiled(min(len(source), 256), prefetch=0) as loader:
            loader.step(loader.init())
    except (ValueError, jl.RecordError):
        return False
    return True
