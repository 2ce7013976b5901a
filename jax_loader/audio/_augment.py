"""Augmentations of waveforms and of spectrograms."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np

from jax_loader._base.checks import whole_number
from jax_loader._native.library import library
from jax_loader._source import Source
from jax_loader._transform.dali import dali, fn
from jax_loader._transform.presets import number_in
from jax_loader._transform.recording import unconverted
from jax_loader.audio._waveforms import waveform

_SILENCE = 1e-12  # A power below which a noise is left as quiet as it is.


@dataclass(frozen=True)
class Noise:
    """Adds a sound from another source, which gives one record for each row. Pass it in `log_mel(augment=[...])`.

    A long noise is cut at a random place, and a short one is repeated.

    Args:
        source: The noises, usually shuffled. Its place is part of the loader's state.
        snr: The lowest and the highest ratio of the clip's power to the noise's, in decibels.
        probability: The share of rows that get noise.
        field: The field of `source` that holds the sounds.
    """

    source: Source
    _: KW_ONLY
    snr: tuple[float, float] = (10.0, 20.0)
    probability: float = 1.0
    field: str = "audio"

    def __post_init__(self) -> None:
        if not isinstance(self.source, Source):
            raise TypeError(f'Noise takes a source, such as jl.read_audio("noises").shuffle(), not {self.source!r}')
        if not isinstance(self.snr, tuple | list) or len(self.snr) != 2:
            raise TypeError(f"snr must be a pair of decibels, (lowest, highest), not {self.snr!r}")
        number_in("The highest snr", self.snr[1], number_in("The lowest snr", self.snr[0], -100, 100), 100)
        number_in("probability", self.probability, 0, 1)

    def draw(self, samples: Any, rate: int) -> "NoiseDraw":
        noise = waveform(self.source(), self.field, rate)
        place, level, chance = (fn.random.uniform(range=(0.0, 1.0)) for _ in range(3))
        own = noise.shape(dtype=dali.types.INT32)[0]
        used = dali.math.max(dali.math.min(own, samples), 1)
        snr = self.snr[0] + level * (self.snr[1] - self.snr[0])
        return NoiseDraw(noise, _below(place, own - used + 1), used, snr, chance < float(self.probability))


class NoiseDraw(NamedTuple):
    """If a row is `chosen`, it gets `used` samples of `noise` from `start` on, `snr` decibels below its own level."""

    noise: Any
    start: Any
    used: Any
    snr: Any
    chosen: Any

    def added_on_host(self, wave: np.ndarray) -> np.ndarray:
        """Both sounds are contiguous float32."""
        noise, native = self.noise[self.start : self.start + self.used], library()
        if not len(noise) or not len(wave):
            return wave
        clip, added, mixed = (wave.ctypes.data, len(wave)), (noise.ctypes.data, len(noise)), np.empty_like(wave)
        ratio = native.mean_square(*clip) / max(native.mean_square(*added), _SILENCE)
        native.add_noise(*clip, *added, ratio**0.5 * 10 ** (float(self.snr) / -20), mixed.ctypes.data)
        return mixed


def with_noise(wave: Any, samples: Any, draw: NoiseDraw) -> Any:
    """Not a method, since DALI converts no `if` in those of a named tuple."""
    if draw.chosen:
        wave = wave + _fitted(draw, wave, samples)
    return wave


def _fitted(draw: NoiseDraw, wave: Any, samples: Any) -> Any:
    """The noise at the length of `wave`, and `snr` decibels below it."""
    noise, start, used, snr, _ = draw
    noise = fn.slice(noise, start=start, shape=used, axes=0, out_of_bounds_policy="pad")
    ratio = fn.reductions.mean_square(wave) / dali.math.max(fn.reductions.mean_square(noise), _SILENCE)
    gain = dali.math.sqrt(ratio) * dali.math.pow(10.0, snr / -20)
    # DALI cannot tile, but it broadcasts: a column of gains times the noise gives its repeats, one in each row.
    gains = gain + fn.zeros(shape=fn.stack((samples + used - 1) // used), dtype=dali.types.FLOAT)
    return fn.slice(fn.reshape(fn.expand_dims(gains, axes=1) * noise, shape=[-1]), start=0, shape=samples, axes=0)


@dataclass(frozen=True, kw_only=True)
class SpecAugment:
    """Sets some bands and some spans of time to the clip's mean (Park et al., 2019). Padding is never masked.

    Pass it in `log_mel(augment=[...])`. Each mask's width is drawn evenly from 0 to its limit.

    Args:
        frequency_masks: The number of masks across bands.
        frequency_width: The most bands in one.
        time_masks: The number of masks across time.
        time_width: The most frames in one.
        time_share: The largest share of the clip's real frames in one.
    """

    frequency_masks: int = 2
    frequency_width: int = 27
    time_masks: int = 2
    time_width: int = 100
    time_share: float = 0.2

    def __post_init__(self) -> None:
        for name in "frequency_masks", "frequency_width", "time_masks", "time_width":
            whole_number(name, getattr(self, name))
        number_in("time_share", self.time_share, 0, 1)

    @unconverted
    def draw(self, frames: Any, mels: int) -> "Masks":
        """For a clip with so many real `frames`."""
        longest = dali.math.min(_below(float(self.time_share), frames), self.time_width)
        return Masks(
            _spans(self.time_masks, longest, frames) if self.time_masks else None,
            _spans(self.frequency_masks, min(self.frequency_width, mels), mels) if self.frequency_masks else None,
        )


class Masks(NamedTuple):
    """The starts and the widths of the masks along each axis that has any."""

    times: tuple[Any, Any] | None
    bands: tuple[Any, Any] | None

    @unconverted
    def applied_to(self, features: Any, frames: Any, mels: int) -> Any:
        """`features` has time first, and its first `frames` are real."""
        anchors, shapes = [], []
        if self.times:
            starts, widths = self.times
            anchors.append(fn.stack(starts, starts * 0, axis=1))
            shapes.append(fn.stack(widths, widths * 0 + mels, axis=1))
        if self.bands:
            starts, widths = self.bands
            anchors.append(fn.stack(starts * 0, starts, axis=1))
            shapes.append(fn.stack(widths * 0 + frames, widths, axis=1))
        if not anchors:
            return features
        anchor, shape = (fn.reshape(fn.cat(*it) * 1.0, shape=[-1]) for it in (anchors, shapes))
        mean = fn.reductions.mean(fn.slice(features, start=0, shape=frames, axes=0))
        if features.device == "cpu":
            return fn.erase(features, anchor=anchor, shape=shape, axes=(0, 1), fill_value=fn.stack(mean))
        return fn.erase(features - mean, anchor=anchor, shape=shape, axes=(0, 1)) + mean  # Arguments lie on the CPU.

    def apply_on_host(self, real: np.ndarray) -> None:
        mean = real.mean()
        for spans, along in (self.times, real), (self.bands, real.T):
            for start, width in zip(*spans or (), strict=True):
                along[start : start + width] = mean


def _spans(count: int, widest: Any, total: Any) -> tuple[Any, Any]:
    widths = _below(fn.random.uniform(range=(0.0, 1.0), shape=[count]), widest + 1)
    return _below(fn.random.uniform(range=(0.0, 1.0), shape=[count]), total - widths + 1), widths


def _below(share: Any, count: Any) -> Any:
    """A whole number under `count`, from a share of 0 to 1."""
    return dali.math.min(fn.cast(dali.math.floor(share * count), dtype=dali.types.INT32), count - 1)
