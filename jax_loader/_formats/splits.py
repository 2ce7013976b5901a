"""Recognises training and held-out splits by the names of files and folders."""

from __future__ import annotations

import glob
import posixpath
import re
from collections.abc import Sequence

from jax_loader._base.warning import warn
from jax_loader._storage.files import FileSet

_SPLIT = re.compile(r"(?<![a-z])(train|val|valid|validation|test|dev|eval)(ing|set)?(?![a-z])", re.IGNORECASE)


def splits_among(folders: Sequence[str]) -> list[str]:
    """The folders that are splits. A class may be called "train", so most of them must look like splits."""
    splits = [folder for folder in folders if _SPLIT.search(folder)]
    return splits if len(splits) == len(folders) or (len(splits) > 1 and 2 * len(splits) >= len(folders)) else []


def warn_of_splits(files: FileSet) -> None:
    """Warns if the user named a folder whose shards belong to several splits, which are then read as one."""
    if not files.whole_folder:
        return
    found = [matches for name in files.names if (matches := list(_SPLIT.finditer(name)))]
    # A word that all have, as in `train_test_split/`, tells none apart.
    shared = set.intersection(*({match[0] for match in matches} for matches in found or [[]]))
    patterns: dict[str, set[str]] = {}
    for matches in found:
        match = next((match for match in matches if match[0] not in shared), matches[-1])
        patterns.setdefault(match[0].lower(), set()).add(_pattern(match))
    if len(patterns) > 1:
        folder = files.store.shown(files.root)
        choices = ", ".join(f"{split}: {_joined(folder, sorted(own))!r}" for split, own in sorted(patterns.items()))
        warn(
            f"{files.location} holds several splits, which are read as one, so a model may train on its test set. "
            f"Read one of them ({choices}), or pass {posixpath.join(folder, '*')!r} to read all"
        )


def _pattern(match: re.Match[str]) -> str:
    """A glob for the names that have this word at the same depth, between the same marks."""
    before, after = match.string[: match.start()], match.string[match.end() :]
    own = before.rpartition("/")[2]
    mark = "[0-9]" if own[-1:].isdigit() else glob.escape(own[-1:])
    end = "[0-9]" if after[:1].isdigit() else glob.escape(after[:1])
    return "*/" * before.count("/") + "*" * bool(own) + mark + match[0] + end + "*" * bool(after)


def _joined(folder: str, patterns: list[str]) -> str:
    return posixpath.join(folder, patterns[0] if len(patterns) == 1 else f"{{{','.join(patterns)}}}")
