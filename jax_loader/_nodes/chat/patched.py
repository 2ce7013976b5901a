"""`map(jl.vision.patches(...))`: an image to its patches, with no text."""

from collections.abc import Mapping
from typing import Any

from jax_loader._base.columns import Columns, Kind, Wanted, named
from jax_loader._base.errors import BadRecord, FieldError
from jax_loader._nodes.chat.images import Patcher
from jax_loader._nodes.select import check_fields
from jax_loader._plan.facts import Facts
from jax_loader._plan.node import Node
from jax_loader._plan.rows import flat_origins
from jax_loader._plan.stage import Stage, Staged
from jax_loader._plan.user_code import record_error

_MADE = "patches", "grid"


class Patched(Stage):
    kind = "image_patches"

    def __init__(self, upstream: Node, patcher: Patcher, field: str) -> None:
        super().__init__(upstream)
        check_fields(upstream, [field], "jl.vision.patches")
        self._patcher, self._field, self.user_code = patcher, field, (repr(patcher),)
        self.fields()

    def signature(self) -> str:
        return f"{self._patcher.signature()} of {self._field}"

    def fields(self) -> Mapping[str, Kind] | None:
        known = self.upstream.fields()
        return known and self._replaced(known, "number", "number")

    def facts(self) -> Facts:
        facts, images = super().facts(), self._patcher.facts()
        return facts.with_field("patches", images=images).with_field("grid", images=images._replace(role="grid"))

    def _replaced(self, columns: Mapping[str, Any], *made: Any) -> dict[str, Any]:
        kept = {name: column for name, column in columns.items() if name != self._field}
        if taken := [name for name in _MADE if name in kept]:
            raise FieldError(f"jl.vision.patches makes the field {taken[0]!r}, which the records have. Rename theirs")
        return dict(zip(_MADE, made, strict=True)) | kept

    def apply(self, rows: Staged, wanted: Wanted) -> Columns:
        if wanted is not None and set(_MADE).isdisjoint(wanted):
            return rows.inner.read(wanted)
        columns = rows.inner.read(wanted and tuple({self._field if it in _MADE else it: None for it in wanted}))
        with rows.scope.runtime.meter.timing(rows.node_id, len(rows)):
            images, patches, grids = named(columns, (self._field,), len(rows))[self._field], [], []
            for image, origins in zip(images, rows.origins(), strict=True):
                try:
                    made, grid = self._patcher.planned([image], flat_origins([origins])[0])
                except BadRecord as error:
                    raise record_error(origins, str(error)) from error.__cause__
                patches.append(made)
                grids.append(grid)
        return named(self._replaced(columns, patches, grids), wanted, len(rows))
