"""The files and the datasets that a call of `read_hdf5` names."""

import codecs
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

from jax_loader._base.errors import LoaderError
from jax_loader._base.nesting import are_related
from jax_loader._formats.chunked.hdf5.datasets import Datasets, checked_shape, shape_of
from jax_loader._formats.chunked.hdf5.files import Folder, StoredFile
from jax_loader._formats.chunked.hdf5.links import Member, OpenFiles, Walk, text_of
from jax_loader._formats.chunked.hdf5.netcdf import is_only_a_dimension
from jax_loader._formats.chunked.reader import LONE, keyed, no_group
from jax_loader._formats.finding.data_files import find_first, starting_with
from jax_loader._nodes.leaves.hdf5_library import h5py
from jax_loader._storage.arrays import encode
from jax_loader._storage.listing import Options, Paths

_NAMES = [re.compile(pattern, re.IGNORECASE).search for pattern in (r"\.(h5|hdf5?|he5)\Z", r"\.nc4?\Z")]


class Contents:
    def __init__(
        self,
        paths: Paths,
        group: str | None,
        keys: Sequence[str] | None,
        encoding: str | None,
        decode: bool,
        trust_paths: bool,
        options: Options,
    ) -> None:
        h5py.load()
        self._encoding = _checked_encoding(encoding)
        self.files = find_first(paths, options, _NAMES, what="HDF5 files", lookalike=starting_with(rb"\x89HDF"))
        self.group, self.keys, self.decode = (group or "").strip("/"), [keys] if isinstance(keys, str) else keys, decode
        self._folder, self.datasets = Folder(self.files, trust_paths), Datasets(self._encoding)
        self._is_a_list = not isinstance(paths, str | os.PathLike)
        self._places: dict[str, set[tuple[str, bytes]]] = {}  # By listed file, where its datasets really lie.

    def depends_on(self) -> tuple[Any, ...]:
        return self.files, self._folder.linked_files(), self.group, self._encoding, self.decode

    def file(self, number: int) -> StoredFile:
        return StoredFile(self.files, number, self._folder)

    def top(self, opened: OpenFiles, file: StoredFile) -> Member:
        if (top := opened.find(root := opened.root(file), encode(self.group))) is None:
            raise no_group(self.group, file.path, list(map(text_of, root.node.id)))
        return top

    def members(self, opened: OpenFiles, top: Member) -> tuple[dict[str, Member], dict[str, Any], bool]:
        """The datasets by name, their shapes, and whether NetCDF's empty dimensions were left out."""
        found = self._walked(opened, top)
        kept = {name: it for name, it in found.items() if not (self.decode and is_only_a_dimension(it))}
        return kept, {name: checked_shape(it) for name, it in kept.items()}, len(kept) < len(found)

    def note_places(self, file: StoredFile, members: Iterable[Member]) -> None:
        self._places.setdefault(file.path, set()).update((it.file.path, it.place) for it in members)

    def refuse_repeats(self) -> None:
        """A folder often holds a file of links or virtual datasets together with the files that it gathers."""
        listed, self._places, others = self._places, {}, self._folder.linked_files()
        if self._is_a_list or len(listed) < 2:
            return
        linked = {place for path, own in listed.items() for place in own if place[0] != path}
        gathered = set(map(others.path, range(len(others))))
        for path, place in sorted(linked | self.datasets.borrowed.keys()):
            if path in gathered and (path, place) in listed.get(path, ()):
                raise LoaderError(
                    f"{self.files.location} holds {path}, and also a file that links to its rows, so they would be "
                    "read twice. Name the file that gathers the others. To read both, pass a list of the files"
                )

    def _walked(self, opened: OpenFiles, top: Member) -> dict[str, Member]:
        """What `keys` does not name is looked at only to say what there is, if a key names nothing."""
        if not isinstance(top.node, h5py.Group):
            return {LONE: top} if isinstance(top.node, h5py.Dataset) else {}
        if (keys := self.keys) is None:
            return Walk(opened, bool).datasets(top)
        found = Walk(opened, lambda name: any(are_related(name, key) for key in keys)).datasets(top)
        if unknown := [key for key in keys if not any(are_related(name, key) for name in found)]:
            others = Walk(opened, bool, lenient=True).datasets(top)
            keyed({name: shape_of(it) for name, it in others.items()}, unknown, f"{top.file.path}, /{top.name}")
        return found


def _checked_encoding(encoding: Any) -> str | None:
    try:
        return None if encoding is None else codecs.lookup(encoding).name
    except (LookupError, TypeError):
        raise ValueError(
            f"encoding must be the name of a text encoding, such as 'latin-1', or None, not {encoding!r}"
        ) from None
