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
    """Rows of NumPy, memory-mapped or JAX arrays. They are not copied, so leave them unchanged."""
    return Source(ArrayLeaf(ArrayReader(arrays)))


def from_sequence(obj: Any) -> Source:
    """Anything with `__len__` and `__getitem__`: a list, a Grain source, a torch or Hugging Face dataset.

    A tuple becomes the fields `"0"`, `"1"`, ..., and any other item that is not a dict becomes `"value"`.
    """
    return Source(SequenceLeaf(obj))


def from_reader(reader: Reader) -> Source:
    """The records of a format of your own, through the protocol that the built-in formats use."""
    return Source(UserLeaf(reader))


def from_step(
    init: Callable[[jax.Array], Any],
    step: Callable[[Any], tuple[Any, Any]],
    *,
    length: int | None = None,
    chunk: int | None = None,
    jit: bool = False,
) -> Source:
    """A stream from two pure functions, whose state rides in the loader's.

    Args:
        init: `init(key) -> s` starts each epoch, with a new key. `s` is a pytree of numbers, arrays and keys.
        step: `step(s) -> (record, s)`. It may raise `StopIteration` to end the epoch.
        length: Rows in an epoch. Without it and without `StopIteration`, the stream is endless.
        chunk: Each step gives this many stacked rows, whatever the batch size.
        jit: Compiles a whole batch of steps with `lax.scan`, and lets `loader.step` run under `jit`.
    """
    return Source(StepSource(init, step, length, chunk, jit))


def from_iterable(factory: Callable[[int], Iterable[Any]]) -> Source:
    """A stream from an ordinary iterator. Its items are counted, and a restore fast-forwards through them.

    Args:
        factory: `factory(seed)` makes one epoch's iterator, with the same items for the same 31-bit seed.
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
    """Sources of equal length side by side, with fields named `name/field`.

    Args:
        sources: By name.
        paired: Rows side by side belong together, so sources that were packed separately are refused.
    """
    return Source(zipped(_nodes(sources, "zip"), paired))


def concat(sources: Sequence[Source], *, unify_classes: bool = True) -> Source:
    """Sources end to end.

    Args:
        sources: In order.
        unify_classes: Where the sources have different `classes`, their labels are renumbered to one list of all.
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
    """An endless blend, in which each source cycles through its own epochs.

    Args:
        sources: By name. A name keys its source's cursor in the state.
        weights: Shares of the rows by name, equal by default. Or a schedule: such a dict for row 0, and for each
            later row at which they change. They may differ from those that a state was saved with.
        unify_classes: As for `concat`.
        missing: For a field that only some sources have. By default, a batch that needs it fails on a record that lacks
            it. `"zeros"` gives those records zeros, and adds `<field>_valid` to all.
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
