"""Mel power spectrograms by the C library, with librosa's window and filters."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jax_loader._native.library import is_built, library

_RADICES = 4, 2, 3, 5, 7
# Slaney's scale is linear up to a knee, and logarithmic from there.
_KNEE_HZ, _KNEE_MEL, _LOG_STEP = 1000, 15, math.log(6.4) / 27


class _Tables(NamedTuple):
    """Described in _native/mel.c."""

    taper: np.ndarray
    turns: np.ndarray
    radices: np.ndarray
    places: np.ndarray
    spans: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True)
class MelPower:
    rate: int
    window: int
    hop: int
    fft: int
    mels: int
    band: tuple[float, float]
    plain: bool = False  # Never AVX2, for tests.

    def is_usable(self) -> bool:
        return 2 * math.prod(_factors(self.fft // 2)) == self.fft and is_built()

    def fill(self, out: np.ndarray, wave: np.ndarray, first: int) -> None:
        """Both are contiguous float32. The first window starts at the sample `first`, which may be before the clip."""
        header, _tables_in_use = _header(self)
        if not library().mel_power(header.ctypes.data, wave.ctypes.data, len(wave), first, len(out), out.ctypes.data):
            raise MemoryError(f"No memory is left for a Fourier transform of {self.fft:,} samples")


def _factors(number: int) -> list[int]:
    """Those that the C code has a pass for."""
    found = []
    for radix in _RADICES:
        while number > 1 and number % radix == 0:
            found.append(radix)
            number //= radix
    return found


@functools.lru_cache(16)
def _header(mel: MelPower) -> tuple[np.ndarray, _Tables]:
    """The C code's `Tables`, and the arrays that it points to."""
    tables, sizes = _tables(mel), [mel.window, mel.hop, mel.fft, mel.mels, mel.plain]
    return np.array([*sizes, *(it.ctypes.data for it in tables)], np.int64), tables


def _tables(mel: MelPower) -> _Tables:
    part = mel.fft // 2
    radices, digits, places = _factors(part), np.arange(part + 1), np.zeros(part + 1, np.int64)
    for radix in radices:
        part //= radix
        places += digits % radix * part
        digits //= radix
    used = [(weights, np.flatnonzero(weights)) for weights in _filters(mel)]
    return _Tables(
        taper=(np.sin(np.pi * np.arange(mel.window) / mel.window) ** 2 / 2).astype(np.float32),
        turns=np.exp(-2j * np.pi * np.arange(mel.fft) / mel.fft).astype(np.complex64),
        radices=np.array(radices, np.int64),
        places=places,
        spans=np.array([(at[0], at[-1] + 1) if len(at) else (0, 0) for _, at in used], np.int64),
        weights=np.concatenate([weights[at] for weights, at in used], dtype=np.float32),
    )


def _filters(mel: MelPower) -> np.ndarray:
    """A triangle of area 1 for each band."""
    ends = [
        _KNEE_MEL * hz / _KNEE_HZ if hz < _KNEE_HZ else _KNEE_MEL + math.log(hz / _KNEE_HZ) / _LOG_STEP
        for hz in mel.band
    ]
    steps = np.linspace(ends[0], ends[1], mel.mels + 2)[:, None]
    corners = _KNEE_HZ * np.where(steps < _KNEE_MEL, steps / _KNEE_MEL, np.exp((steps - _KNEE_MEL) * _LOG_STEP))
    low, peak, high, hz = corners[:-2], corners[1:-1], corners[2:], np.fft.rfftfreq(mel.fft, 1 / mel.rate)
    return np.minimum((hz - low) / (peak - low), (high - hz) / (high - peak)).clip(0) * 2 / (high - low)
