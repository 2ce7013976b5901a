"""What Parquet and Arrow files share: shards of blocks, whose columns decode to Arrow arrays."""

from __future__ import annotations

import abc
import contextlib
import functools
import itertools
import operator
import posixpath
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_loader._base.columns import MISSING, Columns, Indices, Kind, Wanted, interleave
from jax_loader._base.errors import LoaderError
from jax_loader._base.threads import run_all
from jax_loader._formats.arrow.media import NamedMedia, fetch_media, named_media
from jax_loader._formats.arrow.schema import Decoding, Field, FieldType, Schemas, has_values, innermost, pa
from jax_loader._formats.arrow.values import Values, chunked, values_of, with_json
from jax_loader._nodes.leaves.reader import FileReader, ReaderTraits
from jax_loader._storage.arrays import Strings, bounds_of, groups, locate
from jax_loader._storage.blocks import BlockCache
from jax_loader._storage.confinement import DatasetFolder
from jax_loader._storage.files import FileSet
from jax_loader._storage.index import Found, Index, dataset_index, shard_index
from jax_loader._storage.listing import Options, is_url

_memory = operator.itemgetter(1)
Block = tuple[dict[str, Values], int]  # Its fields, and the memory that they hold.
_REMOTE_BLOCKS_AT_ONCE = 8


class TableSettings(NamedTuple):
    """The arguments that `read_parquet` and `read_arrow` share."""

    python_values: bool = True
    trust_paths: bool = False
    dataset: DatasetFolder | None = None  # The Hugging Face or LeRobot dataset that the files are part of.
    advice: str = "Pass python_values=False to the reader"  # How the user turns `python_values` off.


DEFAULTS = TableSettings()


@contextlib.contextmanager
def naming_the_file(files: FileSet, number: int, format_: str) -> Iterator[None]:
    """Gives pyarrow's complaints the name of their file."""
    try:
        yield
    except LoaderError:
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        cause = str(error).strip().rstrip(".")
        if files.read(number, 0, 24) == b"version https://git-lfs.":
            cause = "it is a Git LFS pointer, so run `git lfs pull`"
        raise LoaderError(
            f"{files.path(number)} cannot be read as {format_}: {cause}. Check that it is complete, or copy it again"
        ) from error


def describe(schema: Any, rows: list[int]) -> dict[str, Any]:
    """What the index keeps of one file, which has blocks of so many `rows`."""
    if not 0 <= min(rows, default=0) <= sum(rows) < 2**56:
        raise ValueError("its row counts are damaged")
    return {"schema": Strings.of([schema.serialize().to_pybytes()]), "rows": np.array(rows, np.int64)}


class TableReader(FileReader):
    format: str
    counts_in_footer = False

    def __init__(
        self, files: FileSet, scan: Callable[[FileSet, int], Found], options: Options, settings: TableSettings
    ) -> None:
        pa.load()
        self._settings = settings
        if settings.dataset:
            settings.dataset.check_links(files)
        super().__init__(files)
        self.index, self._options = shard_index(self.kind, 1, files, scan, quick=self.counts_in_footer), options
        self._first_block = np.array(self.index.bounds("rows"))
        self._block_bounds = bounds_of(self.index["rows"])
        self.bounds = self._block_bounds[self._first_block]
        decoding = Decoding(settings.python_values, any_json=settings.dataset is not None)
        self._schemas = Schemas(files, self.index["schema"], np.diff(self.bounds), self._has_values, decoding)
        if self._schemas.has_python_values:
            self._changed_default = settings.advice
        self.classes = self._schemas.classes
        self._traits = ReaderTraits(caches_blocks=True)
        self._cache = BlockCache(files.location, int(self.index["rows"].max(initial=0)))
        self._lengths: dict[str, Index | None] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_lengths": {}}

    @abc.abstractmethod
    def decode(self, number: int, block: int, fields: list[Field]) -> tuple[list[Any], int]:
        """One block of a file as record batches that have these fields, and the memory that they hold."""

    def guard(self, number: int) -> contextlib.AbstractContextManager[Any]:
        """Surrounds every use of a file's blocks."""
        if self.files.local:
            self.files.check(number)
        return contextlib.nullcontext()

    def may_lack_bytes(self, number: int, block: int, field: Field) -> bool:
        """False if a file's own statistics say that every row of this media field stores its bytes."""
        return True

    def _depends_on(self) -> tuple[Any, ...]:
        return self.files, self._settings.python_values, NamedMedia(self._named_media)

    def _blocks(self) -> Indices:
        return self._block_bounds[self._block_bounds <= len(self)]

    def _classes_by_field(self) -> Mapping[str, Sequence[str]]:
        return self._schemas.classes_by_field

    @property
    def types(self) -> Mapping[str, FieldType]:
        return self._schemas.holds

    def fields(self) -> Mapping[str, Kind]:
        return {name: holds.field_kind for name, holds in self._schemas.holds.items()}

    def read(self, indices: Indices, wanted: Wanted) -> Columns:
        names = self._schemas.usable(wanted)
        blocks = locate(self._block_bounds, indices)
        within = indices - self._block_bounds[blocks]

        def take(number: int, block: int, rows: Indices) -> tuple[Indices, Columns]:
            values, _ = self._cache.get((block, names), lambda: self._load(number, block, names), _memory, len(rows))
            picked = within[rows]
            lacking = [MISSING] * len(rows)
            return rows, {name: values[name].take(picked) if name in values else lacking.copy() for name in names}

        by_file: dict[int, list[tuple[int, Indices]]] = {}
        touched = groups(blocks)
        for number, part in zip(locate(self._first_block, np.unique(blocks)).tolist(), touched, strict=True):
            by_file.setdefault(number, []).append(part)
        if not self.files.local:
            jobs = [(number, *part) for number, parts in by_file.items() for part in parts]
            return interleave(run_all(lambda job: take(*job), jobs, _REMOTE_BLOCKS_AT_ONCE), len(indices))
        taken = []
        for number, parts in by_file.items():
            with self.guard(number):
                taken += [take(number, *part) for part in parts]
        return interleave(taken, len(indices))

    def lengths(self, indices: Indices, field: str) -> Indices | None:
        if field not in self._schemas.holds or not self._schemas.holds[field].depth:
            return None
        if field not in self._lengths:
            scan = functools.partial(_scan_lengths, self, field)
            index = shard_index(f"{self.kind} lengths of {field}", 1, self.files, scan)
            # A null has no length. Without lengths it is read, and so reported.
            self._lengths[field] = index if len(index["lengths"]) == len(self) else None
        known = self._lengths[field]
        return None if known is None else known["lengths"][indices].astype(np.int64)

    def _has_values(self, places: list[tuple[int, Field]]) -> bool:
        def found(_: FileSet) -> Found:
            return {"found": np.array([any(self._file_has_values(*place) for place in places)])}

        files = self.files.subset([number for number, _ in places])
        return bool(dataset_index(f"{self.kind} has values in {places[0][1].path!a}", 1, files, found)["found"][0])

    def _file_has_values(self, number: int, field: Field) -> bool:
        rows = self.index["rows"][slice(*self._first_block[number : number + 2])]
        with naming_the_file(self.files, number, self.format), self.guard(number):
            filled = np.flatnonzero(rows).tolist()
            batches = (batch for block in filled for batch in self.decode(number, block, [field])[0])
            return any(has_values(batch.column(field.path[0]), field.path[1:]) for batch in batches)

    def _load(self, number: int, block: int, names: tuple[str, ...]) -> Block:
        stored = self._schemas.of_file(number)
        fields = {name: stored[name] for name in names if name in stored}
        if not fields:
            return {}, 0
        fetch = functools.partial(self._fetch_media, number)
        values: dict[str, Values] = {}
        with naming_the_file(self.files, number, self.format):
            batches, memory = self.decode(number, block - int(self._first_block[number]), list(fields.values()))
            bounds = bounds_of(batch.num_rows for batch in batches)
            if bounds[-1] != self.index["rows"][block]:
                raise ValueError(f"a block has {bounds[-1]:,} rows instead of {self.index['rows'][block]:,}")
            for batch in batches:
                batch.validate()
            for name, field in fields.items():
                dtype = self._schemas.holds[name].dtype
                chunks = [values_of(batch.column(field.path[0]), field.path[1:], dtype, fetch) for batch in batches]
                if self._settings.python_values and dtype == "float64" and field.holds.dtype in ("int64", "uint64"):
                    self._refuse_rounding(number, name, [batch.column(field.path[0]) for batch in batches], field)
                values[name] = with_json(chunks[0] if len(chunks) == 1 else chunked(chunks, bounds), field.json)
        return values, memory

    def _refuse_rounding(self, number: int, name: str, arrays: list[Any], field: Field) -> None:
        for array in arrays:
            try:
                innermost(array, field.path[1:]).cast("float64")
            except pa.ArrowInvalid:
                raise LoaderError(
                    f"The column {name!r} holds integers past 2**53 in {self.files.path(number)}, and floats in other "
                    "files. Read them separately, or pass python_values=False to round the integers"
                ) from None

    def _fetch_media(self, number: int, path: str) -> bytes:
        return fetch_media(*self._surroundings(number), path)

    def _named_media(self) -> Iterator[Any]:
        if any(field.is_media for number in range(len(self.files)) for field in self._schemas.of_file(number).values()):
            index = shard_index(f"{self.kind} media paths", 1, self.files, functools.partial(_scan_media_paths, self))
            bounds = index.bounds("paths")
            for number in np.flatnonzero(np.diff(bounds)).tolist():
                paths = index["paths"].take(np.arange(*bounds[number : number + 2]))
                yield named_media(*self._surroundings(number), paths)

    def _surroundings(self, number: int) -> tuple[DatasetFolder, str]:
        """The folder that a file's media must lie in, and that file's path."""
        table = self.files.path(number)
        # Files that were listed one by one may have no more in common than the root of the disk.
        top = self.files.store.shown(self.files.root) if self.files.whole_folder else _parent(table)
        return self._settings.dataset or DatasetFolder(top, self._options, self._settings.trust_paths), table


def _parent(path: str) -> str:
    inner, chain, outer = path.partition("::") if is_url(path) else (path, "", "")
    return posixpath.dirname(inner) + chain + outer


def _scan_media_paths(reader: TableReader, files: FileSet, number: int) -> Found:
    paths: list[str] = []
    fields = [field for field in reader._schemas.of_file(number).values() if field.is_media]
    blocks = np.flatnonzero(reader.index["rows"][slice(*reader._first_block[number : number + 2])]).tolist()
    with naming_the_file(files, number, reader.format), reader.guard(number):
        for block, field in itertools.product(blocks, fields):
            if reader.may_lack_bytes(number, block, field):
                for batch in reader.decode(number, block, [field])[0]:
                    media = innermost(batch.column(field.path[0]), field.path[1:]).drop_null()
                    paths += media.field("path").filter(media.field("bytes").is_null()).drop_null().to_pylist()
    return {"paths": Strings.of(dict.fromkeys(paths))}


def _scan_lengths(reader: TableReader, field: str, files: FileSet, number: int) -> Found:
    parts = [np.zeros(0, np.uint32)]
    for block in range(*reader._first_block[number : number + 2]):
        if reader.index["rows"][block]:
            with reader.guard(number):
                values = reader._load(number, block, (field,))[0].get(field)
                if values is not None and (lengths := values.lengths) is not None:
                    parts.append(lengths.astype(np.uint32))
    return {"lengths": np.concatenate(parts)}
