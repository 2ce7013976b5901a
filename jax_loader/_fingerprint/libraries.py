"""Tells the user's code from installed libraries, and knows which parts of those look at the outside world."""

import _thread
import functools
import logging
import os
import sys
import sysconfig
import threading
import types
from typing import Any

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_INSTALLED = f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}"


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Functions and methods of any library, by name, that read files, the network, the clock or the interpreter's state.
_READS = _words(
    "open load read read_text read_bytes exists isfile isdir is_file is_dir getsize stat listdir scandir glob rglob "
    "iterdir loadtxt genfromtxt fromfile memmap imread read_image read_file read_csv read_json read_parquet read_table "
    "open_dataset VideoCapture from_file from_pretrained urlopen execute environ getenv now utcnow today"
)
_READS_MEMORY_TOO = _words("open load read imread")
_BUILTINS_THAT_READ = _words("open input eval exec globals __import__")
_MODULES_THAT_READ = _words(
    "time random _random secrets uuid numpy.random subprocess socket sqlite3 _sqlite3 dbm shelve linecache importlib "
    "urllib.request http requests httpx boto3 fsspec h5py zarr lmdb redis"
)
_HARMLESS = _words("sleep Random default_rng RandomState Generator SeedSequence Philox PCG64")
# Packages whose other functions depend on their arguments alone.
_PURE = _words(
    "builtins abc base64 binascii bisect cmath collections copy copyreg dataclasses datetime decimal enum fnmatch "
    "fractions functools hashlib heapq html io itertools json math numbers operator os pathlib posixpath re statistics "
    "string struct textwrap types typing unicodedata urllib zlib argparse jax jaxlib jax_loader numpy scipy tokenizers"
)
_LOCKS = _thread.LockType, _thread.RLock, threading.Event, threading.Semaphore, threading.Barrier


def is_library_file(file: str) -> bool:
    return file.startswith(("<frozen", _OURS, _standard_library())) or is_installed(file)


def is_installed(file: str) -> bool:
    """Whether it belongs to a third party's package."""
    return any(part in file for part in _INSTALLED) and not file.startswith(_OURS)


@functools.cache
def _standard_library() -> str:
    return sysconfig.get_path("stdlib") + os.sep


def is_library(module: str | None) -> bool:
    """By a module's name. One that has no file, such as a notebook's, is the user's."""
    if module in (None, "__main__"):
        return False
    found = sys.modules.get(top := str(module).partition(".")[0])
    file = getattr(found, "__file__", None) or next(iter(getattr(found, "__path__", ())), "")
    return is_library_file(file) if file else top in sys.stdlib_module_names


def is_library_class(kind: type) -> bool:
    if kind.__module__ == "builtins":  # So is that of a class which `exec` made.
        members = vars(kind)
        return not ("__weakref__" in members or any(isinstance(it, types.FunctionType) for it in members.values()))
    return is_library(kind.__module__)


def release_of(module: str) -> str:
    """Our own releases keep their results, so ours is left out."""
    top = module.partition(".")[0]
    return "" if top == "jax_loader" else str(getattr(sys.modules.get(top), "__dict__", {}).get("__version__", ""))


def is_pure(module: str) -> bool:
    return module.partition(".")[0].lstrip("_") in _PURE


def reads_outside(module: str, name: str) -> bool:
    """Whether this member of a library does."""
    if module in ("builtins", "io", "_io"):
        return name in _BUILTINS_THAT_READ
    return name not in _HARMLESS and any(f"{module}.".startswith(f"{it}.") for it in _MODULES_THAT_READ)


def reading_names(names: frozenset[str]) -> frozenset[str]:
    """Those among the names in one function that read outside, whatever they belong to."""
    found = names & _READS
    return found - _READS_MEMORY_TOO if names & {"BytesIO", "StringIO"} else found


def decides_nothing(value: Any) -> bool:
    """Whether it is a lock, a logger or a Flax module's serial number, which no result depends on."""
    return isinstance(value, (*_LOCKS, logging.Logger)) or type(value).__module__ == "flax.ids"
