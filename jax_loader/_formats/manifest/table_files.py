"""Which files of a folder are the table, and how they are laid out."""

import re
from typing import NamedTuple

import numpy as np

from jax_loader._formats.finding.data_files import DOCUMENTATION, find_first, suffix_of
from jax_loader._formats.text_encoding import encoding_of, sniff
from jax_loader._storage.files import FileSet
from jax_loader._storage.listing import Options, Paths
from jax_loader._storage.unpack import Unpacked, first_bytes

SHEETS, JSON_LINES = (".csv", ".tsv", ".tab"), (".jsonl", ".ndjson")
_VAGUE = (".json", ".txt")  # Metadata has these extensions too.
_SEVERAL_OBJECTS = re.compile(r"\[\s*\{|\{.*\}\s*\n\s*\{")
_FIRST_KEY = re.compile(r'\[?\s*\{\s*("[^"]*")')
_INDENTED = re.compile(r"\{[ \t\r]*\n")
_RUNS_ON = re.compile(r"\{.*[,[{]\r?\n")
_LAYOUTS_SAMPLED = 4


class JsonLayout(NamedTuple):
    by_line: bool = True  # Or else the files hold arrays, or objects that span lines.
    strings: bool = False  # Each record is a string rather than an object.


def find_tables(paths: Paths, options: Options) -> FileSet:
    choices = [
        lambda name: suffix_of(name) in SHEETS + JSON_LINES,
        lambda name: suffix_of(name) in _VAGUE and not DOCUMENTATION.search(name),
    ]
    what = "CSV, TSV or JSON Lines files"
    return find_first(paths, options, choices, what=what, lookalike=_holds_records, may_be_empty=bool)


def is_sheet(name: str) -> bool:
    return suffix_of(name) in SHEETS


def is_table(name: str) -> bool:
    return suffix_of(name) in SHEETS + JSON_LINES + _VAGUE


def json_layout(data: Unpacked, encoding: str | None) -> JsonLayout | None:
    """`None` for CSV and TSV files."""
    files = data.files
    suffixes = np.array([suffix_of(name) for name in files.names])
    if np.isin(suffixes, SHEETS).any() and np.isin(suffixes, JSON_LINES).any():
        raise ValueError(f"{files.location} has both CSV and JSON Lines files. Pass one kind, with a pattern")
    first = int((files.sizes > 0).argmax())
    start = "" if suffixes[first] in SHEETS else sniff(data, first, encoding)[1].lstrip()
    if suffixes[first] not in (*JSON_LINES, ".json") and not re.match(r"\{|\[\s*\{", start):
        return None
    others = [at for at in np.flatnonzero(suffixes == ".json")[:_LAYOUTS_SAMPLED].tolist() if at != first]
    starts = {first: start} | {at: sniff(data, at, encoding)[1].lstrip() for at in others}
    spans_lines = any(
        text.startswith("[") or _INDENTED.match(text) or (suffixes[at] == ".json" and _RUNS_ON.match(text))
        for at, text in starts.items()
    )
    return JsonLayout(not spans_lines, re.match(r'(\[\s*)?"', start) is not None)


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
