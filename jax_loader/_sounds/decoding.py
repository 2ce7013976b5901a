"""Readies sound files for DALI's decoder. What it cannot read becomes WAV, so all formats are resampled alike."""

import contextlib
import io
import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from jax_loader._base.errors import BadRecord, damaged, not_a
from jax_loader._base.limits import beyond_limit, limits
from jax_loader._images.containers import av, naming_damage, open_container
from jax_loader._sounds.mp3 import mp3_parts

_FOR_DALI = re.compile(rb"RIF[FX](?!....AVI )|RF64|riff|fLaC|OggS|FORM|\.snd|NIST|caff", re.DOTALL)
_FOR_PYAV = re.compile(rb"ID3|\xff[\xe0-\xff]|....(ftyp|moov|mdat|wide)|\x1aE\xdf\xa3|RIFF|fLaC", re.DOTALL)
_EXPECTED = "a WAV, FLAC, Ogg, MP3, AAC, AIFF or SPHERE file"


def dali_decodes(data: Any) -> bool:
    """A FLAC file that was written to a pipe declares no length, and DALI needs one."""
    head = bytes(data[:26])
    unfinished = head.startswith(b"fLaC") and len(head) == 26 and not int.from_bytes(head[21:], "big") % 2**36
    return bool(_FOR_DALI.match(head)) and not unfinished


def as_wav(data: Any) -> bytes:
    """Decodes with PyAV. If the sample rate or the channels change midway, all is converted to those at the start."""
    import soundfile

    if not _FOR_PYAV.match(bytes(data[:12])):
        raise not_a(data, _EXPECTED)
    blocks, samples, first = [], 0, None
    with naming_damage("sound"):
        for form, frames in itertools.groupby(_frames(data), _form):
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
    soundfile.write(file := io.BytesIO(), np.hstack(blocks).reshape(-1, channels), rate, "FLOAT", format="RF64")
    return file.getvalue()


def _form(frame: Any) -> tuple[int, str, str]:
    return frame.sample_rate, frame.layout.name, frame.format.name


def _frames(data: Any) -> Iterator[Any]:
    with contextlib.closing(open_container(data, _EXPECTED)) as whole:
        if whole.format.name != "mp3":
            yield from whole.decode(_stream(whole))
            return
    for part in mp3_parts(bytes(data)):
        with contextlib.closing(open_container(part, _EXPECTED)) as container:
            yield from container.decode(_stream(container))


def _stream(container: Any) -> Any:
    if not container.streams.audio or container.streams.audio[0].codec_context is None:
        raise BadRecord("it has no sound that FFmpeg can decode. Replace or remove it")
    return container.streams.audio[0]
