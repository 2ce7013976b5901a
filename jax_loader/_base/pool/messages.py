"""What goes between the training process and a worker: pickles whose large arrays travel beside them."""

import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import cloudpickle
import numpy as np

from jax_loader._base.columns import empty_aligned

# A pickle and then its out-of-band buffers, each as an array of bytes.
Frames: TypeAlias = Sequence[np.ndarray]
_WORTH_A_FRAME = 2**15


class _Pickler(cloudpickle.Pickler):
    reduce: Callable[[Any], Any] | None = None

    def reducer_override(self, value: Any) -> Any:
        return (self.reduce and self.reduce(value)) or super().reducer_override(value)


def dumps(value: Any, reduce: Callable[[Any], Any] | None = None) -> Frames:
    """`reduce(instance)` may give what `instance.__reduce__()` would, or `None` to leave that to the instance."""
    frames: list[np.ndarray] = []

    def in_band(buffer: pickle.PickleBuffer) -> bool:
        if (data := buffer.raw()).nbytes >= _WORTH_A_FRAME:
            frames.append(np.frombuffer(data, np.uint8))
        return data.nbytes < _WORTH_A_FRAME

    pickler = _Pickler(file := io.BytesIO(), protocol=5, buffer_callback=in_band)
    pickler.reduce = reduce
    pickler.dump(value)
    return [np.frombuffer(file.getvalue(), np.uint8), *frames]


def loads(frames: Frames) -> Any:
    """Large arrays are views of the frames."""
    return pickle.loads(frames[0].data, buffers=[frame.data for frame in frames[1:]])


def copied(frames: Frames) -> Frames:
    """Frames in fresh memory, which nothing will overwrite and which JAX adopts without another copy."""
    copies = [empty_aligned(frame.shape, np.uint8) for frame in frames]
    for copy, frame in zip(copies, frames, strict=True):
        copy[...] = frame
    return copies
