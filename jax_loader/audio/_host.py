"""`log_mel` on a CPU. DALI decodes and draws, and each row then goes from its waveform to its place in the batch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_loader._base.errors import FieldError
from jax_loader._transform.graph import HostField
from jax_loader._transform.recording import unconverted
from jax_loader.audio._augment import Masks, NoiseDraw
from jax_loader.audio._mel import MelPower
from jax_loader.vision._host import HostExecutor
from jax_loader.vision._rendering import Renderer


class Clip(NamedTuple):
    """Nodes while the transform is traced, and then one row's values."""

    wave: Any
    start: Any  # The sample on which the first frame is centred. `None` is the first.
    reached: Any  # The frames whose windows reach the clip.
    real: Any  # Those that are not padding.
    noises: Sequence[NoiseDraw]
    masks: Sequence[Masks]


@unconverted
def log_mel_field(mel: MelPower, frames: int, floor: float, clip: Clip) -> HostField:
    return HostField(HostExecutor, functools.partial(_make, mel, frames, np.float32(floor)), (clip,), None)


def _make(
    mel: MelPower, frames: int, floor: np.float32, renderer: Renderer, empty: Callable[..., np.ndarray], clips: Clip
) -> np.ndarray:
    columns, structure = jax.tree.flatten(clips, lambda it: isinstance(it, list))  # A list is a field's column.
    batch = empty((len(clips.real), frames, mel.mels), np.float32)

    def fill(row: int) -> None:
        clip, features = jax.tree.unflatten(structure, [np.asarray(it[row]) for it in columns]), batch[row]
        wave, sounding = _mono(clip.wave), features[: clip.reached]
        for draw in clip.noises:
            if draw.chosen:
                wave = draw._replace(noise=_mono(draw.noise)).added_on_host(wave)
        mel.fill(sounding, wave, int(clip.start or 0) - mel.window // 2)
        np.log(np.maximum(sounding, floor, out=sounding), out=sounding)
        features[clip.reached :] = np.log(floor)
        for masks in clip.masks:
            masks.apply_on_host(features[: clip.real])

    renderer.workers.map(fill, range(len(batch)))
    return batch


def _mono(wave: np.ndarray) -> np.ndarray:
    """Fields were checked as they were fed, but not what the user's own operators made of them."""
    if wave.dtype.kind != "f" or wave.shape[:1] != (wave.size,):
        raise FieldError(f"log_mel was given {wave.dtype} of shape {wave.shape}. A waveform is one axis of floats")
    return np.ascontiguousarray(wave, np.float32).reshape(-1)
