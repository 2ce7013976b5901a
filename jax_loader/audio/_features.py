"""Log-mel spectrograms, as librosa and as Whisper make them."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jax_loader._base.checks import whole_number
from jax_loader._base.errors import BadRecord, suspecting
from jax_loader._base.nesting import flatten, is_under
from jax_loader._transform.dali import dali, fn
from jax_loader._transform.graph import Transform
from jax_loader._transform.presets import Preset, number_in, on_device, with_others
from jax_loader._transform.recording import decoder_device, or_on_host, watch
from jax_loader.audio._augment import Noise, SpecAugment, with_noise
from jax_loader.audio._host import Clip, log_mel_field
from jax_loader.audio._mel import MelPower
from jax_loader.audio._waveforms import waveform

_WHISPER_RATE, _WHISPER_WINDOW, _WHISPER_HOP, _WHISPER_FRAMES = 16000, 400, 160, 3000


def log_mel(
    frames: int,
    *,
    sample_rate: int = 16000,
    mels: int = 80,
    window: int = 400,
    hop: int = 160,
    fft: int | None = None,
    low: float = 0.0,
    high: float | None = None,
    floor: float = 1e-10,
    train: bool = False,
    augment: Sequence[Noise | SpecAugment] = (),
    field: str = "audio",
) -> Transform:
    """Decodes, mixes down to mono, resamples, and gives the natural logarithm of a mel power spectrogram.

    The field becomes float32 of shape `(batch, frames, mels)`. A long clip is cut and counted in `stats`, a short one
    is padded with silence, and `audio_length` counts the real frames.
    Windows and filters are those of librosa's defaults.

    Args:
        frames: Frames in each row. Frame `i` is centred on sample `i * hop`.
        sample_rate: Clips are resampled to it. A waveform has it, unless a `sampling_rate` field says otherwise.
        mels: Mel bands.
        window: Samples in the Hann window.
        hop: Samples from one frame to the next.
        fft: Samples in the Fourier transform. By default, `window`. A power of two is fastest.
        low: The lowest frequency, in Hz.
        high: The highest. By default, half the sample rate.
        floor: The least power, which is what silence gives.
        train: Cuts a long clip at a random place, and not at its start.
        augment: `Noise` is added to the waveform, and `SpecAugment` masks the features.
        field: The field that holds WAV, FLAC, Ogg, MP3 or AAC files, or mono waveforms as floats, or Hugging Face's
            dicts of either. MP3 and AAC need the `video` extra.

    Example:
        >>> clips = jl.from_arrays({"audio": np.zeros((2, 8000), np.float32)})
        >>> loader = clips.compiled(2, transform=jl.audio.log_mel(100))
        >>> batch, state = loader.step(loader.init())
        >>> batch["audio"].shape, batch["audio_length"].tolist()
        ((2, 100, 80), [51, 51])
    """
    rate = whole_number("sample_rate", sample_rate, 1)
    top = rate / 2 if high is None else number_in("high", high, 1, rate / 2)
    sizes = {"frames": frames, "mels": mels, "window": window, "hop": hop}
    frames, mels, window, hop = (whole_number(name, value, 1) for name, value in sizes.items())
    band = number_in("low", low, 0, top - 1), top
    fft = window if fft is None else whole_number("fft", fft, window)
    steps = tuple(augment) if isinstance(augment, list | tuple) else (augment,)
    if odd := [it for it in steps if not isinstance(it, Noise | SpecAugment)]:
        raise TypeError(f"augment takes a list of jl.audio.Noise(...) and jl.audio.SpecAugment(...), not {odd[0]!r}")
    noises, masks = (tuple(it for it in steps if isinstance(it, kind)) for kind in (Noise, SpecAugment))
    floor = number_in("floor", floor, 1e-37, 1)
    return _LogMel(field, rate, frames, mels, window, hop, fft, band, floor, train, noises, masks)


def whisper(*, mels: int = 80, truncate: bool = False, field: str = "audio") -> Transform:
    """The input features of OpenAI's Whisper, as `WhisperFeatureExtractor` makes them.

    The field becomes float32 of shape `(batch, mels, 3000)`, which is 30 seconds at 16 kHz. `audio_length`
    counts the frames that are not padding.

    Args:
        mels: Mel bands: 128 for large-v3 and turbo, and 80 for the other models.
        truncate: Cuts a clip of over 30 seconds, and counts it in `stats`. By default it is a bad record, since its
            transcript would hold words that the model cannot hear.
        field: As in `log_mel`.
    """
    return _Whisper(field, whole_number("mels", mels, 1), truncate)


@dataclass(frozen=True)
class _LogMel(Preset):
    spectrogram = True
    field: str
    rate: int
    frames: int
    mels: int
    window: int
    hop: int
    fft: int
    band: tuple[float, float]
    floor: float
    train: bool
    noises: tuple[Any, ...]
    masks: tuple[Any, ...]

    def __call__(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        clip = self._clip(fields)
        features = self._in_dali(clip)
        if decoder_device() == "cpu" and self._mel().is_usable():
            features = or_on_host(features, log_mel_field(self._mel(), self.frames, self.floor, clip))
        return _with_features(fields, self.field, features, clip.real)

    def on_cpu(self) -> Transform | None:
        return self._on_host if self._mel().is_usable() else None

    def _on_host(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        clip = self._clip(fields)
        return _with_features(fields, self.field, log_mel_field(self._mel(), self.frames, self.floor, clip), clip.real)

    def _mel(self) -> MelPower:
        return MelPower(self.rate, self.window, self.hop, self.fft, self.mels, self.band)

    def _clip(self, fields: Mapping[str, Any]) -> Clip:
        wave = waveform(fields, self.field, self.rate)
        samples, start = wave.shape(dtype=dali.types.INT32)[0], None
        watch(samples, functools.partial(_longer_than, self.frames * self.hop))
        if self.train:
            spare = dali.math.max(samples - self.frames * self.hop, 0)
            start = fn.cast(fn.random.uniform(range=(0.0, 1.0)) * spare, dtype=dali.types.INT32)
        noises = tuple([noise.draw(samples, self.rate) for noise in self.noises])
        # Silence has no power, so only the frames that the clip reaches go through the Fourier transform.
        left = samples if start is None else samples - start
        reached = dali.math.min((left + self.window // 2) // self.hop + 1, self.frames)
        real = dali.math.min(samples // self.hop + 1, self.frames)
        return Clip(wave, start, reached, real, noises, tuple([mask.draw(real, self.mels) for mask in self.masks]))

    def _in_dali(self, clip: Clip) -> Any:
        wave, first = clip.wave, (0 if clip.start is None else clip.start) - self.window // 2
        for noise in clip.noises:
            wave = with_noise(wave, wave.shape(dtype=dali.types.INT32)[0], noise)
        needed = (clip.reached - 1) * self.hop + self.window
        wave = fn.slice(wave, start=first, shape=needed, axes=0, out_of_bounds_policy="pad")
        mel = _mel_power(
            on_device(wave), self.rate, self.window, self.hop, self.mels, self.band, nfft=self.fft, center_windows=False
        )
        mel = fn.slice(mel, start=0, shape=self.frames, axes=0, out_of_bounds_policy="pad")
        features = dali.math.log(dali.math.max(mel, self.floor))
        for masks in clip.masks:
            features = masks.applied_to(features, clip.real, self.mels)
        return features


@dataclass(frozen=True)
class _Whisper(Preset):
    field: str
    mels: int
    truncate: bool

    def __call__(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        rate, window, hop, frames = _WHISPER_RATE, _WHISPER_WINDOW, _WHISPER_HOP, _WHISPER_FRAMES
        wave = waveform(fields, self.field, rate)
        samples = wave.shape(dtype=dali.types.INT32)[0]
        watch(samples, functools.partial(_longer_than, frames * hop) if self.truncate else _refuse_long_clips)
        # Silence has no power, so only enough of it to fill the last windows goes through the Fourier transform.
        padded = dali.math.min(samples + 2 * window, frames * hop)
        wave = fn.slice(wave, start=0, shape=padded, axes=0, out_of_bounds_policy="pad")
        mel = _mel_power(on_device(wave), rate, window, hop, self.mels, (0, rate / 2), reflect_padding=True)
        mel = fn.slice(mel, start=0, shape=frames, axes=0, out_of_bounds_policy="pad")
        decibels = fn.to_decibels(fn.transpose(mel, perm=(1, 0)), reference=1.0, cutoff_db=-100.0)
        features = dali.math.max(decibels, fn.reductions.max(decibels) - 80) / 40 + 1
        real = dali.math.min((samples + hop - 1) // hop, frames)
        return _with_features(fields, self.field, features, real)


def _longer_than(most: int, samples: np.ndarray) -> int:
    return int((samples > most).sum())


def _refuse_long_clips(samples: np.ndarray) -> int:
    """Less than a frame is let through, since resampling and codecs add a few samples."""
    for row in np.flatnonzero(samples >= (_WHISPER_FRAMES + 1) * _WHISPER_HOP).tolist():
        with suspecting(row):
            raise BadRecord(
                f"its sound lasts {samples[row] / _WHISPER_RATE:.2f} seconds, and Whisper hears only 30, so its "
                "transcript would not match. Split or filter out such clips, or pass truncate=True to cut them"
            )
    return 0


def _with_features(fields: Mapping[str, Any], field: str, features: Any, length: Any) -> dict[str, Any]:
    others = {name: node for name, node in flatten(fields).items() if name == field or not is_under(name, field)}
    return with_others(others, {field: features, field + "_length": length})


def _mel_power(
    wave: Any, rate: int, window: int, hop: int, mels: int, band: tuple[float, float], **options: Any
) -> Any:
    hann = [math.sin(math.pi * at / window) ** 2 for at in range(window)]  # DALI's is half a step late.
    power = fn.spectrogram(wave, window_length=window, window_step=hop, window_fn=hann, layout="tf", **options)
    return fn.mel_filter_bank(power, nfilter=mels, sample_rate=rate, freq_low=band[0], freq_high=band[1])
