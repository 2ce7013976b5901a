"""The process's mapped files: bounded in number, and let go when idle or when a writer wants one."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._base.limits import limits
from jax_loader._base.locks import Lock
from jax_loader._storage.local import confirm, guarded
from jax_loader._storage.mapping import MappedFile
from jax_loader._storage.store import File

_TICK = 0.05
_IDLE_TICKS = 20


class _OpenFiles:
    def __init__(self) -> None:
        self._lock = Lock()
        self._mapped: OrderedDict[File, MappedFile] = OrderedDict()  # The least recently used comes first.
        self._watcher: threading.Thread | None = None

    def lend(self, file: File, starts: Indices, stops: Indices, dtype: np.dtype[Any] | None) -> list[Any] | None:
        """Views of these ranges with no copy, or `None` where that would not be safe."""
        return guarded(lambda: self._lend(file, starts, stops, dtype), file)

    @contextlib.contextmanager
    def pinned(self, file: File) -> Iterator[memoryview]:
        mapped = guarded(lambda: self._pin(file), file)
        try:
            yield mapped.array.data
        finally:
            with self._lock:
                mapped.pins -= 1

    def release_all(self) -> None:
        """Lets go now of what would be let go once idle. Views on loan stay valid."""
        with self._lock:
            self._trim(0)

    def forget_in_child(self) -> None:
        """The leases are the parent's to release."""
        for mapped in self._mapped.values():
            os.close(mapped.descriptor)
        _OpenFiles.__init__(self)

    def _lend(self, file: File, starts: Indices, stops: Indices, dtype: np.dtype[Any] | None) -> list[Any] | None:
        confirm(file, os.stat(file.path))
        with self._lock:
            try:
                mapped = self._get(file)
            except OSError:  # Some file systems cannot map. A real fault will meet the copying read too.
                return None
            if not mapped.leased:
                return None
            views = mapped.lend(starts, stops, dtype)
            if not any(mapped.is_cold(stop - 1) for stop in stops[:: max(16, len(stops) // 4)].tolist() if stop):
                return views
            mapped.pins += 1
        try:
            for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
                # The kernel cuts one request down to the device's read-ahead window.
                for piece in range(start, stop, 1 << 17):
                    os.posix_fadvise(mapped.descriptor, piece, min(stop - piece, 1 << 17), os.POSIX_FADV_WILLNEED)
        finally:
            with self._lock:
                mapped.pins -= 1
        return views

    def _pin(self, file: File) -> MappedFile:
        confirm(file, os.stat(file.path))
        with self._lock:
            mapped = self._get(file)
            mapped.pins += 1
            return mapped

    def _get(self, file: File) -> MappedFile:
        if self._watcher is None:
            watcher = threading.Thread(target=self._watch, name="jax_loader-files", daemon=True)
            watcher.start()
            self._watcher = watcher
        mapped = self._mapped.get(file)
        if mapped is None:
            self._trim(limits.open_files - 1)
            mapped = self._mapped[file] = MappedFile(file)
        self._mapped.move_to_end(file)
        mapped.idle = 0
        return mapped

    def _trim(self, most: int) -> None:
        while len(self._mapped) > most:
            oldest = next((file for file, mapped in self._mapped.items() if not mapped.pins), None)
            if oldest is None:
                return
            self._mapped.pop(oldest).release()

    def _watch(self) -> None:
        while True:
            time.sleep(_TICK)
            with self._lock:
                self._release_unwanted()
                if not self._mapped:
                    self._watcher = None
                    return

    def _release_unwanted(self) -> None:
        for file, mapped in list(self._mapped.items()):
            mapped.idle += 1
            if not mapped.pins and (mapped.writer_waits() or (mapped.idle > _IDLE_TICKS and not mapped.in_use())):
                with contextlib.suppress(OSError):
                    self._mapped.pop(file).release()


open_files = _OpenFiles()
os.register_at_fork(after_in_child=open_files.forget_in_child)
