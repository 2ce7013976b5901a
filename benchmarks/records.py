"""Windows of a memory-mapped series, weighted sampling, and a mixture of a thousand sources."""

from __future__ import annotations

import io
import itertools
import subprocess
import sys
import tarfile
import tracemalloc
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import jax_loader as jl
from benchmarks.buckets import buckets
from benchmarks.harness import NotRun, Setting, alone
from benchmarks.results import Figure, Result, ratio
from benchmarks.work import delivered, stepped

_STEPS, _FLOATS = 64, 32
_ROOT, _FIRST_RELEASE = Path(__file__).parents[1], "4d7305f"
_MIXTURE = """
import jax, numpy as np, jax_loader as jl
children = {f"{at}": jl.from_arrays({"x": np.arange(1000 + at)}).shuffle() for at in range(1000)}
loader = jl.mix(children).compiled(1024)
for batch, _ in loader.iterate(loader.init()):
    jax.block_until_ready(batch)
    print(flush=True)
"""


def _mapped(path: Path) -> np.ndarray:
    return np.asarray(np.load(path, "r"))


def our_windows(path: Path, rows: int) -> Iterator[int]:
    return stepped(jl.from_arrays({"x": _mapped(path)}).window(_STEPS).shuffle().compiled(rows))


def our_file_windows(path: Path, rows: int) -> Iterator[int]:
    return stepped(jl.read_numpy(path).window(_STEPS).shuffle().compiled(rows))


def bare_windows(path: Path, rows: int, *, aligned: bool) -> Iterator[int]:
    """Either a strided view, or `take` into the aligned buffer that lets JAX on a CPU skip its copy."""
    series, rng = _mapped(path), np.random.default_rng(0)
    view = sliding_window_view(series, _STEPS, axis=0).swapaxes(1, 2)

    def taken(starts: np.ndarray) -> np.ndarray:
        raw = np.empty(rows * view[0].nbytes + 64, np.uint8)
        out = np.ndarray((rows, _STEPS, _FLOATS), np.float32, raw, -raw.ctypes.data % 64)
        return series.take(starts[:, None] + np.arange(_STEPS), 0, out, "clip")

    epochs = (rng.permutation(len(view))[: len(view) // rows * rows].reshape(-1, rows) for _ in itertools.count())
    return delivered(map(taken if aligned else view.__getitem__, itertools.chain.from_iterable(epochs)), rows)


def grain_windows(path: Path, rows: int) -> Iterator[int]:
    import grain

    view = sliding_window_view(_mapped(path), _STEPS, axis=0).swapaxes(1, 2)
    batches = grain.MapDataset.source(view).shuffle(0).repeat().batch(rows)
    return delivered(batches.to_iter_dataset(grain.ReadOptions(0, 0)), rows)


def heap(count: int) -> int:
    """The peak while 100 batches are made from this many windows."""
    arrays = {"x": np.broadcast_to(np.float32(0), (count, _FLOATS))}
    tracemalloc.start()
    batches = stepped(jl.from_arrays(arrays).window(_STEPS).shuffle().compiled(128, prefetch=0))
    sum(itertools.islice(batches, 100))
    return tracemalloc.get_traced_memory()[1]


def _race_windows(at: Setting, rows: int) -> Result:
    np.save(path := at.scratch / "series.npy", np.random.default_rng(0).random((10**6, _FLOATS), np.float32))
    rates = at.race(
        {
            "jax_loader": partial(our_windows, path, rows),
            "jax_loader, `read_numpy`": partial(our_file_windows, path, rows),
            "NumPy, strided view": partial(bare_windows, path, rows, aligned=False),
            "NumPy, aligned `take`": partial(bare_windows, path, rows, aligned=True),
            "Grain": partial(grain_windows, path, rows),
        }
    )
    figures = [ratio(rates, "jax_loader", "Grain", 5), ratio(rates, "jax_loader", "NumPy", 0.7, ceiling=True)]
    return Result(figures, rates, "windows")


def windows(at: Setting) -> Result:
    result, growth = _race_windows(at, 128), alone(partial(heap, 10**9)) / alone(partial(heap, 10**6))
    result.figures.append(Figure("Peak heap, 10⁹ windows / 10⁶", growth, at_most=1.1))
    return result


def many_windows(at: Setting) -> Result:
    return _race_windows(at, 1024)


def ordered(*, weighted: bool) -> Iterator[int]:
    source = jl.from_arrays({"x": np.ones((10**7, 8), np.float32)})
    source = source.sample(np.random.default_rng(0).lognormal(size=10**7)) if weighted else source.shuffle()
    return stepped(source.compiled(1024))


def sampling(at: Setting) -> Result:
    rates = at.race({"`sample`": partial(ordered, weighted=True), "`shuffle`": partial(ordered, weighted=False)})
    return Result([ratio(rates, "`sample`", "`shuffle`", 0.7)], rates, "rows")


def mixed(checkout: Path) -> Iterator[int]:
    """In a process of its own, which imports the package that lies in `checkout`."""
    with subprocess.Popen([sys.executable, "-c", _MIXTURE], cwd=checkout, stdout=subprocess.PIPE) as process:
        yield from (1024 for _ in process.stdout)


def grain_mixed() -> Iterator[int]:
    import grain

    children = [grain.MapDataset.source(np.arange(1000 + at)).shuffle(at).repeat() for at in range(1000)]
    return delivered(grain.MapDataset.mix(children).batch(1024).to_iter_dataset(grain.ReadOptions(0, 0)), 1024)


def mixture(at: Setting) -> Result:
    archive = subprocess.run(["git", "archive", _FIRST_RELEASE], cwd=_ROOT, capture_output=True, check=False)
    if archive.returncode:
        raise NotRun("it needs the project's git history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(old := at.scratch / "release", filter="data")
    first = "The first release"
    rates = at.race({"jax_loader": partial(mixed, _ROOT), "Grain": grain_mixed, first: partial(mixed, old)})
    figures = [ratio(rates, "jax_loader", "Grain", None), ratio(rates, "jax_loader", first, 20)]
    return Result(figures, rates, "rows", unlisted=[first])


SUITES = {suite.__name__: suite for suite in (windows, many_windows, sampling, mixture, buckets)}
