"""HDF5 with a record in each group or in each file."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jax_loader._formats.chunked.cases import Case, CaseReader
from jax_loader._formats.chunked.hdf5.contents import Contents
from jax_loader._formats.chunked.hdf5.links import Member, OpenFiles, naming_damage, text_of
from jax_loader._formats.chunked.hdf5.netcdf import Variables
from jax_loader._formats.chunked.reader import keyed
from jax_loader._formats.record_names import file_names
from jax_loader._nodes.leaves.hdf5_library import h5py


class Hdf5CaseReader(CaseReader):
    kind = "read_hdf5"

    def __init__(self, contents: Contents, *, by_group: bool) -> None:
        self._contents, files = contents, contents.files
        names = file_names(files, np.arange(len(files)))
        cases = [case for number, name in enumerate(names) for case in self._cases_in(number, name, by_group)]
        contents.refuse_repeats()
        super().__init__(cases, files.location)

    def _depends_on(self) -> tuple[Any, ...]:
        return *self._contents.depends_on(), sorted(self._fields)

    def _cases_in(self, number: int, file_name: str, by_group: bool) -> Iterator[Case]:
        contents = self._contents
        with OpenFiles() as opened, naming_damage(file := contents.file(number)):
            top, variables = contents.top(opened, file), Variables(opened, contents.datasets)
            for name, member in _groups_in(opened, top).items() if by_group else [(file_name, top)]:
                where = f"{file.path}, {name}" if by_group else file.path
                found, shapes, _ = contents.members(opened, member)
                kept = {key: found[key] for key in keyed(shapes, contents.keys, where) if shapes[key] is not None}
                contents.note_places(file, kept.values())
                described = {key: variables.of(it) for key, it in kept.items()}
                yield Case(
                    name,
                    where,
                    {key: it.decoded(where) if contents.decode else it.stored for key, it in described.items()},
                )


def _groups_in(opened: OpenFiles, top: Member) -> dict[str, Member]:
    """Where there are none, each dataset is a record."""
    names = sorted(top.node.id, key=text_of) if isinstance(top.node, h5py.Group) else []
    members = {text_of(name): member for name in names if (member := opened.find(top, name))}
    groups = {name: member for name, member in members.items() if isinstance(member.node, h5py.Group)}
    return groups or {name: member for name, member in members.items() if isinstance(member.node, h5py.Dataset)}
