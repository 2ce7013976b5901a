"""A call of one of the readers, which the commands make and `inspect` prints."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax_loader as jl
from jax_loader._base.checks import require
from jax_loader._formats.finding.data_files import SeveralSplits
from jax_loader._formats.recognition import NETCDF
from jax_loader._storage.listing import find_files, is_url
from jax_loader._storage.remote import redact

T = TypeVar("T")

WITH_SPLITS = ("tfds", "huggingface")


class Reading(NamedTuple):
    """A call of `jl.read_<format>`, or for NetCDF of `jl.from_xarray`."""

    format: str
    path: str
    arguments: dict[str, Any]
    storage_options: dict[str, Any] | None
    splits: Sequence[str] = ()  # Such as train and val, which are read one at a time.
    chosen: Sequence[str] = ()  # The paths or patterns to read, if not all of `path`.

    def open(self, **more: Any) -> jl.Source:
        if self.format == "netcdf":
            sources = [jl.from_xarray(dataset, self.arguments["dim"]) for dataset in map(open_netcdf, self.files())]
            return sources[0] if len(sources) == 1 else jl.concat(sources)
        if self.format in WITH_SPLITS and "split" not in self.arguments | more:
            raise ValueError(f"{redact(self.path)} has the splits {', '.join(self.splits)}. Choose with --split")
        reader = getattr(jl, f"read_{self.format}")
        source: jl.Source = reader(self._paths(), **self.arguments, **more, storage_options=self.storage_options)
        return source

    def whole(self) -> jl.Source:
        """Every file, where labels and splits do not matter."""
        if self.format in WITH_SPLITS and self.splits:
            return self.open(split="all")
        unlabelled: dict[str, Any] = {"classes": []} if self.format in ("images", "audio", "videos") else {}
        try:
            return self.open(**unlabelled)
        except SeveralSplits as error:
            return self._replace(chosen=error.everything).open(**unlabelled)

    def each_split(self, use: Callable[[Reading], T]) -> dict[str, tuple[Reading, T]]:
        """By name, each split and `use` of it. Data that has no splits is one, whose name is empty."""
        if self.format in WITH_SPLITS and self.splits:
            parts = {name: self.split(name) for name in self.splits}
        else:
            try:
                return {"": (self, use(self))}
            except SeveralSplits as error:
                parts = {name: self._replace(chosen=paths, splits=()) for name, paths in error.splits.items()}
        return {name: (part, use(part)) for name, part in parts.items()}

    def split(self, name: str) -> Reading:
        return self._replace(arguments={"split": name, **self.arguments}, splits=())

    def steps_of(self, source: jl.Source) -> jl.Source:
        """An RLDS dataset's steps, which are what is decoded and trained on. Any other source stays as it is."""
        episodes = self.format == "tfds" and any(name.startswith("steps/") for name in source._node.fields() or ())
        return source.explode("steps") if episodes else source

    def files(self) -> list[str]:
        """The NetCDF files."""
        if is_url(self.path):
            raise ValueError("The commands open only local NetCDF files. Pass a remote one to jl.from_xarray yourself")
        found = find_files(self.path, keep=re.compile(NETCDF, re.IGNORECASE).search, what="NetCDF files")
        return list(map(found.path, range(len(found))))

    def code(self) -> str:
        if self.format == "netcdf":
            call = f"jl.from_xarray(xarray.open_dataset({{}}), {self.arguments['dim']!r})"
            if len(files := self.files()) == 1:
                return call.replace("{}", repr(files[0]), 1)
            return f"jl.concat([{call.replace('{}', 'file', 1)} for file in {files!r}])"
        arguments = [f"{name}={value!r}" for name, value in self.arguments.items()]
        arguments += ["storage_options=options"] * bool(self.storage_options)
        shown = redact(paths) if isinstance(paths := self._paths(), str) else list(map(redact, paths))
        return f"jl.read_{self.format}({', '.join([repr(shown), *arguments])})"

    def _paths(self) -> str | Sequence[str]:
        return self.chosen[0] if len(self.chosen) == 1 else self.chosen or self.path


def open_netcdf(file: str) -> Any:
    return require("xarray", extra="xarray", purpose="Reading NetCDF files").open_dataset(file)
