"""Random clips from a folder of H.264 videos, shuffled rows of a Zarr array, and Whisper's features."""

from __future__ import annotations

import functools
import itertools
import random
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import jax_loader as jl
from benchmarks.harness import NotRun, Setting, alone
from benchmarks.results import Figure, Result, ratio
from benchmarks.work import SIDE, THREADS, delivered, stepped

_ROOT = Path(__file__).resolve().parents[1]
_SHARED = _ROOT.parent / "shared" / "data"
_CLIPS, _FRAMES, _COPIES = 8, 16, 1000
_ROWS, _CHUNK, _ROW_BATCH = 16_384, 256, 256
SAMPLED_FRAMES = [0, 1, 2, 50, 99, 100, 101, 102, 103, 2997, 2998, 2999]  # Those that the tests compare.


def _video_folder(scratch: Path) -> Path:
    """Links enough that no loader meets a file twice."""
    if not (videos := [file for file in (_SHARED / "media").glob("*") if file.suffix in (".mp4", ".avi")]):
        raise NotRun("the sample videos are missing")
    (folder := scratch / "videos").mkdir()
    for copy, file in itertools.product(range(_COPIES), videos):
        (folder / f"{copy}-{file.name}").symlink_to(file)
    return folder


def our_clips(folder: Path) -> Iterator[int]:
    return stepped(
        jl.read_videos(folder).shuffle().compiled(_CLIPS, transform=jl.vision.video(_FRAMES, SIDE, dtype="uint8"))
    )


def peer_clips(folder: Path, clip: Callable[[str], np.ndarray]) -> Iterator[int]:
    """A thread for each core, with the next batch under way. The peers scale the whole frame, and do not flip it."""
    files = list(map(str, folder.iterdir()))

    def batches() -> Iterator[np.ndarray]:
        with ThreadPoolExecutor(THREADS) as pool:
            ahead = pool.map(clip, random.sample(files, _CLIPS))
            while True:
                ready, ahead = ahead, pool.map(clip, random.sample(files, _CLIPS))
                yield np.stack(list(ready))

    return delivered(batches(), _CLIPS)


def with_pyav(path: str) -> np.ndarray:
    import av

    with av.open(path) as container:
        stream, scaler = container.streams.video[0], av.video.reformatter.VideoReformatter()
        stream.thread_count = 1
        start = int(random.randint(0, stream.frames - _FRAMES - 1) / stream.average_rate / stream.time_base)
        container.seek(start, stream=stream)
        frames = itertools.islice((frame for frame in container.decode(stream) if frame.pts >= start), _FRAMES)
        return np.stack([scaler.reformat(frame, SIDE, SIDE, "rgb24", threads=1).to_ndarray() for frame in frames])


def with_decord(path: str) -> np.ndarray:
    import decord

    reader = decord.VideoReader(path, width=SIDE, height=SIDE, num_threads=1)
    start = random.randint(0, len(reader) - _FRAMES)
    return reader.get_batch(range(start, start + _FRAMES)).asnumpy()


def with_torchcodec(path: str) -> np.ndarray:
    decoder = _torchcodec()(path)
    start = random.randint(0, len(decoder) - _FRAMES)
    return decoder.get_frames_in_range(start, start + _FRAMES).data.numpy()


@functools.cache
def _torchcodec() -> Callable[[str], Any]:
    try:
        from torchcodec.decoders import VideoDecoder
        from torchcodec.transforms import Resize
    except (OSError, RuntimeError):
        raise NotRun("torchcodec cannot load FFmpeg's libraries") from None
    options = {"seek_mode": "approximate", "num_ffmpeg_threads": 1, "dimension_order": "NHWC"}
    return partial(VideoDecoder, transforms=[Resize((SIDE, SIDE))], **options)


def video_clips(at: Setting) -> Result:
    folder = _video_folder(at.scratch)
    peers = {"torchcodec": with_torchcodec, "decord": with_decord, "PyAV": with_pyav}
    contenders = {f"By hand, {name}": partial(peer_clips, folder, clip) for name, clip in peers.items()}
    rates = at.interleaved({"jax_loader": partial(our_clips, folder), **contenders}, 8)  # Clips differ much in cost.
    return Result([ratio(rates, "jax_loader", "By hand", 1.2)], rates, "clips")


def _write_zarr(path: Path) -> None:
    import zarr

    values = np.random.default_rng(0).normal(size=(_ROWS, 64, 64)).round(2).astype(np.float32)
    zarr.create_array(path, data=values, chunks=(_CHUNK, 64, 64))


def our_rows(path: Path) -> Iterator[int]:
    jl.limits.block_cache_bytes = 72 << 20  # About a quarter of the array, so every epoch decodes it again.
    return stepped(jl.read_zarr(path).shuffle().compiled(_ROW_BATCH))


def zarr_chunks(path: Path, threads: int) -> Iterator[int]:
    import zarr

    array, starts = zarr.open_array(path, mode="r"), range(0, _ROWS, _CHUNK)
    with ThreadPoolExecutor(threads) as pool:
        while True:
            for first in range(0, len(order := random.sample(starts, len(starts))), 16):
                yield sum(pool.map(lambda start: len(array[start : start + _CHUNK]), order[first : first + 16]))


def zarr_rows(at: Setting) -> Result:
    alone(partial(_write_zarr, path := at.scratch / "rows.zarr"))
    peers = {f"zarr, whole chunks, threads={count}": partial(zarr_chunks, path, count) for count in (1, THREADS, 8)}
    rates = at.interleaved({"jax_loader": partial(our_rows, path), **peers})
    return Result([ratio(rates, "jax_loader", "zarr", 0.8)], rates, "rows")


def noise_and_chirps() -> list[np.ndarray]:
    """Shorter than a frame, a second long, just short of 30 seconds, and longer."""
    rng = np.random.default_rng(0)
    lengths = 90, 16_050, 479_800, 500_000
    return [np.float32(0.3 * np.cos(np.arange(n) ** 2 / n) + 0.02 * rng.uniform(-1, 1, n)) for n in lengths]


def _whisper_errors() -> tuple[float, float, bool]:
    """The mean and the largest difference, and whether the features that the tests keep are still the reference's."""
    import soundfile
    from transformers import WhisperFeatureExtractor

    made, speech = noise_and_chirps(), sorted((_SHARED / "audio/librispeech").rglob("*.flac"))
    waves, errors, current = made + [soundfile.read(file, dtype="float32")[0] for file in speech], [], True
    files = jl.from_arrays({"audio": [file.read_bytes() for file in speech]})
    for mels in 80, 128:
        extract = WhisperFeatureExtractor.from_pretrained("openai/whisper-tiny", feature_size=mels)
        expected, found = np.stack(extract(waves, sampling_rate=16000)["input_features"]), []
        for source in jl.from_sequence([{"audio": wave} for wave in made]), files:
            loader = source.compiled(len(source), transform=jl.audio.whisper(mels=mels, truncate=True))
            found += list(loader.step(loader.init())[0]["audio"])
        errors += list(np.abs(found - expected))
        with np.load(_ROOT / "tests/whisper.npz") as stored:
            current &= np.allclose(stored[str(mels)], expected[: len(made), :, SAMPLED_FRAMES], atol=1e-4)
    return max(float(error.mean()) for error in errors), max(float(error.max()) for error in errors), current


def whisper(at: Setting) -> Result:
    mean, largest, current = alone(_whisper_errors)
    if not current:
        raise RuntimeError("tests/whisper.npz no longer holds WhisperFeatureExtractor's features")
    return Result(
        [
            Figure("Mean difference, in the worst clip", mean, at_most=0.001, unit=""),
            Figure("Largest difference", largest, at_most=0.02, unit=""),
        ]
    )


SUITES: dict[str, Callable[[Setting], Result]] = {suite.__name__: suite for suite in (video_clips, zarr_rows, whisper)}
