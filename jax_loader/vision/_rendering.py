"""Resizes, augments and normalises views of images on the loader's threads. Each file is decoded once for them all."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jax_loader._base.errors import among
from jax_loader._base.threads import Workers
from jax_loader._transform.dali import dali
from jax_loader.vision._augment.canvas import Canvas
from jax_loader.vision._augment.steps import Augmentation
from jax_loader.vision._geometry import IN_NUMPY, Window, corners_in_pixels
from jax_loader.vision._output import Output
from jax_loader.vision._pictures import Pictures
from jax_loader.vision._resample import aim, normalise, run_jobs, target_of, within

Empty: TypeAlias = Callable[[tuple[int, ...], Any], np.ndarray]
# Those of the images, and of each step's results. Fewer cost too much Python, and more would delay `close`.
_PIXELS_PER_TASK = 1 << 20, 1 << 23


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class View:
    """The draws for one result. They are DALI's nodes while the graph is built, and its outputs for each run."""

    window: Window | None = None
    flip: Any = None
    draws: Sequence[Sequence[Any]] = ()  # For each of the steps.
    steps: tuple[Augmentation, ...] = dataclasses.field(default=(), metadata={"static": True})

    def flipped(self, flip: Any) -> "View":
        return dataclasses.replace(self, flip=flip)


class _Field:
    """Views of one field of images that have one size and dtype. `out` has an axis for the rows and one for them."""

    def __init__(self, pictures: Pictures, views: Sequence[View], output: Output, out: np.ndarray) -> None:
        views = jax.tree.map(functools.partial(_by_row, len(out)), views)
        self._output, self.out = output, out
        self._steps = [list(zip(it.steps, jax.tree.map(np.ndarray.tolist, it.draws), strict=True)) for it in views]
        self._augments = any(self._steps)
        cut = bool(views[0].window and views[0].window.unit == "cut")
        self._target = target_of(output, 1 if self._augments else out.itemsize, cut=cut)
        self._last_target = target_of(output, out.itemsize)
        self._jobs = _jobs_for(pictures.jobs, views, output)

    def pixels(self) -> int:
        """A measure of the work for one row."""
        return int(self.out[0].size // 3 * (1 + max(map(len, self._steps))))

    def aimed(self, rows: slice) -> tuple[np.ndarray, np.ndarray]:
        """The jobs of these rows, and the array that they fill."""
        resized = np.empty(self.out[rows].shape, np.uint8) if self._augments else self.out[rows]
        return aim(self._jobs[rows], self._target, resized), resized

    def augment(self, rows: slice, resized: np.ndarray) -> None:
        if not self._augments:
            return
        letterboxed, jobs = self._output.fit.mode == "pad", self._jobs[rows]
        for row, images, mirrors, boxes in zip(
            itertools.count(rows.start), resized, jobs["mirror"].tolist(), jobs["box"].tolist()
        ):
            for view, (pixels, (top, left, bottom, right)) in enumerate(zip(images, boxes, strict=True)):
                inside = pixels[top:bottom, left:right]
                canvas = Canvas(np.ascontiguousarray(inside), bool(mirrors[view]))
                for step, draws in self._steps[view]:
                    step.on_host(canvas, self._output, *[draw[row] for draw in draws])
                if letterboxed:
                    inside[:] = canvas.pixels
                normalise(pixels if letterboxed else canvas.pixels, self._last_target, self.out[row, view])


class Renderer:
    """Collects the fields of one run, so that those of the same images are made together."""

    def __init__(self, workers: Workers) -> None:
        self.workers = workers
        self._fields: dict[Pictures, list[_Field]] = {}

    def add(self, pictures: Pictures, views: Sequence[View], output: Output, out: np.ndarray) -> None:
        self._fields.setdefault(pictures, []).append(_Field(pictures, views, output, out))

    def render(self) -> None:
        tasks = []
        for pictures, fields in self._fields.items():
            pixels = pictures.jobs["sides"][:, 0].prod(1) + sum(field.pixels() for field in fields)
            tasks += [(pictures, fields, rows) for rows in _shares(pixels, self.workers.count)]
        self.workers.map(_work, tasks)


def add_views(output: Output, renderer: Renderer, empty: Empty, images: Any, views: View | list[View]) -> np.ndarray:
    """The `make` of a field of images. A list of views, or images with frames, gives it an axis after the rows."""
    pictures = images if isinstance(images, Pictures) else Pictures.from_dali(images)
    shape = len(pictures.jobs), *([len(views)] if isinstance(views, list) else pictures.frames)
    out = empty((*shape, *output.size, 3), jnp.dtype(output.dtype))
    renderer.add(pictures, views if isinstance(views, list) else [views], output, out if shape[1:] else out[:, None])
    return out


def _work(task: tuple[Pictures, list[_Field], slice]) -> None:
    """The task keeps the pictures alive, even if its caller is interrupted."""
    _, fields, rows = task
    jobs, resized = zip(*(field.aimed(rows) for field in fields), strict=True)
    with among(range(rows.start, rows.stop)):
        run_jobs(np.hstack(jobs) if jobs[1:] else jobs[0])
    for field, own in zip(fields, resized, strict=True):
        field.augment(rows, own)


def _jobs_for(whole: np.ndarray, views: Sequence[View], output: Output) -> np.ndarray:
    sides = whole["sides"][:, 0]
    layouts = [output.fit.layout(IN_NUMPY, output.size, sides, view.window) for view in views]
    corners = [corners_in_pixels(IN_NUMPY, sides, view.window, it) for view, it in zip(views, layouts, strict=True)]
    jobs = within(whole.repeat(len(views), 1), np.stack(list(map(np.hstack, corners)), 1))
    if views[0].flip is not None:
        jobs["mirror"] = np.stack([view.flip for view in views], 1) != 0
    if output.fit.mode == "pad":
        boxes = np.stack([np.hstack([it.offset, it.offset + it.kept]) for it in layouts if it], 1)
        boxes[..., 1::2] = np.where(jobs["mirror"][..., None], output.size[1] - boxes[..., 3::-2], boxes[..., 1::2])
        jobs["box"] = boxes
    return jobs


def _shares(pixels: np.ndarray, threads: int) -> list[slice]:
    """Two tasks for each thread, so that one which is held up leaves its second to another."""
    fewest, most = _PIXELS_PER_TASK
    size = min(max(fewest, int(pixels.sum()) // (2 * threads) + 1), most)
    starts = np.flatnonzero(np.diff((pixels.cumsum() - pixels) // size)) + 1
    return list(itertools.starmap(slice, itertools.pairwise([0, *starts.tolist(), len(pixels)])))


def _by_row(count: int, value: Any) -> np.ndarray:
    """From DALI's output, a field's column or a constant."""
    return value.as_array() if isinstance(value, dali.tensors.TensorListCPU) else np.broadcast_to(value, count)
