"""What DALI's image decoders need in order to be exact and safe, in presets and users' graphs alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jax_loader._base.warning import warn
from jax_loader._transform import keying


def decoders_of(operators: Sequence[Any], medium: str) -> list[Any]:
    """`medium` is "image" or "audio"."""
    return [op for op in operators if medium in (name := keying.schema_name(op).lower()) and "decoder" in name]


def asks_for_a_window(decoder: Any) -> bool:
    """Whether it decodes a window that a small image may not hold."""
    name = keying.schema_name(decoder)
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
            warn(
                f"{keying.display_name(decoder)} has hw_decoder_load={float(share):g}, so a row's pixels depend on its "
                "place in the batch, and G2 does not hold. Leave that out, or accept it with hardware_decoding=True"
            )
