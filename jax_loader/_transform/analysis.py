"""Reads a traced pipeline: sorts its outputs, checks its operators, and keys the random ones."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jax_loader._base.columns import Kind, kind_of
from jax_loader._base.errors import FieldError
from jax_loader._transform import keying, purity
from jax_loader._transform.dali import dali
from jax_loader._transform.graph import Feed, Graph, HardwareDecoding, HostField, is_feed
from jax_loader._transform.pipeline_defs import field_fed_to, sharing_seeds
from jax_loader._transform.recording import Recording


def graph_of(
    pipeline: Any,
    recording: Recording,
    outputs: Mapping[str, Any],
    fields: Mapping[str, Kind],
    hardware_decoding: HardwareDecoding,
) -> Graph:
    side_effects = keying.side_effects(pipeline)
    _adopt_external_sources(recording, [*outputs.values(), *side_effects], fields)
    _check_no_preset_is_lost(recording, outputs)
    made = _Outputs(recording, outputs)
    operators = keying.operators([*made.computed.values(), *side_effects])
    purity.check_pure(operators, recording.inputs)
    if not recording.on_gpu and (misplaced := [op for op in operators if keying.device_of(op) != "cpu"]):
        raise ValueError(
            f"The transform puts {keying.display_name(misplaced[0])} on the GPU, but this loader runs it on the CPU. "
            "Use device=jl.decoder_device(), and call .gpu() only if that is 'mixed'"
        )
    decoders = purity.decoders_of(operators, "image")
    all_on_hardware = purity.route_decoders(decoders, hardware_decoding)
    random = [operator for operator in operators if keying.schema_of(operator).HasRandomStateArg()]
    images = _encoded_feeds(decoders, recording)
    pictures = recording.pictures | {feed.plain for feed in images}
    return Graph(
        names=tuple(outputs),
        computed=made.computed,
        passed=made.passed,
        constants=made.constants,
        on_host=made.on_host,
        executor=next((field.executor for field in made.on_host.values()), None),
        pictures={name: found for name in outputs if (found := pictures & made.plain_feeds_of(name))},
        casts=made.by_field(recording.casts),
        padding=made.by_field(recording.padding),
        watches=made.watches,
        feeds=tuple(_feeds_among(operators, recording)),
        images=images,
        sounds=_encoded_feeds(purity.decoders_of(operators, "audio"), recording),
        only_parsed=_only_parsed(operators, [*made.computed.values(), *side_effects], recording),
        screenable=all(
            recording.feed_of(keying.inputs_of(op)[0]) and not purity.asks_for_a_window(keying.schema_name(op))
            for op in decoders
        ),
        bound_by_first_run=all_on_hardware,
        python_operators=tuple(keying.display_name(op) for op in operators if "Function" in keying.schema_name(op)),
        random_states=keying.key_operators(pipeline, random, recording.twins, sharing_seeds(random)),
        operators=tuple(operators),
        side_effects=tuple(side_effects),
        co_sources=tuple(recording.sources[1:]),
        pipeline=pipeline,
    )


class _Outputs:
    """The transform's results, sorted by who makes them. The attributes are those of `Graph`."""

    def __init__(self, recording: Recording, outputs: Mapping[str, Any]) -> None:
        self._recording = recording
        self.computed: dict[str, Any] = {}
        self.passed: dict[str, Feed] = {}
        self.constants: dict[str, Any] = {}
        self.on_host: dict[str, HostField] = {}
        for name, value in outputs.items():
            self._add(name, recording.on_host.get(value.name, value) if _is_node(value) else value)
        self.watches = {self._hidden(node): inspect for node, inspect in recording.watches}

    def _add(self, name: str, value: Any) -> None:
        if isinstance(value, HostField):
            self.on_host[name] = value._replace(inputs=jax.tree.map(self._reference, value.inputs))
        elif isinstance(value, dali.types.ScalarConstant):
            self.constants[name] = np.asarray(value.value, dali.types.to_numpy_type(value.dtype))
        elif not _is_node(value):
            if kind_of(value) != "number":
                raise FieldError(f"The transform's {name!r} is a {type(value).__name__}, not a DALI node or a constant")
            self.constants[name] = np.asarray(value)
        elif (feed := self._recording.feed_of(value)) and value.device == "cpu":
            self.passed[name] = feed
        else:
            self.computed[name] = value

    def _reference(self, leaf: Any) -> Any:
        return (self._recording.feed_of(leaf) or self._hidden(leaf)) if _is_node(leaf) else leaf

    def _hidden(self, node: Any) -> str:
        """Makes the node an output of the pipeline, under a name that no field can have."""
        self.computed[key := f"\0{node.name}"] = node
        return key

    def by_field(self, by_node: Mapping[str, Any]) -> dict[str, Any]:
        return {name: by_node[node.name] for name, node in self.computed.items() if node.name in by_node}

    def plain_feeds_of(self, name: str) -> set[Feed]:
        leaves: list[Any] = jax.tree.leaves(self.on_host[name].inputs, is_feed) if name in self.on_host else [name]
        nodes = [self.computed[leaf] for leaf in leaves if isinstance(leaf, str) and leaf in self.computed]
        feeds = *_feeds_among(keying.operators(nodes), self._recording), *filter(is_feed, leaves)
        return {feed.plain for feed in feeds}


def _is_node(value: Any) -> bool:
    return isinstance(value, dali.data_node.DataNode)


def _feeds_among(operators: Iterable[Any], recording: Recording) -> list[Feed]:
    return [recording.inputs[id(operator)][0] for operator in operators if id(operator) in recording.inputs]


def _adopt_external_sources(recording: Recording, outputs: Iterable[Any], fields: Mapping[str, Kind]) -> None:
    """Feeds each of the user's own `fn.external_source` the field that it is named after."""
    for operator in keying.operators(filter(_is_node, outputs)):
        if keying.schema_name(operator) == "ExternalSource" and id(operator) not in recording.inputs:
            field = field_fed_to(operator, fields)
            recording.inputs[id(operator)] = (Feed(0, field, own_input=True), fields[field], operator)


def _check_no_preset_is_lost(recording: Recording, outputs: Mapping[str, Any]) -> None:
    """A preset returns the other fields too, so in `{**first(s), **second(s)}` the second can undo the first."""
    if len(recording.presets) < 2:
        return
    used = set(map(id, keying.operators(filter(_is_node, outputs.values()))))
    for made, _ in recording.presets:
        for name, node in made.items():
            unused = name in outputs and _is_node(node) and id(node.source) not in used
            if unused and any(returned.get(name) is outputs[name] for _, returned in recording.presets):
                raise FieldError(
                    f"One preset makes the field {name!r}, and the result of another replaces it, as happens in "
                    "{**first(s), **second(s)}. To keep both, write transform=jl.vision.compose(a=first, b=second). "
                    "To keep only the field that the later preset gives, leave the first preset out"
                )


def _only_parsed(operators: list[Any], outputs: list[Any], recording: Recording) -> frozenset[str]:
    """Many operators pass their input's memory on, but no decoder does, nor one that finds a shape."""
    others = [op for op in operators if not re.search("Decoder|decoders|Shapes?$", keying.schema_name(op))]
    passed_on = {id(node.source) for node in (*outputs, *(node for op in others for node in keying.inputs_of(op)))}
    return frozenset(feed.name for at, (feed, *_) in recording.inputs.items() if at not in passed_on)


def _encoded_feeds(decoders: list[Any], recording: Recording) -> frozenset[Feed]:
    files = [keying.inputs_of(decoder)[0] for decoder in decoders]
    direct, upstream = {id(node.source) for node in files}, set(map(id, keying.operators(files)))
    inputs = recording.inputs.items()
    return frozenset(feed for at, (feed, kind, _) in inputs if at in (upstream if kind == "bytes" else direct))
