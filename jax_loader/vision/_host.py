"""The presets' executor on a CPU. It opens the images, lets DALI draw, and renders on the loader's threads."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_loader._base.columns import Column, Columns
from jax_loader._base.reporting import warn
from jax_loader._native.library import is_built
from jax_loader._plan.scope import Runtime
from jax_loader._transform.executor import Capacities, Executor, Positions, Runs, lanes_of
from jax_loader._transform.frames import Frame, by_frame
from jax_loader._transform.graph import Feed, Graph, HostField, is_feed
from jax_loader._transform.graph_executor import Pipelines
from jax_loader._transform.recording import opened
from jax_loader.vision._augment.canvas import cv2
from jax_loader.vision._augment.steps import Augmentation, Step
from jax_loader.vision._geometry import Window
from jax_loader.vision._output import Output
from jax_loader.vision._painting import Image, Painter
from jax_loader.vision._pictures import Opener, Pictures
from jax_loader.vision._rendering import Renderer, View, add_views


def runs_on_host(steps: Sequence[Step]) -> bool:
    """A user's function among the steps is DALI code, so the whole preset then stays in DALI."""
    if not all(isinstance(step, Augmentation) for step in steps) or not is_built():
        return False
    try:
        if steps:
            cv2.load().setNumThreads(0)  # Its own threads would spin beside the loader's, and double a warp's cost.
    except ImportError as error:
        warn(f"OpenCV cannot be loaded ({error}), so DALI augments, slowly. Run: pip install opencv-python-headless")
        return False
    return True


def host_field(output: Output, make: Callable[..., np.ndarray], *inputs: Any) -> HostField:
    """A field that is `make(renderer, empty, *inputs)` for each run of rows.

    `make` returns `empty(shape, dtype)`, which may be uint8 whatever it asks for, and whose rows may have gaps between
    them. It fills that array, or leaves it to the renderer. `inputs` are pytrees. In them, a computed node becomes
    DALI's output, a field its column, and an opened field its `Pictures`.
    """
    return HostField(HostExecutor, make, inputs, output.normalisation)


class _Plan(NamedTuple):
    image: Any
    view: View


class HostPainter(Painter):
    def open(self, field: Any, *, upright: bool = True) -> Image:
        return Image(node := opened(field, "upright" if upright else "stored"), node)

    def resized(self, image: Image, output: Output, window: Window | None = None) -> _Plan:
        return _Plan(image.node, View(window))

    def augmented(self, view: _Plan, output: Output, steps: Sequence[Any]) -> _Plan:
        return _Plan(view.image, View(view.view.window, None, [step.draw(output) for step in steps], tuple(steps)))

    def finished(self, view: _Plan, output: Output, flip: Any = None) -> HostField:
        return host_field(output, functools.partial(add_views, output), view.image, view.view.flipped(flip))

    def stacked(self, views: Sequence[_Plan], output: Output, flips: Sequence[Any]) -> HostField:
        each = [plan.view.flipped(flip) for plan, flip in zip(views, flips, strict=True)]
        return host_field(output, functools.partial(add_views, output), views[0].image, each)


class HostExecutor(Executor):
    """For a transform of which some field is a `host_field`."""

    def __init__(self, graph: Graph, capacities: Capacities, runtime: Runtime, host: Sequence[str]) -> None:
        super().__init__(graph, runtime, host)
        lane = lanes_of(capacities, runtime.workers.count)[None]
        self._draws = Pipelines(graph, {None: lane})
        self._feeds = list(dict.fromkeys((*graph.feeds, *graph.host_feeds)))
        self._openers = {how: Opener(lane, upright=how == "upright") for it in self._feeds if (how := it.opened)}

    def run(self, gpu: Any, columns: Sequence[Columns], seed: int, position: int, count: int) -> Runs:
        columns = self.listed(columns)
        inputs: dict[Feed, Any] = {}
        sources: dict[Feed, Column] = {}  # What each input was made from.

        def fields_of(frame: Frame) -> Runs:
            for feed in self._feeds:
                # A field that is not a window is opened once, for all the frames of one that is.
                if sources.get(feed) is not (column := feed.plain.column(frame.columns)):
                    sources[feed], inputs[feed] = column, self._open(feed, frame.columns)
            fed = {feed: inputs[feed].shapes() if feed.opened else inputs[feed] for feed in self.graph.feeds}
            runs = self._draws.run(fed, Positions(None, seed, position, count), frame)
            return [(rows, self._render(frame, rows, inputs, outputs)) for rows, outputs in runs]

        return self.completed(by_frame(fields_of, self.graph, columns, count, self.runtime.meter), columns, count)

    def _open(self, feed: Feed, columns: Sequence[Columns]) -> Column | Pictures:
        column = feed.column(columns)
        return self._openers[feed.opened].open(feed.field, column) if feed.opened else column

    def _render(self, frame: Frame, rows: slice, inputs: dict[Feed, Any], outputs: Columns) -> Columns:
        given = {feed: inputs[feed][rows] for feed in self.graph.host_feeds}

        def value(leaf: Any) -> Any:
            return given[leaf] if is_feed(leaf) else outputs[leaf] if isinstance(leaf, str) else leaf

        def empty(name: str, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
            return frame.empty(name, rows, shape, np.uint8 if name in self.graph.normalisations else dtype)

        renderer, fields = Renderer(self.runtime.workers), self._draws.fields(outputs)
        for name, field in self.graph.on_host.items():
            if frame.needs(name):
                values = jax.tree.map(value, field.inputs, is_leaf=is_feed)
                fields[name] = field.make(renderer, functools.partial(empty, name), *values)
        renderer.render()
        return fields

    def close(self) -> None:
        self._draws.close()
        for opener in self._openers.values():
            opener.close()
