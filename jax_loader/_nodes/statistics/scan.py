"""Reads a source's first epoch in chunks of bounded size, and stores what its fields add up to."""

import time
from collections.abc import Iterable, Iterator, Sequence
from numbers import Real
from typing import Any

import numpy as np

from jax_loader._base.checks import skips_bad_records
from jax_loader._base.columns import Column, flat_columns, is_numeric
from jax_loader._base.errors import FieldError, RecordError, isolate_bad_rows
from jax_loader._base.nesting import under_any
from jax_loader._base.processes import usable_cores
from jax_loader._base.reporting import progress_bar, warn
from jax_loader._nodes.passes import PassStore, Version
from jax_loader._nodes.select import check_fields
from jax_loader._nodes.shuffle import unshuffled
from jax_loader._nodes.statistics.summary import Moments, Quantiles
from jax_loader._plan.graph import walk
from jax_loader._plan.node import Node
from jax_loader._plan.probe import flat_fields_of
from jax_loader._plan.rows import Rows
from jax_loader._plan.scope import Runtime, Scope
from jax_loader._plan.user_code import as_arrays
from jax_loader._storage.array_file import Arrays
from jax_loader._storage.cache_folder import file_lock

_PARTS = "count", "mean", "std", "min", "max", "quantiles"
_CHUNK_BYTES, _LARGEST_CHUNK, _QUICK = 4 << 20, 1 << 16, 0.05  # A chunk grows while it takes fewer seconds than this.
_RECHECKED = 16


def statistics(
    node: Node, fields: Sequence[str], quantiles: Any, on_error: str, version: Version
) -> dict[str, dict[str, Any]]:
    shares = list(quantiles) if isinstance(quantiles, Iterable) and getattr(quantiles, "ndim", 1) != 0 else [quantiles]
    if not all((isinstance(it, Real) or getattr(it, "shape", None) == ()) and 0 <= it <= 1 for it in shares):
        raise ValueError(f"quantiles must be numbers from 0 to 1, such as [0.01, 0.99], not {quantiles!r:.80}")
    if node.endless:
        raise ValueError(
            "statistics cannot cover an endless source. Compute them for each source before mix or sample, "
            "or give it an end with .take(n)"
        )
    if node.length() == 0:
        raise ValueError("This source is empty, so it has no statistics")
    names = _numeric_fields(node := unshuffled(node), fields)
    scan = _Scan(node, names, list(map(float, shares)), skips_bad_records(on_error))
    arrays = scan.result(version)
    found = {name: {part: np.array(arrays[f"{at} {part}"][0]) for part in _PARTS} for at, name in enumerate(names)}
    return {
        name: {part: it[()] for part, it in own.items()} | {"count": int(own["count"])} for name, own in found.items()
    }


def _numeric_fields(node: Node, asked: Sequence[str]) -> tuple[str, ...]:
    check_fields(node, asked, "statistics")
    known = flat_fields_of(node)
    names = []
    for name in asked or [None]:  # type: ignore[list-item]
        if not (inside := list(known) if name is None else under_any(known, [name])):
            raise FieldError(f"statistics: there is no field {name!r}. The fields are {list(known)}")
        # A null in the first record hides a field's kind.
        if not (numeric := [it for it in inside if known[it] == "number" or (it, known[it]) == (name, "object")]):
            raise FieldError(
                f"statistics needs numbers, and {name or 'each field'!r} holds text or encoded files. "
                "Convert them first with .map, or with .map_batches and a transform"
            )
        names += numeric
    return tuple(dict.fromkeys(names))


class _Scan:
    def __init__(self, node: Node, names: tuple[str, ...], shares: list[float], skips: bool) -> None:
        self._node, self._names, self._shares, self._skips = node, names, shares, skips
        self._what = f"statistics of {', '.join(names)}"

    def result(self, version: Version) -> Arrays:
        settings = self._names, self._shares, self._skips
        store = PassStore(self._node, self._what, version, settings)
        if not store.is_kept:
            return self._scan()
        with file_lock(store.path):
            sample = self._sample() if store.needs_recheck else np.zeros(0)
            stored = store.rechecked(store.mapped(), lambda arrays: _alike(arrays["sample"], sample))
            return stored or store.keep({**self._scan(), "sample": sample})

    def _sample(self) -> np.ndarray:
        """The sums of a few rows, by which to see that a stored result no longer holds."""
        node = self._node
        with Runtime(1) as runtime:
            if node.indexed:
                offsets = np.unique(np.linspace(0, (node.length() or 1) - 1, _RECHECKED, dtype=np.int64))
                rows = node.locate(Scope(runtime), 0 * offsets, offsets)
            else:
                rows = node.take(Scope(runtime), node.start(Scope(runtime)), _RECHECKED)[0].whole()
            tables = [table for part, _ in self._readable(rows) for own in part.values() for table in own]
        with np.errstate(all="ignore"):
            return np.array([sum(np.abs(table.astype(np.float64)).sum() for table in tables)], np.float64)

    def _scan(self) -> Arrays:
        summaries: dict[str, _Summary] = {}
        for tables in self._chunks():
            for name, table in ((name, table) for name, own in tables.items() for table in own):
                if name not in summaries:
                    summaries[name] = _Summary(name, table.shape[1:], self._shares)
                summaries[name].add(table)
        if empty := [name for name in self._names if name not in summaries]:
            raise FieldError(f"statistics found no values in the field {empty[0]!r}")
        return {
            f"{at} {part}": np.asarray(value)[None]
            for at, name in enumerate(self._names)
            for part, value in summaries[name].finish().items()
        }

    def _chunks(self) -> Iterator[dict[str, list[np.ndarray]]]:
        node = self._node
        size = max(1, *(step.traits.batch_rows for step in walk(node)))
        with Runtime(usable_cores()) as runtime, progress_bar(self._what, node.length()) as bar:
            cursor = node.start(scope := Scope(runtime))
            while not cursor.epoch:
                began, planned, nbytes = time.perf_counter(), list[Rows](), 0
                while not cursor.epoch and len(planned) < runtime.workers.count:
                    span, cursor = node.take(scope, cursor, size)
                    planned.append(span.whole())
                for parts in runtime.workers.map(lambda rows: list(self._readable(rows)), planned):
                    for tables, problem in parts:
                        if problem:
                            warn(f"Left a bad record out of the statistics. {problem}")
                        nbytes += sum(table.nbytes for own in tables.values() for table in own)
                        yield tables
                bar.update(sum(map(len, planned)))
                if time.perf_counter() - began < _QUICK and nbytes < _CHUNK_BYTES * len(planned):
                    size = min(2 * size, _LARGEST_CHUNK)

    def _readable(self, rows: Rows) -> Iterator[tuple[dict[str, list[np.ndarray]], Exception | None]]:
        def read(own: slice) -> dict[str, list[np.ndarray]]:
            columns = flat_columns((part := rows.pick(own)).read(self._names))
            return {name: _tables(part, name, columns.get(name, [None] * len(part))) for name in self._names}

        for _, result in isolate_bad_rows(read, len(rows), (RecordError,)):
            if not isinstance(result, Exception):
                yield result, None
            elif self._skips:
                yield {}, result
            else:
                result.add_note('To leave such records out of the statistics, pass on_error="skip"')
                raise result


def _alike(first: np.ndarray, second: np.ndarray) -> bool:
    """Another processor rounds a `map`'s arithmetic differently."""
    return first.shape == second.shape and np.allclose(first, second, 1e-6, 0, equal_nan=True)


def _tables(rows: Rows, name: str, column: Column) -> list[np.ndarray]:
    """A column's values, with every axis of a row but its last merged into the first."""
    if not isinstance(column, list) and is_numeric((dense := np.asarray(column)).dtype):
        arrays = [dense.reshape(-1, *dense.shape[1:][-1:])] if dense.size else []
    else:
        arrays = [it.reshape(-1, *it.shape[-1:]) for it in as_arrays(rows, name, column) if it.size]
    if len({array.shape[1:] for array in arrays}) == 1 < len(arrays):
        arrays = [np.concatenate(list(map(_real, arrays)))]
    if any(array.dtype.kind == "c" for array in arrays):
        raise FieldError(f"statistics needs real numbers, and {name!r} holds complex ones. Convert them with .map")
    return list(map(_real, arrays))


def _real(array: np.ndarray) -> np.ndarray:
    """In a dtype that NumPy can sort and store."""
    return array.astype(np.float32) if array.dtype.kind == "V" else array


class _Summary:
    def __init__(self, name: str, shape: tuple[int, ...], shares: list[float]) -> None:
        self._name, self._shape, self._shares = name, shape, shares
        self._moments, self._quantiles = Moments(shape[0] if shape else 1), Quantiles()

    def add(self, table: np.ndarray) -> None:
        if table.shape[1:] != self._shape:
            raise FieldError(
                f"statistics goes along the last axis, and that of {self._name!r} has the shape {self._shape} in one "
                f"record and {table.shape[1:]} in another. To treat its elements alike, "
                f"call .explode({self._name!r}) first"
            )
        self._moments.add(table := table.reshape(len(table), -1))
        if self._shares:
            self._quantiles.add(table)

    def finish(self) -> dict[str, Any]:
        found = self._moments.finish()
        count, shares = found.pop("count"), self._shares
        quantiles = self._quantiles.finish(shares, found["min"], found["max"]) if shares else np.zeros(0)
        shaped = {part: values.reshape(self._shape) for part, values in found.items()}
        return {"count": count, **shaped, "quantiles": quantiles.reshape(len(shares), *self._shape)}
