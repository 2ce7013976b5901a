"""From a loader's settings to its traced transform and its batching."""

from collections.abc import Mapping

import jax

from jax_loader._base.columns import Kind
from jax_loader._base.errors import FieldError
from jax_loader._base.nesting import are_related, under_any
from jax_loader._loader.settings import VALID_TAKEN, Settings
from jax_loader._nodes.leaves.leaf import with_readers
from jax_loader._nodes.rounding import RoundFloats
from jax_loader._plan.batches import Batching
from jax_loader._plan.graph import walk
from jax_loader._plan.node import Node
from jax_loader._plan.probe import fields_of
from jax_loader._transform.compiling import compile_transform
from jax_loader._transform.graph import Graph


def traced_transform(settings: Settings, *, on_gpu: bool, fields: Mapping[str, Kind] | None = None) -> Graph | None:
    """A worker gives the root's `fields`. The training process has already tried the transform."""
    if settings.transform is None:
        return None
    try_it, fields = settings.deterministic and fields is None, fields or fields_of(settings.root)
    graph = compile_transform(
        settings.transform,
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


def batching_of(settings: Settings, graph: Graph | None) -> Batching:
    if settings.marks_rows and "valid" in (graph.names if graph else settings.root.fields() or ()):
        raise FieldError(VALID_TAKEN)
    roots = list(map(_with_views, (settings.root, *graph.co_sources))) if graph else [settings.root]
    if settings.round_floats and (graph or not jax.enable_x64.value):
        roots = [RoundFloats(root, settings.host) for root in roots]
    return Batching(roots[0], roots[1:], settings.batch_size, settings.last_batch)


def _with_views(node: Node) -> Node:
    """Most steps expect lists, so readers give `ByteRanges` only where their columns go straight to a transform."""
    direct = all(step.traits.passes_columns for step in walk(node))
    return with_readers(node, lambda reader: reader._with_views()) if direct else node
