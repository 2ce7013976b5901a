"""Names for `Reader._record_names`. A record's side of a split rests on them, so they never change."""

import json
import posixpath
import unicodedata

from jax_loader._base.columns import Indices, Record, is_present
from jax_loader._storage.arrays import decode
from jax_loader._storage.files import FileSet


def file_names(files: FileSet, numbers: Indices) -> list[str]:
    """Relative to the root, and equal however a path or its accents are spelled."""
    top = posixpath.join(decode(files.root), "")
    paths = map(posixpath.normpath, files.names.take(numbers))
    return [unicodedata.normalize("NFC", path.removeprefix(top)) for path in paths]


def content_name(row: Record) -> str:
    """For a table's row that names no file. New rows may add fields or turn integers into floats, and it stays."""
    present = {name: value for name, value in row.items() if is_present(value) and str(value)}
    text = json.dumps(present, default=lambda array: array.tolist())
    return json.dumps(json.loads(text, parse_int=float), sort_keys=True)
