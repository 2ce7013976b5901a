"""Checks encoded files before DALI's decoders see them.

From 32 rows on, the image decoder prepares its rows on several threads. If one row fails there, the other threads write
to freed memory, and the process dies. A row can fail in the parser, by its sample type, or by a window that it does
not hold. So a run is large only if `fn.peek_image_shape`, which runs the same parser safely, has passed every header,
and every file is of a kind whose sample type is known.
"""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._base.errors import BadRecord, suspecting
from jax_loader._base.limits import beyond_limit, limits
from jax_loader._images.header import check_size, is_whole_jpeg, jpeg_header
from jax_loader._images.many_headers import plain_jpeg_headers
from jax_loader._images.recoding import for_decoder
from jax_loader._native.library import is_built
from jax_loader._transform.dali import fn
from jax_loader._transform.runner import Runner
from jax_loader._transform.tensors import Files, as_files
from jax_loader._transform.tracing import Graph, trace

PREPARED_ON_ONE_THREAD = 31  # Rows in a run of an image decoder.
_LONGEST_SHARED_HEADER = 2048
_SPEECH_RATE = 16000


def shapes_graph() -> Graph:
    return trace(_shapes, {"image": "bytes"}, on_gpu=False)


def _shapes(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {"shape": fn.peek_image_shape(fields["image"])}


_shapes.autograph_info__ = None  # type: ignore[attr-defined]  # It has no `if` for DALI to convert.


class ImageScreen:
    """Checks the images of one pipeline, on the CPU. `graph` is from `shapes_graph`."""

    def __init__(self, graph: Graph, capacity: int) -> None:
        self._runner, self._input = Runner(graph, capacity, 1, None), graph.feeds[0].name
        # Thumbnails, for which this cost counts most, often share a whole header. This one has passed, at this size.
        self._passed = b"none yet", 0

    def screened(self, column: Any) -> tuple[list[Any], bool]:
        """The files to decode, and whether they are safe in a large run. A bad one raises `BadRecord`."""
        if (files := as_files(column)) is None:
            return list(column), False  # It gets its error when it is fed.
        header = self._passed[0] if self._passed[1] <= limits.image_pixels else b"none"
        if all(bytes(data[: len(header)]) == header and is_whole_jpeg(data) for data in files):
            return files, True
        plain = _plain_pixels(files)
        if odd := [row for row in (plain == 0).nonzero()[0].tolist() if not is_whole_jpeg(files[row])]:
            files = Files(files)
            for row in odd:
                with suspecting(row):
                    files[row] = for_decoder(files[row])
        return files, self._check_headers(files, plain)

    def _check_headers(self, files: Files, plain: Indices) -> bool:
        """`plain` has the number of pixels that each file declares, or 0 if it needs a closer look."""
        try:
            (output,) = self._runner.run({self._input: files}, 0, 0, len(files))
        except BadRecord as error:
            raise BadRecord("the image's header is damaged. Copy or download it again") from error
        sides, safe = output.as_array(), True
        doubtful = (plain == 0) | (plain != sides[:, 0] * sides[:, 1]) | (plain > limits.image_pixels)
        doubtful[0] |= plain[0] == plain[-1] == plain[len(plain) // 2]  # So that a shared header is remembered.
        for row in doubtful.nonzero()[0].tolist():
            height, width = sides[row, :2].tolist()
            with suspecting(row):
                check_size(width, height)
                safe &= self._has_known_samples(files[row], width * height)
        return safe

    def _has_known_samples(self, data: Any, pixels: int) -> bool:
        if data[:2] != b"\xff\xd8":
            return bool(data[8:12] == b"WEBP" or (data[12:16] == b"IHDR" and data[24] in (1, 2, 4, 8, 16)))
        width, height, scan, bits, _ = jpeg_header(data)
        check_size(width, height)
        if (known := bits == 8 and width * height == pixels) and scan < _LONGEST_SHARED_HEADER:
            self._passed = bytes(data[: scan + 2]), pixels
        return known

    def close(self) -> None:
        self._runner.close()


def _plain_pixels(files: Files) -> Indices:
    """The number of pixels of each file that is a plain JPEG with its end marker, and 0 for any other."""
    if not is_built():
        return np.zeros(len(files), np.int64)
    headers = plain_jpeg_headers(files.spans())
    return headers["sides"][:, 0] * headers["sides"][:, 1] * headers["ended"]


def check_sounds(column: Any) -> None:
    """DALI allocates whatever length a sound declares, and resamples it however low a rate it declares."""
    import soundfile

    for row, data in enumerate(as_files(column) or ()):
        with suspecting(row):
            try:
                with soundfile.SoundFile(io.BytesIO(data)) as sound:
                    samples = sound.frames * max(sound.channels, _SPEECH_RATE // sound.samplerate)
            except soundfile.LibsndfileError as error:
                raise BadRecord(f"the sound is damaged ({error.error_string}) Copy or download it again") from None
            if samples > limits.audio_samples:
                raise BadRecord(
                    beyond_limit("audio_samples", "the number of samples that this sound declares", samples)
                )
