"""Checks encoded files before DALI's decoders see them.

From 32 rows on, the image decoder prepares its rows on several threads. If one row fails there, the other threads write
to freed memory, and the process dies. A row can fail in the parser, by its sample type, or by a window that it does
not hold. So a run is large only if each file is a plain JPEG, or else is of a kind whose sample type is known and has
passed `fn.peek_image_shape`, which runs the same parser safely.
"""

import io
from collections.abc import Mapping, Sequence
from typing import Any

from jax_loader._base.byte_ranges import ByteRanges
from jax_loader._base.errors import BadRecord, among, suspecting
from jax_loader._base.limits import beyond_limit, limits
from jax_loader._images.header import check_size, is_whole_jpeg, jpeg_header
from jax_loader._images.many_headers import plain_jpeg_headers
from jax_loader._images.recoding import for_decoder
from jax_loader._native.library import is_built
from jax_loader._sounds.wav import plain_sizes
from jax_loader._transform.dali import fn
from jax_loader._transform.graph import Graph
from jax_loader._transform.runner import Runner
from jax_loader._transform.tensors import Files, as_files
from jax_loader._transform.tracing import trace

PREPARED_ON_ONE_THREAD = 31  # Rows in a run of an image decoder.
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

    def screened(self, column: Any) -> tuple[Sequence[Any], bool]:
        """The files to decode, and whether they are safe in a large run. A bad one raises `BadRecord`."""
        if (files := column if type(column) is ByteRanges else as_files(column)) is None:
            return list(column), False  # It gets its error when it is fed.
        if not (doubtful := _doubtful(files)):
            return files, True
        files = Files(files)
        for row in doubtful:
            with suspecting(row):
                files[row] = files[row] if is_whole_jpeg(files[row]) else for_decoder(files[row])
        with among(doubtful):
            return files, self._check_headers(Files(files[row] for row in doubtful))

    def _check_headers(self, files: Files) -> bool:
        try:
            (output,) = self._runner.run({self._input: files}, 0, 0, len(files))
        except BadRecord as error:
            raise BadRecord("the image's header is damaged. Copy or download it again") from error
        safe = True
        for row, (height, width, *_) in enumerate(output.as_array().tolist()):
            with suspecting(row):
                check_size(width, height)
                safe &= _has_known_samples(files[row], width * height)
        return safe

    def close(self) -> None:
        self._runner.close()


def _doubtful(files: Files | ByteRanges) -> list[int]:
    """All rows but the plain JPEGs that are whole and within the limit."""
    if not is_built():
        return list(range(len(files)))
    headers = plain_jpeg_headers(files.spans())
    pixels = headers["sides"][:, 0] * headers["sides"][:, 1]
    return ((headers["ended"] == 0) | (pixels > limits.image_pixels)).nonzero()[0].tolist()


def _has_known_samples(data: Any, pixels: int) -> bool:
    if data[:2] != b"\xff\xd8":
        return bool(data[8:12] == b"WEBP" or (data[12:16] == b"IHDR" and data[24] in (1, 2, 4, 8, 16)))
    width, height, _, bits = jpeg_header(data)
    check_size(width, height)
    return bits == 8 and width * height == pixels


def _sound_sizes(data: Any) -> tuple[int, int, int]:
    import soundfile

    try:
        with soundfile.SoundFile(io.BytesIO(data)) as sound:
            return sound.frames, sound.channels, sound.samplerate
    except soundfile.LibsndfileError as error:
        raise BadRecord(f"the sound is damaged ({error.error_string}) Copy or download it again") from None


def check_sounds(column: Any) -> None:
    """DALI allocates whatever length a sound declares, and resamples it however low a rate it declares."""
    for row, data in enumerate(as_files(column) or ()):
        with suspecting(row):
            frames, channels, rate = plain_sizes(data) or _sound_sizes(data)
            samples = frames * max(channels, _SPEECH_RATE // rate)
            if not samples:
                raise BadRecord("the sound's header declares no samples. Convert it with FFmpeg, or remove it")
            if samples > limits.audio_samples:
                raise BadRecord(
                    beyond_limit("audio_samples", "the number of samples that this sound declares", samples)
                )
