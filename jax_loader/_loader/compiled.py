"""What a `Loader` works out once, at its first use, and shares with its copies under `jit`."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Collection
from concurrent.futures import CancelledError
from typing import Any, cast

import jax

from jax_loader._base.checks import record_numbers
from jax_loader._base.conversion import to_array
from jax_loader._base.errors import LoaderError
from jax_loader._base.jax_settings import jax_settings, may_transfer
from jax_loader._base.processes import usable_cores
from jax_loader._base.threads import Lock
from jax_loader._deliver.normalising import feeds_accelerator
from jax_loader._loader import lifetime
from jax_loader._loader.buckets import in_order, padded_widths
from jax_loader._loader.consistency.agreement import Agreement
from jax_loader._loader.delivery import Delivered, Delivery, share
from jax_loader._loader.executor import Executor, ThreadExecutor
from jax_loader._loader.filling import Filling
from jax_loader._loader.host_work import HostWork
from jax_loader._loader.jax_transform import JaxTransform
from jax_loader._loader.prefetch import Prefetcher
from jax_loader._loader.preparation import batching_of, traced_transforms
from jax_loader._loader.settings import Settings
from jax_loader._loader.stats import Totals
from jax_loader._loader.traced import arrays_in_use, why_untraceable
from jax_loader._loader.workers.division import divided
from jax_loader._loader.workers.executor import WorkerExecutor
from jax_loader._nodes.rounding import rounded
from jax_loader._nodes.shuffle import unshuffled
from jax_loader._plan.graph import outline, walk
from jax_loader._plan.indexed import fixed_length
from jax_loader._plan.layout import Placement, checked_sharding
from jax_loader._plan.restoring.matching import restored
from jax_loader._plan.scope import Runtime, Scope
from jax_loader._state import table
from jax_loader._state.cursor import Pace, Place
from jax_loader._state.state import LoaderState, at_place, pace_of

_WAIT_ON_CLOSE = 5.0


class Compiled:
    """The devices, the traced transform, the fingerprints, and the prefetcher while the loader is open.

    Only loaders refer to it, and its threads do not, so they end when the last loader is dropped. As a pytree's static
    part, it equals any other whose traced step is the same, so a restore costs no new trace.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings, self.totals = settings, Totals(settings)
        self._prefetcher: Prefetcher | None = None
        self._prepared, self._lock = False, Lock()

    def opened(self) -> Prefetcher:
        """Starts the loader if it is not running."""
        lifetime.refuse_if_forked()
        if (prefetcher := self._prefetcher) is not None:
            return prefetcher
        self.prepare()
        with self._lock:
            if self._prefetcher is None:
                threaded = bool(self.settings.workers) or any(graph.threaded for graph in self._graphs.values())
                delivery = Delivery(self._host_work(), self.placement, self._gpus, self._agreement, self._graphs)
                self._prefetcher = Prefetcher(delivery, self.settings.prefetch, threaded)
                lifetime.watch(self._prefetcher)
            return self._prefetcher

    def _host_work(self) -> HostWork:
        settings, meter = self._work_settings, self.totals.meter
        lanes = share(self.placement, self._gpus, settings.batch_size)[1]
        capacities = dict.fromkeys(self._gpus, 1) | {gpu: len(rows) for gpu, rows in lanes}
        executor: Executor
        if settings.workers:
            executor = WorkerExecutor(settings, self._graphs, capacities, meter, self.batching, self._x64)
        else:
            runtime = Runtime(settings.threads or usable_cores(), meter)
            executor = ThreadExecutor(settings, self._graphs, capacities, runtime)
        return HostWork(settings, self._x64, self.batching, executor, next(iter(capacities)))

    def prepare(self) -> None:
        """Chooses the devices and traces the transform, unless that is done. The other methods call it as needed."""
        if not self._prepared:
            with self._lock, jax.ensure_compile_time_eval():
                if not self._prepared:
                    self._prepare()

    def _prepare(self) -> None:
        settings, self._x64 = self.settings, jax.enable_x64.value
        if (sharding := checked_sharding(settings.sharding)) is not None:
            settings.check_sharding(sharding)
        self.placement = Placement(sharding)
        self.jax_transform = settings.jax_transform and JaxTransform(settings.jax_transform, self.placement, settings)
        self._rounds = settings.round_floats and not self._x64
        self._gpus = self.placement.gpus if settings.transform and settings.transform_on == "device" else []
        self._work_settings = dataclasses.replace(settings, normalises_on_device=feeds_accelerator(self.placement))
        self._graphs = traced_transforms(self._work_settings, on_gpu=bool(self._gpus))
        self.batching = batching_of(settings, self._graphs)
        self.outlines = tuple(outline(node, name) for name, node in self.batching.nodes.items())
        self._agreement = Agreement(self.placement, self.batching, self.outlines)
        self.filling = Filling(settings.root, {})  # For a traced step, which has no transform.
        if settings.workers:
            self.batching = divided(self.batching, on_gpu=bool(self._gpus))
        self._prepared = True

    @property
    def runtime(self) -> Runtime:
        return self.opened().delivery.work.runtime

    def state(self, place: Place, step: int, pace: Pace) -> LoaderState:
        place = Place(place.seed, place.cursors) if place.until else place
        return at_place(self.outlines, place, step, pace, self.batching.length)

    def pace(self, state: LoaderState, place: Place, step: int) -> Pace:
        """The state's pace, once this loader moves it."""
        stored, size = pace_of(state), self.batching.pace
        if stored.batch_size == size:
            return stored
        return Pace(
            size,
            0 if not stored.batch_size and self.batching.explains(place.cursors[0], step) else step,
            stored.changed,
        )

    def place_of(self, state: LoaderState) -> tuple[Place, int]:
        """The place and the step, once the state is known to fit this graph."""
        return cast(tuple, self.checked(state)._known)[1:3]

    def checked(self, state: LoaderState, allow_changed: Collection[str] | bool = ()) -> LoaderState:
        """The state as one of this graph's own."""
        runtime = self.runtime
        if not isinstance(state, LoaderState):
            raise TypeError(
                f"Expected a LoaderState, not a {type(state).__name__}. Get one from loader.init(seed), "
                "or from a checkpoint with loader.restore(tree)"
            )
        if (known := state._known) and known[0] is self.outlines and not allow_changed:
            return state
        with jax_settings():
            seed, step, saved = table.decode(state._leaves)
            cursors, changed = restored(Scope(runtime, seed), self.batching.nodes, self.outlines, saved, allow_changed)
            pace = Pace(self.batching.pace, step, True) if changed else pace_of(state)
            return self.state(self.batching.settled(runtime, Place(seed, cursors)), step, pace)

    def choosing(self, place: Place, indices: Any) -> Place:
        """The place, with these records instead of the planned ones."""
        settings = self.settings
        records = record_numbers("indices", indices, fixed_length(unshuffled(settings.root), "step(indices=...)"))
        fewest = 1 if settings.last_batch in ("pad", "partial") else settings.batch_size
        if not fewest <= len(records) <= settings.batch_size:
            raise ValueError(
                f"indices has {len(records):,} entries, and a global batch has {settings.batch_size:,} rows. Every "
                'host passes those of the whole batch. For fewer, use last_batch="pad"'
            )
        return place._replace(chosen=records.tobytes())

    def batch_at(self, place: Place) -> Delivered:
        began = self.totals.clocks()
        try:
            made = self.opened().get(place)
        except CancelledError:
            lifetime.end_thread_if_exiting()
            raise LoaderError("The loader was closed while this step was waiting for its batch") from None
        self.totals.note_step(began)
        if self.settings.on_error != "raise":
            try:
                self.totals.bad_records.note(made.rows, made.bad)
            finally:
                made.bad.clear()  # The errors' tracebacks hold this list, and with it all that the batch read.
        return made

    def specs(self) -> list[dict[str, jax.ShapeDtypeStruct]]:
        return [spec for bucket in in_order(self.settings.root) for spec in self._specs(bucket)]

    def _specs(self, bucket: int | None) -> list[dict[str, jax.ShapeDtypeStruct]]:
        uniformity, _, normalisations = self.opened().delivery.finishing(bucket)
        example, padding = self.settings.split_host(uniformity.example())[0], self.settings.root.buckets
        example |= {name: example[name].astype(how.dtype) for name, how in normalisations.items()}
        rows, width, specs = self.batching.size_of(bucket), padded_widths(self.settings.root).get(bucket), []
        widths = [width] if width else padding.widths if padding else ()
        for arrays in [padding.cut(example, width) for width in widths] if padding else [example]:
            shapes = {name: ((rows, *it.shape[1:]), it.dtype) for name, it in arrays.items()}
            at = {name: self.placement.sharding(name, it.ndim) for name, it in arrays.items()}
            spec = {name: jax.ShapeDtypeStruct(*shapes[name], sharding=at[name]) for name in arrays}
            specs.append(self.jax_transform.spec(spec, rows) if self.jax_transform else spec)
        return specs

    @functools.cached_property
    @may_transfer
    def arrays(self) -> dict[tuple[str, str], jax.Array]:
        """The arrays that a traced step reads, moved to the device once."""
        found, moved = arrays_in_use(self.settings), {}
        for (_, name), array in found.items():
            if id(array) not in moved:
                self.prepare()
                with jax.ensure_compile_time_eval():
                    moved[id(array)] = self.placement.everywhere(
                        to_array(name, rounded(array) if self._rounds else array)
                    )
        return {key: moved[id(array)] for key, array in found.items()}

    @functools.cached_property
    def _trace_key(self) -> Any:
        if why_untraceable(settings := self.settings):
            return id(self)
        self.prepare()
        code = [settings.jax_transform, *(node.traits.traced_code for node in walk(settings.root))]
        batching = settings.batch_size, settings.last_batch, settings.on_error, settings.nested
        return self.outlines, code, batching, self.placement.default, self.placement.by_field

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Compiled) and self._trace_key == other._trace_key)

    def __hash__(self) -> int:
        return hash(self.settings.batch_size)

    def close(self) -> None:
        if not lifetime.is_forked():
            with self._lock:
                prefetcher, self._prefetcher = self._prefetcher, None
                if prefetcher:
                    prefetcher.close(_WAIT_ON_CLOSE)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # Not `weakref.finalize`, which would keep for ever a loader whose `map` is a method of its owner.
        if not is_finalizing() and self._prefetcher and not lifetime.is_forked():
            self._prefetcher.close()
