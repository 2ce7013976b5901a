"""Sources from Python values, from a cache, and from other sources."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import jax

from jax_loader._base.checks import one_of
from jax_loader._cache.reader import Cached, CacheReader
from jax_loader._nodes.concat import concatenated
from jax_loader._nodes.leaves.arrays import ArrayLeaf, ArrayReader
from jax_loader._nodes.leaves.iterable import IterableSource
from jax_loader._nodes.leaves.reader import Reader
from jax_loader._nodes.leaves.sequence import SequenceLeaf, UserLeaf
from jax_loader._nodes.leaves.stepping import StepSource
from jax_loader._nodes.mix.missing import with_zeros
from jax_loader._nodes.stripes.steps import mixed
from jax_loader._nodes.zip import zipped
from jax_loader._plan.graph import by_name
from jax_loader._plan.node import Node
from jax_loader._source import Source
from jax_loader._storage.listing import Options, Path


def from_arrays(arrays: Mapping[str, Any]) -> Source:
    """Makes a source from a dict of NumPy, memory-mapped or JAX arrays, with a record for each row.

    The arrays are not copied, so leave them unchanged.

    Example:
        >>> source = jl.from_arrays({"x": np.zeros((100, 3)), "y": np.arange(100)})
        >>> len(source), source[7]["x"].shape
        (100, (3,))
    """
    return Source(ArrayLeaf(ArrayReader(arrays)))


def from_sequence(obj: Any) -> Source:
    """Makes a source from anything with `__len__` and `__getitem__`, such as a list or a PyTorch dataset.

    A tuple becomes the fields `"0"`, `"1"`, ..., and any other item that is not a dict becomes `"value"`.

    Example:
        >>> jl.from_sequence([{"text": "one"}, {"text": "two"}])[1]
        {'text': 'two'}
    """
    return Source(SequenceLeaf(obj))


def from_reader(reader: Reader) -> Source:
    """Makes a source from a `jl.Reader`, to read a format of your own as the built-in formats are read."""
    return Source(UserLeaf(reader))


def from_step(
    init: Callable[[jax.Array], Any],
    step: Callable[[Any], tuple[Any, Any]],
    *,
    length: int | None = None,
    chunk: int | None = None,
    jit: bool = False,
) -> Source:
    """Makes a stream from two pure functions. Their state is part of the loader's, so a restore replays nothing.

    Args:
        init: `init(key) -> s` starts each epoch, with a new key. `s` is a pytree of numbers, arrays and keys.
        step: `step(s) -> (record, s)`. It may raise `StopIteration` to end the epoch.
        length: Rows in an epoch. Without it and without `StopIteration`, the stream is endless.
        chunk: Each step gives this many stacked rows, whatever the batch size.
        jit: Compiles a whole batch of steps with `lax.scan`, and lets `loader.step` run under `jit`.

    Example:
        >>> source = jl.from_step(lambda key: 1, lambda n: ({"x": n}, 2 * n), length=4)
        >>> [int(record["x"]) for record in source]
        [1, 2, 4, 8]
    """
    return Source(StepSource(init, step, length, chunk, jit))


def from_iterable(factory: Callable[[int], Iterable[Any]]) -> Source:
    """Makes a stream from an ordinary iterator, such as a generator.

    The state counts the items. Restoring it runs the iterator again from the start of the epoch up to that count.

    Args:
        factory: `factory(seed)` makes one epoch's iterator, with the same items for the same 31-bit seed.

    Example:
        >>> source = jl.from_iterable(lambda seed: ({"x": x} for x in range(3)))
        >>> [int(record["x"]) for record in source]
        [0, 1, 2]
    """
    return Source(IterableSource(factory))


def read_cache(folder: Path, *, storage_options: Options = None) -> Source:
    """Reads what `Source.cache` or `jax-loader cache` wrote, where the source itself is not at hand.

    Args:
        folder: The cache's folder, local or an fsspec URL.
        storage_options: Passed to fsspec, for credentials and endpoints.
    """
    return Source(Cached(CacheReader(folder, storage_options)))


def zip(sources: Mapping[str, Source], *, paired: bool = True) -> Source:
    """Joins sources of equal length row by row. Their fields are named `name/field`.

    Args:
        sources: A dict of sources by name.
        paired: Whether the rows that are joined belong together. If so, sources that were packed separately are
            refused, since their rows would hold different examples.

    Example:
        >>> pairs = jl.zip({"en": jl.from_sequence([{"text": "yes"}]), "fr": jl.from_sequence([{"text": "oui"}])})
        >>> pairs[0]
        {'en/text': 'yes', 'fr/text': 'oui'}
    """
    return Source(zipped(_nodes(sources, "zip"), paired))


def concat(sources: Sequence[Source], *, unify_classes: bool = True) -> Source:
    """Joins sources end to end.

    Args:
        sources: A list of sources that have the same fields.
        unify_classes: Where the sources have different `classes`, their labels are renumbered to one list of all.

    Example:
        >>> both = jl.concat([jl.from_arrays({"x": [1, 2]}), jl.from_arrays({"x": [3]})])
        >>> [int(record["x"]) for record in both]
        [1, 2, 3]
    """
    if not isinstance(sources, list | tuple):
        raise TypeError(f"concat takes a list of sources, not a {type(sources).__name__}")
    return Source(concatenated(list(_nodes(dict(enumerate(sources)), "concat").values()), unify_classes))


def mix(
    sources: Mapping[str, Source],
    weights: Mapping[str, float] | Mapping[int, Mapping[str, float]] | None = None,
    *,
    unify_classes: bool = True,
    missing: Literal["error", "zeros"] = "error",
) -> Source:
    """Interleaves sources by weight, without end. Each source starts its own next epoch when it runs out.

    Args:
        sources: A dict of sources by name. The state keeps each source's position under its name.
        weights: Each source's share of the rows, by name. They are equal by default. For a schedule, pass a dict from
            the row at which weights start to those weights, beginning at row 0. A state may be restored under other
            weights.
        unify_classes: As for `concat`.
        missing: For a field that only some sources have. By default, a batch that needs it fails on a record that lacks
            it. `"zeros"` gives those records zeros, and adds `<field>_valid` to all.

    Example:
        >>> web, code = jl.from_arrays({"x": [0] * 50}), jl.from_arrays({"x": [1] * 50})
        >>> mixed = jl.mix({"web": web, "code": code}, {"web": 0.75, "code": 0.25})
        >>> sum(int(record["x"]) for record in mixed.take(40))
        10
    """
    children = _nodes(sources, "mix")
    if one_of("missing", missing, ("error", "zeros")) == "zeros":
        children = with_zeros(by_name(children, "mix"))
    return Source(mixed(children, weights, unify_classes))


def _nodes(sources: Mapping[Any, Source], action: str) -> dict[Any, Node]:
    if not isinstance(sources, Mapping):
        raise TypeError(
            f'{action} takes a dict of sources by name, such as {{"a": source}}, not a {type(sources).__name__}'
        )
    for name, source in sources.items():
        if not isinstance(source, Source):
            raise TypeError(
                f"{action}'s {name!r} is a {type(source).__name__}, not a source. Wrap it in jl.from_sequence"
            )
    return {name: source._node for name, source in sources.items()}
