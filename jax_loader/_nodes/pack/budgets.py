"""The room that a row has for each field, from one length or a dict of them."""

from collections.abc import Sequence
from typing import Any

from jax_loader._base.checks import whole_number
from jax_loader._base.columns import is_loss_mask
from jax_loader._base.errors import FieldError
from jax_loader._base.nesting import by_field, is_under
from jax_loader._nodes.pack.images import ImageFields, parent_of
from jax_loader._nodes.pack.targets import TOKEN_FIELDS

EVERY_FIELD = ""


class Budgets:
    """Patches and grids that have no budget get as much room as the tokens could ever call for.

    Args:
        action: The step's name, for errors.
        images: The fields that hold images.
        records: The most records in a row, if that is limited.

    Attributes:
        widths: By budget, sorted by name, with those of images last.
        derived: The budgets that the user did not give.
    """

    def __init__(self, action: str, length: Any, images: Sequence[ImageFields], records: int | None) -> None:
        self._action = action
        given = {name: whole_number(f"{action}'s length", it, 1, 2**31 - 1) for name, it in by_field(length).items()}
        if not given:
            raise ValueError(f"{action} needs a length, or a budget for at least one field")
        # These hold nothing but their own field.
        self._reserved = {name for own in images for name in (own.grid, own.tokens and own.patches) if name}
        self.widths = dict(given)
        for own in images:
            if own.tokens:
                self.widths.setdefault(own.patches, self.width_of(own.tokens) * own.facts.merged)
            if own.grid:
                most = records if records and not own.tokens else self.width_of(own.patches) // own.facts.merged
                self.widths.setdefault(own.grid, max(most, 1))
        self.widths = dict(sorted(self.widths.items(), key=lambda it: (it[0] in self._reserved, it[0])))
        self.derived = self.widths.keys() - given.keys()

    def width_of(self, name: str) -> int:
        return self.widths[self.of(name)]

    def of(self, name: str) -> str:
        """A field's own budget, or else the only one, the one whose name it extends, or the one in its own dict."""
        if name in self.widths:
            return name
        budgets, parent = sorted(self.widths.keys() - self._reserved), parent_of(name)
        beside = [budget for budget in budgets if parent_of(budget) == parent]
        of_tokens = is_loss_mask(name) or name.rpartition("/")[2] in ("labels", "targets")
        for found in (
            budgets,
            [budget for budget in budgets if is_under(name, budget)][-1:],
            [budget for budget in budgets if name.startswith(budget + "_")],
            beside,
            [budget for budget in beside if of_tokens and budget.rpartition("/")[2] in TOKEN_FIELDS],
        ):
            if len(found) == 1:
                return found[0]
        other = "pass max_segments= if it is one number for each record" if self._action == "pack" else "pass fields="
        raise FieldError(
            f"{self._action} cannot tell which of {list(self.widths)} the field {name!r} goes with. Give it a budget "
            f"too, {other}, or leave it out with .select"
        )
