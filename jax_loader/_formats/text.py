"""Text files, a record to a line."""

from collections.abc import Mapping

from jax_loader._base.columns import Columns, Indices, Kind, Wanted
from jax_loader._formats.shards import PagedReader, warn_of_splits
from jax_loader._formats.text_lines import Lines, checked_encoding, find_preferring
from jax_loader._source import Source, source_of
from jax_loader._storage.files import FileSet
from jax_loader._storage.listing import Options, Paths
from jax_loader._storage.unpack import Unpacked


def read_text(
    paths: Paths, *, skip_blank: bool = False, encoding: str | None = None, storage_options: Options = None
) -> Source:
    """A record with a `text` field for each line, without its line end.

    Args:
        paths: A file, folder, glob, brace pattern or list of them, local or an fsspec URL. In a folder that has `.txt`
            files, the other files are ignored. Files may be compressed with gzip, zstd, bzip2 or xz.
        skip_blank: Whether to leave out lines that have only white space.
        encoding: Needed only for files that are not UTF-8, UTF-16 or UTF-32.
        storage_options: Passed to the fsspec file system.
    """
    encoding = checked_encoding(encoding)
    files = find_preferring(paths, storage_options, [(".txt", ".text"), None], "text files")
    return source_of(TextReader(files, encoding, bool(skip_blank)))


class TextReader(PagedReader):
    kind = "read_text"

    def __init__(self, files: FileSet, encoding: str | None, skip_blank: bool) -> None:
        super().__init__(files)
        warn_of_splits(files)
        self._lines = Lines(Unpacked(files), encoding, skip_blank)
        self.bounds = self._lines.bounds

    def fields(self) -> Mapping[str, Kind]:
        return {"text": "text"}

    def key(self, index: int) -> str:
        return self._lines.key(index)

    def read(self, indices: Indices, wanted: Wanted) -> Columns:
        return {"text": self._lines.read(indices, self._pages)} if wanted is None or "text" in wanted else {}
