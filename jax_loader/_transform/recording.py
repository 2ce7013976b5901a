"""What a transform can ask and tell the loader while it is being traced."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, TypeVar

import numpy as np

from jax_loader._base.columns import Column, Kind
from jax_loader._base.errors import FieldError
from jax_loader._base.nesting import NestedRecord, under_any
from jax_loader._plan.node import Node
from jax_loader._plan.probe import flat_fields_of
from jax_loader._transform.dali import fn
from jax_loader._transform.graph import Feed, HostField

F = TypeVar("F", bound=Callable[..., Any])
CALLED_TWICE = (
    "This source was called twice in one transform, and it is read exactly once a step. Keep the first call's "
    "result in a variable. For other rows, call another source, such as a second source.shuffle()"
)


def unconverted(function: F) -> F:
    """Spares a function, and all that it calls, DALI's rewriting of `if`. It must not branch on a node."""
    vars(function)["autograph_info__"] = None
    return function


class Fields(NestedRecord):
    """A source's nodes. Fields of dicts are opened only once one is asked for, so a preset passes them over."""

    def __init__(self, node: Callable[[str, Kind], Any], fields: Mapping[str, Kind], source: Node | None) -> None:
        super().__init__({name: node(name, kind) for name, kind in fields.items()})
        self._node, self._source = node, source
        self._closed = {name: dict.__getitem__(self, name) for name, kind in fields.items() if kind == "object"}

    def open(self) -> None:
        closed, self._closed = self._closed, {}
        flat = flat_fields_of(self._source) if closed and self._source else {}
        for name in closed:
            if name not in flat and dict.get(self, name) is closed[name] and (inside := under_any(flat, [name])):
                del self[name]
                self.update({field: self._node(field, flat[field]) for field in inside})

    def __contains__(self, name: object) -> bool:
        if under_any([str(name)], self._closed):
            self.open()
        return super().__contains__(name)

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise FieldError(f"The transform asked for the field {name!r}, but the source has only {list(self)}")
        return super().__getitem__(name)


class Recording:
    """All that one trace learns besides DALI's own graph."""

    def __init__(self, on_gpu: bool) -> None:
        self.on_gpu = on_gpu
        self.sources: list[Any] = []
        self.inputs: dict[int, tuple[Feed, Kind, Any]] = {}  # By the id of the operator that feeds it.
        self.casts: dict[str, Any] = {}  # By the node's name.
        self.padding: dict[str, int] = {}  # Likewise.
        self.on_host: dict[str, HostField] = {}  # Likewise.
        self.watches: list[tuple[Any, Callable[[np.ndarray], int]]] = []
        self.pictures: set[Feed] = set()  # Fields that a preset takes for images.
        self.twins: dict[int, Any] = {}  # By an operator's id, the one whose draws it repeats.
        self.presets: list[tuple[Mapping[str, Any], Mapping[str, Any]]] = []  # What each made, and all it returned.

    def node(self, feed: Feed, kind: Kind) -> Any:
        node = fn.external_source(name=feed.name, no_copy=True)
        self.inputs[id(node.source)] = (feed, kind, node)
        return node

    def feed_of(self, node: Any) -> Feed | None:
        """`None` for whatever DALI computes."""
        entry = self.inputs.get(id(getattr(node, "source", None)))
        return entry[0] if entry else None

    def add(self, source: Node | None, fields: Mapping[str, Kind]) -> Fields:
        number = len(self.sources)
        self.sources.append(source)
        return Fields(lambda field, kind: self.node(Feed(number, field), kind), fields, source)

    @contextlib.contextmanager
    def activated(self) -> Iterator[None]:
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)


_active: contextvars.ContextVar[Recording | None] = contextvars.ContextVar("recording", default=None)
current_call: contextvars.ContextVar[Any] = contextvars.ContextVar("call", default=None)  # Of a dynamic transform.


@unconverted
def decoder_device() -> str:
    """Returns the `device` for DALI's decoders inside a transform: `"mixed"` on a GPU, and otherwise `"cpu"`.

    Inside `jl.dynamic` it returns `"gpu"` in place of `"mixed"`, which is what DALI's dynamic mode expects.
    """
    if call := current_call.get():
        return call.decoder_device
    if (active := _active.get()) is None:
        raise RuntimeError(
            "Call jl.decoder_device() inside the transform: the device is chosen at the loader's first use"
        )
    return "mixed" if active.on_gpu else "cpu"


@unconverted
def field_kind(node: Any) -> Kind:
    """What a node inside a transform holds. Whatever DALI has computed is numbers."""
    active = _active.get()
    return active.inputs[id(node.source)][1] if active and active.feed_of(node) else "number"


@unconverted
def prepared(node: Any, prepare: Callable[..., Column], kind: Kind, *beside: Any) -> Any:
    """A field once `prepare(name, column)` has checked or converted it. What DALI has computed comes back as it is.

    `prepare` is also given the columns of those nodes `beside` it that are fields.
    """
    if not (active := _active.get()) or not (feed := active.feed_of(node)):
        return node
    others = tuple(other.plain for other in map(active.feed_of, beside) if other)
    # The partial is a new object, so the feed has a new name.
    return active.node(feed.plain._replace(prepare=functools.partial(prepare), beside=others), kind)


@unconverted
def as_picture(node: Any) -> Any:
    """Marks a field as images, so that a window of them is taken a frame at a time."""
    if (active := _active.get()) and (feed := active.feed_of(node)):
        active.pictures.add(feed.plain)
    return node


@unconverted
def opened(node: Any, how: Literal["stored", "upright"]) -> Any:
    """A field of images for the host executor to open, once however many ask. To DALI, the node holds their shapes."""
    active = _active.get()
    assert active
    feed = active.inputs[id(as_picture(node).source)][0].plain._replace(opened=how)
    found = [own for other, _, own in active.inputs.values() if other == feed]
    return found[0] if found else active.node(feed, "number")


@unconverted
def delivered_as(node: Any, dtype: Any) -> Any:
    """Marks `node` to be cast after DALI, should the transform return it."""
    if active := _active.get():
        active.casts[node.name] = dtype
    return node


@unconverted
def padded_with(node: Any, value: int) -> Any:
    """Gives rows that are masked or padding this value and not zero, should the transform return `node`."""
    if active := _active.get():
        active.padding[node.name] = value
    return node


@unconverted
def or_on_host(node: Any, field: HostField) -> Any:
    """Lets the host make the same values faster, should the transform return `node` on a CPU."""
    if (active := _active.get()) and not active.on_gpu:
        active.on_host[node.name] = field
    return node


@unconverted
def watch(node: Any, inspect: Callable[[np.ndarray], int]) -> None:
    """Shows `inspect` the values of a CPU node after each run, whether or not the transform returns anything of it.

    `inspect` raises `BadRecord` for a row that it refuses, and returns the number of rows that were cut short.
    """
    if active := _active.get():
        active.watches.append((node, inspect))


@unconverted
def drawing_like(node: Any, original: Any) -> None:
    """Gives the random operator of `node` the key of another, and leaves the keys of later ones as they were."""
    if active := _active.get():
        active.twins[id(node.source)] = original.source


@unconverted
def note_preset(made: Mapping[str, Any], returned: Mapping[str, Any]) -> None:
    if active := _active.get():
        active.presets.append((made, dict(returned)))


@unconverted
def co_source(source: Any, fields: Callable[[], Mapping[str, Kind]]) -> dict[str, Any]:
    if call := current_call.get():
        return call.co_source(source)
    if (active := _active.get()) is None:
        raise RuntimeError(
            "Calling a source adds it to a transform, so it works only inside the function given as transform=. "
            "To read it by itself, use source[i] or source.compiled(batch_size)"
        )
    if any(source is other for other in active.sources[1:]):
        raise RuntimeError(CALLED_TWICE)
    return active.add(source, fields())
