"""Text files, a record to a line."""

from collections.abc import Mapping
from typing import Any

from jax_loader._base.columns import Columns, Indices, Kind, Wanted
from jax_loader._base.errors import escaping_errors
from jax_loader._formats.finding.data_files import DOCUMENTATION, METADATA, as_a_list, find_first, suffix_of
from jax_loader._formats.shards import PagedReader
from jax_loader._formats.text_encoding import checked_encoding, encoding_of
from jax_loader._formats.text_lines import Lines
from jax_loader._source import Source, source_of
from jax_loader._storage.files import FileSet
from jax_loader._storage.listing import Options, Path, Paths, with_index
from jax_loader._storage.unpack import Unpacked, first_bytes


@escaping_errors()
def read_text(
    paths: Paths,
    *,
    skip_blank: bool = False,
    encoding: str | None = None,
    index: Path | None = None,
    storage_options: Options = None,
) -> Source:
    """Reads text files, with a record for each line. Its field `text` has no line end.

    Args:
        paths: A file, folder, glob, brace pattern or list of them, local or an fsspec URL. A folder's README and
            licence are not data, nor is metadata beside `.txt` files. Files may be compressed with gzip, zstd, bzip2
            or xz.
        skip_blank: Whether to leave out lines that have only white space.
        encoding: Needed only for files that are not UTF-8, UTF-16 or UTF-32.
        index: The folder or URL that `jax-loader index --index` wrote to, if the index is not beside the data.
        storage_options: Passed to the fsspec file system.

    Example:
        >>> jl.read_text("data/lines.txt")[1]
        {'text': 'second line'}
    """
    storage_options = with_index(storage_options, index, paths)
    encoding = checked_encoding(encoding)
    notes: list[str] = []

    def is_data(name: str) -> bool:
        if is_note := DOCUMENTATION.search(name):
            notes.append(name)
        return not is_note

    choices = [lambda name: suffix_of(name) in (".txt", ".text") and is_data(name), is_data, bool]
    files = find_first(paths, storage_options, choices, what="text files", lookalike=_is_text, may_be_empty=bool)
    reader = TextReader(files, encoding, bool(skip_blank))
    if notes and not any(map(DOCUMENTATION.search, files.names)):
        reader._changed_default = f"To read {notes[0]} as data, {as_a_list(files, 'the files that were read')}"
    return source_of(reader)


def _is_text(_: FileSet, other: FileSet) -> bool:
    if METADATA.search(other.names[0]):
        return False
    head = first_bytes(other)
    encoding = encoding_of(head, None)
    text = head[encoding.mark_bytes :].decode(encoding.name, "replace")
    return "\0" not in text and 10 * text.count("\ufffd") < len(text) and not text.startswith("%PDF")


class TextReader(PagedReader):
    kind = "read_text"

    def __init__(self, files: FileSet, encoding: str | None, skip_blank: bool) -> None:
        super().__init__(files)
        self._unpacked = Unpacked(files)
        self._lines = Lines(self._unpacked, encoding, skip_blank)
        self.bounds, self._settings = self._lines.bounds, (encoding, skip_blank)

    def _depends_on(self) -> tuple[Any, ...]:
        return (self.files, self._settings)

    def _sequence_starts(self) -> Indices:
        return self.bounds[:-1]

    def _end_in_file(self, index: int) -> int | None:
        return self._lines.end_in_file(index)

    def fields(self) -> Mapping[str, Kind]:
        return {"text": "text"}

    def key(self, index: int) -> str:
        return self._lines.key(index)

    def read(self, indices: Indices, wanted: Wanted) -> Columns:
        return {"text": self._lines.read(indices, self._pages)} if wanted is None or "text" in wanted else {}
