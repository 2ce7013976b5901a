"""Several presets as one transform."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jax_loader._base.errors import FieldError
from jax_loader._base.nesting import flatten, under_any
from jax_loader._transform.graph import Transform
from jax_loader._transform.presets import Preset, field_of, with_others
from jax_loader._transform.recording import field_kind, unconverted
from jax_loader.vision._host import HostPainter, runs_on_host
from jax_loader.vision._painting import GraphPainter, Painter
from jax_loader.vision._preset import ImagePreset


def compose(**presets: Transform) -> Transform:
    """Joins several presets into one transform. Each keyword names the field of the batch that its preset makes.

    Each preset has its own draws, and a file that several read is decoded once. The fields that they read are left out
    of the batch, and other numeric fields pass through. Boxes, labels and masks keep their names, unless several
    presets make them: then each is named `<keyword>_<name>`.

    Example:
        >>> crops = jl.vision.compose(large=jl.vision.views(32, 2), small=jl.vision.views(16, 4, scale=(0.05, 0.3)))
        >>> spec = jl.read_images("data/train").compiled(4, transform=crops).spec
        >>> spec["large"].shape, spec["small"].shape
        ((4, 2, 32, 32, 3), (4, 4, 16, 16, 3))
    """
    if not presets:
        raise TypeError("compose needs at least one preset, such as compose(top=jl.vision.train(224, field='camera'))")
    checked = {}
    for name, preset in presets.items():
        if not isinstance(preset, ImagePreset):
            raise TypeError(
                f"compose takes single presets, such as jl.vision.train(224), and {name}= is {preset!r:.80}"
            )
        checked[name] = preset
    return Composed(tuple(checked.items()))


@dataclass(frozen=True)
class Composed(Preset):
    presets: tuple[tuple[str, ImagePreset], ...]

    @property
    def box_fields(self) -> tuple[str, str]:  # type: ignore[override]
        return self.presets[0][1].box_fields

    def mean_and_std(self, field: str) -> tuple[Any, Any] | None:
        return next((preset.mean_and_std(field) for name, preset in self.presets if name == field), None)

    def __call__(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        return self._painted(fields, GraphPainter(self._shared(fields)))

    def on_cpu(self) -> Transform | None:
        return self._on_host if runs_on_host([it for _, preset in self.presets for it in preset.steps()]) else None

    def _on_host(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        return self._painted(fields, HostPainter())

    @unconverted
    def _shared(self, fields: Mapping[str, Any]) -> list[Any]:
        readers = Counter(preset.field for _, preset in self.presets)
        return [field_of(fields, name) for name, count in readers.items() if count > 1]

    def _painted(self, fields: Mapping[str, Any], painter: Painter) -> dict[str, Any]:
        results = []
        for _, preset in self.presets:
            results.append(preset.made(fields, painter))  # DALI must convert each call.
        return self._joined(fields, results)

    @unconverted
    def _joined(self, fields: Mapping[str, Any], results: list[dict[str, Any]]) -> dict[str, Any]:
        makers = Counter(name for result in results for name in result)
        made: dict[str, Any] = {}
        for (keyword, preset), result in zip(self.presets, results, strict=True):
            for name, node in result.items():
                if name in (preset.field, f"{preset.field}_length"):
                    new_name = keyword + name.removeprefix(preset.field)
                else:
                    new_name = f"{keyword}_{name}" if makers[name] > 1 else name
                if made.setdefault(new_name, node) is not node:
                    raise FieldError(f"Two presets of compose would make the field {new_name!r}. Change a keyword")
        others = {name: node for name, node in flatten(fields).items() if name not in makers}
        if hidden := [name for name in under_any(others, made) if field_kind(others[name]) == "number"]:
            raise FieldError(
                f"compose would replace the field {hidden[0]!r}, which none of its presets reads. If one should, "
                f"give it field={hidden[0]!r}. Otherwise change the keyword, or leave the field out with .select"
            )
        return with_others(others, made)
