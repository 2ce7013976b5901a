"""Hosts take turns to measure windows, and pass the lengths to each other through the cache folder.

A host waits only for those whose files it has seen, and only for a while. Whatever does not come, it measures itself.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._fingerprint.hashing import fingerprint
from jax_loader._nodes.pack.lengths import read_lengths
from jax_loader._nodes.pack.settings import Packing
from jax_loader._nodes.passes import fingerprint_of
from jax_loader._plan.graph import walk
from jax_loader._plan.node import Node
from jax_loader._plan.scope import Scope
from jax_loader._state.cursor import Cursor, digest
from jax_loader._storage.array_file import map_arrays, write_arrays
from jax_loader._storage.cache_folder import cache_folder

_FORMAT = 1
_FILES = 1024  # Later windows overwrite earlier ones, so the folder stays small and no host cleans up.
_PATIENCE, _PATIENCE_IN_WINDOWS = 3.0, 4  # Seconds, and on top of them the time that this host takes for so many.
_LONGEST_SLEEP = 0.05
_SAMPLED = 16


def hosts() -> tuple[int, int]:
    """This process's number, and how many the job has."""
    return (jax.process_index(), jax.process_count()) if jax.distributed.is_initialized() else (0, 1)


def exchange_for(packing: Packing, node: Node, scope: Scope) -> Exchange | None:
    """`None` on one host, and where no fingerprint can tell that another's documents are the same."""
    traits = [step.traits for step in walk(node)]
    if hosts()[1] == 1 or any(it.reads_to_plan for it in traits):
        return None
    found = fingerprint_of(node)
    if found.is_in_memory and not found.has_code and all(it.selects or it.passes_columns for it in traits):
        return None  # There is no work to share.
    if packing.version is None and not found.is_complete:
        return None
    sample = None
    if found.has_code or found.unknown:  # As for a stored pass, a few records vouch for the user's code.
        sample = read_lengths(packing, node.take(scope, node.start(scope), _SAMPLED)[0].whole())[1].tolist()
    order = scope[1:], [step.tunables for step in walk(node)], list(packing.budgets), hosts()[1]
    name = fingerprint(_FORMAT, repr(packing.version), found.code, found.data, found.stamps, order, sample)
    return Exchange(cache_folder("lengths") / name, node, scope)


class Exchange:
    """For the windows of `node`, each of which goes by the cursor at its start."""

    def __init__(self, folder: Path, node: Node, scope: Scope) -> None:
        self._folder, self._node, self._scope = folder, node, scope
        self._host, self._hosts = hosts()
        self._present: set[int] = set()
        self._seconds = 0.0  # That this host took for its latest window.
        self._turn: tuple[set[Cursor], Cursor | None] = set(), None  # The windows before its next own, and that one.

    def _number(self, inner: Cursor) -> int:
        return digest(self._scope.key_path) + inner.epoch + inner.offset // self._scope.window

    def _owner(self, inner: Cursor) -> int:
        return self._number(inner) % self._hosts

    def _path(self, inner: Cursor) -> Path:
        return self._folder / f"{self._number(inner) % max(_FILES, 8 * self._hosts)}.index"

    def is_own(self, inner: Cursor) -> bool:
        return self._owner(inner) == self._host

    def next_own(self, inner: Cursor) -> Cursor | None:
        """The first window after this one that is this host's to measure, if that comes soon."""
        before, own = self._turn
        if inner in before:
            return own
        before, node, scope = set(), self._node, self._scope
        for _ in range(2 * self._hosts):
            before.add(inner)
            inner = node.apply_tunables(scope, node.take(scope, inner, scope.window)[1])
            if self.is_own(inner):
                self._turn = before, inner
                return inner
        return None

    def send(self, inner: Cursor, lengths: Indices, seconds: float) -> None:
        self._seconds = seconds
        with contextlib.suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            write_arrays(self._path(inner), repr(inner), {"lengths": [lengths], "host": [np.array([self._host])]})

    def receive(self, inner: Cursor) -> Indices | None:
        if not (arrays := map_arrays(self._path(inner), repr(inner), copy=True)):
            return None
        self._present.add(int(arrays["host"][0]))
        return arrays["lengths"]

    def wait_for(self, inner: Cursor, cancelled: Callable[[], bool]) -> Indices | None:
        began = time.monotonic()
        while True:
            with contextlib.suppress(OSError):  # Opening the folder makes an NFS client forget which files it lacked.
                os.scandir(self._folder).close()
            if (lengths := self.receive(inner)) is not None or self._owner(inner) not in self._present or cancelled():
                return lengths
            if (waited := time.monotonic() - began) > _PATIENCE + _PATIENCE_IN_WINDOWS * self._seconds:
                self._present.clear()  # Others may have gone too. Those that have not soon show up again.
                return None
            time.sleep(min(0.001 + waited / 4, _LONGEST_SLEEP))
