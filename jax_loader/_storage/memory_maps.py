"""A mapped file whose views stay valid whatever happens to the file.

Touching a mapped page that a truncation has removed kills the process, and a decoder holds its views long after any
check. So views are lent only under a Linux read lease, which makes a writer wait. `release` then swaps the pages on
loan for private copies before it lets the writer in.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import mmap
import os
import signal
import sys
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._base.limits import limits
from jax_loader._base.threads import Lock
from jax_loader._storage.arrays import coalesce
from jax_loader._storage.local import confirm, confirm_now, guarded
from jax_loader._storage.store import File

_PAGE = mmap.PAGESIZE
_MOVE_TO_FIXED_ADDRESS = 3  # MREMAP_MAYMOVE | MREMAP_FIXED
_FAILED = ctypes.c_void_p(-1).value
_address, _size, _int = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_PROBES = 4  # Of a read's ranges, to see whether they are in the page cache.
_WORTH_A_VIEW = 64  # Bytes.
_TICK = 0.05
_IDLE_TICKS = 20


def _libc(name: str, result: Any, *arguments: Any) -> Any:
    function = getattr(ctypes.PyDLL(None, use_errno=True), name, None)  # These calls are too brief to drop the GIL.
    if function is not None:
        function.restype, function.argtypes = result, arguments
    return function


_mmap = _libc("mmap", _address, _address, _size, _int, _int, _int, ctypes.c_int64)
_munmap = _libc("munmap", _int, _address, _size)
_mremap = _libc("mremap", _address, _address, _size, _size, _int, _address)
_mincore = _libc("mincore", _int, _address, _size, ctypes.c_char_p)


class _Pages:
    """Unmaps when the last view has gone. Python's `mmap` would hold a second descriptor until then."""

    def __init__(self, descriptor: int, size: int) -> None:
        self.address = _checked(_mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0))
        self.__array_interface__ = {"data": (self.address, True), "shape": (size,), "typestr": "|u1", "version": 3}
        weakref.finalize(self, _munmap, self.address, size).atexit = False


class Ranges(NamedTuple):
    """Bytes of several files."""

    files: Indices  # Which one each is in.
    starts: Indices
    stops: Indices

    def of_file(self, number: int) -> Indices:
        """A row of starts and one of stops."""
        return np.stack([self.starts, self.stops])[:, self.files == number]


class _Loan(NamedTuple):
    token: weakref.ref[Any]  # It lives as long as any of the views.
    ranges: Ranges
    number: int  # Among their files.


class _Lent(NamedTuple):
    mapped: MappedFile
    view: memoryview


class MappedFile:
    """Not thread-safe: `open_files` guards it."""

    def __init__(self, file: File) -> None:
        self.file = file
        self.pins = 0
        self.idle = 0
        self._prune_at = 8
        self._resident = ctypes.create_string_buffer(1)
        self._loans: list[_Loan] = []
        self.descriptor = os.open(file.path, os.O_RDONLY)
        try:
            self.leased = _lease(self.descriptor)
            confirm(file, os.fstat(self.descriptor))
            pages = _Pages(self.descriptor, file.size)
        except BaseException:
            os.close(self.descriptor)
            raise
        self._address = pages.address
        self.array = np.asarray(pages)
        self.characters = ctypes.cast(pages.address, ctypes.POINTER(ctypes.c_char))  # A slice of it is `bytes`.

    def lend(self, ranges: Ranges, number: int) -> memoryview:
        """The whole file, which is `number` among those of the ranges. Only they are safe to use."""
        token = self.array[:]
        if len(self._loans) >= self._prune_at:
            self._loans = self._live_loans()
            self._prune_at = 2 * len(self._loans) + 8
        self._loans.append(_Loan(weakref.ref(token), ranges, number))
        return token.data

    def in_use(self) -> bool:
        return self.pins > 0 or any(loan.token() is not None for loan in self._loans)

    def writer_waits(self) -> bool:
        if sys.platform != "linux" or not self.leased:
            return False
        return fcntl.fcntl(self.descriptor, fcntl.F_GETLEASE) != fcntl.F_RDLCK

    def is_cold(self, offset: int) -> bool:
        resident = self._resident
        return _mincore(self._address + offset // _PAGE * _PAGE, 1, resident) == 0 and not resident.raw[0] & 1

    def release(self) -> None:
        try:
            # If the process was stopped for so long that the lease ran out, the pages may be gone already.
            if (loans := self._live_loans()) and os.fstat(self.descriptor).st_size >= self.file.size:
                starts, stops = np.concatenate([loan.ranges.of_file(loan.number) for loan in loans], 1)
                starts, stops = starts // _PAGE * _PAGE, -(stops // -_PAGE) * _PAGE
                for _, start, stop in coalesce(np.zeros_like(starts), starts, stops, 0, sys.maxsize)[0]:
                    self._make_private(start, stop - start)
        finally:
            if sys.platform == "linux" and self.leased:
                with contextlib.suppress(OSError):  # Closing would not do: the mapping keeps the lease alive.
                    fcntl.fcntl(self.descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
            os.close(self.descriptor)

    def _make_private(self, start: int, size: int) -> None:
        if size:
            access, private = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANON
            copy = _checked(_mmap(None, size, access, private, -1, 0))
            ctypes.memmove(copy, self._address + start, size)
            _checked(_mremap(copy, size, size, _MOVE_TO_FIXED_ADDRESS, self._address + start))

    def _live_loans(self) -> list[_Loan]:
        return [loan for loan in self._loans if loan.token() is not None]


def _views(lent: list[_Lent | None], ranges: Ranges, dtype: np.dtype[Any] | None) -> list[Any]:
    """Memoryviews or `bytes`, or arrays if there is a dtype."""
    files, starts, stops = ranges
    wholes: list[Any]
    if dtype is None:
        # Views of labels would take longer to make than copies, and thousands of views keep the collector busy.
        wholes = [whole for own in lent for whole in ((own.view, own.mapped.characters) if own else (None, None))]
        files = 2 * files + (stops - starts <= _WORTH_A_VIEW)
    elif ((starts | stops) % dtype.itemsize).any():
        return [view if view is None else np.frombuffer(view, dtype) for view in _views(lent, ranges, None)]
    else:  # Slicing one array takes a quarter of the time.
        wholes = [own and np.frombuffer(own.view, dtype, len(own.view) // dtype.itemsize) for own in lent]
        starts, stops = starts // dtype.itemsize, stops // dtype.itemsize
    each = zip(map(wholes.__getitem__, files.tolist()), starts.tolist(), stops.tolist(), strict=True)
    return [whole if whole is None else whole[start:stop] for whole, start, stop in each]


def _lease(descriptor: int) -> bool:
    """Refused for another user's file, one that is open for writing, and on most network file systems."""
    if sys.platform != "linux":
        return False
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # Ignored by default, where SIGIO would be fatal.
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError:
        return False
    return True


def _checked(address: int) -> int:
    if address == _FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return address


class _OpenFiles:
    def __init__(self) -> None:
        self._lock = Lock()
        self._mapped: OrderedDict[File, MappedFile] = OrderedDict()  # The least recently used comes first.
        self._watcher: threading.Thread | None = None

    def lend(self, files: list[File], ranges: Ranges, dtype: np.dtype[Any] | None) -> tuple[list[Any], list[int]]:
        """A view of each range, with no copy. Also the files for which that is not safe: their ranges get `None`."""
        for file in files:
            confirm_now(file)
        with self._lock:
            lent = [self._lend(file, ranges, number) for number, file in enumerate(files)]
            step = max(16, len(ranges.stops) // _PROBES)
            probes = zip(ranges.files[::step].tolist(), ranges.stops[::step].tolist(), strict=True)
            cold = any(own.mapped.is_cold(stop - 1) for number, stop in probes if stop and (own := lent[number]))
        for number, own in enumerate(lent if cold else ()):
            if own:
                self._read_ahead(own.mapped, *ranges.of_file(number).tolist())
        return _views(lent, ranges, dtype), [at for at, own in enumerate(lent) if not own]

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

    def _lend(self, file: File, ranges: Ranges, number: int) -> _Lent | None:
        try:
            mapped = self._get(file) if file.size else None
        except OSError:  # Some file systems cannot map. A real fault will meet the copying read too.
            return None
        return _Lent(mapped, mapped.lend(ranges, number)) if mapped and mapped.leased else None

    def _read_ahead(self, mapped: MappedFile, starts: list[int], stops: list[int]) -> None:
        with self._lock:
            if self._mapped.get(mapped.file) is not mapped:  # It has been released.
                return
            mapped.pins += 1
        try:
            for start, stop in zip(starts, stops, strict=True):
                # The kernel cuts one request down to the device's read-ahead window.
                for piece in range(start, stop, 1 << 17):
                    os.posix_fadvise(mapped.descriptor, piece, min(stop - piece, 1 << 17), os.POSIX_FADV_WILLNEED)
        finally:
            with self._lock:
                mapped.pins -= 1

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
