"""Two corpora in JSON Lines, mixed, tokenised as they are read and packed, beside Zephon and Grain, and on 8 hosts."""

from __future__ import annotations

import argparse
import contextlib
import io
import itertools
import json
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jax_loader as jl
from benchmarks.harness import NotRun, Setting, alone
from benchmarks.results import Figure, Result, ratio
from benchmarks.work import THREADS, delivered, stepped
from jax_loader._cli.main import main
from tests.processes import job

LENGTH, BATCH, END = 2048, 8, 50256
WEIGHTS = {"books": 0.3, "web": 0.7}
HOSTS = 8
_TEXT = Path(__file__).resolve().parents[2] / "shared/data/text/tinyshakespeare/input.txt"
_SHARDS, _DOCUMENTS = 12, 1630  # For each corpus, and in each shard.
_COPIES = "plain", "published", "zephon"
_RESUMED_AT, _STARTS, _WAITS, _RUNS_OF_WAITS = 200, 9, 1500, 3
_ROWS_OF_A_HOST, _HOST_STEPS = 4, 250


def _corpus(at: Setting) -> Path:
    """60 MB of passages of log-normal length, in a copy for each kind of index."""
    if (folder := at.scratch / "pretraining").exists():
        return folder
    try:
        from huggingface_hub import hf_hub_download

        text, tokenizer = _TEXT.read_text(), Path(hf_hub_download("openai-community/gpt2", "tokenizer.json"))
    except (ImportError, OSError) as error:
        raise NotRun(f"it needs Tiny Shakespeare and GPT-2's tokenizer ({type(error).__name__})") from None
    rng = np.random.default_rng(0)
    for name, shard in itertools.product(WEIGHTS, range(_SHARDS)):
        sizes = rng.lognormal(6.85, 1, _DOCUMENTS).astype(int).clip(20, 100_000)
        starts = rng.integers(len(text) - sizes)
        lines = "".join(json.dumps({"text": text[a : a + n]}) + "\n" for a, n in zip(starts, sizes, strict=True))
        for copy in _COPIES:
            (folder / copy / name).mkdir(parents=True, exist_ok=True)
            (folder / copy / name / f"{shard:03}.jsonl").write_text(lines)
    for copy in _COPIES:
        (folder / copy / "tokenizer.json").write_bytes(tokenizer.read_bytes())
    for name in WEIGHTS:
        with contextlib.redirect_stdout(io.StringIO()):
            main(["index", str(folder / "plain" / name), "--workers", "0"])
            main(["index", str(folder / "published" / name), "--workers", "0", "--tokenizer", str(tokenizer)])
    return folder


def _tokenizer(folder: Path) -> Any:
    import tokenizers

    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


def _encoder(folder: Path) -> Any:
    return tokenizer.compile() if hasattr(tokenizer := _tokenizer(folder), "compile") else tokenizer


def _packed(folder: Path, version: int | None = None) -> jl.Source:
    mixed = jl.mix({name: jl.read_manifest(folder / name).shuffle() for name in WEIGHTS}, WEIGHTS)
    return mixed.tokenize(_tokenizer(folder), eos=END).pack(LENGTH, version=version)


def ours(folder: Path, version: int | None = None) -> Iterator[int]:
    return stepped(_packed(folder, version).compiled(BATCH), BATCH * LENGTH)


class _ForZephon:
    """The same tokenizer, called as one of `transformers` is. Zephon is fastest when it is given arrays."""

    eos_token_id = pad_token_id = END

    def __init__(self, folder: Path) -> None:
        self._encoder = _encoder(folder)

    def __call__(self, texts: list[str], **_: Any) -> dict[str, Any]:
        encodings = self._encoder.encode_batch(texts, add_special_tokens=False)
        ids = [np.from_dlpack(it.ids_dlpack) if hasattr(it, "ids_dlpack") else it.ids for it in encodings]
        return {"input_ids": [np.concatenate([own, [END]], dtype=np.int32, casting="unsafe") for own in ids]}


def _zephon(folder: Path, parallelism: int = 1, fetched_at_once: int = 64) -> Any:
    from zephon import Pipeline
    from zephon.build_index import build_index
    from zephon.io import Dataset
    from zephon.work import StaticMixtureWorkSource

    for name in WEIGHTS:
        if not (folder / name / "index.json").exists():
            build_index("jsonl", folder / name, progress=False)
    datasets = [Dataset.from_path(name, str(folder / name)) for name in WEIGHTS]
    # Each fetch scans its shard from the top, so large fetches of records in order are by far its fastest setting.
    work = StaticMixtureWorkSource(datasets, WEIGHTS, exhausted_policy="repeat", stop_after_passes=None)
    fetched = Pipeline(work).fetch(parallelism, max_batch=fetched_at_once)
    tokenised = fetched.tokenize(
        _ForZephon(folder),
        field="text",
        add_attention_mask=False,
        special_tokens="tokenizer_default",
        parallelism=parallelism,
    )
    return tokenised.pack_flat(LENGTH, algorithm="wrap").batch(BATCH)


def _arrays(batch: Any) -> dict[str, np.ndarray]:
    return {name: np.array([it.payload[name] for it in batch.records], np.int32) for name in ("input_ids", "positions")}


def zephon(folder: Path, parallelism: int) -> Iterator[int]:
    return delivered(map(_arrays, _zephon(folder, parallelism, 1024)), BATCH * LENGTH)


def grain_loader(folder: Path, threads: int) -> Iterator[int]:
    """Grain has no reader of JSON Lines, so it gets the lines in memory."""
    import grain

    encoder = _encoder(folder)

    def tokenised(line: bytes) -> dict[str, np.ndarray]:
        ids = encoder.encode(json.loads(line)["text"], add_special_tokens=False).ids
        return {"tokens": np.array([*ids, END], np.int32)}

    lines = [
        [it for file in (folder / name).glob("*.jsonl") for it in file.read_bytes().splitlines()] for name in WEIGHTS
    ]
    sources = [grain.MapDataset.source(own).shuffle(0).repeat() for own in lines]
    mixed = grain.MapDataset.mix(sources, list(WEIGHTS.values())).map(tokenised)
    documents = mixed.to_iter_dataset(grain.ReadOptions(threads, 256 * threads))
    rows = grain.experimental.ConcatThenSplitIterDataset(documents, length_struct={"tokens": LENGTH})
    return delivered(rows.batch(BATCH), BATCH * LENGTH)


def _our_starts(folder: Path) -> list[float]:
    """Seconds from the files to the first batch, and to the first after a checkpoint."""

    def started(state: Any) -> tuple[float, Any]:
        began = time.perf_counter()
        with _packed(folder).compiled(BATCH) as loader:
            _, state = loader.step(loader.init() if state is None else loader.restore(state))
            return time.perf_counter() - began, loader.seek(state, step=_RESUMED_AT)

    _, saved = started(None)
    return [started(None)[0], started(jax.tree.map(np.array, saved))[0]]


def _zephons_starts(folder: Path) -> list[float]:
    def started(state: Any, steps: int) -> tuple[float, Any]:
        began, pipeline = time.perf_counter(), _zephon(folder)
        if state is not None:
            pipeline.restore(state)
        with contextlib.closing(iter(pipeline)) as batches:
            jax.block_until_ready(jax.device_put(_arrays(next(batches))))
            seconds = time.perf_counter() - began
            for _ in range(steps - 1):
                next(batches)
            return seconds, pipeline.checkpoint()

    _, saved = started(None, _RESUMED_AT)
    return [started(None, 1)[0], started(saved, 1)[0]]


def _tail_of_waits(contender: Callable[[], Iterator[int]], rate: float) -> float:
    """The 99th percentile of a step's wait over the median, behind a consumer that takes tokens at half of `rate`."""
    batches, waits = contender(), []
    for _ in range(100 + _WAITS):
        began = time.perf_counter()
        next(batches)
        waits.append(time.perf_counter() - began)
        time.sleep(2 * BATCH * LENGTH / rate)
    return float(np.percentile(waits[100:], 99) / np.median(waits[100:]))


def pretraining(at: Setting) -> Result:
    plain, published, theirs = (_corpus(at) / copy for copy in _COPIES)
    mine = {"jax_loader": partial(ours, plain), "jax_loader, published lengths": partial(ours, published)}
    peers = {f"Zephon, parallelism={count}": partial(zephon, theirs, count) for count in (1, THREADS)}
    peers |= {f"Grain, {count} threads": partial(grain_loader, plain, count) for count in (0, THREADS)}
    rates = at.interleaved(mine | peers, 1)
    figures = [ratio(rates, name, *target) for name in mine for target in (("Zephon", 1.5), ("Grain", None))]
    figures.append(ratio(rates, "jax_loader, published lengths", "jax_loader", None))
    with contextlib.suppress(NotRun):
        starts = partial(_zephons_starts, theirs), partial(_our_starts, plain)
        peer, own = np.array([[alone(it) for it in starts] for _ in range(_STARTS)]).swapaxes(0, 1)
        for column, what in enumerate(("First batch", "Resume")):
            figures.append(Figure.of(what, own[:, column].tolist(), unit=" s"))
            figures.append(Figure.of("The same / Zephon's", (own / peer)[:, column].tolist(), at_most=1))
    for name, contender in mine.items():
        measure = partial(_tail_of_waits, contender, statistics.median(map(float, rates[name])))
        tails = [alone(measure) for _ in range(_RUNS_OF_WAITS)]
        figures.append(Figure.of(f"{name}: a step's wait, 99th percentile / median", tails, at_most=3))
    return Result(figures, rates, "tokens")


def _host(folder: Path) -> None:
    """One process of a job. No collective keeps them in step, so nothing but the loader evens out their work."""
    sharding = jax.sharding.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "data"), jax.P("data"))
    with _packed(folder).compiled(HOSTS * _ROWS_OF_A_HOST, sharding=sharding) as loader:
        for _, state in loader.iterate(loader.init(), _HOST_STEPS):  # noqa: B007
            pass
        tokenised = loader._compiled.totals.meter.totals()["tokenize"][0]
        print(f"\nshare {tokenised / sum(it.records or 0 for it in loader.progress(state).values())}")


def pretraining_hosts(at: Setting) -> Result:
    figures = []
    for copy, what, most in ("plain", "a shared cache folder", 2.5), ("published", "published lengths", 1.2):
        with job(HOSTS, "-m", __name__, _corpus(at) / copy) as hosts:
            shares = [float(host.finish().rpartition("\nshare ")[2].split()[0]) for host in hosts]
        what = f"Documents that the busiest of {HOSTS} hosts tokenises, with {what}"
        figures.append(Figure(what, HOSTS * max(shares), at_most=most, unit="/N"))
    return Result(figures)


SUITES = {"pretraining": pretraining, "pretraining_hosts": pretraining_hosts}

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--coordinator", required=True)
    parser.add_argument("--processes", type=int)
    parser.add_argument("--process-id", type=int)
    args = parser.parse_args()
    jax.distributed.initialize(
        args.coordinator, args.processes, args.process_id, coordinator_bind_address=args.coordinator
    )
    _host(args.folder)
