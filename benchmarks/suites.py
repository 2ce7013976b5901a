"""Each suite's contenders and targets."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks import accuracy, dali, image_peers, lanes, measures, recipe_peers, recipes, rows, shards, tokens
from benchmarks.adapters import SUITES as ADAPTERS
from benchmarks.chat import SUITES as CHAT
from benchmarks.corpora import SUITES as CORPORA
from benchmarks.gpu import SUITES as GPU
from benchmarks.harness import Contender, NotRun, Setting, alone
from benchmarks.hub_datasets import SUITES as HUB_DATASETS
from benchmarks.media_datasets import SUITES as MEDIA_DATASETS
from benchmarks.parts import SUITES as PARTS
from benchmarks.presets import SUITES as PRESETS
from benchmarks.pretraining import SUITES as PRETRAINING
from benchmarks.records import SUITES as RECORDS
from benchmarks.results import Figure, Result, ratio
from benchmarks.spdl_photos import spdl_photos
from benchmarks.trainers import SUITES as TRAINERS
from benchmarks.workers import SUITES as WORKERS
from tests import s3

PRESET, OWN_GRAPH, CACHED = (
    "jax_loader, preset",
    "jax_loader, own DALI graph",
    "jax_loader, preset, cached with `max_side=256`",
)
FLOATS = "jax_loader, preset, normalised float32"
BARE_SMALL = "DALI on the cache's small JPEGs"
_CACHE_SIDES = ("min_side", 256), ("min_side", 160), ("max_side", 256)
BARE, FLOOR = "Bare DALI", "DALI's cropped decode alone"


def photos(at: Setting) -> Result:
    folder = partial(shards.from_folder, at.photos)
    rates = at.race(
        {
            CACHED: partial(dali.preset, partial(shards.from_cache, at.photos, at.scratch)),
            BARE_SMALL: partial(dali.bare, partial(shards.cached_as_files, at.photos, at.scratch), dali.augmented),
            FLOOR: partial(dali.bare, at.photos, dali.cropped),
            PRESET: partial(dali.preset, folder),
            FLOATS: partial(dali.preset, folder, dtype="float32"),
            BARE: partial(dali.bare, at.photos, dali.augmented),
            OWN_GRAPH: partial(dali.ours, folder, dali.augmented),
            "DALI's JAX iterator": partial(dali.jax_iterator, at.photos),
            "Grain, threads": partial(image_peers.grain_loader, at.photos, processes=False),
            "Grain, processes": partial(image_peers.grain_loader, at.photos, processes=True),
            "PyTorch DataLoader": partial(image_peers.torch_loader, at.photos),
            "tf.data": partial(image_peers.tf_data, at.photos),
        },
        close=True,
    )
    targets = [
        (OWN_GRAPH, BARE, 0.95),
        (OWN_GRAPH, "Grain", 1),
        (PRESET, BARE, 1.6),
        *((PRESET, peer, 2) for peer in ("Grain", "PyTorch", "tf.data")),
        (CACHED, BARE, 5),
        (CACHED, BARE_SMALL, None),
        (FLOATS, PRESET, None),
    ]
    figures = [*(ratio(rates, *target) for target in targets), ratio(rates, PRESET, FLOOR, 0.85, ceiling=True)]
    return Result(figures, rates, "images")


def _recipe(at: Setting, recipe: str, share_of_plain: float) -> Result:
    ours, plain = "jax_loader", "jax_loader, crop and flip only"
    on_threads = partial(recipe_peers.on_threads, at.photos)
    rates = at.race(
        {
            ours: partial(recipes.ours, at.photos, recipe),
            plain: partial(recipes.ours, at.photos, "crop and flip"),
            BARE: partial(recipes.bare, at.photos, recipe),
            "OpenCV, by hand": partial(on_threads, partial(recipe_peers.OpenCv, recipe)),
            "OpenCV, Albumentations": partial(on_threads, partial(recipe_peers.Albumentations, recipe)),
            "Grain, Pillow": partial(recipe_peers.in_grain, at.photos, recipe),
            "PyTorch, Pillow": partial(recipe_peers.in_torch, at.photos, recipe, pillow=True),
            "PyTorch, tensors": partial(recipe_peers.in_torch, at.photos, recipe, pillow=False),
            "tf.data": partial(recipe_peers.tf_data, at.photos, recipe),
        }
    )
    targets = (BARE, 2), ("Grain", 2), ("PyTorch", 2), ("OpenCV", 1.2), ("tf.data", None), (plain, share_of_plain)
    return Result([ratio(rates, ours, *target) for target in targets], rates, "images")


def rand_augment(at: Setting) -> Result:
    return _recipe(at, "RandAugment", 0.75)


def trivial_augment(at: Setting) -> Result:
    return _recipe(at, "TrivialAugment", 0.75)


def jitter(at: Setting) -> Result:
    return _recipe(at, "jitter and erasing", 0.75)


def views(at: Setting) -> Result:
    return _recipe(at, "two views", 0.4)


def other_graphs(at: Setting) -> Result:
    scenes, folder = alone(partial(recipes.write_scenes, at.photos, at.scratch)), partial(shards.from_folder, at.photos)
    pairs = {
        "detection": (
            partial(recipes.our_detection, at.photos, scenes),
            partial(recipes.bare_detection, at.photos, scenes),
        ),
        "segmentation": (
            partial(recipes.our_segmentation, scenes),
            partial(recipes.bare_segmentation, at.photos, scenes),
        ),
        "own graph": (partial(dali.ours, folder, recipes.own_graph), partial(recipes.bare, at.photos, "crop and flip")),
    }
    names = {work: (f"jax_loader, {work}", f"{BARE}, {work}") for work in pairs}
    rates = at.race({name: run for work in pairs for name, run in zip(names[work], pairs[work], strict=True)})
    return Result([ratio(rates, *names[work], 1.5) for work in pairs], rates, "images")


def large_photos(at: Setting) -> Result:
    folder, draft = alone(partial(recipes.write_large, at.photos, at.scratch)), "Pillow with `draft`"
    contenders = {"jax_loader": recipes.our_large, BARE: recipes.bare_large, draft: recipe_peers.pillow_with_draft}
    rates = at.race({name: partial(run, folder) for name, run in contenders.items()}, close=True)
    error = alone(partial(recipes.large_error, folder))
    difference = Figure("Mean difference from a full decode, for the worst photo", error, at_most=2, unit=" in 255")
    ratios = [ratio(rates, "jax_loader", *target) for target in ((BARE, 3.5), (draft, 1))]
    return Result([*ratios, difference], rates, "images")


def caches(at: Setting) -> Result:
    settings = {"originals": {}} | {f"`{side}={length}`": {side: length} for side, length in _CACHE_SIDES}
    sources = {name: partial(shards.cached, at.photos, at.scratch, **sides) for name, sides in settings.items()}
    rates = at.race({name: partial(dali.preset, partial(shards.shuffled, it)) for name, it in sources.items()})
    figures = [ratio(rates, name, "originals", None) for name in list(settings)[1:]]
    with contextlib.suppress(NotRun):
        scores = alone(partial(accuracy.by_source, at.photos, sources))
        figures += [Figure(f"Top-1 from {name}", score, unit="%") for name, score in scores.items()]
    return Result(figures, rates, "images")


def eight_lanes(at: Setting) -> Result:
    measure = partial(lanes.microseconds_a_photo, at.photos, at.scratch, 10 * at.rounds)
    total, held = alone(measure)
    mapped, copied = (alone(partial(measure, 1024, *open_files))[0] for open_files in ([1024], []))
    figures = [
        Figure.of("Under the GIL, for a photo", held, at_most=7, unit=" µs"),
        Figure.of("Under the GIL, for a batch", [time * lanes.LANES * lanes.ROWS / 1000 for time in held], unit=" ms"),
        Figure.of("All of Python's threads, for a photo", total, unit=" µs"),
        Figure.of("The same from 1,024 shards, with `open_files` at 1,024", mapped, unit=" µs"),
        Figure.of("The same from 1,024 shards, which are copied by default", copied, unit=" µs"),
    ]
    return Result(figures)


def small_photos(at: Setting) -> Result:
    if not at.small_photos.is_dir():
        raise NotRun("it needs --small-photos")
    folder, graph = partial(shards.from_folder, at.small_photos), partial(dali.augmented, side=32)
    rates = at.race(
        {
            PRESET: partial(dali.preset, folder, 32),
            BARE: partial(dali.bare, at.small_photos, graph),
            OWN_GRAPH: partial(dali.ours, folder, graph),
        },
        close=True,
    )
    return Result([ratio(rates, ours, BARE, 0.9) for ours in (PRESET, OWN_GRAPH)], rates, "images")


def feeding(at: Setting) -> Result:
    files, tar = "jax_loader, files", "jax_loader, tar"
    reading, mapping = "DALI's reader, `dont_use_mmap`", "DALI's default reader"
    of_tar, shard = "DALI's WebDataset reader", partial(shards.first_tar, at.photos, at.scratch)
    rates = at.race(
        {
            files: partial(dali.ours, partial(shards.from_folder, at.photos), dali.undecoded, 256),
            reading: partial(dali.bare, at.photos, dali.undecoded, 256, dont_use_mmap=True),
            tar: partial(dali.ours, partial(shards.images_from_tar, at.photos, at.scratch), dali.undecoded, 256),
            mapping: partial(dali.bare, at.photos, dali.undecoded, 256),
            f"{of_tar}, in order": partial(dali.bare, shard, dali.undecoded, 256),
            f"{of_tar}, shuffling a buffer": partial(dali.bare, shard, dali.undecoded, 256, random_shuffle=True),
        }
    )
    targets = (files, reading, 0.9), (files, mapping, None), (tar, of_tar, 1.5)
    return Result([ratio(rates, *target) for target in targets], rates, "images")


def formats(at: Setting) -> Result:
    contenders: dict[str, Contender] = {"Folder": partial(dali.preset, partial(shards.from_folder, at.photos))}
    with contextlib.ExitStack() as stack:
        for kind in shards.FORMATS:  # The server lists its files once.
            alone(partial(shards.written, at.photos, at.scratch, kind))
        proxy = stack.enter_context(s3.Proxy(stack.enter_context(s3.serve(at.scratch, live=False)).port, 0.03))
        for kind in shards.FORMATS:
            source = partial(shards.from_shards, at.photos, at.scratch, kind)
            contenders[kind] = partial(dali.preset, source)
            contenders[f"{kind} on S3"] = partial(dali.preset, partial(source, proxy.options))
        rates = at.race(contenders, close=True)
    local = [ratio(rates, kind, "Folder", 0.9) for kind in shards.FORMATS]
    return Result(local + [ratio(rates, f"{kind} on S3", kind, 0.8) for kind in shards.FORMATS], rates, "images")


def arrays(at: Setting) -> Result:
    bare = "Bare `take` and `device_put`"
    rates = at.race(
        {"jax_loader": rows.ours, bare: rows.bare, "Grain": rows.grain_loader, "cyreal": rows.cyreal_loader}
    )
    figures = [ratio(rates, "jax_loader", peer, 7) for peer in ("Grain", "cyreal")]
    return Result([*figures, ratio(rates, "jax_loader", bare, 0.7, ceiling=True)], rates, "rows")


def packing(at: Setting) -> Result:
    ours = {8: "jax_loader, list, batch 8", 64: "jax_loader, mapped, batch 64"}
    contenders: dict[str, Contender] = {}
    for batch, scratch in (8, None), (64, at.scratch):
        contenders[ours[batch]] = partial(tokens.ours, batch, scratch)
        for name, first_fit in ("concatenating", False), ("first fit", True):
            contenders[f"{ours[batch].replace('jax_loader', 'Grain')}, {name}"] = partial(
                tokens.grain_loader, batch, scratch, first_fit=first_fit
            )
    rates = at.race(contenders)
    figures = [
        ratio(rates, ours[8], "Grain, list", 5),
        ratio(rates, ours[64], "Grain, mapped", 10),
        Figure('Rows filled by `"best_fit"`', _percent(tokens.our_fill), at_least=99, unit="%"),
        Figure("Rows filled by Grain's first fit, with 32 bins", _percent(tokens.grain_fill), unit="%"),
    ]
    return Result(figures, rates, "tokens")


def _percent(measure: Callable[[], float]) -> float | str:
    try:
        return 100 * alone(measure)
    except NotRun as reason:
        return f"not run: {reason}"


def overheads(at: Setting) -> Result:
    def measured(measure: Callable[..., float], *arguments: Any, **options: Any) -> float:
        return alone(partial(measure, *arguments, **options))

    def repeated(measure: Callable[..., float], *arguments: Any, **options: Any) -> Any:
        return np.array([measured(measure, *arguments, **options) for _ in range(5)])

    waiting, first = (repeated(measure, at.photos) for measure in (measures.waiting_share, measures.first_batch_ratio))
    figures = [
        Figure.of(
            "Time waiting for data, with a step as long as a batch's loading", 100 * waiting, at_most=5, unit="%"
        ),
        Figure.of("First batch after a restore at step 10⁶ / at step 0", first, at_most=1.5),
        Figure("Memory gained over 2,000 steps", measured(measures.memory_growth, at.photos), at_most=10, unit=" MB"),
        Figure("State of an indexed source", measured(measures.state_bytes, at.photos), at_most=255, unit=" bytes"),
        Figure.of("Seeking a mixture to step 10⁹ / one step", repeated(measures.mixture_seek_in_steps), at_most=10),
    ]
    for hosts in 4, 32, 1024:
        cost = repeated(measures.planning_ratio, hosts)
        figures.append(Figure.of(f"A host's planning, among {hosts:,} hosts / alone", cost, at_most=2))
    cost = measured(measures.planning_ratio, 1024, mixture=True)
    return Result([*figures, Figure("The same for a mixture, among 1,024", cost)])


def indexes(at: Setting) -> Result:
    folders = {millions: at.scratch / f"records-{millions}" for millions in (1, 10)}
    runs: dict[int, list[Any]] = {millions: [] for millions in folders}
    for millions, folder in folders.items():
        alone(partial(measures.write_small_records, folder, millions))
    for millions in (1, 1, 10, 1, 1) * 3:  # The short scans surround the long, so both see the machine's drift.
        with tempfile.TemporaryDirectory(dir=at.scratch) as cache:
            runs[millions].append([alone(partial(measures.opening, folders[millions], cache)) for _ in range(2)])
    scan, again = ({millions: np.mean(runs[millions], 0)[time] for millions in runs} for time in range(2))
    growth = "10 million records / 1 million"
    figures = [
        Figure("First scan of 10 million TFRecord records", scan[10][0], unit=" s"),
        Figure("Reopening them / the first scan", 100 * again[10][0] / scan[10][0], at_most=5, unit="%"),
        Figure("Heap after reopening them", again[10][1] / 1e6, at_most=100, unit=" MB"),
        Figure.of(f"Scan time, {growth}", [run[0][0] / scan[1][0] for run in runs[10]], at_most=10),
        Figure(f"The scan's peak memory, {growth}", scan[10][2] / scan[1][2], at_most=10),
        Figure.of(f"Reopening time, {growth}", [run[1][0] / again[1][0] for run in runs[10]], at_most=10),
    ]
    return Result(figures)


def quality(at: Setting) -> Result:
    ours, theirs = alone(partial(accuracy.accuracies, at.photos))
    figures = [
        Figure("Top-1 through `jl.vision.eval(224)`", ours, unit="%"),
        Figure("Top-1 through torchvision", theirs, unit="%"),
        Figure("Difference", abs(ours - theirs), at_most=1, unit=" points"),
    ]
    return Result(figures)


_RECIPES = rand_augment, trivial_augment, jitter, views, other_graphs, large_photos, caches
_ALL = (
    photos,
    spdl_photos,
    *_RECIPES,
    small_photos,
    feeding,
    eight_lanes,
    formats,
    arrays,
    packing,
    overheads,
    indexes,
    quality,
)
SUITES: dict[str, Callable[[Setting], Result]] = {suite.__name__: suite for suite in _ALL}
SUITES |= PRETRAINING
SUITES |= (
    PRESETS | GPU | RECORDS | CHAT | MEDIA_DATASETS | HUB_DATASETS | WORKERS | CORPORA | ADAPTERS | TRAINERS | PARTS
)
