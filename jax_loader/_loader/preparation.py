"""From a loader's settings to its traced transform and its batching."""

from collections.abc import Mapping

from jax_loader._base.columns import Kind
from jax_loader._base.errors import FieldError
from jax_loader._base.nesting import are_related, under_any
from jax_loader._loader.settings import VALID_TAKEN, Settings
from jax_loader._plan.batches import Batching
from jax_loader._plan.probe import fields_of
from jax_loader._transform.tracing import Graph, trace


def traced_transform(settings: Settings, *, on_gpu: bool, fields: Mapping[str, Kind] | None = None) -> Graph | None:
    if settings.transform is None:
        return None
    root, options = settings.root, {"hardware_decoding": settings.hardware_decoding, "nested": settings.nested}
    graph = trace(settings.transform, fields := fields or fields_of(root), on_gpu=on_gpu, source=root, **options)
    given = [name for name in settings.host_fields if any(are_related(name, field) for field in fields)]
    if unknown := [name for name in settings.host_fields if name not in given and not under_any(graph.names, [name])]:
        raise FieldError(
            f"host: there is no field {unknown[0]!r}. The fields are {list(dict.fromkeys([*fields, *graph.names]))}"
        )
    return graph.passing(given)


def batching_of(settings: Settings, graph: Graph | None) -> Batching:
    if settings.marks_rows and "valid" in (graph.names if graph else settings.root.fields() or ()):
        raise FieldError(VALID_TAKEN)
    return Batching(settings.root, graph.co_sources if graph else (), settings.batch_size, settings.last_batch)
