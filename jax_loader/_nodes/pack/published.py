"""Each document's number of tokens, as one more published index of its shards."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._base.errors import isolate_bad_rows
from jax_loader._base.reporting import warn
from jax_loader._fingerprint.data import Data, Vocabulary
from jax_loader._fingerprint.hashing import fingerprint
from jax_loader._fingerprint.steps import Fingerprint
from jax_loader._nodes.leaves.leaf import leaves_of
from jax_loader._nodes.pack.layout import BAD
from jax_loader._nodes.pack.lengths import UNKNOWN
from jax_loader._nodes.pack.settings import Packing
from jax_loader._plan.graph import inputs
from jax_loader._plan.indexed import locate_records
from jax_loader._plan.node import Node
from jax_loader._plan.rows import BufferedRows, Rows
from jax_loader._plan.scope import Runtime, Scope
from jax_loader._plan.stage import Stage, Staged
from jax_loader._storage.array_file import Found, values_of
from jax_loader._storage.arrays import locate
from jax_loader._storage.files import FileSet
from jax_loader._storage.index import shard_index
from jax_loader._storage.published import Published
from jax_loader._storage.scanning import Spans

_VERSION, _COUNTS = 1, "tokens"
_AT_ONCE = 1024  # Documents.
_opened: weakref.WeakValueDictionary[tuple[int, str], _Counts] = weakref.WeakValueDictionary()  # Packers share them.


class _Address(NamedTuple):
    kind: str
    files: FileSet
    bounds: Indices


def _address(leaf: Node, field: str, tokenize: Node) -> _Address | None:
    """It leaves out `bos` and `eos`, so that one index serves them all."""
    if (
        inputs(leaf)
        or not (leaves := leaves_of(leaf))
        or not (shards := (reader := leaves[0].data)._files_and_bounds())
    ):
        return None
    parts = reader._depends_on()
    if (reader.fields() or {}).get(field) != "text" and any(isinstance(it, Data) for it in parts[1:]):
        return None  # The text may lie in other files, whose changes the index would not see.
    code = Fingerprint({"": (reader.kind, field, *parts, *tokenize.user_code)}).code
    return _Address(f"lengths {fingerprint(code)}", *shards)


def index_lengths(tokenize: Stage) -> Indices:
    """Counts the tokens of a leaf's records, which `tokenize` follows with no `bos` or `eos`. For `publishing()`."""
    field, _ = tokenize.traits.tokenizes or ("", 0)
    if (address := _address(tokenize.upstream, field, tokenize)) is None:
        raise ValueError(
            f"Lengths can be published only for text that lies in the shards themselves, and {field!r} of "
            f"{tokenize.upstream.label()} does not. Name another field, or store the tokens with .cache(folder)"
        )
    if (tokenize.upstream.fields() or {}).get(field) == "number":
        raise ValueError(f"The field {field!r} holds numbers, not text. Name the text with --field")
    if not any(isinstance(it, Vocabulary) for it in tokenize.user_code):
        raise ValueError(
            "This tokenizer gives other ids each time, so its lengths cannot be stored. Turn off its dropout"
        )
    kind, files, bounds = address
    spans = Spans(functools.partial(_is_local, files), _joined)
    scan = functools.partial(_scan, tokenize, bounds)
    index = shard_index(kind, _VERSION, files, scan, by_record=(_COUNTS,), spans=spans)
    index.fetch(np.arange(len(files)))
    return index[_COUNTS]  # type: ignore[no-any-return]


def _is_local(files: FileSet, number: int) -> bool:
    """Only such a file is divided among workers, each of which might otherwise download it whole."""
    return files.local


def _scan(tokenize: Node, bounds: Indices, files: FileSet, number: int, *span: int) -> Found:
    """A `span` of the file's bytes stands for the same share of its records."""
    first, count = int(bounds[number]), int(bounds[number + 1] - bounds[number])
    start, stop = (count * at // files.size(number) for at in span) if span else (0, count)
    counts = np.full(stop - start, BAD, np.int32)
    with Runtime(1) as runtime:
        for at in range(0, len(counts), _AT_ONCE):
            own = counts[at : at + _AT_ONCE]
            documents = locate_records(tokenize, Scope(runtime), first + start + at + np.arange(len(own)))
            for rows, found in isolate_bad_rows(functools.partial(_counted, documents), len(own)):
                own[rows] = BAD if isinstance(found, Exception) else found
    return {_COUNTS: counts}


def _counted(documents: Rows, rows: slice) -> list[int]:
    return list(map(len, documents.pick(rows).read(None)["tokens"]))


def _joined(spans: list[Found]) -> Found:
    return {_COUNTS: np.concatenate([span[_COUNTS] for span in spans])}


def published_lengths(packing: Packing, leaf: Node, stages: Sequence[Stage]) -> Callable[[Indices], Indices] | None:
    """For the records of `leaf` after `stages`, if those only tokenise, choose and rename fields."""
    found = next(((at, it.traits.tokenizes) for at, it in enumerate(stages) if it.traits.tokenizes), None)
    if found is None or len(packing.budgets) > 1:
        return None
    (at, (field, added)), (budget,) = found, packing.budgets
    names = packing.candidates(budget, stages[-1].fields() or [budget or "tokens"])
    if not names or _field_before(stages[at + 1 :], names[0]) != "tokens":
        return None
    if not (text := _field_before(stages[:at], field)) or not (address := _address(leaf, text, stages[at])):
        return None
    if (counts := _opened.get(key := (id(address.files), address.kind))) is None:
        published = Published(address.files, fingerprint(address.kind, _VERSION), (_COUNTS,), quiet=False)
        if published.complaint:
            warn(
                f"The index of lengths published for {address.files.location} {published.complaint}, so hosts measure "
                "what it lacks as they go. Run `jax-loader index --tokenizer` on the data again"
            )
        if not published.covered.any():
            return None
        counts = _opened[key] = _Counts(published, address.bounds)
    return functools.partial(counts.at, added)


class _Counts:
    """A shard's part is fetched at first use. Nothing is measured here: what the index lacks is `UNKNOWN`."""

    def __init__(self, published: Published, bounds: Indices) -> None:
        def unknown(numbers: Indices) -> list[Found]:
            return [{_COUNTS: np.broadcast_to(np.int32(UNKNOWN), int(size))} for size in np.diff(bounds)[numbers]]

        arrays, self._parts = published.open(unknown)
        self._counts, self._bounds = values_of(arrays)[_COUNTS], bounds

    def at(self, added: int, records: Indices) -> Indices:
        if self._parts:
            self._parts.fetch(locate(self._bounds, records))
        counts = self._counts[records].astype(np.int64)
        return np.where(counts < 0, counts, counts + added)[:, None]


def _field_before(stages: Sequence[Stage], field: str) -> str | None:
    """The name that a field had before these stages, if they pass its lengths on."""
    rows: Rows = (probe := _Probe())
    with Runtime(1) as runtime:
        for stage in stages:
            rows = Staged(stage, Scope(runtime), rows, np.arange(0), np.arange(0))
        return None if rows.lengths(field) is None else probe.asked


class _Probe(BufferedRows):
    def __init__(self) -> None:
        super().__init__({}, np.arange(0), lambda _: [])
        self.asked = ""

    def lengths(self, field: str) -> Indices:
        self.asked = field
        return np.arange(0)
