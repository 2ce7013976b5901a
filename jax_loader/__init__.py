"""A JAX-first functional data loader: `batch, state = loader.step(state)`."""

from jax_loader import testing, vision
from jax_loader._base.errors import LoaderError, Origin, RecordError, StateMismatchError
from jax_loader._base.limits import limits
from jax_loader._constructors import concat, from_arrays, from_iterable, from_sequence, from_step, mix, zip
from jax_loader._formats.folder import read_audio, read_images
from jax_loader._loader.loader import Loader
from jax_loader._source import Source
from jax_loader._state.state import LoaderState
from jax_loader._transform.tracing import decoder_device

__all__ = [
    "Loader",
    "LoaderError",
    "LoaderState",
    "Origin",
    "RecordError",
    "Source",
    "StateMismatchError",
    "concat",
    "decoder_device",
    "from_arrays",
    "from_iterable",
    "from_sequence",
    "from_step",
    "limits",
    "mix",
    "read_audio",
    "read_images",
    "testing",
    "vision",
    "zip",
]
