"""Patches of volumes beside hand-written slices, and speech beside Lhotse."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import jax_loader as jl
from benchmarks.harness import NotRun, Setting, alone
from benchmarks.results import Figure, Result, ratio
from benchmarks.work import THREADS, delivered, stepped

_CASES, _SIDE, _PATCH, _BATCH, _PLANNED = 4, 192, 32, 8, 64
_NAMES = "image", "mask"
_SPEECH = Path(__file__).resolve().parents[2] / "shared/data/audio/librispeech/flac"
_RATE, _RECORDINGS, _SEGMENTS, _BUDGET, _BUCKETS = 16000, 8, 128, 260, 8


def _write_volumes(folder: Path) -> None:
    import h5py
    import zarr

    image = np.random.default_rng(0).normal(0, 20, (_SIDE,) * 3).round().astype(np.float32)
    root = zarr.open_group(folder / "cases.zarr", mode="w")
    with h5py.File(folder / "cases.h5", "w") as file:
        for case, (name, values) in itertools.product(
            range(_CASES), zip(_NAMES, (image, (image > 30).astype(np.uint8)), strict=True)
        ):
            root.create_array(f"{case}/{name}", data=values, chunks=(_PATCH,) * 3)
            file.create_dataset(
                f"{case}/{name}", data=values, chunks=(_PATCH,) * 3, compression="gzip", compression_opts=1
            )


def _patches(path: Path, **options: Any) -> jl.Loader:
    read = jl.read_zarr if path.suffix == ".zarr" else jl.read_hdf5
    return read(path, records="groups").shuffle().patches((_PATCH,) * 3).compiled(_BATCH, **options)


def our_patches(path: Path) -> Iterator[int]:
    return stepped(_patches(path))


def _sliced(path: Path, threads: int) -> Iterator[dict[str, np.ndarray]]:
    """The patches of our first batches, over and over, from arrays that stay open."""
    import h5py
    import zarr

    with _patches(path, host=["origin"]) as loader:
        batches = [batch for batch, _ in loader.iterate(loader.init(), _PLANNED)]
    plans = [
        list(zip((it.index for it in batch["origin"]), batch["patch_start"].tolist(), strict=True)) for batch in batches
    ]
    root: Any = zarr.open_group(path, mode="r") if path.suffix == ".zarr" else h5py.File(path, rdcc_nbytes=0)
    arrays = {(case, name): root[f"{case}/{name}"] for case in range(_CASES) for name in _NAMES}

    def patch(name: str, place: tuple[int, list[int]]) -> np.ndarray:
        return arrays[place[0], name][tuple(slice(at, at + _PATCH) for at in place[1])]

    each: Any = ThreadPoolExecutor(threads).map if threads > 1 else map
    return (
        {name: np.stack(list(each(partial(patch, name), plan))) for name in _NAMES} for plan in itertools.cycle(plans)
    )


def sliced_patches(path: Path, threads: int) -> Iterator[int]:
    return delivered(_sliced(path, threads), _BATCH)


def _share_of_bytes(path: Path) -> float:
    """What this process reads for the same batches, by the kernel's count."""

    def bytes_for(batches: Iterator[Any]) -> int:
        def so_far() -> int:
            return int(Path("/proc/self/io").read_text().split()[1])

        next(batches)
        before = so_far()
        for _ in itertools.islice(batches, _PLANNED - 1):
            pass
        return so_far() - before

    return bytes_for(stepped(_patches(path, prefetch=0))) / bytes_for(_sliced(path, 1))


def volume_patches(at: Setting) -> Result:
    alone(partial(_write_volumes, at.scratch))
    paths, contenders = {"Zarr": at.scratch / "cases.zarr", "HDF5": at.scratch / "cases.h5"}, {}
    for name, path in paths.items():
        contenders[f"jax_loader, {name}"] = partial(our_patches, path)
        for threads in (1, THREADS) if name == "Zarr" else (1,):  # h5py holds one lock.
            contenders[f"Slices of {name}, threads={threads}"] = partial(sliced_patches, path, threads)
    rates = at.interleaved(contenders)
    figures = [ratio(rates, f"jax_loader, {name}", f"Slices of {name}", 0.9) for name in paths]
    for name, path in paths.items():
        share = round(alone(partial(_share_of_bytes, path)), 2)
        figures.append(Figure(f"Bytes read of {name}, over those of the slices", share, at_most=1))
    return Result(figures, rates, "patches")


def _write_speech(folder: Path) -> None:
    """Long FLAC recordings of real speech, cut into segments of 2 to 16 seconds, and WAV noises of 10."""
    import soundfile

    if not (files := sorted(_SPEECH.glob("*.flac"))):
        raise NotRun("LibriSpeech's clips are missing")
    voice, rng, lines = (
        np.concatenate([soundfile.read(it, dtype="int16")[0] for it in files]),
        np.random.default_rng(0),
        [],
    )
    (folder / "noises").mkdir(parents=True)
    for number in range(_RECORDINGS):
        ends = rng.integers(200, 1601, _SEGMENTS).cumsum().tolist()  # In hundredths of a second.
        for start, stop in itertools.pairwise([0, *ends]):
            lines.append(
                {"audio": f"{number}.flac", "offset": start / 100, "duration": (stop - start) / 100, "label": 0}
            )
        soundfile.write(folder / f"{number}.flac", np.resize(voice, ends[-1] * _RATE // 100), _RATE)
        soundfile.write(folder / f"noises/{number}.wav", rng.uniform(-0.5, 0.5, 10 * _RATE), _RATE)
    (folder / "speech.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))


def _our_batches(folder: Path) -> Iterator[dict[str, Any]]:
    from examples.speech import make_loader

    loader = make_loader(folder, _BUDGET, _BUCKETS)
    state = loader.init()
    while True:
        batch, state = loader.step(state)
        yield batch


def our_speech(folder: Path) -> Iterator[int]:
    return (round(np.asarray(batch["audio_length"]).sum() / 100) for batch in _our_batches(folder))


def _percent_padding(folder: Path) -> float:
    sizes = [
        (np.sum(it["audio_length"]), np.prod(it["audio"].shape[:2]))
        for it in itertools.islice(_our_batches(folder), 48)
    ]
    return float(100 * (1 - np.divide(*np.sum(sizes, 0))))


def lhotse_speech(folder: Path, workers: int, batch_extract: bool) -> Iterator[int]:
    import lhotse
    import torch
    from lhotse import dataset

    def cut(number: int, line: dict[str, Any]) -> Any:
        recording = recordings[line["audio"]]
        text = lhotse.SupervisionSegment(str(number), recording.id, 0, line["duration"], text="")
        return lhotse.MonoCut(str(number), line["offset"], line["duration"], 0, [text], recording=recording)

    recordings = {file.name: lhotse.Recording.from_file(file) for file in folder.glob("*.flac")}
    lines = map(json.loads, (folder / "speech.jsonl").read_text().splitlines())
    cuts = lhotse.CutSet.from_cuts(itertools.starmap(cut, enumerate(lines)))
    noises = lhotse.CutSet.from_cuts(lhotse.Recording.from_file(file).to_cut() for file in folder.glob("noises/*"))
    examples = dataset.K2SpeechRecognitionDataset(
        cut_transforms=[dataset.CutMix(noises, snr=(10, 20), p=0.5, pad_to_longest=False)],
        input_transforms=[dataset.SpecAugment(time_warp_factor=None, num_frame_masks=2, p=1)],
        input_strategy=dataset.OnTheFlyFeatures(lhotse.Fbank(), use_batch_extract=batch_extract),
    )
    sampler = dataset.DynamicBucketingSampler(cuts.repeat(), max_duration=_BUDGET, num_buckets=_BUCKETS, shuffle=True)
    options = {"num_workers": workers, "multiprocessing_context": "spawn"} if workers else {}
    for batch in torch.utils.data.DataLoader(examples, None, sampler=sampler, **options):
        yield from delivered([batch["inputs"].numpy()], round(int(batch["supervisions"]["num_frames"].sum()) / 100))


def speech(at: Setting) -> Result:
    alone(partial(_write_speech, folder := at.scratch / "speech"))
    peers = {
        f"Lhotse, {THREADS} workers, features by {way}": partial(lhotse_speech, folder, THREADS, way == "batch")
        for way in ("batch", "clip")
    }
    rates = at.interleaved({"jax_loader": partial(our_speech, folder), **peers})
    padding = Figure(f"Padding with {_BUCKETS} buckets", alone(partial(_percent_padding, folder)), at_most=10, unit="%")
    return Result([ratio(rates, "jax_loader", "Lhotse", 2), padding], rates, "seconds of audio")


SUITES: dict[str, Callable[[Setting], Result]] = {suite.__name__: suite for suite in (volume_patches, speech)}
