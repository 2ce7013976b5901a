"""What the ready-made transforms share."""

import numbers
from collections.abc import Mapping
from typing import Any

from jax_loader._base.errors import FieldError
from jax_loader._base.nesting import flatten
from jax_loader._transform.graph import Transform
from jax_loader._transform.recording import decoder_device, field_kind, note_preset, unconverted


class Preset:
    """A ready-made transform. Its attributes tell `show` how to draw what it makes."""

    spectrogram = False
    box_fields = ("boxes", "labels")

    def mean_and_std(self, field: str) -> tuple[Any, Any] | None:
        """What the pixels in this field of the batch were normalised by."""
        return None

    def on_cpu(self) -> Transform | None:
        """Its faster form on a CPU: it has no `if` for DALI to convert, and some of its fields are a `HostField`."""
        return None


@unconverted
def field_of(fields: Mapping[str, Any], name: str, argument: str = "field") -> Any:
    if name not in fields:
        raise FieldError(
            f"The preset reads the field {name!r}, but the source has only {list(fields)}. "
            f"Name the right one with {argument}="
        )
    if field_kind(fields[name]) not in ("bytes", "number"):
        raise FieldError(
            f"The field {name!r} holds neither a file's bytes nor an array. If it holds paths, "
            "load them with read_manifest(files=...) or .map"
        )
    return fields[name]


def on_device(node: Any) -> Any:
    return node.gpu() if decoder_device() == "mixed" else node


@unconverted
def with_others(fields: Mapping[str, Any], made: Mapping[str, Any]) -> dict[str, Any]:
    """What a preset made, and the other fields that can become arrays."""
    for name in made:
        if name.endswith("_length") and name in fields:
            raise FieldError(f"The preset adds the field {name!r}, which the records already have. Rename theirs")
    kept = {name: node for name, node in flatten(fields).items() if name in made or field_kind(node) == "number"}
    note_preset(made, returned := {**kept, **made})
    return returned


def number_in(name: str, value: Any, least: float, most: float) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not least <= float(value) <= most:
        raise ValueError(f"{name} must be between {least:g} and {most:g}, not {value!r}")
    return float(value)


def interval(name: str, value: Any, most: float) -> tuple[float, float]:
    try:
        low, high = map(float, value)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a pair of numbers, (lowest, highest), not {value!r}") from None
    if not 0 < low <= high <= most:
        raise ValueError(f"{name} must have 0 < lowest <= highest <= {most:g}, not {value!r}")
    return low, high
