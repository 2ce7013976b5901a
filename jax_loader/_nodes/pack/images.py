"""The fields that hold a record's images, which `pack` and `pad` size together and cut together."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from jax_loader._base.errors import BadRecord, FieldError
from jax_loader._plan.facts import ImageFacts
from jax_loader._plan.node import Node
from jax_loader._plan.probe import flat_fields_of


class ImageFields(NamedTuple):
    """The names of some patches, and of the grids and the tokens that go with them, if the records have those."""

    patches: str
    grid: str | None
    tokens: str | None
    facts: ImageFacts

    def kept(self, record: Mapping[str, Any], widths: Mapping[str, int], *, left: bool) -> dict[str, int]:
        """The lengths that leave each field within its width, and each image whole or gone. Raises `BadRecord`."""
        own = [name for name in (self.tokens, self.patches, self.grid) if name]
        most = {name: min(len(record[name]), widths.get(name, len(record[name]))) for name in own}
        if all(most[name] == len(record[name]) for name in own):
            return {}
        if self.tokens is None or self.grid is None:
            raise BadRecord(
                f"it is too long, and its {self.patches!r} can be cut only beside the tokens and the grid that chat "
                "gives. Make room for it, lower max_patches, or drop such records"
            )
        if padded := [name for name in own if f"{name}_length" in record]:
            raise BadRecord(
                f"it is too long, and its {padded[0]!r} is padded already, so its images cannot be cut. "
                f"Pad all at once, as in pad({dict.fromkeys(own[:2], 1024)}, truncate=True)"
            )
        step, merged = -1 if left else 1, self.facts.merged
        sizes = np.reshape(record[self.grid], (-1, 2))[::step].prod(1)
        ends, (before, after) = sizes.cumsum(), self.facts.margins[::step]
        places = np.flatnonzero(np.asarray(record[self.tokens])[::step] == self.facts.token)
        if not len(places) * merged == sizes.sum() == len(record[self.patches]):
            raise BadRecord(f"its {len(places):,} placeholders, its {self.grid!r} and its {self.patches!r} disagree")
        fits = (places[ends // merged - 1] + after < most[self.tokens]) & (ends <= most[self.patches])
        count = min(int(fits.sum()), most[self.grid])
        patches = int(sizes[:count].sum())
        room = max(int(places[patches // merged]) - before, 0) if count < len(sizes) else most[self.tokens]
        return {self.tokens: min(room, most[self.tokens]), self.patches: patches, self.grid: count}


def image_fields(upstream: Node) -> list[ImageFields]:
    """One for each dict of fields that has patches."""
    fields = upstream.facts().fields
    stated = {name: own.images for name, own in fields.items() if own.images}
    if any(fields[name].mapped for name in stated):
        present = flat_fields_of(upstream)
        stated = {name: own for name, own in stated.items() if name in present}
    names = {(parent_of(name), own.role): name for name, own in stated.items()}
    return [
        ImageFields(name, names.get((parent, "grid")), names.get((parent, "tokens")), stated[name])
        for (parent, role), name in names.items()
        if role == "patches"
    ]


def refuse_unknown_images(known: Collection[ImageFields], record: Mapping[str, Any], suspected: bool) -> None:
    """A `map` or a file may keep the fields of a conversation's images, and lose what ties them to its tokens.

    Args:
        suspected: Some field is stated to hold placeholders.
    """
    for name in record.keys() - {own.patches for own in known}:
        beside = name.removesuffix("patches")
        looks_like_them = beside != name and {beside + "grid", beside + "tokens"} <= record.keys()
        if looks_like_them or (suspected and not known and np.ndim(record[name]) > 1):
            raise FieldError(
                f"Truncation could separate the images in {name!r} from their placeholders. pack can match them only "
                'in the fields that chat made. Rename those with .rename and not in a map, or pack with overlong="drop"'
            )


def parent_of(name: str) -> str:
    return name.rpartition("/")[0]
