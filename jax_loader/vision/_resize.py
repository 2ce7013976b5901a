"""The presets' last step, for users' own transforms."""

import functools
from typing import Any

from jax_loader._transform.dali import dali, fn
from jax_loader._transform.recording import decoder_device, or_on_host
from jax_loader.vision._host import host_field, runs_on_host
from jax_loader.vision._input import decoded
from jax_loader.vision._output import MEAN, STD, Channels, Size, checked_output
from jax_loader.vision._rendering import View, add_views


def resize(
    image: Any,
    size: Size,
    *,
    flip: Any = None,
    dtype: Any = "float32",
    mean: Channels = MEAN,
    std: Channels = STD,
    interpolation: str = "bilinear",
) -> Any:
    """Inside a transform: an antialiased resize, a horizontal flip and a normalisation, as one operator.

    Where the transform returns its result as it is, a CPU runs it several times faster than DALI's three operators.
    Otherwise, and on a GPU, it is those operators. The arguments not listed are those of `train`.

    Args:
        image: A node of uint8 RGB images of shape `(height, width, 3)`, or a field of encoded images.
        flip: A node that says which rows to flip, such as `fn.random.coin_flip()`, or a bool for all of them.
    """
    output, image = checked_output(size, dtype, mean, std, interpolation), decoded(image)
    if flip is not None:
        flip = fn.cast(flip, dtype=dali.types.INT32) if isinstance(flip, dali.data_node.DataNode) else int(bool(flip))
    result = output.finished(output.resized(image), flip)
    if decoder_device() == "cpu" and runs_on_host(()):
        return or_on_host(result, host_field(output, functools.partial(add_views, output), image, View(flip=flip)))
    return result
