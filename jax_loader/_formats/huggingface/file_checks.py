"""Checks that a split's files are its data, all of it, and nothing else. `check_files=False` turns them off."""

import posixpath
import re
from collections.abc import Sequence

import numpy as np

from jax_loader._base.errors import LoaderError
from jax_loader._formats.finding.data_files import MissingShard, refuse_pointers
from jax_loader._formats.finding.numbered import missing_shards, rival_shards, series_in
from jax_loader._formats.finding.split_names import splits_in
from jax_loader._formats.huggingface.media_folders import METADATA
from jax_loader._formats.huggingface.repository import Config
from jax_loader._formats.recognition import hub_format, main_format, unsupported
from jax_loader._storage.arrays import decode
from jax_loader._storage.confinement import DatasetFolder
from jax_loader._storage.files import FileSet

UNCHECKED = "pass check_files=False"
_SNAPSHOT = re.compile(r"(.*/snapshots/[0-9a-f]{6,})/.*", re.DOTALL)
_HEAD_BYTES = 4096
_TABLES = ("Parquet", "Arrow", "CSV", "tar")


def current_snapshot(folder: DatasetFolder) -> DatasetFolder | None:
    """If this is a repository's folder in the Hub's cache, the revision that `main` names."""
    if not folder.local or (reference := folder.files(["refs/main"], folder.location)).size(0) <= 0:
        return None
    name = f"snapshots/{decode(reference.read(0, 0, 256)).strip()}"
    folder.check([name], reference.path(0))
    return DatasetFolder(folder.joined(name), folder.options, folder.trust_paths)


def check_config(config: Config) -> None:
    names = [config.files.names[at] for own in config.splits.values() for at in own]
    root = config.files.store.shown(config.files.root)
    if len(found := {match[1] for name in names if (match := _SNAPSHOT.fullmatch(f"{root}/{name}"))}) > 1:
        raise ValueError(
            f"{config.location} is a Hugging Face cache with several revisions, so records would repeat. Read one, "
            f"such as {min(found)!r}. To read them all, {UNCHECKED}"
        )
    # Their own metadata is JSON, which would be taken for the data.
    if (main := main_format(names)) and main.name in ("Lance", "MDS"):
        raise LoaderError(unsupported(main.name, config.location))


def check_split(config: Config, split: str, numbers: Sequence[int], format_: str) -> None:
    """For a split of tables, text or tar shards. `numbers` are its files of that format."""
    files = config.files.subset(numbers)
    _refuse_other_formats(config, split, files, format_)
    _refuse_gaps(config, split, files)
    if format_ in ("Parquet", "Arrow", "tar") and len(empty := np.flatnonzero(files.sizes == 0)):
        raise LoaderError(
            f"{files.path(int(empty[0]))} has no bytes, so a copy failed. Copy it again. To leave it out, {UNCHECKED}"
        )
    refuse_pointers(files)
    if not config.card.patterns and len(config.splits) == 1 and (inner := splits_in(files)):
        raise ValueError(
            f"The files of {config.location} seem to be of several splits ({', '.join(inner)}), under names that the "
            f"Hub takes for one. List each split's files in the card, or read them with the reader of their format. "
            f"To read them as one, {UNCHECKED}"
        )


def check_count(config: Config, split: str, count: int) -> None:
    if (expected := config.card.counts.get(split)) and count != expected:
        raise LoaderError(
            f"The split {split!r} of {config.location} has {count:,} records, but its card counts {expected:,}. "
            f"Download it again. If it is meant to be partial, or the card is out of date, {UNCHECKED}"
        )


def strays(config: Config, split: str, format_: str) -> list[str]:
    """The split's tables in other formats. A `.json` or `.txt` file may be a note, and is not one of them."""
    names = (config.files.names[at] for at in config.splits[split])
    others = [name for name in names if hub_format(name) != format_]
    return [name for name in others if hub_format(name) in _TABLES or re.search(r"\.(jsonl|ndjson)\b", name)]


def _refuse_other_formats(config: Config, split: str, files: FileSet, format_: str) -> None:
    """A second copy of the data in another format is usual, and loses nothing."""
    stems = {posixpath.basename(name).partition(".")[0] for name in files.names}
    for name in strays(config, split, format_):
        stem = posixpath.basename(name).partition(".")[0]
        if stem != "metadata" and not any(own.startswith(stem) for own in stems):
            raise LoaderError(
                f"{config.location} is read as {format_}, so {name} would be left out of the split {split!r}. "
                f"Convert it, or read it by itself. To leave it out, {UNCHECKED}"
            )


def _refuse_gaps(config: Config, split: str, files: FileSet) -> None:
    series = series_in(files.names)
    if missing := [name for name in missing_shards(series) if config.would_match(split, name)]:
        others = f" and {len(missing) - 1:,} more are" if len(missing) > 1 else " is"
        raise MissingShard(
            f"The shard {missing[0]}{others} missing from {config.location}. Finish the download. To read those "
            f"that are there, {UNCHECKED}"
        )
    # Two sets that the card names by a pattern each are meant.
    if (rivals := rival_shards(series)) and len(config.card.patterns.get(split, ())) < 2:
        raise ValueError(
            f"{config.location} holds {rivals[0]} and {rivals[1]}, which come from two exports, so records may "
            f"repeat. Remove the older set. To read both, {UNCHECKED}"
        )


def check_metadata(config: Config) -> None:
    """For media that has no `metadata` table in its split."""
    for number, name in enumerate(config.files.names):
        if name in METADATA and re.search(rb"file_name|^PAR1", config.files.read(number, 0, _HEAD_BYTES)):
            raise LoaderError(
                f"{config.files.path(number)} lies outside the splits' folders, so its columns would be left out. Put "
                f"a table of each split's files in that split's folder. To read the files without it, {UNCHECKED}"
            )
