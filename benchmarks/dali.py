"""One DALI graph, run by DALI itself and by jax_loader."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax_loader as jl
from benchmarks.work import BATCH, RATIO, SCALE, SIDE, THREADS, listing, on_gpu, stepped

Graph = Callable[[Any, str], Any]  # From the encoded images and the decoder's device.


def cropped(encoded: Any, device: str, **options: Any) -> Any:
    from nvidia.dali import fn

    return fn.decoders.image_random_crop(
        encoded, device=device, random_area=SCALE, random_aspect_ratio=RATIO, **options
    )


def augmented(encoded: Any, device: str, side: int = SIDE) -> Any:
    from nvidia.dali import fn

    return fn.flip(fn.resize(cropped(encoded, device), size=(side, side)), horizontal=fn.random.coin_flip())


def undecoded(encoded: Any, device: str) -> Any:
    return encoded.shape()


def _pipeline(path: Path, graph: Graph, batch: int, **reading: Any) -> Any:
    """`path` is a folder of photos, or a tar shard."""
    from nvidia.dali import Pipeline, fn

    pipeline = Pipeline(batch, THREADS, 0 if on_gpu() else None, exec_dynamic=True, prefetch_queue_depth=2)
    with pipeline:
        if path.is_dir():
            files, labels = listing(path)
            encoded, label = fn.readers.file(files=files, labels=labels, shuffle_after_epoch=True, **reading)
        else:
            encoded, label = fn.readers.webdataset(paths=[str(path)], ext=["jpg", "cls"], **reading)
        pipeline.set_outputs(graph(encoded, "mixed" if on_gpu() else "cpu"), label)
    return pipeline


def bare(path: Path | Callable[[], Path], graph: Graph, batch: int = BATCH, **reading: Any) -> Iterator[int]:
    """Its batches stay DALI's own, and never reach JAX."""
    pipeline = _pipeline(path() if callable(path) else path, graph, batch, **reading)
    while True:
        pipeline.run()
        yield batch


def jax_iterator(folder: Path) -> Iterator[int]:
    import jax
    from nvidia.dali.plugin.jax import DALIGenericIterator

    for batch in DALIGenericIterator([_pipeline(folder, augmented, BATCH)], ["image", "label"], size=-1):
        jax.block_until_ready(batch)
        yield BATCH


def ours(open_source: Callable[[], jl.Source], graph: Graph, batch: int = BATCH) -> Iterator[int]:
    def transform(fields: dict[str, Any]) -> dict[str, Any]:
        return {**fields, "image": graph(fields["image"], jl.decoder_device())}

    return stepped(open_source().compiled(batch, transform=transform))


def preset(open_source: Callable[[], jl.Source], side: int = SIDE, dtype: str = "uint8") -> Iterator[int]:
    return stepped(open_source().compiled(BATCH, transform=jl.vision.train(side, dtype=dtype)))
