"""Runs the user's transform once, and keeps the graph that it built."""

from __future__ import annotations

import contextvars
import dataclasses
import functools
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from jax_loader._base.columns import Kind, kind_of
from jax_loader._base.errors import FieldError
from jax_loader._base.nesting import NestedRecord, flatten, under_any
from jax_loader._plan.node import Node
from jax_loader._plan.probe import flat_fields_of
from jax_loader._transform import keying
from jax_loader._transform.dali import dali, fn
from jax_loader._transform.pipeline_defs import REWRITE, definition_of, field_fed_to, sharing_seeds
from jax_loader._transform.purity import asks_for_a_window, check_pure, decoders_of, keep_off_hardware

Transform: TypeAlias = Callable[[dict[str, Any]], Mapping[str, Any]]
CALLED_TWICE = (
    "This source was called twice in one transform, and it is read exactly once a step. Keep the first call's "
    "result in a variable. For other rows, call another source, such as a second source.shuffle()"
)


class Feed(NamedTuple):
    """One field of one source: 0 is the root, and co-sources count from 1."""

    source: int
    field: str
    prepare: Callable[..., Any] | None = None  # From the field's name and column to the column that is fed.
    own_input: bool = False  # Whether it goes to the user's own `fn.external_source`, which has the field's name.
    part: int | None = None  # Which of them, if `prepare` gives several columns.
    aside: Callable[[Any], Any] | None = None  # A graph from one node to another, which that `prepare` may run.

    @property
    def plain(self) -> Feed:
        return self._replace(prepare=None, part=None, aside=None)

    @property
    def name(self) -> str:
        if self.own_input:
            return self.field
        prepared = f" prepared {id(self.prepare)} part {self.part}" if self.prepare else ""
        return f"source {self.source} field {self.field}{prepared}"


Empty: TypeAlias = Callable[[tuple[int, ...], Any], np.ndarray]
Aside: TypeAlias = Callable[[list[Any]], list[Any]]  # From some values to DALI's output for each run of them.


class Finish(NamedTuple):
    """A field that the loader's threads make on the host: `make(workers, empty, *inputs)` for each run.

    It fills and returns `empty(shape, dtype)`, whose rows may have gaps between them. `inputs` is a pytree. In it, a
    computed node becomes DALI's output, which may be ragged, and a field its column.
    """

    make: Callable[..., np.ndarray]
    inputs: Any


class Preset:
    """A ready-made transform. Its attributes tell `show` how to draw what it makes."""

    spectrogram = False
    box_fields = ("boxes", "labels")

    def normalisation(self) -> tuple[Any, Any] | None:
        """The mean and the standard deviation of its pixels."""
        return None

    def on_cpu(self) -> Transform | None:
        """Its faster form on a CPU: it has no `if` for DALI to convert, and some of its fields are a `Finish`."""
        return None


class Untraced:
    """A transform that is called for every batch. It finds out for itself what its `Graph` must say."""

    def __call__(self, batch: Any, rng: Any = None) -> Any:
        raise NotImplementedError

    def graph(self, source: Node, *, on_gpu: bool, hardware_decoding: bool) -> Graph:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Graph:
    names: tuple[str, ...]  # The batch's fields, in the transform's order. Each is in one of the next four.
    computed: dict[str, Any] = dataclasses.field(default_factory=dict)  # DALI nodes.
    passed: dict[str, Feed] = dataclasses.field(default_factory=dict)  # These never enter DALI.
    constants: dict[str, Any] = dataclasses.field(default_factory=dict)
    # In their inputs, a computed node has given way to its name, and a field to its feed.
    finishes: dict[str, Finish] = dataclasses.field(default_factory=dict)
    # For each field that is made from images, the plain feeds that hold those.
    pictures: dict[str, set[Feed]] = dataclasses.field(default_factory=dict)
    # Computed fields that are delivered in a dtype which DALI lacks.
    casts: dict[str, Any] = dataclasses.field(default_factory=dict)
    feeds: tuple[Feed, ...] = ()  # What `computed` or `routine` needs.
    images: frozenset[Feed] = frozenset()  # The feeds that reach an image decoder.
    sounds: frozenset[Feed] = frozenset()  # Likewise for an audio decoder.
    only_parsed: frozenset[str] = frozenset()  # The inputs, by name, of which no output can be a view.
    screenable: bool = True  # Whether checking `images` finds every row that an image decoder would refuse at once.
    random_states: dict[int, str] = dataclasses.field(default_factory=dict)  # The input for each key, by its number.
    operators: tuple[Any, ...] = ()
    side_effects: tuple[Any, ...] = ()
    co_sources: tuple[Any, ...] = ()
    pipeline: Any = None  # Never run. Its operators hold only weak references to it.
    routine: Any = None  # A dynamic transform, which makes every field that is not `passed`.

    def passing(self, names: Sequence[str]) -> Graph:
        """The graph with these fields of the root as well, where it makes none of the same name."""
        passed = {name: Feed(0, name) for name in names if name not in self.names}
        return dataclasses.replace(self, names=(*passed, *self.names), passed=passed | self.passed)

    @functools.cached_property
    def wanted(self) -> dict[int, tuple[str, ...]]:
        """The fields in use, by source."""
        feeds = (*self.feeds, *self.passed.values(), *self.host_feeds)
        return {it.source: tuple(dict.fromkeys(own.field for own in feeds if own.source == it.source)) for it in feeds}

    @functools.cached_property
    def unseen(self) -> set[tuple[int, str]]:
        """The source and the name of each field that is only fed to DALI, as it is."""
        seen = [feed for feed in self.feeds if feed.prepare or self.routine]
        return {it[:2] for it in self.feeds} - {it[:2] for it in (*seen, *self.passed.values(), *self.host_feeds)}

    @functools.cached_property
    def host_feeds(self) -> list[Feed]:
        """What `finishes` need."""
        return list(filter(is_feed, jax.tree.leaves([it.inputs for it in self.finishes.values()], is_feed)))


def is_feed(value: Any) -> bool:
    return isinstance(value, Feed)


class _Fields(NestedRecord):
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


class _Trace:
    def __init__(self, on_gpu: bool) -> None:
        self.on_gpu = on_gpu
        self.sources: list[Any] = []
        self.inputs: dict[int, tuple[Feed, Kind, Any]] = {}  # By the id of the operator that feeds it.
        self.casts: dict[str, Any] = {}  # By the node's name.
        self.finishes: dict[str, Finish] = {}  # Likewise.
        self.pictures: set[Feed] = set()  # Fields that a preset takes for images.
        self.twins: dict[int, Any] = {}  # By an operator's id, the one whose draws it repeats.

    def node(self, feed: Feed, kind: Kind) -> Any:
        node = fn.external_source(name=feed.name, no_copy=True)
        self.inputs[id(node.source)] = (feed, kind, node)
        return node

    def add(self, source: Node | None, fields: Mapping[str, Kind]) -> _Fields:
        number = len(self.sources)
        self.sources.append(source)
        return _Fields(lambda field, kind: self.node(Feed(number, field), kind), fields, source)


_active: contextvars.ContextVar[_Trace | None] = contextvars.ContextVar("trace", default=None)
current_call: contextvars.ContextVar[Any] = contextvars.ContextVar("call", default=None)  # Of a dynamic transform.


def decoder_device() -> str:
    """The `device` for DALI's decoders inside a transform: `"mixed"` if the loader delivers to a GPU, else `"cpu"`.

    Dynamic mode calls the first `"gpu"`, and so does this inside `jl.dynamic`.
    """
    if call := current_call.get():
        return call.decoder_device
    if (active := _active.get()) is None:
        raise RuntimeError(
            "Call jl.decoder_device() inside the transform: the device is chosen at the loader's first use"
        )
    return "mixed" if active.on_gpu else "cpu"


def field_kind(node: Any) -> Kind:
    """What a node inside a transform holds. Whatever DALI has computed is numbers."""
    active = _active.get()
    entry = active and active.inputs.get(id(getattr(node, "source", None)))
    return entry[1] if entry else "number"


def prepared(node: Any, prepare: Callable[[str, Any], Any], kind: Kind) -> Any:
    """A field once `prepare` has checked or converted it on the host. What DALI has computed comes back as it is."""
    active = _active.get()
    if not active or not (entry := active.inputs.get(id(getattr(node, "source", None)))):
        return node
    return active.node(entry[0].plain._replace(prepare=functools.partial(prepare)), kind)  # A new object and name.


def prepared_together(
    node: Any, prepare: Callable[[Aside, str, Any], Sequence[Any]], aside: Callable[[Any], Any], *kinds: Kind
) -> list[Any]:
    """As `prepared`, for a field of files, where one call makes a column of each kind.

    That call may send some of the files through the graph `aside`, which has a pipeline of its own on the CPU.
    """
    active = _active.get()
    assert active
    feed = active.inputs[id(node.source)][0]._replace(prepare=functools.partial(prepare), aside=aside)
    return [active.node(feed._replace(part=part), kind) for part, kind in enumerate(kinds)]


def as_picture(node: Any) -> Any:
    """Marks a field as images, so that a window of them is taken a frame at a time."""
    if (active := _active.get()) and (entry := active.inputs.get(id(getattr(node, "source", None)))):
        active.pictures.add(entry[0].plain)
    return node


def delivered_as(node: Any, dtype: Any) -> Any:
    """Marks `node` to be cast after DALI, should the transform return it."""
    if active := _active.get():
        active.casts[node.name] = dtype
    return node


def finished_as(node: Any, finish: Finish) -> Any:
    """Lets the host make the same values faster, should the transform return `node` on a CPU."""
    if (active := _active.get()) and not active.on_gpu:
        active.finishes[node.name] = finish
    return node


def drawing_like(node: Any, original: Any) -> None:
    """Gives the random operator of `node` the key of another, and leaves the keys of later ones as they were."""
    if active := _active.get():
        active.twins[id(node.source)] = original.source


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


# DALI rewrites every function that a transform calls, to find its `if`s. These have none of that kind.
for _plain in (
    decoder_device,
    field_kind,
    prepared,
    prepared_together,
    as_picture,
    delivered_as,
    finished_as,
    co_source,
):
    vars(_plain)["autograph_info__"] = None


def trace(
    transform: Transform,
    fields: Mapping[str, Kind],
    *,
    on_gpu: bool,
    hardware_decoding: bool = False,
    source: Node | None = None,
    nested: bool = False,
) -> Graph:
    keying.check_keying_works()
    if isinstance(transform, Untraced):
        assert source is not None
        return transform.graph(source, on_gpu=on_gpu, hardware_decoding=hardware_decoding)
    active, results = _Trace(on_gpu), []
    fast = transform.on_cpu() if isinstance(transform, Preset) and not on_gpu else None
    definition = definition_of(fast or transform)

    def inputs() -> list[_Fields]:
        nodes = active.add(source, fields)
        if nested:
            nodes.open()
        return [nodes] if definition.takes_fields else []

    inputs.autograph_info__ = None  # type: ignore[attr-defined]

    def define() -> None:
        results.append(definition.fn(*inputs()))

    token = _active.set(active)
    try:
        with warnings.catch_warnings(record=True) as caught:
            # DALI's conversion of `if` raises this from Python 3.13 on, and gives up if it is made an error.
            warnings.filterwarnings("ignore", ".*___pyct_anno", DeprecationWarning)
            make = dali.pipeline_def(define, enable_conditionals=not fast, batch_size=1, num_threads=1, device_id=None)
            pipeline = make()
    except Exception as error:
        # DALI swaps an error whose type it does not know for one of its own, which no `except` of the user's expects.
        if type(error).__name__ == "StagingError" and error.__context__:
            raise error.__context__ from error.__context__.__cause__
        if definition.decorated and definition.takes_fields:
            error.add_note(REWRITE)  # Its parameter may have been meant for a folder's name.
        raise
    finally:
        _active.reset(token)
    for warning in caught:
        # DALI's own RandAugment calls aliases that DALI has deprecated, and overrides every filter to say so.
        if not re.search(r"fn\.experimental\.(filter|equalize)` is now deprecated", str(warning.message)):
            warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
    outputs = returned_fields(definition.named(results[0]))
    _adopt_external_sources(active, [*outputs.values(), *keying.side_effects(pipeline)], fields)
    return _graph(pipeline, active, outputs, hardware_decoding)


def returned_fields(outputs: Any) -> dict[str, Any]:
    if not isinstance(outputs, Mapping) or not outputs or not all(isinstance(name, str) for name in outputs):
        raise TypeError(f'A transform must return a dict of fields, such as {{"image": image}}, not {outputs!r:.100}')
    return flatten(outputs)


def _adopt_external_sources(active: _Trace, outputs: Sequence[Any], fields: Mapping[str, Kind]) -> None:
    """Feeds each of the user's own `fn.external_source` the field that it is named after."""
    for operator in keying.operators(node for node in outputs if isinstance(node, dali.data_node.DataNode)):
        if keying.schema_name(operator) == "ExternalSource" and id(operator) not in active.inputs:
            field = field_fed_to(operator, fields)
            active.inputs[id(operator)] = (Feed(0, field, own_input=True), fields[field], operator)


def _graph(pipeline: Any, active: _Trace, outputs: Mapping[str, Any], hardware_decoding: bool) -> Graph:
    computed, passed, constants, finishes = {}, {}, {}, {}

    def reference(leaf: Any) -> Any:
        if not isinstance(leaf, dali.data_node.DataNode):
            return leaf
        if id(leaf.source) in active.inputs:
            return active.inputs[id(leaf.source)][0]
        computed[key := f"\0{leaf.name}"] = leaf  # No field is named so.
        return key

    for name, value in outputs.items():
        if isinstance(value, dali.data_node.DataNode):
            value = active.finishes.get(value.name, value)
        if isinstance(value, Finish):
            finishes[name] = Finish(value.make, jax.tree.map(reference, value.inputs))
        elif isinstance(value, dali.types.ScalarConstant):
            constants[name] = np.asarray(value.value, dali.types.to_numpy_type(value.dtype))
        elif not isinstance(value, dali.data_node.DataNode):
            if kind_of(value) != "number":
                raise FieldError(f"The transform's {name!r} is a {type(value).__name__}, not a DALI node or a constant")
            constants[name] = np.asarray(value)
        elif id(value.source) in active.inputs and value.device == "cpu":
            passed[name] = active.inputs[id(value.source)][0]
        else:
            computed[name] = value
    side_effects = keying.side_effects(pipeline)
    operators = keying.operators([*computed.values(), *side_effects])
    check_pure(operators, active.inputs)
    if not active.on_gpu and (misplaced := [op for op in operators if keying.device_of(op) != "cpu"]):
        raise ValueError(
            f"The transform puts {keying.display_name(misplaced[0])} on the GPU, but this loader delivers to a CPU or "
            "a TPU. Use device=jl.decoder_device(), and call .gpu() only if that is 'mixed'"
        )
    decoders = decoders_of(operators, "image")
    if not hardware_decoding:
        keep_off_hardware(decoders)
    random = [operator for operator in operators if keying.schema_of(operator).HasRandomStateArg()]
    images = _encoded_feeds(decoders, active)
    pictures = active.pictures | {feed.plain for feed in images}

    def pictures_in(name: str) -> set[Feed]:
        leaves = jax.tree.leaves(finishes[name].inputs, is_feed) if name in finishes else [name]
        reached = keying.operators(computed[leaf] for leaf in leaves if isinstance(leaf, str) and leaf in computed)
        feeds = [active.inputs[id(operator)][0] for operator in reached if id(operator) in active.inputs]
        return pictures & {feed.plain for feed in (*feeds, *leaves) if isinstance(feed, Feed)}

    return Graph(
        names=tuple(outputs),
        computed=computed,
        passed=passed,
        constants=constants,
        finishes=finishes,
        casts={name: active.casts[node.name] for name, node in computed.items() if node.name in active.casts},
        feeds=tuple(active.inputs[id(operator)][0] for operator in operators if id(operator) in active.inputs),
        pictures={name: found for name in outputs if (found := pictures_in(name))},
        images=images,
        sounds=_encoded_feeds(decoders_of(operators, "audio"), active),
        only_parsed=_only_parsed(operators, [*computed.values(), *side_effects], active),
        screenable=all(
            id(keying.inputs_of(op)[0].source) in active.inputs and not asks_for_a_window(keying.schema_name(op))
            for op in decoders
        ),
        random_states=keying.key_operators(pipeline, random, active.twins, sharing_seeds(random)),
        operators=tuple(operators),
        side_effects=tuple(side_effects),
        co_sources=tuple(active.sources[1:]),
        pipeline=pipeline,
    )


def _only_parsed(operators: list[Any], outputs: list[Any], active: _Trace) -> frozenset[str]:
    """Many operators pass their input's memory on, but no decoder does, nor one that finds a shape."""
    others = [op for op in operators if not re.search("Decoder|decoders|Shapes?$", keying.schema_name(op))]
    passed_on = {id(node.source) for node in (*outputs, *(node for op in others for node in keying.inputs_of(op)))}
    return frozenset(feed.name for at, (feed, *_) in active.inputs.items() if at not in passed_on)


def _encoded_feeds(decoders: list[Any], active: _Trace) -> frozenset[Feed]:
    files = [keying.inputs_of(decoder)[0] for decoder in decoders]
    direct, upstream = {id(node.source) for node in files}, set(map(id, keying.operators(files)))
    inputs = active.inputs.items()
    return frozenset(feed for at, (feed, kind, _) in inputs if at in (upstream if kind == "bytes" else direct))
