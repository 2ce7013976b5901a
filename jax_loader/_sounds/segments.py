"""Decodes part of a sound file, and reads little more of it than that part."""

import contextlib
import functools
import io
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jax_loader._base.errors import BadRecord, damaged
from jax_loader._base.limits import beyond_limit, limits
from jax_loader._images.containers import VideoFile, naming_damage, open_container
from jax_loader._sounds.decoding import EXPECTED, dali_decodes, decoded, samples_in, stream_of
from jax_loader._sounds.wav import finished_wav, wav_of
from jax_loader._storage.arrays import encode
from jax_loader._storage.files import FileSet

_OVERSHOOT = 0.5  # Seconds by which a segment may pass the end of its file, as Kaldi allows.
_WARM_UP = 0.5  # Seconds. A compressed frame is decoded rightly only after those before it.
_REMOTE_PAGE = 128 << 10


class Segment(NamedTuple):
    offset: float
    duration: float | None  # `None` runs to the end.

    def frames(self, rate: int, total: int, first: int = 0) -> slice:
        """Among `total` samples, of which sample 0 is the file's `first`."""
        start, seconds = round(self.offset * rate) - first, (first + total) / rate
        stop = total if self.duration is None else start + max(round(self.duration * rate), 1)
        if start >= total or stop > total + _OVERSHOOT * rate:
            raise BadRecord(
                f"its offset is {self.offset:g} and its duration {self.duration}, but its sound lasts {seconds:.3f} "
                "seconds. Give both in seconds, or pass segments=False for whole files"
            )
        return slice(max(start, 0), min(stop, total))


def read_segment(files: FileSet, number: int, segment: Segment) -> bytes:
    """That part as a WAV file, with the rate and the channels that it has."""
    if files.size(number) < 0:
        raise BadRecord(f"{files.path(number)} does not exist")
    file = VideoFile(files, number)
    if dali_decodes(file):
        found = _by_libsndfile(files.path(number) if files.local else files.open(number, _REMOTE_PAGE), segment)
        if files.local:
            files.check(number)
        found = found or _by_libsndfile(io.BytesIO(finished_wav(bytes(file))), segment)
        if found is None:
            raise damaged("sound", "it has no samples")
        return wav_of(*found)
    with contextlib.suppress(BadRecord):  # Only the whole file tells an MP3's tags and joins from damage.
        return wav_of(*_by_pyav(file, segment))
    samples, rate = decoded(file)
    return wav_of(samples[segment.frames(rate, len(samples))], rate)


@functools.cache
def _sound_file() -> type:
    import soundfile

    class SoundFile(soundfile.SoundFile):
        def seekable(self) -> bool:
            """`read` would otherwise seek to where it stands, which in FLAC is another search."""
            return False

    return SoundFile


def _by_libsndfile(file: Any, segment: Segment) -> tuple[np.ndarray, int] | None:
    """`None` if the header declares no samples."""
    import soundfile

    try:
        with _sound_file()(encode(file) if isinstance(file, str) else file) as sound:
            if not sound.frames:
                return None
            frames = segment.frames(sound.samplerate, sound.frames)
            if (samples := (count := frames.stop - frames.start) * sound.channels) > limits.audio_samples:
                raise BadRecord(beyond_limit("audio_samples", "the number of samples in this segment", samples))
            sound.seek(frames.start)
            found = sound.read(count, "int16" if sound.subtype == "PCM_16" else "float32", always_2d=True)
            if len(found) < count:
                raise damaged("sound", "it is truncated")
            return found, sound.samplerate
    except soundfile.LibsndfileError as error:
        raise damaged("sound", error.error_string.rstrip(".")) from None


def _by_pyav(file: VideoFile, segment: Segment) -> tuple[np.ndarray, int]:
    with naming_damage("sound"), contextlib.closing(open_container(file, EXPECTED)) as container:
        stream = stream_of(container)
        # The first frame is time 0, which an encoder's delay may have moved.
        if (head := next(frames := container.decode(stream), None)) is None or head.time is None:
            raise damaged("sound", "it has no timestamps")
        if segment.offset > _WARM_UP:
            container.seek(int((head.time + segment.offset - _WARM_UP) / stream.time_base), stream=stream)
            frames = container.decode(stream)
        else:
            frames = itertools.chain([head], frames)
        if (landed := next(frames, None)) is None or landed.time is None or landed.time - head.time > segment.offset:
            raise damaged("sound", "a seek has failed")
        begin, end = landed.time - head.time, segment.offset + (segment.duration or math.inf)
        samples, rate = samples_in(_lasting(itertools.chain([landed], frames), end - begin))
    return samples[segment.frames(rate, len(samples), round(begin * rate))], rate


def _lasting(frames: Iterator[Any], seconds: float) -> Iterator[Any]:
    for frame in frames:
        yield frame
        if (seconds := seconds - frame.samples / frame.sample_rate) < -0.001:
            return
