"""Follows soft and external links one at a time, and lists the datasets under a group."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jax_loader._base.errors import LoaderError, not_a
from jax_loader._formats.chunked.hdf5.files import StoredFile
from jax_loader._nodes.leaves.hdf5_library import h5py

_MOST_LINKS = 16  # In one path, as in HDF5 itself.
_REPEATS, _REPEATS_FOR_EACH = 2000, 16  # Members that may be met again through further links to their group.


class Member(NamedTuple):
    """An open group or dataset."""

    file: StoredFile
    place: bytes  # Its path in that file, by hard links alone.
    node: Any

    @property
    def name(self) -> str:
        return text_of(self.place.lstrip(b"/"))


class OpenFiles(contextlib.ExitStack):
    """The files that a walk has opened, which close with it."""

    def __init__(self) -> None:
        super().__init__()
        self._roots: dict[str, Member] = {}

    def root(self, file: StoredFile) -> Member:
        if file.path not in self._roots:
            with naming_damage(file):
                self._roots[file.path] = Member(file, b"", self.enter_context(file.open())["/"])
        return self._roots[file.path]

    def find(self, start: Member, path: bytes) -> Member | None:
        """What `path` leads to from a group, or `None`. A link that leads nowhere is an error."""
        return self._find(start, path, iter(range(_MOST_LINKS)))

    def _find(self, member: Member, path: bytes, allowance: Iterator[int]) -> Member | None:
        member = self.root(member.file) if path.startswith(b"/") else member
        for name in path.split(b"/"):
            if name in (b"", b"."):
                continue
            if not isinstance(member.node, h5py.Group) or not member.node.id.links.exists(name):
                return None
            if (kind := member.node.id.links.get_info(name).type) == h5py.h5l.TYPE_HARD:
                member = Member(member.file, member.place + b"/" + name, member.node[name])
            else:
                member = self._follow(member, name, kind == h5py.h5l.TYPE_EXTERNAL, allowance)
        return member

    def _follow(self, group: Member, name: bytes, external: bool, allowance: Iterator[int]) -> Member:
        link, target, start = f"The link {text_of(group.place + b'/' + name)}", group.node.id.links.get_val(name), group
        if external:
            start, target = self.root(group.file.folder.named(target[0], group.file, link)), target[1]
        if next(allowance, None) is None or (found := self._find(start, target, allowance)) is None:
            raise LoaderError(
                f"{link} in {group.file.path} leads to {text_of(target)!r} in {start.file.path}, which does not "
                "exist. Fix the link, or leave it out with keys="
            )
        return found


class Walk:
    """Lists datasets by every name that they have. h5py's `visititems` passes over links, and over second names.

    Args:
        wanted: Given the name of a group or a dataset, whether to look at it.
        lenient: Passes over links that cannot be followed.
    """

    def __init__(self, opened: OpenFiles, wanted: Callable[[str], bool], *, lenient: bool = False) -> None:
        self._opened, self._wanted, self._lenient = opened, wanted, lenient
        self._seen: set[Any] = set()
        self._without_datasets: set[Any] = set()
        self._repeats_left = _REPEATS

    def datasets(self, group: Member, prefix: str = "", above: tuple[Any, ...] = ()) -> dict[str, Member]:
        names = sorted(group.node.id, key=text_of)
        self._count(group, len(names))
        found, above, wanted = {}, (*above, group.node.id), [it for it in names if self._wanted(prefix + text_of(it))]
        for name in wanted:
            if (member := self._member(group, name)) is None:
                continue
            if isinstance(member.node, h5py.Dataset):
                found[prefix + text_of(name)] = member
            elif isinstance(member.node, h5py.Group) and not (
                member.node.id in self._without_datasets or member.node.id in above
            ):
                found |= self.datasets(member, f"{prefix}{text_of(name)}/", above)
        if not found and wanted == names:
            self._without_datasets.add(group.node.id)
        return found

    def _member(self, group: Member, name: bytes) -> Member | None:
        with contextlib.suppress(*[LoaderError] * self._lenient):
            return self._opened.find(group, name)
        return None

    def _count(self, group: Member, members: int) -> None:
        """Groups that link to each other twice over have exponentially many paths."""
        self._repeats_left += -members if group.node.id in self._seen else members * _REPEATS_FOR_EACH
        self._seen.add(group.node.id)
        if self._repeats_left < 0:
            raise LoaderError(
                f"{group.file.path} links to the same groups by thousands of paths, and each would be a field. "
                "Choose datasets with group= or keys="
            )


def text_of(name: bytes) -> str:
    return name.decode("utf-8", "backslashreplace")


@contextlib.contextmanager
def naming_damage(file: StoredFile) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, KeyError) as error:
        if "signature not found" in str(error):
            raise LoaderError(f"{file.path}: {not_a(file.files.read(file.number, 0, 256), 'HDF5')}") from error
        raise LoaderError(f"{file.path} cannot be read as HDF5: {error}. Check that it is complete") from error
