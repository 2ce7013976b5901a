"""An image field on its way to the resampler, which decodes plain JPEGs itself. DALI decodes any other file first."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import numpy as np

from jax_loader._base.columns import Column, Indices
from jax_loader._base.errors import among, suspecting
from jax_loader._base.limits import limits
from jax_loader._images.header import with_end_marker
from jax_loader._images.many_headers import plain_jpeg_headers
from jax_loader._native.library import decodes_jpegs, spans_of
from jax_loader._transform.tensors import as_files
from jax_loader._transform.tracing import Aside, as_picture, field_kind, prepared_together
from jax_loader.vision._input import decoded
from jax_loader.vision._resample import jobs_of, jobs_of_jpegs


def pictures_of(node: Any, *, upright: bool = True) -> tuple[Any, Any]:
    """What `Renderer.finish` takes for this field, and a node of its images' shapes."""
    if field_kind(node) != "bytes":
        return (image := decoded(node)), image.shape()
    opened, decode = functools.partial(_opened, upright), functools.partial(decoded, upright=upright)
    pictures, shapes = prepared_together(as_picture(node), opened, decode, "object", "number")
    return pictures, shapes


@dataclasses.dataclass(frozen=True)
class Pictures:
    """A column of images."""

    jobs: np.ndarray  # For the whole of each.
    memory: Any  # What they point into.

    def __getitem__(self, rows: slice) -> Pictures:
        return Pictures(self.jobs[rows], self.memory)


def _opened(upright: bool, decode: Aside, name: str, column: Column) -> tuple[Pictures, Indices]:
    files = (decodes_jpegs() and as_files(column)) or [b""] * len(column)
    headers = plain_jpeg_headers(spans := spans_of(files))
    if not upright:
        headers["orientation"] = 1
    plain = (headers["sides"][:, 0] > 0) & (headers["sides"].prod(1) <= limits.image_pixels)
    for row in np.flatnonzero(plain & (headers["ended"] == 0)).tolist():
        with suspecting(row):
            files[row] = with_end_marker(files[row])
        spans[row] = spans_of([files[row]])
    jobs, runs = jobs_of_jpegs(spans, headers), []
    if others := np.flatnonzero(~plain).tolist():
        with among(others):
            runs = decode([column[row] for row in others])
        jobs[others] = np.concatenate(list(map(jobs_of, runs)))
    shapes = np.full((len(jobs), 3), 3)
    shapes[:, :2] = jobs["sides"][:, 0]
    return Pictures(jobs, (files, runs)), shapes
