"""Which part of an image a preset takes, and where that lands in the output.

The arithmetic is written once, for pairs of a vertical and a horizontal value. A pair is a DALI node, or on the host
an array with a row for each image.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jax_loader._transform.dali import dali, fn
from jax_loader._transform.recording import unconverted

FITS = ("crop", "stretch", "pad")


class Arithmetic(NamedTuple):
    """What DALI and NumPy spell differently."""

    pair: Callable[[tuple[int, int]], Any]
    swapped: Callable[[Any], Any]
    least: Callable[[Any, Any], Any]
    most: Callable[[Any, Any], Any]
    as_float: Callable[[Any], Any]
    floor: Callable[[Any], Any]


IN_DALI = Arithmetic(
    lambda values: dali.types.Constant(list(values), device="cpu"),
    lambda pair: pair[::-1],
    lambda first, second: dali.math.min(first, second),
    lambda first, second: dali.math.max(first, second),
    lambda pair: fn.cast(pair, dtype=dali.types.FLOAT),
    lambda pair: fn.cast(dali.math.floor(pair), dtype=dali.types.INT64),
)
IN_NUMPY = Arithmetic(
    np.array,
    lambda pairs: pairs[..., ::-1],
    np.minimum,
    np.maximum,
    lambda pairs: np.asarray(pairs, np.float32),
    lambda pairs: np.floor(pairs).astype(np.int64),
)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Window:
    """A part of an image, in `fractions` of its sides, in `pixels`, or in whole pixels that are `cut` out.

    The resize's filter reaches past a window's edge unless that is cut out.
    """

    start: Any
    extent: Any
    unit: Literal["fractions", "pixels", "cut"] = field(metadata={"static": True})


class Layout(NamedTuple):
    """The window is `resized`. Its `kept` pixels from `start` on then go to `offset` in the output."""

    resized: Any
    start: Any
    kept: Any
    offset: Any


@dataclass(frozen=True)
class Fit:
    """A window is resized to cover a frame, stretch over it or lie inside it. The output is the frame's centre."""

    mode: str = "stretch"
    frame: tuple[int, int] | None = None  # Unless it is the output itself.
    rounds_down: bool = False  # Half a pixel of margin. Hugging Face rounds it down, and torchvision to even.
    rounds_side: bool = False  # The side that overhangs the frame. Only timm rounds it, and only for an oblong frame.

    @property
    def only_stretches(self) -> bool:
        return self.mode == "stretch" and self.frame is None

    @unconverted
    def layout(self, xp: Arithmetic, size: tuple[int, int], sides: Any, window: Window | None) -> Layout | None:
        """For images with these `sides`, and a window in fractions. It is `None` if that just fills the output."""
        if self.only_stretches:
            return None
        if window:
            sides = xp.most(xp.floor(window.extent * xp.as_float(sides) + 0.5), 1)
        output, frame = xp.pair(size), xp.pair(self.frame or size)
        along, across = xp.swapped(frame) * sides, xp.swapped(sides)  # Their ratio is this side, if the other fits.
        side = (2 * along + across) // (2 * across) if self.rounds_side or self.mode == "pad" else along // across
        if self.mode == "crop":
            resized = xp.most(frame, side)
        elif self.mode == "pad":
            resized = xp.least(frame, xp.most(side, 1))
        else:
            resized = frame + 0 * sides
        kept = xp.least(resized, output)
        spare = resized - kept
        start = spare // 2 if self.rounds_down else (spare + (spare // 2 & 1)) // 2
        return Layout(resized, start, kept, (output - kept) // 2)


@unconverted
def corners_in_pixels(xp: Arithmetic, sides: Any, window: Window | None, layout: Layout | None) -> tuple[Any, Any]:
    """The top left and the bottom right of what reaches the output."""
    if window and window.unit != "fractions":
        return window.start, window.start + window.extent
    origin, extent = (window.start * sides, window.extent * sides) if window else (0 * sides, sides)
    if layout is None:
        return origin, origin + extent
    edges = layout.start, layout.start + layout.kept
    first, last = (origin + xp.as_float(edge * extent) / xp.as_float(layout.resized) for edge in edges)
    return first, last


@unconverted
def corners_in_fractions(sides: Any, window: Window | None, layout: Layout | None) -> tuple[Any, Any]:
    """As `corners_in_pixels`, in DALI."""
    if window and window.unit == "fractions" and layout is None:
        return window.start, window.start + window.extent
    first, last = corners_in_pixels(IN_DALI, sides, window, layout)
    return first / IN_DALI.as_float(sides), last / IN_DALI.as_float(sides)
