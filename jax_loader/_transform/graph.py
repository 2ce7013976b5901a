"""What the loader knows of a transform once it has been traced."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import numpy as np

from jax_loader._base.columns import Column, Columns
from jax_loader._base.errors import FieldError
from jax_loader._base.nesting import under_any

Transform: TypeAlias = Callable[[dict[str, Any]], Mapping[str, Any]]
HardwareDecoding: TypeAlias = bool | Literal["exact"]


class Feed(NamedTuple):
    """One field of one source: 0 is the root, and co-sources count from 1."""

    source: int
    field: str
    prepare: Callable[..., Column] | None = None  # Checks or converts the column before it is fed.
    own_input: bool = False  # Whether it goes to the user's own `fn.external_source`, which has the field's name.
    # Set for images that the host executor opens, as they are stored or by their EXIF tag. DALI is fed their shapes.
    opened: Literal["stored", "upright"] | None = None
    beside: tuple[Feed, ...] = ()  # Other fields, whose columns `prepare` is given too.

    @property
    def plain(self) -> Feed:
        return self._replace(prepare=None, opened=None, beside=())

    @property
    def name(self) -> str:
        if self.own_input:
            return self.field
        prepared = f" prepared {id(self.prepare)}" if self.prepare else ""
        return f"source {self.source} field {self.field}{prepared}{f' {self.opened}' if self.opened else ''}"

    def column(self, columns: Sequence[Columns]) -> Column:
        """`columns` has those of each source."""
        if self.field not in columns[self.source]:
            raise FieldError(f"The transform uses the field {self.field!r}, which these records lack")
        column = columns[self.source][self.field]
        return self.prepare(self.field, column, *(it.column(columns) for it in self.beside)) if self.prepare else column


def is_feed(value: Any) -> bool:
    return isinstance(value, Feed)


class Normalisation(NamedTuple):
    """Turns uint8 pixels into `((pixels - mean) * scale).astype(dtype)`, computed in float32."""

    mean: tuple[float, ...]
    scale: tuple[float, ...]
    dtype: str


class HostField(NamedTuple):
    """A field that DALI only draws for. The transform then needs `executor`, which alone knows how to call `make`."""

    executor: Callable[..., Any]
    make: Callable[..., np.ndarray]
    inputs: Any  # A pytree of nodes. In a `Graph`, a computed node has given way to its name, and a field to its feed.
    normalisation: Normalisation | None  # Its last step, which a device can take over.


@dataclasses.dataclass(frozen=True)
class Graph:
    names: tuple[str, ...]  # The batch's fields, in the transform's order. Each is in one of the next four.
    computed: dict[str, Any] = dataclasses.field(default_factory=dict)  # DALI nodes.
    passed: dict[str, Feed] = dataclasses.field(default_factory=dict)  # These never enter DALI.
    constants: dict[str, Any] = dataclasses.field(default_factory=dict)
    on_host: dict[str, HostField] = dataclasses.field(default_factory=dict)
    executor: Callable[..., Any] | None = None  # The class that runs it, unless DALI makes every field.
    # Fields of `on_host` that are made as uint8, for the loader to normalise on the device.
    normalisations: dict[str, Normalisation] = dataclasses.field(default_factory=dict)
    # For each field that is made from images, the plain feeds that hold those.
    pictures: dict[str, set[Feed]] = dataclasses.field(default_factory=dict)
    # Computed fields that are delivered in a dtype which DALI lacks.
    casts: dict[str, Any] = dataclasses.field(default_factory=dict)
    padding: dict[str, int] = dataclasses.field(default_factory=dict)  # For masked rows, where that is not zero.
    # By a name in `computed`, what checks its values and returns the number of rows that were cut short.
    watches: dict[str, Callable[[np.ndarray], int]] = dataclasses.field(default_factory=dict)
    feeds: tuple[Feed, ...] = ()  # What `computed` or `routine` needs.
    images: frozenset[Feed] = frozenset()  # The feeds that reach an image decoder.
    sounds: frozenset[Feed] = frozenset()  # Likewise for an audio decoder.
    only_parsed: frozenset[str] = frozenset()  # The inputs, by name, of which no output can be a view.
    screenable: bool = True  # Whether checking `images` finds every row that an image decoder would refuse at once.
    bound_by_first_run: bool = False  # Whether a pipeline is exact only for runs no larger than its first.
    python_operators: tuple[str, ...] = ()  # The names of those that call the user's code.
    random_states: dict[int, str] = dataclasses.field(default_factory=dict)  # The input for each key, by its number.
    operators: tuple[Any, ...] = ()
    side_effects: tuple[Any, ...] = ()
    co_sources: tuple[Any, ...] = ()
    pipeline: Any = None  # Never run. Its operators hold only weak references to it.
    routine: Any = None  # A dynamic transform, which makes every field that is not `passed`.

    def keeping(self, host: Sequence[str], of_root: Sequence[str]) -> Graph:
        """The graph for a loader with these fields on the `host`. Those `of_root` pass through, or it makes them."""
        passed = {name: Feed(0, name) for name in of_root if name not in self.names}
        kept = under_any(self.normalisations, host)
        return dataclasses.replace(
            self,
            names=(*passed, *self.names),
            passed=passed | self.passed,
            normalisations={name: it for name, it in self.normalisations.items() if name not in kept},
        )

    @property
    def threaded(self) -> bool:
        """Whether its work releases the GIL, so that prefetch threads always pay."""
        return bool(self.computed or self.on_host)

    @functools.cached_property
    def wanted(self) -> dict[int, tuple[str, ...]]:
        """The fields in use, by source."""
        feeds = (*self.feeds, *self._seen)
        return {it.source: tuple(dict.fromkeys(own.field for own in feeds if own.source == it.source)) for it in feeds}

    @functools.cached_property
    def unseen(self) -> set[tuple[int, str]]:
        """The source and the name of each field that is only fed to DALI, as it is."""
        return {it[:2] for it in self.feeds} - {it[:2] for it in self._seen}

    @property
    def _seen(self) -> list[Feed]:
        """The feeds whose columns some Python code takes."""
        converted = [feed for feed in self.feeds if feed != feed.plain or self.routine]
        beside = [other for feed in converted for other in feed.beside]
        return [*converted, *beside, *self.passed.values(), *self.host_feeds]

    @functools.cached_property
    def host_feeds(self) -> list[Feed]:
        """What `on_host` needs."""
        return list(filter(is_feed, jax.tree.leaves([it.inputs for it in self.on_host.values()], is_feed)))
