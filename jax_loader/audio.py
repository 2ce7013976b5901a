"""Ready-made transforms for sound."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jax_loader._base.checks import whole_number
from jax_loader._base.columns import Column
from jax_loader._base.conversion import check_present, numbers
from jax_loader._base.errors import BadRecord, FieldError, not_a
from jax_loader._transform.dali import dali, fn
from jax_loader._transform.presets import field_of, number_in, on_device, with_others
from jax_loader._transform.tracing import Preset, Transform, field_kind, prepared

__all__ = ["log_mel"]

_DECODABLE = re.compile(rb"RIF[FX]|RF64|riff|fLaC|OggS|FORM|\.snd|NIST|caff")
_MP3_OR_AAC = re.compile(rb"ID3|\xff[\xe0-\xff]|....ftyp", re.DOTALL)


def log_mel(
    frames: int,
    *,
    sample_rate: int = 16000,
    mels: int = 80,
    window: int = 400,
    hop: int = 160,
    low: float = 0.0,
    high: float | None = None,
    floor: float = 1e-10,
    train: bool = False,
    field: str = "audio",
) -> Transform:
    """Decodes, mixes down to mono, resamples, and gives the natural logarithm of a mel power spectrogram.

    The field becomes float32 of shape `(batch, frames, mels)`. A long clip is cut, a short one is padded with silence,
    and `audio_length` counts the real frames. Windows and filters are those of librosa's defaults.

    Args:
        frames: Frames in each row. Frame `i` is centred on sample `i * hop`.
        sample_rate: Files are resampled to it. Arrays must already have it.
        mels: Mel bands.
        window: Samples in the Hann window and the Fourier transform.
        hop: Samples from one frame to the next.
        low: The lowest frequency, in Hz.
        high: The highest. By default, half the sample rate.
        floor: The least power, which is what silence gives.
        train: Cuts a long clip at a random place, and not at its start.
        field: The field that holds WAV, FLAC or Ogg files, or mono waveforms as floats.
    """
    rate = whole_number("sample_rate", sample_rate, 1)
    top = rate / 2 if high is None else number_in("high", high, 1, rate / 2)
    sizes = {"frames": frames, "mels": mels, "window": window, "hop": hop}
    frames, mels, window, hop = (whole_number(name, value, 1) for name, value in sizes.items())
    band = number_in("low", low, 0, top - 1), top
    return _LogMel(field, rate, frames, mels, window, hop, band, number_in("floor", floor, 1e-37, 1), train)


@dataclass(frozen=True)
class _LogMel(Preset):
    spectrogram = True
    field: str
    rate: int
    frames: int
    mels: int
    window: int
    hop: int
    band: tuple[float, float]
    floor: float
    train: bool

    def __call__(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        wave = self._waveform(field_of(fields, self.field))
        samples, start = wave.shape(dtype=dali.types.INT32)[0], 0
        if self.train:
            spare = dali.math.max(samples - self.frames * self.hop, 0)
            start = fn.cast(fn.random.uniform(range=(0.0, 1.0)) * spare, dtype=dali.types.INT32)
        needed = (self.frames - 1) * self.hop + self.window
        wave = fn.slice(wave, start=start - self.window // 2, shape=needed, axes=0, out_of_bounds_policy="pad")
        real = dali.math.min(samples // self.hop + 1, self.frames)
        return with_others(fields, {self.field: self._features(on_device(wave)), self.field + "_length": real})

    def _waveform(self, node: Any) -> Any:
        if field_kind(node) != "bytes":
            return prepared(node, _as_waveforms, "number")
        node = prepared(node, _checked_files, "bytes")
        return fn.decoders.audio(node, sample_rate=self.rate, downmix=True)[0]

    def _features(self, wave: Any) -> Any:
        hann = [math.sin(math.pi * at / self.window) ** 2 for at in range(self.window)]  # DALI's is half a step late.
        power = fn.spectrogram(
            wave, window_length=self.window, window_step=self.hop, window_fn=hann, center_windows=False, layout="tf"
        )
        low, high = self.band
        mel = fn.mel_filter_bank(power, nfilter=self.mels, sample_rate=self.rate, freq_low=low, freq_high=high)
        return dali.math.log(dali.math.max(mel, self.floor))


def _checked_files(name: str, column: Column) -> Column:
    check_present(name, column)
    for data in column:
        if _MP3_OR_AAC.match(data):
            raise BadRecord("DALI cannot decode MP3 or AAC. Convert it: ffmpeg -i INPUT OUTPUT.flac")
        if not _DECODABLE.match(data):
            raise not_a(data, "a WAV, FLAC, Ogg, AIFF or SPHERE file")
    return column


def _as_waveforms(name: str, column: Column) -> Column:
    check_present(name, values := list(column))
    waves = [numbers(name, value) for value in values]
    if odd := [wave for wave in waves if wave.ndim != 1 or wave.dtype.kind != "f"]:
        raise FieldError(
            f"The field {name!r} holds {odd[0].dtype} of shape {odd[0].shape}. A waveform is one axis of floats, "
            "from -1 to 1. Convert it with .map"
        )
    return [wave.astype(np.float32, copy=False) for wave in waves]
