"""The loader's way in: from the user's transform to a `Graph`, and from that to its executor."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from jax_loader._base.columns import Columns, Kind
from jax_loader._base.reporting import warn
from jax_loader._plan.node import Node
from jax_loader._plan.scope import Runtime
from jax_loader._transform import keying
from jax_loader._transform.dynamic.transform import Dynamic
from jax_loader._transform.executor import Capacities, Executor
from jax_loader._transform.graph import Graph, HardwareDecoding, Transform
from jax_loader._transform.graph_executor import GraphExecutor
from jax_loader._transform.hardware import hardware_is_exact
from jax_loader._transform.tracing import trace
from jax_loader._transform.trial import Read, Trial


def compile_transform(
    transform: Transform,
    fields: Mapping[str, Kind],
    source: Node,
    *,
    on_gpu: bool,
    hardware_decoding: HardwareDecoding = False,
    nested: bool = False,
    deterministic: bool = True,
    as_bytes: bool = False,
) -> Graph:
    """Traces the transform, or calls a dynamic one on its first rows.

    Args:
        transform: The user's.
        fields: Those of `source`.
        source: The root.
        on_gpu: Whether the transform runs on this host's GPUs.
        hardware_decoding: As in `compiled`.
        nested: As in `compiled`.
        deterministic: Whether to try the Python code in the transform, and refuse it if it does not repeat.
        as_bytes: Whether the host leaves the presets' pixels as uint8, for the loader to normalise on the device.
    """
    if isinstance(transform, Dynamic):
        keying.check_keying_works()
        if on_gpu and hardware_decoding == "exact":
            warn("hardware_decoding='exact' is not available in jl.dynamic, so it decodes with CUDA alone")
        shared = hardware_decoding is True
        return transform.graph(source, on_gpu=on_gpu, hardware_decoding=shared, deterministic=deterministic)
    if hardware_decoding == "exact" and not (on_gpu and hardware_is_exact(jax.local_devices(backend="gpu"))):
        hardware_decoding = False
    graph = trace(transform, fields, on_gpu=on_gpu, hardware_decoding=hardware_decoding, source=source, nested=nested)
    if deterministic and graph.python_operators:
        _try_python_operators(graph, source, on_gpu=on_gpu, elastic=not (on_gpu and hardware_decoding is True))
    if not as_bytes:
        return graph
    normalisations = {name: field.normalisation for name, field in graph.on_host.items() if field.normalisation}
    return dataclasses.replace(graph, normalisations=normalisations)


def executor_for(graph: Graph, capacities: Capacities, runtime: Runtime, host: Sequence[str] = ()) -> Executor:
    return (graph.executor or GraphExecutor)(graph, capacities, runtime, host)


def _try_python_operators(graph: Graph, source: Node, *, on_gpu: bool, elastic: bool) -> None:
    gpu = jax.local_devices(backend="gpu")[0] if on_gpu else None
    # Fields that pass through may be text, and cannot differ.
    made = dataclasses.replace(graph, names=tuple(it for it in graph.names if it not in graph.passed), passed={})
    sources = [source, *graph.co_sources]
    with Runtime(1) as runtime, contextlib.closing(executor_for(made, {gpu: 2}, runtime)) as executor:

        def call(read: Read, position: int, count: int) -> Columns:
            columns = [{name: read(at, name) for name in executor.wanted(at) or ()} for at in range(len(sources))]
            runs = [fields for _, fields in executor.run(gpu, columns, 0, position, count)]
            return {name: np.concatenate([fields[name] for fields in runs]) for name in runs[0]}

        trial = Trial(f"The transform's {graph.python_operators[0]}", sources, call, runtime)
        trial.check_repeats(trial.good_rows(), together=elastic)
