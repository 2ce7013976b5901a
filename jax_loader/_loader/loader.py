"""`Loader`, the pure step function that users call."""

from __future__ import annotations

import copy
import functools
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import jax
from jax.extend.core import find_top_trace

from jax_loader._base.checks import whole_number
from jax_loader._base.errors import Origin
from jax_loader._base.jax_settings import may_transfer
from jax_loader._base.nesting import flatten, under_any
from jax_loader._loader import pickling
from jax_loader._loader.compiled import Compiled
from jax_loader._loader.consistency.hosts import check_hosts
from jax_loader._loader.history.progress import Progress, progress_of
from jax_loader._loader.history.search import steps_holding
from jax_loader._loader.iteration import ScanFn, Steps, scan_batches, scan_nothing
from jax_loader._loader.jax_transform import Batch
from jax_loader._loader.settings import LAST_BATCH_FIX, Settings, for_bucket
from jax_loader._loader.stateful import EpochIterator, LoaderIterator
from jax_loader._loader.stats import Stats
from jax_loader._loader.traced import refuse_untraceable, traced_step
from jax_loader._plan import graph as drawing
from jax_loader._plan.batches import Batching
from jax_loader._plan.layout import check_divides
from jax_loader._plan.scope import Scope
from jax_loader._plan.sources import Placed
from jax_loader._state.cursor import Cursor, Pace, Place
from jax_loader._state.keys import seed_number
from jax_loader._state.state import LoaderState, from_tree, is_concrete, pace_of, register_with_flax
from jax_loader._views.picture import Picture
from jax_loader._views.summaries import loader_html
from jax_loader._views.tiles import draw_batch


class Loader:
    """A pure function from a state to a batch and the next state. Make one with `Source.compiled`.

    It is a pytree whose leaves are the arrays of `from_arrays`, so it can be an argument of a jitted function.
    """

    def __init__(self, settings: Settings) -> None:
        self._compiled = Compiled(settings)
        self._arrays: dict[tuple[str, str], Any] | None = None  # Set in a copy that JAX has made from other leaves.

    @may_transfer
    def init(self, seed: int | jax.Array = 0) -> LoaderState:
        """Returns the first state, for an integer seed or a JAX key.

        The first call also chooses the device and traces the transform.
        """
        register_with_flax()
        runtime = self._compiled.runtime
        with jax.ensure_compile_time_eval():
            return self._compiled.state(self._compiled.batching.start(runtime, seed_number(seed)), 0, Pace())

    @may_transfer
    def step(self, state: LoaderState, indices: Any = None) -> tuple[Batch, LoaderState]:
        """Returns the batch at `state`, as a dict of `jax.Array`, and the next state.

        The same state always gives the same batch.

        Args:
            state: From `init`, `restore` or an earlier step.
            indices: Record numbers to load instead of the planned ones, as for prioritised replay. They count the
                records of an indexed source before any shuffle, and every host passes those of the whole batch. Random
                draws still depend on the state.

        Example:
            >>> loader = jl.from_arrays({"x": np.arange(5)}).compiled(2)
            >>> first, state = loader.step(loader.init())
            >>> second, state = loader.step(state)
            >>> first["x"].tolist(), second["x"].tolist()
            ([0, 1], [2, 3])
        """
        return self._step(state, indices, 0)

    @may_transfer
    def _step_until(self, epoch: int, state: LoaderState) -> tuple[Batch, LoaderState]:
        """A step of a loop that ends where `epoch` begins."""
        return self._step(state, None, epoch * self._compiled.settings.ends_epochs)

    def _step(self, state: LoaderState, indices: Any, until: int) -> tuple[Batch, LoaderState]:
        compiled, settings = self._compiled, self._compiled.settings
        if self._arrays is not None or _is_traced(state):
            refuse_untraceable(settings)
            like, arrays = self.init(), self._arrays or compiled.arrays
            if is_concrete(state):
                with jax.ensure_compile_time_eval():
                    compiled.place_of(state)
            batch, after = traced_step(compiled, arrays, state, like, indices)
            return settings.shaped(batch), after
        place, step = compiled.place_of(state := compiled.checked(state))
        pace, place = compiled.pace(state, place, step), place._replace(until=until) if until else place
        made = compiled.batch_at(place if indices is None else compiled.choosing(place, indices))
        batch = made.batch
        if compiled.jax_transform:
            batch, kept = settings.split_host(batch)
            batch = compiled.jax_transform(batch, place.seed, *place.cursors[0][:2]) | kept
        for name in compiled.placement.by_field:
            if name not in batch and not under_any([*batch, *made.batch], [name]):
                raise ValueError(f"sharding names the field {name!r}, but a batch has {list(batch)}")
        if made.short and until:
            pace = pace._replace(since=step + 1)
        return settings.shaped(batch), compiled.state(made.after, step + 1, pace)

    @may_transfer
    def prepare(self, state: LoaderState, indices: Any) -> None:
        """Starts making the batch of `step(state, indices)` in the background. The newest `prefetch + 1` are kept."""
        compiled = self._compiled
        compiled.opened().prepare(compiled.choosing(compiled.place_of(state)[0], indices))

    def epoch(self, state: LoaderState, *, progress: bool = False) -> Iterator[tuple[Batch, LoaderState]]:
        """Iterates over `(batch, state)` pairs to the end of the current epoch. `progress` shows a progress bar.

        By default the last batch may be short, so that each record comes once. `compiled(last_batch=)` changes that.

        Example:
            >>> loader = jl.from_arrays({"x": np.arange(5)}).compiled(2)
            >>> [batch["x"].tolist() for batch, state in loader.epoch(loader.init())]
            [[0, 1], [2, 3], [4]]
        """
        cursor, batching = self._compiled.place_of(state)[0].cursors[0], self._compiled.batching
        self._refuse_endless()
        self._check_last_batch(cursor, cursor.epoch + 1)
        steps = None if batching.length is None else batching.steps_to_epoch(cursor, cursor.epoch + 1)
        return Steps(functools.partial(self._step_until, cursor.epoch + 1), state, steps, progress, epoch=cursor.epoch)

    def iterate(
        self, state: LoaderState, steps: int | None = None, *, progress: bool = False
    ) -> Iterator[tuple[Batch, LoaderState]]:
        """Iterates over `(batch, state)` pairs across epochs: `steps` of them, or without end.

        Example:
            >>> loader = jl.from_arrays({"x": np.arange(5)}).compiled(2)
            >>> [batch["x"].tolist() for batch, state in loader.iterate(loader.init(), 3)]
            [[0, 1], [2, 3], [4, 0]]
        """
        self._compiled.place_of(state)
        return Steps(self.step, state, None if steps is None else whole_number("steps", steps), progress)

    def iterator(self, state: LoaderState, *, epochs: int | None = None, by_epoch: bool = False) -> LoaderIterator:
        """Returns a stateful `LoaderIterator` of batches, for code that was written for Grain or for torchdata.

        Args:
            state: Where it starts.
            epochs: It ends once its state's `epoch` has reached this, like Grain's `repeat(epochs)`. By default, never.
                Without `compiled(last_batch=)`, its last batch is short, as is each epoch's under `by_epoch`.
            by_epoch: Each `for` loop over it is one epoch, and it has a `len`, like a PyTorch `DataLoader`.

        Example:
            >>> loader = jl.from_arrays({"x": np.arange(5)}).compiled(2)
            >>> batches = loader.iterator(loader.init())
            >>> next(batches)["x"].tolist(), int(batches.state.step)
            ([0, 1], 1)
        """
        if epochs is not None or by_epoch:
            self._refuse_endless()
        epochs = None if epochs is None else whole_number("epochs", epochs)
        cursor = self._compiled.place_of(from_tree(state))[0].cursors[0]
        self._check_last_batch(cursor, cursor.epoch + 1 if by_epoch else epochs or 0)
        return (EpochIterator if by_epoch else LoaderIterator)(self, state, epochs)

    def _check_last_batch(self, cursor: Cursor, until: int) -> None:
        """Refuses at once a loop whose short last batch the sharding cannot take."""
        compiled = self._compiled
        ends = compiled.settings.ends_epochs and until > cursor.epoch
        for rows in compiled.batching.last_sizes(cursor, until) if ends else ():
            check_divides(compiled.placement.shardings, rows, "The last batch", LAST_BATCH_FIX)

    def _refuse_endless(self) -> None:
        if self._compiled.settings.root.endless:
            raise ValueError(
                "This source is endless, so its epoch is too. Use loader.iterate(state, steps), or .take(n)"
            )

    def scan(self, fn: ScanFn, carry: Any, state: LoaderState, steps: int) -> tuple[Any, LoaderState, Any]:
        """Runs `fn(carry, batch) -> (carry, output)` under `lax.scan`, holding a bounded number of batches at a time.

        Returns:
            The last carry, the state after `steps` batches, and the outputs stacked along a new first axis.

        Example:
            >>> loader = jl.from_arrays({"x": np.arange(5)}).compiled(2)
            >>> add = lambda total, batch: (total + batch["x"].sum(), None)
            >>> total, state, _ = loader.scan(add, 0, loader.init(), 2)
            >>> int(total), int(state.step)
            (6, 2)
        """
        steps = whole_number("steps", steps)
        if self._compiled.settings.host:
            raise ValueError("scan runs in JAX, which cannot hold the fields in host=. Use loader.iterate")
        if self._arrays is not None or _is_traced(state):

            def body(both: tuple[Any, LoaderState], _: None) -> tuple[tuple[Any, LoaderState], Any]:
                batch, after = self.step(both[1])
                carry, output = fn(both[0], batch)
                return (carry, after), output

            (carry, state), outputs = jax.lax.scan(body, (carry, state), length=steps)
            return carry, state, outputs
        run = Steps(self.step, self.restore(state), steps, False)
        batches = (batch for batch, _ in run)
        carry, outputs = scan_batches(fn, carry, batches) if steps else scan_nothing(fn, carry, self.spec)
        return carry, run.state, outputs

    @may_transfer
    def seek(self, state: LoaderState, *, step: int | None = None, epoch: int | None = None) -> LoaderState:
        """Returns the state at another step, or at the start of an epoch. On indexed sources it reads nothing.

        Args:
            state: Where to move from.
            step: Moves `step - state.step` batches, either way, but not back past a `reset` or another batch size.
            epoch: Goes to that epoch's start. Where the length is known, `step` moves by the batches in between.

        Example:
            >>> loader = jl.from_arrays({"x": np.arange(5)}).compiled(2)
            >>> batch, state = loader.step(loader.seek(loader.init(), step=1))
            >>> batch["x"].tolist()
            [2, 3]
        """
        if (step is None) == (epoch is None):
            raise TypeError("seek takes exactly one of step= and epoch=")
        state = self._compiled.checked(state)
        place, now = self._compiled.place_of(state)
        batching = self._batching_at(pace := self._compiled.pace(state, place, now))
        if step is not None:
            step = whole_number("step", step)
            if step < pace.since:
                fix = "Seek from an earlier checkpoint or from loader.init(seed), with the loader of that time"
                batching = self._earlier_batching(place.cursors[0], now, pace, fix)
            place = self._moved(batching, place, now, step, pace)
            return self._compiled.state(place, step, pace if step >= pace.since else Pace())
        epoch = whole_number("epoch", epoch)
        step = max(0, now + batching.steps_to_epoch(place.cursors[0], epoch))
        return self._compiled.state(
            batching.to_epoch(self._compiled.runtime, place, epoch),
            step,
            pace._replace(since=min(pace.since, step)),
        )

    def _batching_at(self, pace: Pace) -> Batching:
        return self._compiled.batching.after_a_change() if pace.changed else self._compiled.batching

    def _moved(self, batching: Batching, place: Place, now: int, step: int, pace: Pace) -> Place:
        place = batching.move(self._compiled.runtime, place, step - now)
        if now > step >= pace.since and not batching.can_retrace(place.cursors[0], step - pace.since):
            raise ValueError(
                f"This state cannot go back to step {step:,}: in that epoch, the buckets had other batch sizes or "
                f"records before step {pace.since:,}. Seek forward from a checkpoint, or go back to a later epoch"
            )
        return place

    def _earlier_batching(self, cursor: Cursor, step: int, pace: Pace, fix: str) -> Batching:
        """The way back through steps that were not whole batches: only a run of `epoch` loops can be retraced."""
        batching = self._compiled.batching
        if self._compiled.settings.ends_epochs and batching.length and not pace.changed:
            by_epoch = batching.remade(list(batching.nodes.values()), "partial")
            if by_epoch.explains(cursor, step):
                return by_epoch
        raise ValueError(
            f"This state cannot seek back past step {pace.since:,}: before it, the run had another batch size, a "
            f"reset, a short batch or other records, and the state does not keep those. {fix}"
        )

    @may_transfer
    def reset(self, state: LoaderState) -> LoaderState:
        """Returns the state at the start of the next epoch.

        If no whole batch of the current epoch has been taken, as after `epoch()`, the state is returned unchanged.
        """
        place, step = self._compiled.place_of(state := self._compiled.checked(state))
        pace = pace_of(state)
        if (batching := self._compiled.batching).has_begun(cursor := place.cursors[0]):
            place = batching.to_epoch(self._compiled.runtime, place, cursor.epoch + 1)
            pace = pace._replace(batch_size=batching.pace, since=step)
        return self._compiled.state(place, step, pace)

    @may_transfer
    def restore(self, tree: Any, *, allow_changed: Collection[str] | bool = ()) -> LoaderState:
        """Checks a saved state against this loader, and returns it as a `LoaderState`.

        Args:
            tree: What Orbax or Flax restored: a `LoaderState`, or the dict that it becomes without a target.
            allow_changed: The sources of a `mix`, by name or path, that may be new, gone or different, or `True` for
                the whole pipeline. The position in the data is kept where it can be: under other `pack` settings, in a
                new mixture, and with records added at the end. A source whose old records are gone begins a fresh
                epoch.

        Raises:
            StateMismatchError: The state is damaged, or from other data or another graph.

        Example:
            >>> loader = jl.from_arrays({"x": np.arange(5)}).compiled(2)
            >>> batch, saved = loader.step(loader.init())
            >>> resumed = jl.from_arrays({"x": np.arange(5)}).compiled(2)
            >>> batch, state = resumed.step(resumed.restore(saved))
            >>> batch["x"].tolist()
            [2, 3]
        """
        register_with_flax()
        allowed = [allow_changed] if isinstance(allow_changed, str) else allow_changed
        return self._compiled.checked(from_tree(tree), allowed)

    @may_transfer
    def progress(self, state: LoaderState) -> dict[str, Progress]:
        """Returns a dict with the `Progress` of each source, by its name.

        In a `mix`, each source goes through its own epochs while `state.epoch` stays 0.

        A packed source that is past its first epoch is measured once, to count the tokens of its earlier epochs.
        """
        place, _ = self._compiled.place_of(state)
        scope = Scope(self._compiled.runtime, place.seed)
        return progress_of(Placed(self._compiled.batching.root, scope, place.cursors[0]))

    @may_transfer
    def find(self, state: LoaderState, origin: Origin | int, *, since: int = 0) -> list[int]:
        """Returns the steps before `state` whose batches were planned to hold a record. `seek` gives their states.

        On indexed sources and their mixtures it inverts the shuffles, and reads nothing. After `pack`, `sample` or a
        stream's `filter` it goes through the steps.

        Args:
            state: The end of the run.
            origin: An `Origin`, or the record's number before any shuffle, if there is only one source.
            since: The first step to look at. A state knows nothing of the steps before its batch size or data changed.
        """
        compiled, since = self._compiled, whole_number("since", since)
        place, step = compiled.place_of(state := compiled.checked(state))
        batching = self._batching_at(pace := compiled.pace(state, place, step))
        if since < pace.since:
            fix = f"To search only the later steps, pass since={pace.since}"
            batching = self._earlier_batching(place.cursors[0], step, pace, fix)
        elif pace.since:
            self._moved(batching, place, step, min(since, step), pace)
        return steps_holding(batching, compiled.runtime, place, range(min(since, step), step), origin)

    @may_transfer
    def origins(self, state: LoaderState) -> list[Origin | list[Origin] | None]:
        """Returns the `Origin` of the record that was planned for each row of the global batch at `state`.

        Where `on_error="replace"` delivered a substitute, this still names the bad record; `host="origin"` names
        the substitute. Indexed sources read nothing for it, unless `pad(group=...)` must measure its rows.

        A packed or zipped row gives a list, and padding gives `None`.
        """
        place, _ = self._compiled.place_of(state)
        plan = self._compiled.batching.plan(self._compiled.runtime, place)
        return [*plan.spans[0].whole().origins(), *[None] * (plan.size - plan.spans[0].size)]

    @may_transfer
    def check_hosts(self, state: LoaderState) -> None:
        """Raises `StateMismatchError`, naming the process, unless all have the same data, graph, seed and state.

        It is a collective of a few bytes: every process must call it, once after `init` or `restore`.
        """
        check_hosts(self._compiled, from_tree(state))

    @property
    def batch_size(self) -> Any:
        """Rows in a global batch, as given to `compiled`: a number, or a dict of them by bucket."""
        return copy.copy(self._compiled.settings.sizes)

    @property
    def steps_per_epoch(self) -> int | None:
        """The batches that `epoch` gives from an epoch's start, or `None` where the length is unknown."""
        settings = self._compiled.settings
        return settings.batching([settings.root]).steps_per_epoch()

    @property
    def spec(self) -> Batch:
        """A whole batch's shapes, dtypes and shardings, less the fields in `host`. The first use reads one record."""
        return self.specs[-1]

    @property
    @may_transfer
    def specs(self) -> list[Batch]:
        """The `spec` of every shape that a batch can have.

        There is one for each bucket that holds records, or for each length in `pad(buckets=...)`, smallest first.
        Without buckets there is only one.
        """
        return list(map(self._compiled.settings.shaped, self._compiled.specs()))

    def stats(self) -> Stats:
        """Returns this host's `Stats`: the records and time of each stage, and which stage is the bottleneck."""
        self._compiled.prepare()
        nodes = self._compiled.batching.nodes.items()
        order = [id_ for name, node in nodes for _, id_, _ in drawing.steps(node, name and name + "/")]
        return self._compiled.totals.stats(order, self._compiled.batching)

    @may_transfer
    def show(self, state: LoaderState, rows: int | Iterable[int] = 16) -> Picture:
        """Draws the batch at `state` as a `Picture`: images with their labels, spectrograms, or packed rows.

        A notebook displays it. Elsewhere, call its `save("batch.png")` or `save("batch.html")`.

        Args:
            state: Which batch.
            rows: How many rows to draw, or their numbers. On several hosts, only this host's can be drawn.
        """
        settings = self._compiled.settings
        batch, origins = flatten(self.step(state)[0]), self.origins(state)
        held = self._compiled.placement.share(len(origins))[0]
        plan = self._compiled.batching.plan(self._compiled.runtime, self._compiled.place_of(state)[0])
        return draw_batch(
            state, batch, held, origins, rows, settings.root, for_bucket(settings.transforms, plan.bucket)
        )

    def close(self) -> None:
        """Frees threads, pipelines and prefetched batches, as dropping the loader does. Later use reopens it."""
        self._compiled.close()

    def __enter__(self) -> Loader:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.reduced(Loader, self._compiled.settings)

    def _repr_html_(self) -> str:
        settings = self._compiled.settings
        names = ("last_batch", "on_error", "transform", "jax_transform", "sharding")
        given = {"batch_size": settings.sizes} | {name: getattr(settings, name) for name in names}
        given["steps_per_epoch"] = settings.root.length() and self.steps_per_epoch
        return loader_html(settings.root, given, lambda: flatten(self.spec))

    def __repr__(self) -> str:
        settings = self._compiled.settings
        graph = drawing.draw(settings.root).replace("\n", "\n  ")
        return f"Loader(batch_size={settings.sizes}, last_batch={settings.last_batch!r}) of\n  {graph}"


def _is_traced(state: Any) -> bool:
    """Also for a concrete state under a trace, whose one batch would otherwise be compiled in."""
    return isinstance(state, LoaderState) and type(find_top_trace(())) is not _eager_trace()


@functools.cache
def _eager_trace() -> type:
    with jax.core.eval_context():
        return type(find_top_trace(()))


def _flatten(loader: Loader) -> tuple[list[Any], Compiled]:
    return list((loader._arrays or loader._compiled.arrays).values()), loader._compiled


def _unflatten(compiled: Compiled, leaves: Any) -> Loader:
    loader = object.__new__(Loader)
    same = all(leaf is own for leaf, own in zip(leaves, compiled.arrays.values(), strict=True))
    loader._compiled, loader._arrays = compiled, None if same else dict(zip(compiled.arrays, leaves, strict=True))
    return loader


jax.tree_util.register_pytree_node(Loader, _flatten, _unflatten)
