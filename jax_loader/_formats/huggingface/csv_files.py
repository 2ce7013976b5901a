"""CSV files as `datasets` reads them, which is through pandas. They are parsed once, and kept in an index."""

import contextlib
import functools
import re
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from jax_loader._base.checks import require
from jax_loader._base.columns import Column, Columns, Indices, Kind, Wanted
from jax_loader._base.errors import BadRecord, FieldError, LoaderError
from jax_loader._formats.finding.data_files import suffix_of
from jax_loader._formats.huggingface.changed_defaults import TIDY, ComparesWithRelease, are_alike
from jax_loader._formats.manifest.csv_header import field_name
from jax_loader._formats.manifest.rounding import LARGE, is_rounded
from jax_loader._formats.text_encoding import checked_encoding, sniff
from jax_loader._nodes.leaves.reader import FileReader
from jax_loader._state.cursor import Identity, digest
from jax_loader._storage.arrays import Strings, bounds_of
from jax_loader._storage.files import FileSet
from jax_loader._storage.index import Found, dataset_index
from jax_loader._storage.unpack import Unpacked

LAYOUT_SETTINGS = ("sep", "delimiter", "names", "column_names", "encoding")
PANDAS_SETTINGS = (
    *("header", "index_col", "usecols", "true_values", "false_values", "skipinitialspace", "skiprows", "nrows"),
    *("na_values", "keep_default_na", "na_filter", "skip_blank_lines", "thousands", "decimal", "lineterminator"),
    *("quotechar", "quoting", "escapechar", "comment", "dialect", "skipfooter", "doublequote", "float_precision"),
    *("encoding_errors", "on_bad_lines"),
)
_ROWS_TYPED = 10_000  # `datasets` takes the columns' types from so many rows of the first split.
_ROWS_AT_ONCE = 1 << 16
_PLAIN_NUMBER = re.compile(r"-?\d+(\.\d*)?")


class CsvTypes(NamedTuple):
    """The columns that are text or floats, whatever their cells look like."""

    text: tuple[str, ...] = ()
    floats: tuple[str, ...] = ()


def first_types(file: FileSet, settings: Mapping[str, Any], declared: Collection[str]) -> CsvTypes:
    """Those of the first split's first file, so that a column has one type in all splits."""
    with contextlib.suppress(LoaderError):  # It is reported if that split is read.
        index = dataset_index(f"hub csv types {settings!a}", 1, file, functools.partial(_find_types, settings))
        return CsvTypes(*(tuple(name for name in index[it] if name not in declared) for it in CsvTypes._fields))
    return CsvTypes()


class CsvReader(ComparesWithRelease, FileReader):
    """`tidy` opens the same files as the release before this reader did. With `exact`, no long number is rounded."""

    kind = "read_manifest"

    def __init__(
        self, files: FileSet, settings: Mapping[str, Any], types: CsvTypes, tidy: Callable[[], FileReader], exact: bool
    ) -> None:
        super().__init__(files)
        self._settings, self._tidy, self._exact = (dict(settings), tuple(types)), tidy, exact
        self._index = dataset_index(f"hub csv {self._settings!a}", 1, files, functools.partial(_build, settings, types))
        self.bounds = np.array(self._index["bounds"])
        # Fields are named as in a manifest, and a step after the reader renames them. Stored states hold that step.
        headers = list(self._index["names"])
        names = list(map(field_name, headers))
        self.spellings = dict(
            zip(names if len(set(names)) == len(names) and all(names) else headers, headers, strict=True)
        )
        self._columns = {name: at for at, name in enumerate(self.spellings)}

    def identity(self) -> Identity:
        identity = super().identity()
        return identity._replace(sizes=digest(identity.sizes))  # As a manifest's, which stored states hold.

    def _depends_on(self) -> tuple[Any, ...]:
        return self.files, self._settings

    def fields(self) -> Mapping[str, Kind]:
        return {
            name: "text" if type(self._index[f"values {at}"]) is Strings else "number"
            for name, at in self._columns.items()
        }

    def read(self, indices: Indices, wanted: Wanted) -> Columns:
        return {name: self._column(name, indices) for name in self._columns if wanted is None or name in wanted}

    def _column(self, name: str, indices: Indices) -> Column:
        at = self._columns[name]
        if self._exact and (rounded := self._index.get(f"rounded {at}")) is not None:
            raise FieldError(
                f"{self.spellings[name]!r} is a column of floats in {self.location}, in which {rounded[0]:.40} would "
                "be rounded. Declare it as a string in the card, select other fields, or pass python_values=False"
            )
        values, nulls = self._index[f"values {at}"].take(indices), self._index[f"nulls {at}"][indices]
        return (
            [None if null else it for null, it in zip(nulls.tolist(), values, strict=True)] if nulls.any() else values
        )

    def _own_advice(self) -> str | None:
        try:
            before = self._tidy()
        except (LoaderError, ValueError):
            return None
        names = tuple(before.fields() or ())
        if len(before) != len(self) or names != tuple(self._columns):
            return TIDY
        for rows in np.array_split(np.arange(len(self)), len(self) // _ROWS_AT_ONCE + 1):
            try:
                if not all(map(are_alike, before.read(rows, names).values(), self.read(rows, None).values())):
                    return TIDY
            except (BadRecord, FieldError):
                return TIDY
        return None


def _frame(data: Unpacked, number: int, settings: Mapping[str, Any], text: Collection[str] = ()) -> Any:
    pandas, path = require("pandas", extra="hub", purpose="Reading a Hub dataset's CSV files"), data.files.path(number)
    encoding, _ = sniff(data, number, checked_encoding(settings.get("encoding")))
    separator = settings.get("delimiter") or settings.get("sep") or ("\t" if suffix_of(path) == ".tsv" else ",")
    options = {name: settings[name] for name in PANDAS_SETTINGS if name in settings}
    options |= {"sep": separator, "names": settings.get("column_names") or settings.get("names")}
    needs_python = options.get("skipfooter") or len(str(separator).encode()) > 1
    options |= {"engine": "python"} if needs_python else {"low_memory": False}
    types = {key: str for name in text for key in ([name, int(name)] if _is_position(name, options) else [name])}
    (file := data.open(number, 1 << 20)).seek(encoding.mark_bytes)
    try:
        with warnings.catch_warnings(action="ignore"):
            frame = pandas.read_csv(
                file, encoding=encoding.name, dtype=types, dtype_backend="numpy_nullable", **options
            )
    except pandas.errors.EmptyDataError:
        return pandas.DataFrame()
    except (ValueError, TypeError, IndexError) as error:
        raise LoaderError(
            f"{path} cannot be read as CSV with its card's settings: {str(error).strip().rstrip('.')}. "
            "Correct it, or try tidy_csv=True"
        ) from None
    if (index := options.get("index_col")) is not None and index is not False:
        frame = frame.reset_index()
    elif len(frame) and not isinstance(frame.index, pandas.RangeIndex):
        raise LoaderError(
            f"The rows of {path} have more cells than its header, so values would move to other columns. "
            "Correct it, or try tidy_csv=True"
        )
    return frame.rename(columns=str)


def _is_position(name: str, options: Mapping[str, Any]) -> bool:
    """pandas numbers the columns of a file that has no header."""
    return name.isdecimal() and options.get("header", 0) is None and not options["names"]


def _kinds(frames: list[Any], name: str) -> set[str]:
    """NumPy's letters for the column's types, in the files where it has a value."""
    return {frame[name].dtype.kind for frame in frames if frame[name].notna().any()}


def _find_types(settings: Mapping[str, Any], file: FileSet) -> Found:
    frame = _frame(Unpacked(file), 0, settings if settings.get("skipfooter") else {"nrows": _ROWS_TYPED, **settings})
    return {
        part: Strings.of(name for name in frame if _kinds([frame], name) == {kind})
        for part, kind in zip(CsvTypes._fields, "Of", strict=True)
    }


def _build(settings: Mapping[str, Any], types: CsvTypes, files: FileSet) -> Found:
    data = Unpacked(files)
    every = [_frame(data, number, settings, types.text) for number in range(len(files))]
    if not (filled := [number for number, frame in enumerate(every) if len(frame)]):
        raise LoaderError(f"{files.location} has no rows. Export it again")
    frames = [every[number] for number in filled]
    for number, frame in zip(filled, frames, strict=True):
        if odd := set(frames[0]) ^ set(frame):
            raise LoaderError(
                f"Only one of {files.path(filled[0])} and {files.path(number)} has the column {min(odd)!r}. "
                "Give them the same columns"
            )
    names = list(frames[0])
    written = functools.cache(lambda: [_frame(data, number, settings, names) for number in filled])
    found: dict[str, Any] = {"names": Strings.of(names), "bounds": bounds_of(map(len, every))}
    for at, name in enumerate(names):
        kinds = _kinds(frames, name)
        found[f"nulls {at}"] = np.concatenate([frame[name].isna().to_numpy() for frame in frames])
        if (dtype := _dtype(kinds, name, types)) is None:
            # Cells that pandas took for numbers in some file are wanted as they are written.
            is_text = all(frame[name].dtype.name.startswith("str") for frame in frames)
            found[f"values {at}"] = Strings.of(_cells(frames if is_text else written(), name))
            continue
        values = np.concatenate([frame[name].to_numpy(dtype, na_value=np.dtype(dtype).type(0)) for frame in frames])
        found[f"values {at}"] = values
        if dtype == "float64" and len(large := np.flatnonzero(abs(values) >= LARGE)):
            cells = _cells(written(), name)
            suspects = (cells[row].strip() for row in large.tolist())
            if rounded := next(filter(is_rounded, filter(_PLAIN_NUMBER.fullmatch, suspects)), None):
                found[f"rounded {at}"] = Strings.of([rounded])
    return found


def _dtype(kinds: set[str], name: str, types: CsvTypes) -> str | None:
    """`None` for text."""
    if name in types.text or not (kinds == {"b"} or kinds <= {"i", "u", "f"}) or kinds == {"i", "u"}:
        return None
    if kinds == {"b"}:
        return "bool"
    return "float64" if "f" in kinds or name in types.floats or not kinds else "uint64" if "u" in kinds else "int64"


def _cells(frames: list[Any], name: str) -> list[str]:
    return [cell for frame in frames for cell in frame[name].to_numpy(object, na_value="").tolist()]
