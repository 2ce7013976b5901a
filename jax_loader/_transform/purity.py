"""Finds operators whose result for a row would depend on anything but that row, the seed and its place."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

from jax_loader._base.reporting import warn
from jax_loader._transform import keying
from jax_loader._transform.pipeline_defs import reader_rewrite

_NESTING = {"_conditional__Split": 1, "_conditional__Merge": -1}
_ACROSS_ROWS = "mixes the rows of a batch, so a row would depend on the batch size. Do that in jax_transform"
_OWN_POSITION = "keeps a position of its own, which no state could restore"
ON_HARDWARE = (
    "so a row's pixels depend on its place in the batch, and G2 does not hold. Leave that out, or accept it with "
    "hardware_decoding=True"
)


def check_pure(operators: Sequence[Any], own_inputs: Collection[int]) -> None:
    @functools.cache
    def branches_around_inputs(operator: Any) -> int:
        sources = [node.source for node in keying.inputs_of(operator)]
        return max((branches_around_inputs(op) + _NESTING.get(keying.schema_name(op), 0) for op in sources), default=0)

    for operator in operators:
        in_branch = branches_around_inputs(operator) > 0
        if id(operator) not in own_inputs and (problem := _problem(operator, keying.schema_name(operator), in_branch)):
            raise ValueError(f"The transform cannot use {keying.display_name(operator)}: it {problem}")
        if "Function" in keying.schema_name(operator):
            _warn_of_python(operator)


def _warn_of_python(operator: Any) -> None:
    """DALI's operators that call the user's code, which cannot be looked into."""
    whole = keying.argument(operator, "batch_processing") == "True" or "Jax" in keying.schema_name(operator)
    warn(
        f"The transform's {keying.display_name(operator)} runs code that jax_loader cannot key. G1 does not hold if "
        "that code keeps state or draws random numbers of its own"
        + ", and since it is given whole batches, G2 does not hold if one row affects another" * whole
        + ". Use .map or .random_map, or pass it draws from fn.random; jl.testing.check_source tests the result"
    )


def _problem(operator: Any, name: str, in_branch: bool) -> str | None:
    schema = keying.schema_of(operator)
    has_shape = bool(keying.argument(operator, "shape")) or keying.has_argument_inputs(operator)
    if problem := across_rows(name, whole_batch=keying.argument(operator, "batch") == "True", has_shape=has_shape):
        return problem
    if schema.HasRandomStateArg():
        if in_branch:
            return (
                "is random and takes data inside an `if` branch, where it would see only part of the batch. Compute it "
                "before the branch, and choose inside: `noisy = fn.noise.gaussian(x)`, then `if condition: x = noisy`"
            )
    elif schema.IsStateful():
        return own_position(keying.display_name(operator))
    if (device := keying.device_of(operator)) not in (backends := schema.GetSupportedBackends()) and backends:
        return f"has no {device!r} version, only {sorted(backends)}. Use it before the data moves to the GPU"
    return None


def across_rows(name: str, *, whole_batch: bool, has_shape: bool) -> str | None:
    """How the operator with this schema name, and with `batch=True` or `shape=`, lets one row affect another."""
    if name in ("BatchPermutation", "PermuteBatch"):
        return _ACROSS_ROWS
    if name == "Normalize" and whole_batch:
        return _ACROSS_ROWS + ", or leave out batch=True"
    if name == "Pad" and not has_shape:
        return "pads to the longest row in the batch, so a row would depend on the others. Give it shape="
    return None


def own_position(reader: str) -> str:
    return f"{_OWN_POSITION}. {reader_rewrite(reader)}"


def is_decoder(name: str, medium: str) -> bool:
    """`name` is a schema's, and `medium` "image" or "audio"."""
    return medium in name.lower() and "decoder" in name.lower()


def decoders_of(operators: Sequence[Any], medium: str) -> list[Any]:
    return [operator for operator in operators if is_decoder(keying.schema_name(operator), medium)]


def asks_for_a_window(name: str) -> bool:
    """Whether the decoder with this schema name decodes a window that a small image may not hold."""
    return name.endswith(("Crop", "Slice")) and "Random" not in name


def keep_off_hardware(decoders: Sequence[Any]) -> None:
    """Sends all of a `mixed` decoder's images to CUDA.

    The hardware JPEG decoder rounds differently, and takes its share of a batch by position. Giving it everything is
    not exact either: nvImageCodec fixes its share, in rows, at the size of a pipeline's first run.
    """
    for decoder in decoders:
        if keying.device_of(decoder) != "mixed":
            continue
        if (share := keying.argument(decoder, "hw_decoder_load")) is None:
            keying.add_argument(decoder, "hw_decoder_load", 0.0)
        elif float(share):
            warn(f"{keying.display_name(decoder)} has hw_decoder_load={float(share):g}, {ON_HARDWARE}")
