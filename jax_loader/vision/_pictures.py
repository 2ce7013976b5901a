"""Opens a field of images for the resampler, which decodes plain JPEGs itself. DALI decodes any other file first."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_loader._base.columns import Column, Indices
from jax_loader._base.conversion import check_present
from jax_loader._base.errors import among, suspecting
from jax_loader._base.limits import limits
from jax_loader._images.arrays import rgb_pixels, three_channels
from jax_loader._images.header import with_end_marker
from jax_loader._images.many_headers import plain_jpeg_headers
from jax_loader._native.library import decodes_jpegs, spans_of
from jax_loader._transform.executor import Lane, Positions
from jax_loader._transform.graph_executor import Pipelines
from jax_loader._transform.recording import unconverted
from jax_loader._transform.tensors import Files, as_files
from jax_loader._transform.tracing import trace
from jax_loader.vision._input import decoded
from jax_loader.vision._resample import has_packed_lines, jobs_of, jobs_of_jpegs, jobs_of_pixels


@dataclasses.dataclass(frozen=True, eq=False)
class Pictures:
    """A column of images."""

    jobs: np.ndarray  # For the whole of each.
    memory: Any  # What they point into.
    frames: tuple[int, ...] = ()  # The length of their first axis, if each is a sequence.

    @classmethod
    def from_dali(cls, images: Any) -> Pictures:
        return cls(jobs_of(images), images, tuple(images[0].shape()[:-3]))

    def __getitem__(self, rows: slice) -> Pictures:
        return Pictures(self.jobs[rows], self.memory)

    def shapes(self) -> Indices:
        shapes = np.full((len(self.jobs), 3), 3)
        shapes[:, :2] = self.jobs["sides"][:, 0]
        return shapes


class Opener:
    """Takes files, arrays, or both in one column. Of a plain JPEG it reads only the header."""

    def __init__(self, lane: Lane, *, upright: bool) -> None:
        @unconverted
        def decode(fields: Mapping[str, Any]) -> dict[str, Any]:
            return {"image": decoded(fields["image"], upright=upright)}

        graph = trace(decode, {"image": "bytes"}, on_gpu=False)
        self._upright, self._feed, self._decoder = upright, graph.feeds[0], Pipelines(graph, {None: lane})

    def open(self, name: str, column: Column) -> Pictures:
        if not isinstance(column, list) and (pixels := np.asarray(column)).ndim > 2:
            pixels = _packed(three_channels(name, pixels, 1))
            return Pictures(jobs_of_pixels(pixels), pixels)
        if (files := as_files(column)) is not None:
            return self._open_files(files)
        check_present(name, values := list(column))
        arrays = {}
        for row, value in enumerate(values):
            with suspecting(row):
                if as_files([value]) is None:
                    arrays[row] = _packed(rgb_pixels(name, value))
        jobs = jobs_of_pixels(list(arrays.values()))
        if not (others := [row for row in range(len(values)) if row not in arrays]):
            return Pictures(jobs, arrays)
        with among(others):
            rest = self.open(name, [values[row] for row in others])
        return Pictures(np.concatenate([jobs, rest.jobs])[np.argsort([*arrays, *others])], (arrays, rest))

    def _open_files(self, files: Files) -> Pictures:
        headers = plain_jpeg_headers(spans := spans_of(files if decodes_jpegs() else [b""] * len(files)))
        if not self._upright:
            headers["orientation"] = 1
        plain = (headers["sides"][:, 0] > 0) & (headers["sides"].prod(1) <= limits.image_pixels)
        for row in np.flatnonzero(plain & (headers["ended"] == 0)).tolist():
            with suspecting(row):
                files[row] = with_end_marker(files[row])
            spans[row] = spans_of([files[row]])
        jobs, images = jobs_of_jpegs(spans, headers), []
        if others := np.flatnonzero(~plain).tolist():
            with among(others):
                images = self._decoded([files[row] for row in others])
            jobs[others] = np.concatenate(list(map(jobs_of, images)))
        return Pictures(jobs, (files, images))

    def _decoded(self, files: list[Any]) -> list[Any]:
        """DALI's output for each of its runs."""
        runs = self._decoder.run({self._feed: files}, Positions(None, 0, 0, len(files)))
        return [outputs["image"] for _, outputs in runs]

    def close(self) -> None:
        self._decoder.close()


def _packed(pixels: np.ndarray) -> np.ndarray:
    return pixels if has_packed_lines(pixels) else np.ascontiguousarray(pixels)
