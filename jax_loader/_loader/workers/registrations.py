"""Repeats in a worker the plugins and settings that the training script gave to libraries that read data.

A worker does not run the script, and a pickle does not carry a library's global state.
"""

import contextlib
import importlib
import os
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any, TypeAlias

from jax_loader._base.pool.messages import Frames, dumps, loads

Call: TypeAlias = "partial[Any]"


def registrations() -> list[Frames]:
    """Each is pickled by itself. The source may not need it, so one that cannot be sent or repeated is left out."""
    sent = []
    for name, calls in _LIBRARIES.items():
        with contextlib.suppress(AttributeError):  # Another version keeps its registry elsewhere.
            for call in list(calls(module)) if (module := sys.modules.get(name)) else ():
                with contextlib.suppress(Exception):
                    sent.append(dumps(call))
    return sent


def repeat(sent: list[Frames]) -> None:
    for call in sent:
        with contextlib.suppress(Exception):
            loads(call)()


def _hdf5_filters(hdf5plugin: Any) -> Iterator[Call]:
    yield partial(importlib.import_module, "hdf5plugin")


def _hdf5_plugin_paths(h5pl: Any) -> Iterator[Call]:
    if paths := [path for path in map(h5pl.get, range(h5pl.size())) if os.path.isdir(path)]:
        yield partial(_search_for_filters, paths)


def _search_for_filters(paths: list[bytes]) -> None:
    from h5py import h5pl

    for path in reversed(paths):
        h5pl.prepend(path)


def _pillow_plugins(image: Any) -> Iterator[Call]:
    yield partial(setattr, image, "MAX_IMAGE_PIXELS", image.MAX_IMAGE_PIXELS)
    yield from (partial(image.register_open, name, *it) for name, it in image.OPEN.items() if _foreign(it[0], "PIL"))
    yield from (partial(image.register_decoder, name, it) for name, it in image.DECODERS.items() if _foreign(it, "PIL"))


def _pillow_truncation(image_file: Any) -> Iterator[Call]:
    if image_file.LOAD_TRUNCATED_IMAGES:
        yield partial(setattr, image_file, "LOAD_TRUNCATED_IMAGES", True)


def _codecs(registry: Any) -> Iterator[Call]:
    for name, codec in registry.codec_registry.items():
        if _foreign(codec, "numcodecs"):
            yield partial(registry.register_codec, codec, name)


def _file_systems(fsspec: Any) -> Iterator[Call]:
    if fsspec.config.conf:
        yield partial(_configure_fsspec, fsspec.config, fsspec.config.conf)
    for protocol, cls in fsspec.registry.items():
        if _foreign(cls, "fsspec"):  # By name, so that its module is imported only if it is used.
            yield partial(fsspec.register_implementation, protocol, f"{cls.__module__}.{cls.__name__}", clobber=True)


def _configure_fsspec(config: Any, options: dict[str, Any]) -> None:
    config.conf.update(options)


def _foreign(value: Any, package: str) -> bool:
    return str(getattr(value, "__module__", "")).partition(".")[0] != package


_LIBRARIES = {
    "hdf5plugin": _hdf5_filters,
    "h5py.h5pl": _hdf5_plugin_paths,
    "PIL.Image": _pillow_plugins,
    "PIL.ImageFile": _pillow_truncation,
    "numcodecs.registry": _codecs,
    "fsspec": _file_systems,
}
