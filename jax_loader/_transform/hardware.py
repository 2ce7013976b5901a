"""Checks, on this machine's own GPU, that the hardware JPEG decoder gives a file the same pixels in any run.

The files and the runs are fixed, so that all hosts of one kind reach one verdict, whatever their batch sizes.
"""

import contextlib
import functools
import hashlib
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jax_loader._base.reporting import warn
from jax_loader._images.pillow import Image
from jax_loader._transform.dali import fn
from jax_loader._transform.recording import decoder_device, unconverted
from jax_loader._transform.runner import Runner
from jax_loader._transform.tensors import Files
from jax_loader._transform.tracing import trace

# For each pipeline, its threads and the sizes of its runs. Small runs come both before and after large ones.
_PIPELINES = (8, (3, 256, 1, 31, 100, 256)), (1, (7, 2, 7))
# The hardware takes some of these kinds, and leaves the others to CUDA.
_KINDS: tuple[tuple[str, str, dict[str, Any]], ...] = (
    *(("RGB", "JPEG", {"subsampling": subsampling}) for subsampling in (0, 1, 2, 2)),
    ("L", "JPEG", {}),
    ("RGB", "JPEG", {"progressive": True}),
    ("RGB", "PNG", {}),
)
_verdicts: dict[str, bool] = {}  # By the kind of GPU.


def hardware_is_exact(gpus: Sequence[Any]) -> bool:
    """A failure to run, such as a lack of memory, is raised: it must not make one host decode unlike the others."""
    for gpu in gpus:
        if gpu.device_kind not in _verdicts:
            _verdicts[gpu.device_kind] = decodes_alike(gpu.local_hardware_id)
        if not _verdicts[gpu.device_kind]:
            warn(
                f"On this {gpu.device_kind}, a JPEG's pixels depend on its place in a run of the hardware decoder, so "
                'hardware_decoding="exact" falls back to CUDA alone'
            )
            return False
    return True


def decodes_alike(device_id: int | None) -> bool:
    """Whether each file decodes to one result, whole and in part. `None` stands for the CPU."""
    graph = trace(_decoded, {"image": "bytes"}, on_gpu=device_id is not None, hardware_decoding="exact")
    files, first = _files(), 0
    digests: dict[tuple[int, int], bytes] = {}  # By output and file.
    for threads, sizes in _PIPELINES:
        with contextlib.closing(Runner(graph, max(sizes), threads, device_id)) as runner:
            for size in sizes:
                numbers = [(first + row) % len(files) for row in range(size)]
                outputs = runner.run({graph.feeds[0].name: Files(files[at] for at in numbers)}, 0, 0, size)
                for output, images in enumerate(outputs):
                    for number, image in zip(numbers, images.as_cpu(), strict=True):
                        digest = hashlib.sha256(np.asarray(image).data).digest()
                        if digests.setdefault((output, number), digest) != digest:
                            return False
                first += size + 1
    return True


@unconverted
def _decoded(fields: Mapping[str, Any]) -> dict[str, Any]:
    encoded, device = fields["image"], decoder_device()
    part = fn.decoders.image_crop(encoded, device=device, crop=(75, 93), crop_pos_x=0.3, crop_pos_y=0.7)
    return {"whole": fn.decoders.image(encoded, device=device), "part": part}


@functools.cache
def _files() -> list[bytes]:
    """Noise, in which any other rounding or upsampling shows. The largest passes a megapixel."""
    rng, files = np.random.default_rng(0), []
    shapes = [(97 + 16 * at, 211 - 7 * at) for at in range(2 * len(_KINDS))] + [(1001, 1203)]
    for at, shape in enumerate(shapes):
        mode, name, options = _KINDS[at % len(_KINDS)]
        picture = Image.fromarray(rng.integers(0, 256, (*shape, 3), np.uint8)).convert(mode)
        picture.save(file := io.BytesIO(), name, **options)
        files.append(file.getvalue())
    return files
