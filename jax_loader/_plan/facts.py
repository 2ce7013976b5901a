"""What a step declares about itself and about its rows. Other steps decide by these, never by its class or `kind`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from jax_loader._base.columns import Indices
from jax_loader._plan.permutation import Stripes

UnitKeys: TypeAlias = NDArray[np.uint64]
# `record_keys(leaf, records)` gives a key for each of these records of a leaf: from its name, content or number.
RecordKeys: TypeAlias = Callable[[Any, Indices], UnitKeys]
# `units(offsets, record_keys)` gives a key for each row. Rows that share data have equal keys.
Units: TypeAlias = Callable[[Indices, RecordKeys], UnitKeys]


@dataclass(frozen=True)
class Traits:
    """What one step does. They are its own, and say nothing of the steps before it."""

    traceable: bool = False  # It has `trace`.
    selects: bool = False  # It only chooses rows or fields, whatever they hold.
    permutes: bool = False  # It gives each of its input's rows once, in an order drawn from the seed.
    splits: bool = False  # It gives one part of a split.
    passes_columns: bool = False  # It never looks at the values of a column, so that may be `ByteRanges`.
    reorders: bool = False  # Its order changes with the epoch or the seed.
    randomises: bool = False  # Its values do.
    adapts: bool = False  # A stream that can go on from a cursor which other settings made.
    adopts: bool = False  # A stream that can take over the place of one input, from a graph that had only that.
    excludes: bool = False  # It passes over a set of records, and can do so in each stripe apart.
    reads_to_plan: bool = False  # It reads records while it plans, so a bad one cannot be replaced.
    keeps_records: bool = False  # It holds records or downloads for later rows, so it runs in one process.
    batch_rows: int = 0  # It runs a model on so many rows at once, and another accelerator rounds it differently.
    striped: bool = False  # Its inputs are copies of one chain, one for each stripe, and go by its own path.
    calls_user_code: bool = False  # A leaf whose records come from the user's code.
    tokenizes: tuple[str, int] | None = None  # The field whose text it turns into `tokens`, and how many ids it adds.
    traced_code: tuple[Any, ...] = ()  # Users' functions that its traced form calls.


class ImageFacts(NamedTuple):
    """A field's part in a record's images. The three that go together lie in one dict."""

    role: Literal["tokens", "patches", "grid"]
    merged: int  # Patches for each placeholder.
    token: int | None = None  # The placeholder's id.
    margins: tuple[int, int] = (0, 0)  # Tokens that open and close an image, around its placeholders.


@dataclass(frozen=True)
class FieldFacts:
    classes: tuple[str, ...] | None = None  # The names that its numbers stand for.
    ends: frozenset[int] = frozenset()  # The ids that `tokenize` put before and after each document.
    dtype: np.dtype[Any] | None = None  # Where it is known without reading.
    mapped: bool = False  # The user's code may have changed its values since these facts were stated.
    images: ImageFacts | None = None


class NoUnits(Exception):
    """Some rows belong to several units, so no split can keep the units apart."""


@dataclass(frozen=True)
class Facts:
    """What a step's rows are. Each step derives them from those of its inputs, and reads nothing for that.

    Attributes:
        units: The unit that each row belongs to, which `split` keeps on one side: a record, an episode or a sequence.
            `None` where a row has no one unit. Only an indexed source has them.
        overlap: The step that made several rows share a unit or its data. It is empty if rows are independent.
        repeats: Several rows of one epoch may come from one record.
        starts: Gives the first row of each sequence, within which neighbours follow each other. Or else it is text:
            the step that took the rows out of sequence.
        run: Each run of so many rows, from an epoch's start, must stay together.
        copies: Each run of so many rows may be copies of one row. It divides `run`.
        splits: How many splits the rows have been through.
        classes: The names of the labels.
        fields: What is known of single fields, by name.
        padding: Gives the value with which each padded field is padded. It reads a record, to learn the fields.
        packed_records: How many records were packed to make the rows, if they are packed.
        chunk_rows: So many neighbouring records are stored and decompressed together.
        blocks: Gives the first row of each stored block, and the end of the last. Where a step has changed the number
            of rows since, they are only in proportion.
        reads_ahead: Its blocks are fetched whole, which is worth starting before they are needed.
        stripes: How its rows are assigned to the stripes that `mix` and `pack` keep.
        whole: The source of which its rows are one stripe.
        cheap_rereads: Reading a row again costs less than remembering it.
    """

    units: Units | None = None
    overlap: str = ""
    repeats: bool = False
    starts: Callable[[], Indices] | str = dataclasses.field(default=lambda: np.zeros(1, np.int64))
    run: int = 1
    copies: int = 1
    splits: int = 0
    classes: tuple[str, ...] | None = None
    fields: Mapping[str, FieldFacts] = dataclasses.field(default_factory=dict)
    padding: Callable[[], Mapping[str, Any]] = dict
    packed_records: int | None = None
    chunk_rows: int | None = None
    blocks: Callable[[], Indices | None] = dataclasses.field(default=lambda: None)
    reads_ahead: bool = False
    stripes: Stripes | None = None
    whole: Any = None
    cheap_rereads: bool = False

    def but(self, **changes: Any) -> Facts:
        return dataclasses.replace(self, **changes)

    def field(self, name: str) -> FieldFacts:
        return self.fields.get(name, FieldFacts())

    def with_field(self, name: str, **changes: Any) -> Facts:
        return self.but(fields={**self.fields, name: dataclasses.replace(self.field(name), **changes)})

    def with_every_field(self, **changes: Any) -> Facts:
        return self.but(fields={name: dataclasses.replace(own, **changes) for name, own in self.fields.items()})

    def with_fields_moved(self, move: Callable[[str], str | None]) -> Facts:
        """`move(name)` gives a field's new name, or `None` if it is dropped."""

        def moved(by_name: Mapping[str, Any]) -> dict[str, Any]:
            return {new: own for name, own in by_name.items() if (new := move(name)) is not None}

        return self.but(fields=moved(self.fields), padding=lambda: moved(self.padding()))

    def at_rows(self, source: Callable[[Indices], Indices]) -> Facts:
        """The facts of a step whose rows at some offsets come from its input's rows at `source(offsets)`."""
        units = self.units
        return self.but(units=units and (lambda offsets, record_keys: units(source(offsets), record_keys)))

    def blocks_of(self, length: int) -> Indices | None:
        """`blocks` among so many rows. Chunks serve where a reader states nothing else."""
        if (bounds := self.blocks()) is None:
            return None if self.chunk_rows is None else np.append(np.arange(0, length, self.chunk_rows), length)
        if bounds[-1] in (0, length):
            return bounds
        return (bounds.astype(object) * length // int(bounds[-1])).astype(np.int64)

    def refuse_to_break_runs(self, action: str, fix: str) -> None:
        if self.run > 1:
            raise ValueError(
                f"{action} would break up the runs of {self.run} rows that an earlier step keeps together. {fix}, "
                "or pass keep_runs=False to that step"
            )


def common_facts(children: Iterable[Facts]) -> Facts:
    """What holds for rows that come from any of these inputs."""
    children = list(children)
    fields: dict[str, FieldFacts] = {}
    for name, own in (item for child in children for item in child.fields.items()):
        first = fields.setdefault(name, own)
        fields[name] = FieldFacts(
            first.classes or own.classes,
            first.ends | own.ends,
            first.dtype if first.dtype is not None and first.dtype == own.dtype else None,
            first.mapped or own.mapped,
            first.images or own.images,
        )
    classes = {child.classes for child in children} - {None}
    packed = [child.packed_records for child in children if child.packed_records is not None]
    return Facts(
        overlap=next((child.overlap for child in children if child.overlap), ""),
        repeats=any(child.repeats for child in children),
        run=int(np.lcm.reduce([child.run for child in children])),
        copies=int(np.lcm.reduce([child.copies for child in children])),
        splits=sum(child.splits for child in children),
        classes=classes.pop() if len(classes) == 1 else None,
        fields=fields,
        padding=lambda: {name: value for child in children[::-1] for name, value in child.padding().items()},
        packed_records=sum(packed) if packed else None,
        reads_ahead=any(child.reads_ahead for child in children),
        cheap_rereads=all(child.cheap_rereads for child in children),
    )


def mixed_keys(keys: UnitKeys) -> UnitKeys:
    """SplitMix64's output function. Sums of its results make one key of several. Splits rest on it: it is frozen."""
    keys = keys + np.uint64(0x9E3779B97F4A7C15)
    keys = (keys ^ keys >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ keys >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return keys ^ keys >> np.uint64(31)
