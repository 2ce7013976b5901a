"""Readies sound files for DALI's decoder. What it cannot read becomes WAV, so all formats are resampled alike."""

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jax_loader._base.errors import BadRecord, damaged, not_a
from jax_loader._base.limits import beyond_limit, limits
from jax_loader._images.containers import av, naming_damage, open_container
from jax_loader._sounds.mp3 import mp3_parts
from jax_loader._sounds.wav import wav_of

_FOR_DALI = re.compile(rb"RIF[FX](?!....AVI )|RF64|riff|fLaC|OggS|FORM|\.snd|NIST|caff", re.DOTALL)
_FOR_PYAV = re.compile(rb"ID3|\xff[\xe0-\xff]|....(ftyp|moov|mdat|wide)|\x1aE\xdf\xa3|RIFF|fLaC", re.DOTALL)
EXPECTED = "a WAV, FLAC, Ogg, MP3, AAC, AIFF or SPHERE file"


def dali_decodes(data: Any) -> bool:
    """A FLAC file that was written to a pipe declares no length, and DALI needs one."""
    head = bytes(data[:26])
    unfinished = head.startswith(b"fLaC") and len(head) == 26 and not int.from_bytes(head[21:], "big") % 2**36
    return bool(_FOR_DALI.match(head)) and not unfinished


def as_wav(data: Any) -> bytes:
    return wav_of(*decoded(data))


def decoded(data: Any) -> tuple[np.ndarray, int]:
    """The samples of a whole file by PyAV, with channels last, and their rate."""
    return samples_in(_frames(data))


def samples_in(decoded_frames: Iterable[Any]) -> tuple[np.ndarray, int]:
    """If the sample rate or the channels change midway, all is converted to those at the start."""
    blocks, samples, first = [], 0, None
    with naming_damage("sound"):
        for form, frames in itertools.groupby(decoded_frames, _form):
            rate, layout, _ = first = first or form
            to_floats = av.AudioResampler("flt", *(() if form == first else (layout, rate)))
            for frame in itertools.chain(frames, [None]):
                for part in to_floats.resample(frame):
                    channels = part.layout.nb_channels
                    if (samples := samples + part.samples * channels) > limits.audio_samples:
                        raise BadRecord(beyond_limit("audio_samples", "the number of samples in this sound", samples))
                    blocks.append(part.to_ndarray())
    if not samples:
        raise damaged("sound", "it has no samples")
    return np.hstack(blocks).reshape(-1, channels), rate


def _form(frame: Any) -> tuple[int, str, str]:
    return frame.sample_rate, frame.layout.name, frame.format.name


def _frames(data: Any) -> Iterator[Any]:
    for container in containers_in(data):
        yield from container.decode(stream_of(container))


def containers_in(data: Any) -> Iterator[Any]:
    """The file, opened, or each MP3 that was joined into it."""
    if not _FOR_PYAV.match(bytes(data[:12])):
        raise not_a(data, EXPECTED)
    with contextlib.closing(open_container(data, EXPECTED)) as whole:
        if whole.format.name != "mp3":
            yield whole
            return
    for part in mp3_parts(bytes(data)):
        with contextlib.closing(open_container(part, EXPECTED)) as container:
            yield container


def stream_of(container: Any) -> Any:
    if not container.streams.audio or container.streams.audio[0].codec_context is None:
        raise BadRecord("it has no sound that FFmpeg can decode. Replace or remove it")
    return container.streams.audio[0]
