"""Runs the user's transform once, so that it builds its DALI graph."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

from jax_loader._base.columns import Kind
from jax_loader._base.nesting import flatten
from jax_loader._plan.node import Node
from jax_loader._transform import keying
from jax_loader._transform.analysis import graph_of
from jax_loader._transform.dali import dali
from jax_loader._transform.graph import Graph, HardwareDecoding, Transform
from jax_loader._transform.pipeline_defs import REWRITE, definition_of
from jax_loader._transform.presets import Preset
from jax_loader._transform.recording import Fields, Recording, unconverted


def trace(
    transform: Transform,
    fields: Mapping[str, Kind],
    *,
    on_gpu: bool,
    hardware_decoding: HardwareDecoding = False,
    source: Node | None = None,
    nested: bool = False,
) -> Graph:
    keying.check_keying_works()
    recording, results = Recording(on_gpu), []
    fast = transform.on_cpu() if isinstance(transform, Preset) and not on_gpu else None
    definition = definition_of(fast or transform)

    @unconverted
    def inputs() -> list[Fields]:
        nodes = recording.add(source, fields)
        if nested:
            nodes.open()
        return [nodes] if definition.takes_fields else []

    def define() -> None:
        results.append(definition.fn(*inputs()))

    try:
        with recording.activated(), warnings.catch_warnings(record=True) as caught:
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
    for warning in caught:
        # DALI's own RandAugment calls aliases that DALI has deprecated, and overrides every filter to say so.
        if not re.search(r"fn\.experimental\.(filter|equalize)` is now deprecated", str(warning.message)):
            warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
    return graph_of(pipeline, recording, returned_fields(definition.named(results[0])), fields, hardware_decoding)


def returned_fields(outputs: Any) -> dict[str, Any]:
    if not isinstance(outputs, Mapping) or not outputs or not all(isinstance(name, str) for name in outputs):
        raise TypeError(f'A transform must return a dict of fields, such as {{"image": image}}, not {outputs!r:.100}')
    return flatten(outputs)
