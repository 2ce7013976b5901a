"""From a loader's settings to its traced transform and its batching."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

from jax_loader._base.columns import Kind
from jax_loader._base.errors import FieldError
from jax_loader._base.nesting import are_related, under_any
from jax_loader._loader.settings import VALID_TAKEN, Settings
from jax_loader._nodes.leaves.leaf import with_readers
from jax_loader._nodes.rounding import RoundFloats
from jax_loader._plan.batches import Batching
from jax_loader._plan.buckets.node import Bucketing
from jax_loader._plan.graph import outline, walk
from jax_loader._plan.node import Node
from jax_loader._plan.probe import fields_of
from jax_loader._transform.compiling import compile_transform
from jax_loader._transform.graph import Graph

Graphs = Mapping[Any, Graph]  # With the keys of `Settings.transforms`.


def traced_transforms(settings: Settings, *, on_gpu: bool, fields: Mapping[str, Kind] | None = None) -> Graphs:
    """A worker gives the root's `fields`. The training process has already tried the transform."""
    if settings.transform is None:
        return {}
    try_it, fields = settings.deterministic and fields is None, fields or fields_of(settings.root)
    return {key: _traced(settings, it, fields, on_gpu, try_it) for key, it in settings.transforms.items()}


def _traced(
    settings: Settings, transform: Callable[..., Any], fields: Mapping[str, Kind], on_gpu: bool, try_it: bool
) -> Graph:
    graph = compile_transform(
        transform,
        fields,
        settings.root,
        on_gpu=on_gpu,
        hardware_decoding=settings.hardware_decoding,
        nested=settings.nested,
        deterministic=try_it,
        as_bytes=settings.normalises_on_device,
    )
    given = [name for name in settings.host_fields if any(are_related(name, field) for field in fields)]
    if unknown := [name for name in settings.host_fields if name not in given and not under_any(graph.names, [name])]:
        raise FieldError(
            f"host: there is no field {unknown[0]!r}. The fields are {list(dict.fromkeys([*fields, *graph.names]))}"
        )
    return graph.keeping(settings.host_fields, given)


def batching_of(settings: Settings, graphs: Graphs) -> Batching:
    names = [name for graph in graphs.values() for name in graph.names] if graphs else settings.root.fields() or ()
    if settings.marks_rows and "valid" in names:
        raise FieldError(VALID_TAKEN)
    roots = list(map(_with_views, (settings.root, *_co_sources(graphs)))) if graphs else [settings.root]
    if settings.round_floats and (graphs or not jax.enable_x64.value):
        roots = [RoundFloats(root, settings.host) for root in roots]
    return settings.batching(roots)


def _co_sources(graphs: Graphs) -> tuple[Node, ...]:
    """All buckets share them, so each moves on with every batch."""
    first, *others = sorted((graph.co_sources for graph in graphs.values()), key=len, reverse=True)
    if any(outline(a, "") != outline(b, "") for own in others for a, b in zip(first, own, strict=False)):
        raise ValueError("The buckets' transforms call different sources. Call the same ones, in the same order")
    if any(isinstance(step, Bucketing) for node in first for step in walk(node)):
        raise ValueError(
            "A source that the transform calls cannot have buckets, since it must follow the main source's batches. "
            "Remove its .bucket"
        )
    return first


def _with_views(node: Node) -> Node:
    """Most steps expect lists, so readers give `ByteRanges` only where their columns go straight to a transform."""
    direct = all(step.traits.passes_columns for step in walk(node))
    return with_readers(node, lambda reader: reader._with_views()) if direct else node
