"""Which files of a folder are the table, and which only describe it."""

import re

from jax_loader._formats.finding.data_files import DOCUMENTATION, find_first, suffix_of
from jax_loader._formats.text_encoding import encoding_of
from jax_loader._storage.files import FileSet
from jax_loader._storage.listing import Options, Paths
from jax_loader._storage.unpack import first_bytes

SHEETS, JSON_LINES = (".csv", ".tsv", ".tab"), (".jsonl", ".ndjson")
_VAGUE = (".json", ".txt")  # Metadata has these extensions too.
_SEVERAL_OBJECTS = re.compile(r"\[\s*\{|\{.*\}\s*\n\s*\{")
_FIRST_KEY = re.compile(r'\[?\s*\{\s*("[^"]*")')


def find_tables(paths: Paths, options: Options) -> FileSet:
    choices = [
        lambda name: suffix_of(name) in SHEETS + JSON_LINES,
        lambda name: suffix_of(name) in _VAGUE and not DOCUMENTATION.search(name),
    ]
    what = "CSV, TSV or JSON Lines files"
    return find_first(paths, options, choices, what=what, lookalike=_holds_records, may_be_empty=bool)


def is_sheet(name: str) -> bool:
    return suffix_of(name) in SHEETS


def _holds_records(found: FileSet, other: FileSet) -> bool:
    """Whether it has several JSON objects, or starts as the table does: with its header or its first key."""
    if _SEVERAL_OBJECTS.match(start := _start(other)):
        return True
    table = _start(found.subset([int((found.sizes > 0).argmax())]))
    return bool(start) and _opening(start) == _opening(table)


def _start(file: FileSet) -> str:
    head = first_bytes(file)
    encoding = encoding_of(head, None)
    return head[encoding.mark_bytes :].decode(encoding.name, "replace").lstrip()


def _opening(start: str) -> str:
    key = _FIRST_KEY.match(start)
    return key[1] if key else start.partition("\n")[0].strip()
