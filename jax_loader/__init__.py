"""A JAX-first functional data loader: `batch, state = loader.step(state)`."""

from jax_loader import audio, testing, trainers, vision
from jax_loader._base.errors import LoaderError, Origin, RecordError, StateMismatchError
from jax_loader._base.limits import limits
from jax_loader._base.pool.ray import ray_workers
from jax_loader._constructors import (
    concat,
    from_arrays,
    from_iterable,
    from_reader,
    from_sequence,
    from_step,
    mix,
    read_cache,
    zip,
)
from jax_loader._formats.arrow.ipc import read_arrow
from jax_loader._formats.arrow.parquet import read_parquet
from jax_loader._formats.chunked.hdf5 import read_hdf5
from jax_loader._formats.chunked.xarray import from_xarray
from jax_loader._formats.chunked.zarr import read_zarr
from jax_loader._formats.coco import read_coco
from jax_loader._formats.folders import read_audio, read_images, read_videos
from jax_loader._formats.huggingface.reader import read_huggingface
from jax_loader._formats.lerobot.reader import read_lerobot
from jax_loader._formats.manifest.reader import read_manifest
from jax_loader._formats.numpy import read_numpy
from jax_loader._formats.records.array_record import read_array_record
from jax_loader._formats.records.tfrecord import read_tfrecord
from jax_loader._formats.text import read_text
from jax_loader._formats.tfds.reader import read_tfds
from jax_loader._formats.tokens.reader import read_tokens
from jax_loader._formats.webdataset.reader import read_webdataset
from jax_loader._loader.history.progress import Progress
from jax_loader._loader.loader import Loader
from jax_loader._loader.stateful import LoaderIterator
from jax_loader._loader.stats import NodeStats, Stats
from jax_loader._nodes.leaves.reader import Reader
from jax_loader._nodes.window.goals import future
from jax_loader._source import Source
from jax_loader._state.state import LoaderState
from jax_loader._transform.dynamic import dynamic
from jax_loader._transform.recording import decoder_device
from jax_loader._views.picture import Picture

__all__ = [
    "Loader",
    "LoaderError",
    "LoaderIterator",
    "LoaderState",
    "NodeStats",
    "Origin",
    "Picture",
    "Progress",
    "Reader",
    "RecordError",
    "Source",
    "StateMismatchError",
    "Stats",
    "audio",
    "concat",
    "decoder_device",
    "dynamic",
    "from_arrays",
    "from_iterable",
    "from_reader",
    "from_sequence",
    "from_step",
    "from_xarray",
    "future",
    "limits",
    "mix",
    "ray_workers",
    "read_array_record",
    "read_arrow",
    "read_audio",
    "read_cache",
    "read_coco",
    "read_hdf5",
    "read_huggingface",
    "read_images",
    "read_lerobot",
    "read_manifest",
    "read_numpy",
    "read_parquet",
    "read_text",
    "read_tfds",
    "read_tfrecord",
    "read_tokens",
    "read_videos",
    "read_webdataset",
    "read_zarr",
    "testing",
    "trainers",
    "vision",
    "zip",
]
