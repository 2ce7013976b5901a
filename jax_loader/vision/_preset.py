"""What all presets for images and video share."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any

from jax_loader._transform.graph import Transform
from jax_loader._transform.presets import Preset, with_others
from jax_loader.vision._augment.steps import Step
from jax_loader.vision._host import HostPainter, runs_on_host
from jax_loader.vision._output import Output
from jax_loader.vision._painting import GraphPainter, Painter


class ImagePreset(Preset, abc.ABC):
    field: str
    output: Output

    @abc.abstractmethod
    def made(self, fields: Mapping[str, Any], painter: Painter) -> dict[str, Any]:
        """The preset's own `field`, and those that go with it, such as boxes."""

    def steps(self) -> Sequence[Step]:
        """All of its augmentations."""
        return ()

    def __call__(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        return with_others(fields, self.made(fields, GraphPainter()))

    def on_cpu(self) -> Transform | None:
        return self._on_host if runs_on_host(self.steps()) else None

    def _on_host(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        return with_others(fields, self.made(fields, HostPainter()))

    def mean_and_std(self, field: str) -> tuple[Any, Any]:
        return self.output.mean, self.output.std
