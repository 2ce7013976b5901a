"""Sources and loaders as HTML."""

from collections.abc import Callable, Mapping
from typing import Any

from jax_loader._base import markup
from jax_loader._base.checks import name_of
from jax_loader._base.errors import LoaderError
from jax_loader._plan import graph as drawing
from jax_loader._plan.graph import classes_of, inputs
from jax_loader._plan.node import Node

_CLASSES_NAMED = 12


def source_html(node: Node) -> str:
    length = node.length()
    size = "endless" if node.endless else "a stream" if length is None else f"{length:,} records"
    facts = {"fields": ", ".join(f"{name} ({kind})" for name, kind in (node.fields() or {}).items())}
    return markup.card(f"Source: {size}", _graph(node), _facts(facts | _classes(node)))


def loader_html(node: Node, settings: Mapping[str, Any], spec: Callable[[], Mapping[str, Any]]) -> str:
    facts = {name: _brief(value) for name, value in settings.items() if value is not None}
    try:
        rows = [(name, str(field.shape), str(field.dtype)) for name, field in spec().items()]
        fields = markup.table(("field", "shape", "dtype"), rows)
    except (LoaderError, ImportError, ValueError) as error:  # The graph is most wanted when something is wrong.
        fields = _facts({"no batch": str(error)})
    return markup.card("Loader", _graph(node), _facts(facts | _classes(node)), fields)


def _graph(node: Node) -> str:
    steps = drawing.steps(node)
    rows = [("    " * depth + "→ " * bool(inputs(step)) + step.label(), id_) for depth, id_, step in steps]
    return markup.table(("step", "node"), rows)


def _classes(node: Node) -> dict[str, str]:
    names = classes_of(node) or ()
    return {f"{len(names):,} classes": ", ".join(names[:_CLASSES_NAMED]) + ", …" * (len(names) > _CLASSES_NAMED)}


def _facts(facts: Mapping[str, str]) -> str:
    return markup.table(("", ""), [(name, value) for name, value in facts.items() if value])


def _brief(value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{name}: {_brief(item)}" for name, item in value.items())
    if hasattr(value, "mesh"):
        return f"{value.spec} over {dict(value.mesh.shape)}"
    return name_of(value) if callable(value) else f"{value:,}" if isinstance(value, int) else str(value)
