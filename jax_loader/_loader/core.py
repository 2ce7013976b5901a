"""What a `Loader` and its traced copies share, each part made when it is first needed."""

from __future__ import annotations

import functools
from typing import Any

import jax

from jax_loader._base.jax_settings import may_transfer
from jax_loader._base.locks import Lock
from jax_loader._loader import lifetime
from jax_loader._loader.engine import Engine
from jax_loader._loader.program import Program
from jax_loader._loader.settings import Settings
from jax_loader._loader.stats import Ledger
from jax_loader._loader.traced import why_untraceable
from jax_loader._loader.traced_rows import arrays_in_use
from jax_loader._read.conversion import to_array
from jax_loader._read.stepping import Stepper

_WAIT_ON_CLOSE = 5.0


class Core:
    """As a pytree's static part, it equals any core whose traced step is the same, so a restore costs no new trace."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.ledger = Ledger(settings.on_error, settings.max_bad_share)
        self._program: Program | None = None
        self._engine: Engine | None = None
        self._lock = Lock()

    @property
    def engine(self) -> Engine:
        lifetime.refuse_if_forked()
        if (engine := self._engine) is not None:
            return engine
        with self._lock, jax.ensure_compile_time_eval():
            if self._engine is None:
                self._program = self._program or Program(self.settings)
                self._engine = Engine(self._program, self.ledger)
            return self._engine

    @property
    def program(self) -> Program:
        return self._program or self.engine.program

    def close(self) -> None:
        if lifetime.is_forked():
            return
        with self._lock:
            engine, self._engine = self._engine, None
            if engine:
                engine.close(_WAIT_ON_CLOSE)

    @functools.cached_property
    def traceable(self) -> bool:
        return why_untraceable(self.settings) is None

    @functools.cached_property
    @may_transfer
    def arrays(self) -> dict[tuple[str, str], jax.Array]:
        """The arrays that a traced step reads, moved to the device once."""
        moved: dict[int, jax.Array] = {}
        found = arrays_in_use(self.settings.root) if self.traceable else {}
        with jax.ensure_compile_time_eval():
            for (_, name), array in found.items():
                if id(array) not in moved:
                    moved[id(array)] = self.program.placement.everywhere(to_array(name, array))
        return {key: moved[id(array)] for key, array in found.items()}

    @functools.cached_property
    def _trace_key(self) -> Any:
        if not self.traceable:
            return id(self)
        settings, program = self.settings, self.program
        functions = tuple((node.init, node.step) for node in settings.root.walk() if isinstance(node, Stepper))
        batching = (settings.batch_size, settings.last_batch, settings.on_error, settings.jax_transform)
        return (
            program.outlines,
            functions,
            batching,
            program.placement.default,
            tuple(program.placement.by_field.items()),
        )

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Core) and self._trace_key == other._trace_key)

    def __hash__(self) -> int:
        return hash(self.settings.batch_size)
