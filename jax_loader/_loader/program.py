"""What a loader works out once, at its first use: devices, the traced transform, and fingerprints."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import jax
import numpy as np

from jax_loader._base.errors import FieldError
from jax_loader._layout import Placement, checked_sharding
from jax_loader._loader.jax_transform import JaxTransform
from jax_loader._loader.settings import Settings
from jax_loader._plan.batches import Batching
from jax_loader._plan.matching import Matcher
from jax_loader._plan.scope import Runtime, Scope
from jax_loader._read.leaf import used_twice
from jax_loader._read.probe import fields_of
from jax_loader._state import table
from jax_loader._state.cursor import Place
from jax_loader._state.state import LoaderState, at_place
from jax_loader._transform.stage import Split
from jax_loader._transform.tracing import Graph, trace

VALID_TAKEN = "The loader marks real rows in the field 'valid', which the records already have. Rename theirs"


class Program:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.x64: bool = jax.enable_x64.value  # Kept, since a `with jax.enable_x64()` reaches no other thread.
        sharding = checked_sharding(settings.sharding)
        if sharding is not None:
            settings.check_sharding(sharding)
        self.placement = Placement(sharding)
        self.jax_transform = settings.jax_transform and JaxTransform(settings.jax_transform, self.placement)
        self.graph: Graph | None = None
        self.split: Split | None = None
        if (transform := settings.transform) is not None:
            on_gpu = bool(self.placement.gpus)
            self.split = None if on_gpu else getattr(transform, "_on_cpu", lambda: None)()
            self.graph = trace(
                self.split.transform if self.split else transform,
                fields_of(settings.root),
                on_gpu=on_gpu,
                hardware_decoding=settings.hardware_decoding,
            )
        if settings.marks_rows and "valid" in (self.graph.names if self.graph else settings.root.fields() or ()):
            raise FieldError(VALID_TAKEN)
        co_sources = self.graph.co_sources if self.graph else ()
        if any(node.length() == 0 for node in co_sources):
            raise ValueError("A source that the transform calls is empty")
        self.batching = Batching(settings.root, co_sources, settings.batch_size, settings.last_batch)
        self.outlines = tuple(node.outline(name) for name, node in self.batching.nodes.items())
        self.shared_readers = used_twice(self.batching.nodes.values())

    def state(self, place: Place, step: int) -> LoaderState:
        return at_place(self.outlines, place, step, self.batching.length)

    def open(self, runtime: Runtime, state: LoaderState, allow_changed: Collection[str] = ()) -> tuple[Place, int]:
        """The place and the step, once the state is known to fit this graph."""
        if not isinstance(state, LoaderState):
            raise TypeError(
                f"Expected a LoaderState, not a {type(state).__name__}. Get one from loader.init(seed), "
                "or from a checkpoint with loader.restore(tree)"
            )
        if (known := state._known) and known[0] is self.outlines and not allow_changed:
            return known[1], known[2]
        seed, step, saved = table.decode(state._leaves)
        cursors = Matcher(allow_changed).cursors(Scope(runtime, seed), self.batching.nodes, self.outlines, saved)
        return self.batching.settled(runtime, Place(seed, cursors)), step

    def specs(self, example: Mapping[str, np.ndarray]) -> list[dict[str, jax.ShapeDtypeStruct]]:
        """A whole batch's fields: one dict for each length bucket, or just one."""
        pad, rows, specs = self.settings.bucketing, self.settings.batch_size, []
        for width in pad.buckets if pad else (0,):
            spec = {}
            for name, array in example.items():
                rest = (width, *array.shape[2:]) if pad and name in pad.padded_among(example) else array.shape[1:]
                sharding = self.placement.sharding(name, 1 + len(rest))
                spec[name] = jax.ShapeDtypeStruct((rows, *rest), array.dtype, sharding=sharding)
            specs.append(self.jax_transform.spec(spec, rows) if self.jax_transform else spec)
        return specs

    def check_field_names(self, batch: Collection[str]) -> None:
        if unknown := [name for name in self.placement.by_field if name not in batch]:
            raise ValueError(f"sharding names the field {unknown[0]!r}, but a batch has {list(batch)}")
