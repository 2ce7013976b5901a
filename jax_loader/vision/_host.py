"""The presets' path on a CPU. DALI draws; the loader's threads decode, resize, augment and normalise."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_loader._base.errors import among
from jax_loader._base.reporting import warn
from jax_loader._base.threads import Workers
from jax_loader._native.library import is_built
from jax_loader._transform.dali import dali
from jax_loader._transform.tracing import Empty, Finish
from jax_loader.vision._augment import NAMED, Step
from jax_loader.vision._canvas import Canvas, cv2
from jax_loader.vision._output import Output
from jax_loader.vision._pictures import Pictures
from jax_loader.vision._resample import jobs_of, normalise, resample, within

# Those of the images, and of each step's results. Fewer cost too much Python, and more would delay `close`.
_PIXELS_PER_TASK = 1 << 20, 1 << 23


def runs_on_host(steps: Sequence[Step]) -> bool:
    """A user's function among the steps is DALI code, so the whole preset then stays in DALI."""
    if not all(isinstance(step, str) for step in steps) or not is_built():
        return False
    try:
        if steps:
            cv2.load().setNumThreads(0)  # Its own threads would spin beside the loader's, and double a warp's cost.
    except ImportError as error:
        warn(f"OpenCV cannot be loaded ({error}), so DALI augments, slowly. Run: pip install opencv-python-headless")
        return False
    return True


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
    """Makes one field of a batch from images and their views.

    Args:
        output: The size and the dtype.
        corners: From the images' heights and widths, and a view's `window`, to its top, left, bottom and right.
        steps: The names in `augment=`.
        cut: Whether the window is cut out before the resize, which then sees nothing around it.
    """

    def __init__(
        self, output: Output, corners: Callable[..., np.ndarray], steps: Sequence[Any] = (), *, cut: bool = False
    ) -> None:
        self._output, self._corners, self._cut = output, corners, cut
        self._steps = [NAMED[step](output) for step in steps]

    def draws(self) -> list[Sequence[Any]]:
        return [step.draw() for step in self._steps]

    def finish(self, image: Any, views: View | list[View]) -> Finish:
        """The field. A list of views, or an image with frames, gives it an axis after the rows."""
        return Finish(self._rendered, (image, views))

    def _rendered(self, workers: Workers, empty: Empty, images: Any, views: Any) -> np.ndarray:
        jobs, frames = (images.jobs, ()) if isinstance(images, Pictures) else (jobs_of(images), images[0].shape()[:-3])
        shape = len(jobs), *([len(views)] if isinstance(views, list) else frames)
        drawn = jax.tree.map(functools.partial(_by_row, len(jobs)), views if isinstance(views, list) else [views])
        sides = jobs["sides"][:, 0]
        jobs = within(jobs.repeat(len(drawn), 1), np.stack([self._corners(sides, *view.window) for view in drawn], 1))
        if drawn[0].flip is not None:
            jobs["mirror"] = np.stack([view.flip for view in drawn], 1) != 0
        result = empty((*shape, *self._output.size, 3), jnp.dtype(self._output.dtype))
        batch = result if shape[1:] else result[:, None]
        draws = [jax.tree.map(np.ndarray.tolist, view.augment) for view in drawn]

        def work(rows: slice, memory: Any = images) -> None:
            """A thread keeps the `memory` alive, even if its caller is interrupted."""
            with among(range(rows.start, rows.stop)):
                if self._steps:
                    self._augmented(jobs[rows], draws, rows.start, batch[rows])
                else:
                    resample(jobs[rows], self._output, batch[rows], cut=self._cut)

        workers.map(work, _tasks(sides.prod(1) + batch[0].size // 3 * (1 + len(self._steps)), workers.count))
        return result

    def _augmented(self, jobs: np.ndarray, draws: list[Any], first: int, out: np.ndarray) -> None:
        resample(jobs, self._output, resized := np.empty(out.shape, np.uint8), cut=self._cut)
        for (row, view), mirrored in np.ndenumerate(jobs["mirror"]):
            canvas = Canvas(resized[row, view], bool(mirrored))
            for step, own in zip(self._steps, draws[view], strict=True):
                step.on_host(canvas, *[draw[first + row] for draw in own])
            normalise(canvas.pixels, self._output, out[row, view])


def _tasks(pixels: np.ndarray, threads: int) -> list[slice]:
    """Two for each thread, so that one which is held up leaves its second to another."""
    fewest, most = _PIXELS_PER_TASK
    size = min(max(fewest, int(pixels.sum()) // (2 * threads) + 1), most)
    starts = np.flatnonzero(np.diff((pixels.cumsum() - pixels) // size)) + 1
    return list(itertools.starmap(slice, itertools.pairwise([0, *starts.tolist(), len(pixels)])))


def _by_row(count: int, value: Any) -> np.ndarray:
    """From DALI's output, a field's column or a constant."""
    return value.as_array() if isinstance(value, dali.tensors.TensorListCPU) else np.broadcast_to(value, count)
