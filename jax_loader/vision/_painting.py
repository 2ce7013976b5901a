"""A preset is written once, as calls to a `Painter`. One painter builds DALI's graph, and the other only its draws.

The order in which random operators are made decides their keys, so each preset's order of calls is frozen.
"""

import abc
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from jax_loader._transform.dali import dali, fn
from jax_loader._transform.recording import field_kind, unconverted
from jax_loader.vision._augment.steps import Augmentation, Step
from jax_loader.vision._geometry import IN_DALI, Layout, Window, corners_in_fractions, corners_in_pixels
from jax_loader.vision._input import RandomCrop, decoded
from jax_loader.vision._output import Output


class Image(NamedTuple):
    """A field of images, once it is open."""

    node: Any
    shape: Any  # A node of heights, widths and channels.


class Painter(abc.ABC):
    """A *view* is whatever the painter keeps for one result on its way from `resized` to `finished`."""

    @abc.abstractmethod
    def open(self, field: Any, *, upright: bool = True) -> Image:
        """Files are decoded once, however often this is called."""

    @abc.abstractmethod
    def resized(self, image: Image, output: Output, window: Window | None = None) -> Any: ...

    def cropped(self, field: Any, crop: RandomCrop, output: Output) -> Any:
        """The only view that this preset takes of the field."""
        image = self.open(field)
        return self.resized(image, output, crop.drawn(image.shape, output.fit, cut=True))

    @abc.abstractmethod
    def augmented(self, view: Any, output: Output, steps: Sequence[Step]) -> Any: ...

    @abc.abstractmethod
    def finished(self, view: Any, output: Output, flip: Any = None) -> Any:
        """The batch's field."""

    @abc.abstractmethod
    def stacked(self, views: Sequence[Any], output: Output, flips: Sequence[Any]) -> Any:
        """The batch's field, with an axis for the views."""


class _View(NamedTuple):
    pixels: Any
    layout: Layout | None


class GraphPainter(Painter):
    """`shared` has the nodes of fields that several presets read."""

    def __init__(self, shared: Collection[Any] = ()) -> None:
        self._shared = {id(node) for node in shared}
        self._open: dict[tuple[int, bool], Image] = {}

    @unconverted
    def open(self, field: Any, *, upright: bool = True) -> Image:
        if (key := (id(field), upright)) not in self._open:
            pixels = decoded(field, upright=upright)
            self._open[key] = Image(pixels, pixels.shape())
        return self._open[key]

    @unconverted
    def resized(self, image: Image, output: Output, window: Window | None = None) -> _View:
        if window and window.unit == "cut":
            part = fn.slice(image.node, start=window.start, shape=window.extent, axes=(0, 1))
            return _View(output.resized(part), None)
        sides = image.shape[:2]
        layout = output.fit.layout(IN_DALI, output.size, sides, window)
        if layout and not window:
            first, last = corners_in_pixels(IN_DALI, sides, None, layout)
            where = {"roi_start": first, "roi_end": last, "size": _resized_size(output, layout)}
        else:
            where = resize_arguments(output, sides, window, layout)
        return _View(output.resized(image.node, **where), layout)

    @unconverted
    def cropped(self, field: Any, crop: RandomCrop, output: Output) -> _View:
        if field_kind(field) == "bytes" and output.fit.only_stretches and id(field) not in self._shared:
            return _View(output.resized(crop.decoded(field)), None)
        return super().cropped(field, crop, output)

    def augmented(self, view: _View, output: Output, steps: Sequence[Step]) -> _View:
        pixels = view.pixels
        for step in steps:
            pixels = (
                step.in_dali(pixels, output, *step.draw(output)) if isinstance(step, Augmentation) else step(pixels)
            )
        return _View(pixels, view.layout)

    @unconverted
    def finished(self, view: _View, output: Output, flip: Any = None) -> Any:
        return output.finished(letterboxed(view.pixels, output, view.layout, output.fill), flip)

    @unconverted
    def stacked(self, views: Sequence[_View], output: Output, flips: Sequence[Any]) -> Any:
        framed = [letterboxed(view.pixels, output, view.layout, output.fill) for view in views]
        flipped = [fn.flip(pixels, horizontal=flip) for pixels, flip in zip(framed, flips, strict=True)]
        return output.finished(fn.stack(*flipped, axis_name="F"), layout="FHWC")


@unconverted
def resize_arguments(output: Output, sides: Any, window: Window | None, layout: Layout | None) -> dict[str, Any]:
    """Those of `fn.resize`. They are fractions, so they also serve for a mask of another resolution."""
    if window is None and layout is None:
        return {"size": output.size}
    first, last = corners_in_fractions(sides, window, layout)
    return {"size": _resized_size(output, layout), "roi_start": first, "roi_end": last, "roi_relative": True}


def _resized_size(output: Output, layout: Layout | None) -> Any:
    return IN_DALI.as_float(layout.kept) if layout and output.fit.mode == "pad" else output.size


@unconverted
def letterboxed(pixels: Any, output: Output, layout: Layout | None, fill: Sequence[int]) -> Any:
    if layout is None or output.fit.mode != "pad":
        return pixels
    start, values = fn.cast(-layout.offset, dtype=dali.types.INT32), [float(level) for level in fill]
    return fn.slice(pixels, start=start, shape=output.size, axes=(0, 1), out_of_bounds_policy="pad", fill_values=values)
