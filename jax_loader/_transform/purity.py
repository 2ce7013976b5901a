"""Finds operators whose result for a row would depend on anything but that row, the seed and its place."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

from jax_loader._base.errors import LoaderError
from jax_loader._transform import keying
from jax_loader._transform.graph import HardwareDecoding
from jax_loader._transform.pipeline_defs import reader_rewrite

_NESTING = {"_conditional__Split": 1, "_conditional__Merge": -1}
_ACROSS_ROWS = "mixes the rows of a batch, so a row would depend on the batch size. Do that in jax_transform"
_OWN_POSITION = "keeps a position of its own, which no state could restore"
ON_HARDWARE = (
    "so a row's pixels would depend on its place in the batch. Leave that out, or accept it with hardware_decoding=True"
)


class Inexact(LoaderError, ValueError):
    """The transform has to change, so `on_error` never hides this."""


def check_pure(operators: Sequence[Any], own_inputs: Collection[int]) -> None:
    for operator, in_branch in zip(operators, _in_branches(operators), strict=True):
        if id(operator) not in own_inputs and (problem := _problem(operator, keying.schema_name(operator), in_branch)):
            raise ValueError(f"The transform cannot use {keying.display_name(operator)}: it {problem}")


def _in_branches(operators: Sequence[Any]) -> list[bool]:
    """Whether each takes data inside an `if` branch, and so sees only part of a run."""

    @functools.cache
    def depth(operator: Any) -> int:
        sources = [node.source for node in keying.inputs_of(operator)]
        return max((depth(op) + _NESTING.get(keying.schema_name(op), 0) for op in sources), default=0)

    return [depth(operator) > 0 for operator in operators]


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


def route_decoders(decoders: Sequence[Any], hardware_decoding: HardwareDecoding) -> bool:
    """Sends all of a `mixed` decoder's images one way, unless `hardware_decoding` is true. True for the hardware.

    The hardware JPEG decoder rounds unlike CUDA, and takes its share of a run by position. A share of 1 is exact only
    in runs no larger than the pipeline's first, which fixes it in rows. The runner sees to that, but cannot know how
    many rows enter an `if` branch.
    """
    mixed = [decoder for decoder in decoders if keying.device_of(decoder) == "mixed" and hardware_decoding is not True]
    on_hardware = False
    for decoder, in_branch in zip(mixed, _in_branches(mixed), strict=True):
        exact_share = float(hardware_decoding == "exact" and not in_branch)
        if (share := keying.argument(decoder, "hw_decoder_load")) is None:
            keying.add_argument(decoder, "hw_decoder_load", exact_share)
        elif float(share) not in (0, exact_share):
            raise ValueError(
                f"The transform cannot use {keying.display_name(decoder)}: it has hw_decoder_load={float(share):g}, "
                + ON_HARDWARE
            )
        on_hardware |= bool(exact_share if share is None else float(share))
    return on_hardware
