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
import operator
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

from jax_loader._base.byte_ranges import ByteRanges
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
_ADDRESS = operator.attrgetter("address")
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
_fcntl = _libc("fcntl", _int, _int, _int)
_mincore = _libc("mincore", _int, _address, _size, ctypes.c_char_p)


def _as_array(address: int, size: int) -> dict[str, Any]:
    return {"data": (address, True), "shape": (size,), "typestr": "|u1", "version": 3}


class _Pages:
    """Unmaps when the last view has gone. Python's `mmap` would hold a second descriptor until then."""

    def __init__(self, descriptor: int, size: int) -> None:
        self.address = _checked(_mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0))
        self.__array_interface__ = _as_array(self.address, size)
        weakref.finalize(self, _munmap, self.address, size).atexit = False


class Ranges(NamedTuple):
    """Bytes of several files."""

    files: Indices  # Which one each is in.
    starts: Indices
    stops: Indices

    def of_file(self, number: int) -> Indices:
        """A row of starts and one of stops."""
        return np.stack([self.starts, self.stops])[:, self.files == number]


class _Loan:
    """What one read has borrowed. It lives as long as any of its views, and so do the mappings."""

    def __init__(self, ranges: Ranges) -> None:
        self.ranges = ranges
        self.numbers: dict[MappedFile, int] = {}  # Of the files that were lent, among those of the ranges.

    def window(self, file_count: int) -> tuple[np.ndarray, Indices]:
        """One array from the lowest mapping to the highest, and where each file starts in it, or -1.

        It has holes, so only the ranges are safe to use. An array for each file would cost more than the views do.
        """
        places = np.full(file_count, -1)
        addresses = np.fromiter(map(_ADDRESS, self.numbers), np.int64)
        low, last = int(addresses.min()), list(self.numbers)[addresses.argmax()]
        places[list(self.numbers.values())] = addresses - low
        self.__array_interface__ = _as_array(low, last.address + last.file.size - low)
        return np.asarray(self), places


class MappedFile:
    """Not thread-safe: `open_files` guards it."""

    def __init__(self, file: File) -> None:
        self.file = file
        self.pins = 0
        self.idle = 0
        self._prune_at = 8
        self._resident = ctypes.create_string_buffer(1)
        self._loans: list[weakref.ref[_Loan]] = []
        self.descriptor = os.open(file.path, os.O_RDONLY)
        try:
            self.leased = _lease(self.descriptor)
            confirm(file, os.fstat(self.descriptor))
            pages = _Pages(self.descriptor, file.size)
        except BaseException:
            os.close(self.descriptor)
            raise
        self.address = pages.address
        self.array = np.asarray(pages)

    def lend(self, loan: _Loan, number: int) -> None:
        if len(self._loans) >= self._prune_at:
            self._loans = list(filter(operator.call, self._loans))
            self._prune_at = 2 * len(self._loans) + 8
        self._loans.append(weakref.ref(loan))
        loan.numbers[self] = number

    def in_use(self) -> bool:
        return self.pins > 0 or any(map(operator.call, self._loans))

    def writer_waits(self) -> bool:
        if sys.platform != "linux" or not self.leased:
            return False
        return bool(_fcntl(self.descriptor, fcntl.F_GETLEASE) != fcntl.F_RDLCK)

    def is_cold(self, offset: int) -> bool:
        resident = self._resident
        return _mincore(self.address + offset // _PAGE * _PAGE, 1, resident) == 0 and not resident.raw[0] & 1

    def release(self) -> None:
        try:
            # If the process was stopped for so long that the lease ran out, the pages may be gone already.
            if (loans := list(filter(None, map(operator.call, self._loans)))) and os.fstat(
                self.descriptor
            ).st_size >= self.file.size:
                starts, stops = np.concatenate([loan.ranges.of_file(loan.numbers[self]) for loan in loans], 1)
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
            ctypes.memmove(copy, self.address + start, size)
            _checked(_mremap(copy, size, size, _MOVE_TO_FIXED_ADDRESS, self.address + start))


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

    def lend(self, files: list[File], ranges: Ranges) -> tuple[ByteRanges, Indices]:
        """Views with no copy, and which of the ranges they are. For the others that is not safe."""
        for file in files:
            confirm_now(file)
        loan = _Loan(ranges)
        with self._lock:
            lent = [self._lend(file, loan, number) for number, file in enumerate(files)]
            step = max(16, len(ranges.stops) // _PROBES)
            probes = zip(ranges.files[::step].tolist(), ranges.stops[::step].tolist(), strict=True)
            cold = any(own.is_cold(stop - 1) for number, stop in probes if stop and (own := lent[number]))
        if not loan.numbers:
            return ByteRanges(np.empty(0, np.uint8), none := np.arange(0), none), none
        for mapped, number in loan.numbers.items() if cold else ():
            self._read_ahead(mapped, *ranges.of_file(number).tolist())
        window, places = loan.window(len(files))
        (rows,) = ((places := places[ranges.files]) >= 0).nonzero()
        return ByteRanges(window, (places + ranges.starts)[rows], (places + ranges.stops)[rows]), rows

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

    def _lend(self, file: File, loan: _Loan, number: int) -> MappedFile | None:
        try:
            mapped = self._get(file) if file.size else None
        except OSError:  # Some file systems cannot map. A real fault will meet the copying read too.
            return None
        if not (mapped and mapped.leased):
            return None
        mapped.lend(loan, number)
        return mapped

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
