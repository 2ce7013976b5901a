"""The presets' path on a CPU. DALI decodes and draws; the loader's threads resize, augment and normalise."""

import contextlib
import functools
import io
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_loader._base.columns import Column
from jax_loader._base.errors import suspecting
from jax_loader._base.reporting import warn
from jax_loader._base.threads import Workers
from jax_loader._images import pillow
from jax_loader._images.reduction import FEWEST_BYTES, MARGIN, LargeJpeg, as_large_jpeg
from jax_loader._transform.dali import dali
from jax_loader._transform.tensors import BUFFERS
from jax_loader._transform.tracing import Empty, Finish, field_kind, prepared_together
from jax_loader.vision._augment import NAMED, Step
from jax_loader.vision._canvas import Canvas, cv2
from jax_loader.vision._output import Output
from jax_loader.vision._resample import cropped, is_built, jobs_of, resample, within

_PIXELS_PER_TASK = 1 << 19  # Of output. It is about a millisecond's work.


def runs_on_host(steps: Sequence[Step]) -> bool:
    """A user's function among the steps is DALI code, so the whole preset then stays in DALI."""
    if not all(isinstance(step, str) for step in steps) or not is_built():
        return False
    try:
        return not steps or bool(cv2.load())
    except ImportError as error:
        warn(f"OpenCV cannot be loaded ({error}), so DALI augments, slowly. Run: pip install opencv-python-headless")
        return False


class Photos:
    """An image field, less its large JPEGs: DALI gets one pixel in place of each, and the host decodes them reduced.

    `needed` is the height and width at which a typical result could just be made from the photo without enlarging it.
    """

    def __init__(self, node: Any, needed: Sequence[float], *, upright: bool = True) -> None:
        self.node, self.large, self.large_shape = node, None, None
        if field_kind(node) == "bytes":
            find = functools.partial(_large_jpegs, (2 * MARGIN * needed[0], 2 * MARGIN * needed[1]), upright)
            self.node, self.large, self.large_shape = prepared_together(node, find, "bytes", "object", "number")

    def shape(self, decoded: Any) -> Any:
        """The true shape, for which crops are drawn."""
        return decoded.shape() if self.large is None else dali.math.max(decoded.shape(), self.large_shape)


def _large_jpegs(least: tuple[float, float], upright: bool, name: str, column: Column) -> tuple[Column, ...]:
    """The files for DALI, each row's `LargeJpeg` or `None`, and their shapes."""
    found: list[LargeJpeg | None] = [None] * len(column)
    shapes = np.ones((len(column), 3), np.int64)
    for row, data in enumerate(column):
        if type(data) in BUFFERS and len(data) >= FEWEST_BYTES:
            with suspecting(row):
                if large := as_large_jpeg(data, least, upright):
                    found[row], shapes[row, :2] = large, large.sides
    rest = [_one_pixel() if it else data for it, data in zip(found, column, strict=True)] if any(found) else column
    return rest, found, shapes


@functools.cache
def _one_pixel() -> bytes:
    pillow.Image.new("RGB", (1, 1)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


class View(NamedTuple):
    """The draws for one result. They are DALI's nodes while the graph is built, and arrays for each run."""

    window: Sequence[Any] = ()  # The arguments of the renderer's `corners`.
    flip: Any = None
    augment: Sequence[Sequence[Any]] = ()  # For each step.


def whole(sides: np.ndarray) -> np.ndarray:
    return np.hstack([np.zeros_like(sides), sides])


def from_start(sides: np.ndarray, start: np.ndarray, extent: np.ndarray) -> np.ndarray:
    return np.hstack([start, start + extent])


class Renderer:
    """Makes one field of a batch from decoded images and their views.

    Args:
        output: The size and the dtype.
        corners: From the images' heights and widths, and a view's `window`, to its top, left, bottom and right.
        steps: The names in `augment=`.
        cut: `"here"` or `"in DALI"` if the window is cut out before the resize, which then sees nothing around it.
    """

    def __init__(
        self, output: Output, corners: Callable[..., np.ndarray], steps: Sequence[Any] = (), cut: str | None = None
    ) -> None:
        self._output, self._corners, self._cut = output, corners, cut
        self._steps = [NAMED[step](output) for step in steps]

    def draws(self) -> list[Sequence[Any]]:
        return [step.draw() for step in self._steps]

    def finish(self, image: Any, views: View | list[View], large: Any = None) -> Finish:
        """The field. A list of views, or an image with frames, gives it an axis after the rows."""
        return Finish(self._rendered, (image, views, large))

    def _rendered(
        self, workers: Workers, empty: Empty, images: Any, views: Any, large: list[LargeJpeg | None] | None
    ) -> np.ndarray:
        jobs, count = jobs_of(images), len(images)
        drawn = jax.tree.map(functools.partial(_by_row, count), views if isinstance(views, list) else [views])
        photos = {row: photo for row, photo in enumerate(large or ()) if photo}
        sides = jobs["sides"][:, 0].copy()
        for row, photo in photos.items():
            sides[row] = photo.sides
        shape = count, *([len(views)] if isinstance(views, list) else images[0].shape()[:-3])
        jobs = jobs.repeat(len(drawn), 1)
        corners = np.stack([self._corners(sides, *view.window) for view in drawn], 1)
        if drawn[0].flip is not None:
            jobs["mirror"] = np.stack([view.flip for view in drawn], 1) != 0
        if self._cut != "in DALI":
            small = np.array([row not in photos for row in range(count)]) if photos else slice(None)
            jobs[small] = (cropped if self._cut else within)(jobs[small], corners[small])
        result = empty((*shape, *self._output.size, 3), jnp.dtype(self._output.dtype))
        batch = result if shape[1:] else result[:, None]
        draws = [jax.tree.map(np.ndarray.tolist, view.augment) for view in drawn]
        size = 1 if photos else max(1, _PIXELS_PER_TASK * 3 // batch[0].size // (1 + len(self._steps)))

        def work(first: int) -> None:
            # Through this closure, a thread keeps every buffer alive even if its caller is interrupted.
            pixels, own, out = images, jobs[first : first + size], batch[first : first + size]
            with suspecting(first) if photos else contextlib.nullcontext():
                if first in photos:
                    pixels, own = self._reduced(photos[first], own, corners[first])
                self._augmented(own, draws, first, out) if self._steps else resample(own, self._output, out)
            del pixels

        workers.map(work, range(0, count, size))
        return result

    def _reduced(self, photo: LargeJpeg, jobs: np.ndarray, corners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """One decode, as fine as the smallest view needs, and the jobs for it."""
        pixels, _, corners = photo.decoded(corners, self._output.size)
        jobs = jobs.copy()
        jobs["pixels"], jobs["sides"], jobs["stride"] = pixels.ctypes.data, pixels.shape[:2], 3 * pixels.shape[1]
        return pixels, within(jobs, corners)

    def _augmented(self, jobs: np.ndarray, draws: list[Any], first: int, out: np.ndarray) -> None:
        resample(jobs, self._output, resized := np.empty(out.shape, np.uint8))
        for (row, view), mirrored in np.ndenumerate(jobs["mirror"]):
            canvas = Canvas(resized[row, view], bool(mirrored))
            for step, own in zip(self._steps, draws[view], strict=True):
                step.on_host(canvas, *[draw[first + row] for draw in own])
            canvas.store(self._output, out[row, view])


def _by_row(count: int, value: Any) -> np.ndarray:
    """From DALI's output, a field's column or a constant."""
    return value.as_array() if isinstance(value, dali.tensors.TensorListCPU) else np.broadcast_to(value, count)
