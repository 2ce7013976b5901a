"""From what a user passes as `paths` to a `FileSet`: folders, globs and brace patterns."""

import fnmatch
import itertools
import os
import posixpath
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jax_loader._base.columns import Indices
from jax_loader._base.reporting import progress_bar
from jax_loader._storage.arrays import Strings, decode, encode
from jax_loader._storage.files import FileSet, Folder
from jax_loader._storage.local import LocalStore
from jax_loader._storage.remote import RemoteStore, redact
from jax_loader._storage.store import ABSENT, FOLDER, File, Store, expand_braces

Path: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = Path | Iterable[Path]
Options: TypeAlias = Mapping[str, Any] | None

_URL = re.compile(r"([A-Za-z][\w+.-]*::)*[A-Za-z][\w+.-]+://")
_MOST_EXPANSIONS = 2_000_000
_WILDCARD = re.compile(r"[*?]|\[.+\]")
_EXTENSIONS_SAMPLED, _SAMPLED_OF_EACH = 32, 8


class NothingFound(FileNotFoundError):
    """The paths exist, but hold no file that is wanted."""


class _WithIndex(dict[str, Any]):
    """Storage options, which go wherever a reader lists files, and the folder of those files' published indexes."""

    folder: Folder


def with_index(options: Options, index: Path | None, data: Paths) -> Options:
    """The options with which a reader lists `data`, given its `index` argument."""
    if index is None:
        return options
    if _is_several(index):
        raise TypeError(f"index must be one folder or URL, not a {type(index).__name__}")
    (text,), both = _texts(index), _WithIndex(options or {})
    # Options for one kind of store mean nothing to another.
    first = str(next(iter(data), "") if isinstance(data, Sequence) and _is_several(data) else data)
    is_foreign = is_url(first) and first.partition("://")[0] != text.partition("://")[0]
    store, to_path = _store_for([text], None if is_foreign else options)
    both.folder = Folder(store, to_path(text))
    return both


def _index_folder(options: Options) -> Folder | None:
    return options.folder if isinstance(options, _WithIndex) else None


class Search(NamedTuple):
    """What one folder or glob found. Names are relative to the root of the whole listing."""

    shown: str
    prefix: str  # The folder that was searched.
    glob: list[str]
    rows: Indices  # The files that were kept.
    passed_over: list[str]  # A few of each extension.

    def would_match(self, name: str) -> bool:
        return glob_matches(self.glob, name.removeprefix(self.prefix).split("/"))


def find_files(
    paths: Paths, storage_options: Options = None, *, keep: Callable[[str], object] | None = None, what: str = "files"
) -> FileSet:
    """Lists a file, a folder (at any depth), a glob, a brace pattern or several of these, sorted by name.

    `keep` is given the relative name of each file met in a folder or through a glob; files named outright are always
    kept. Hidden files and system clutter never are. Finding nothing is a `FileNotFoundError` that mentions `what`.
    """
    return list_files(paths, storage_options, keep=keep, what=what)[0]


def list_files(
    paths: Paths, storage_options: Options, *, keep: Callable[[str], object] | None, what: str
) -> tuple[FileSet, list[Search]]:
    """As `find_files`, with each search that chose a file for the user, or found none."""
    texts = _texts(paths)
    location = redact(texts[0]) + (f" and {len(texts) - 1} more" if len(texts) > 1 else "")
    store, to_path = _store_for(texts, storage_options)
    targets = list(_targets(store, [to_path(text) for text in texts]))
    root = _common_folder([base for base, _ in targets])
    found: dict[bytes, tuple[int, int]] = {}
    named: set[bytes] = set()
    searched = []
    with progress_bar(f"Listing {location}", None, unit="file") as bar:
        for base, target in targets:
            prefix = posixpath.join(base[len(root) :].lstrip(b"/"), b"")
            if isinstance(target, File):
                found[prefix + target.path] = target.size, target.stamp
                named.add(prefix + target.path)
                continue
            wanted, kept = _Filter(keep), []
            for name, size, stamp in _matches(store, base, target, wanted):
                if size < 0:
                    path = store.shown(posixpath.join(base, name))
                    raise FileNotFoundError(f"{path} is a broken link, or not a regular file. Fix or remove it")
                kept.append(prefix + name)
                found[kept[-1]] = size, stamp
                bar.update()
            shown = store.shown(posixpath.join(base, *map(encode, target)))
            searched.append((shown, decode(prefix), target, kept, [decode(prefix) + it for it in wanted.passed_over()]))
    if not found:
        passed_over = sorted(name for *_, own in searched for name in own)[:3]
        others = f" It has only other files, such as {', '.join(passed_over)}." if passed_over else ""
        raise NothingFound(f"Found no {what} in {location}.{others or ' It is empty, or nothing matches.'}")
    names = sorted(found, key=_order)
    sizes, stamps = np.array([found[name] for name in names], np.int64).T.copy()
    whole_folder = not _is_several(paths) and targets == [(to_path(texts[0]), [])]
    row_of = {name: row for row, name in enumerate(names)} if searched and len(targets) > 1 else None
    searches = []
    for shown, folder, glob, kept, left in searched:
        if not (kept and named.issuperset(kept)):
            rows = np.array(sorted(map(row_of.__getitem__, kept)), int) if row_of else np.arange(len(names))
            searches.append(Search(shown, folder, glob, rows, left))
    index = _index_folder(storage_options)
    return FileSet(store, root, Strings.of(names), sizes, stamps, location, whole_folder, index_folder=index), searches


class _Filter:
    """Applies `keep`, and remembers a few of the names that it turns down."""

    def __init__(self, keep: Callable[[str], object] | None) -> None:
        self._keep = keep
        self._by_extension: dict[str, list[str]] = {}

    def __call__(self, name: bytes) -> bool:
        if self._keep is None or self._keep(text := decode(name)):
            return True
        extension = posixpath.splitext(text)[1]
        if extension in self._by_extension or len(self._by_extension) < _EXTENSIONS_SAMPLED:
            sample = self._by_extension.setdefault(extension, [])
            if len(sample) < _SAMPLED_OF_EACH or text < sample[-1]:  # The first by name, in any order of listing.
                sample[:] = sorted([*sample, text])[:_SAMPLED_OF_EACH]
        return False

    def passed_over(self) -> list[str]:
        return sorted(name for sample in self._by_extension.values() for name in sample)


def named_files(root: Path, names: Sequence[str], storage_options: Options = None) -> FileSet:
    """These files in this order, for lists kept in a manifest. No name is a pattern. A missing file's size is -1.

    Names are relative to `root`. They may instead be absolute paths, or all be URLs of one kind.
    """
    (top,) = _texts(root)
    urls = len(names) > 0 and is_url(names[0])
    store, to_path = _store_for(list(names) if urls else [top], storage_options)
    base = b"" if urls else to_path(top)
    relative = [to_path(name) if urls else encode(name if store.local else posixpath.normpath(name)) for name in names]
    listed = {}
    if not store.local and not urls and len(relative) > 2000:  # One request lists a thousand.
        listed = {file.path: file for file in store.walk(base, lambda _: True, set(relative).__contains__)}
    unknown = [name for name in dict.fromkeys(relative) if name not in listed]
    listed.update(zip(unknown, store.look([posixpath.join(base, name) for name in unknown]), strict=True))
    sizes = np.array([max(listed[name].size, ABSENT) for name in relative], np.int64)
    stamps = np.array([listed[name].stamp for name in relative], np.int64)
    return FileSet(
        store, base, Strings.of(relative), sizes, stamps, redact(top), index_folder=_index_folder(storage_options)
    )


def is_url(text: str) -> bool:
    return _URL.match(text) is not None and not text.startswith("file://")


def _is_several(paths: Paths) -> bool:
    return isinstance(paths, Iterable) and not isinstance(paths, str | bytes | os.PathLike | Mapping)


def _texts(paths: Paths) -> list[str]:
    texts = []
    for item in list(paths) if _is_several(paths) else [paths]:  # type: ignore[arg-type]
        if is_url(str(item)) and not isinstance(item, Mapping):  # Path classes for URLs cannot all give `fspath`.
            texts.append(str(item))
        elif isinstance(item, str | bytes | os.PathLike):
            texts.append(os.fsdecode(item))
        else:
            raise TypeError(f"Expected a path, a pattern, a URL or a list of them, not {type(item).__name__}")
    if not texts or not all(texts):
        raise ValueError("The path or list of paths is empty. If it came from a glob, nothing matched")
    return texts


def _store_for(texts: Sequence[str], options: Options) -> tuple[Store, Callable[[str], bytes]]:
    schemes = {text.partition("://")[0] if is_url(text) else "local" for text in texts}
    if len(schemes) > 1:
        raise ValueError(f"The paths mix {' and '.join(sorted(schemes))} storage. Read each, and join with jl.concat")
    if not is_url(texts[0]):
        return LocalStore(), lambda text: os.fsencode(os.path.abspath(os.path.expanduser(text.removeprefix("file://"))))
    store = RemoteStore(texts[0], options)
    return store, store.path_of


def _targets(store: Store, paths: Sequence[bytes]) -> Iterator[tuple[bytes, File | list[str]]]:
    """A folder, and either one file in it or a glob below it. A local name that exists is never taken as a pattern."""
    if not store.local:  # A server may refuse, rather than deny having, a name with braces.
        paths = [choice for path in paths for choice in _expanded(store, path)]
    for found in store.look(paths):
        choices = [found]
        if found.size == ABSENT and (expanded := _expanded(store, found.path)) != [found.path]:
            choices = store.look(expanded)
        for path, size, stamp in choices:
            if size >= 0:
                yield posixpath.dirname(path), File(posixpath.basename(path), size, stamp)
            elif size == FOLDER:
                yield path, []
            elif has_wildcard(decode(path)):
                yield _split_glob(store, path)
            else:
                raise FileNotFoundError(f"{store.shown(path)} does not exist. Check the path")


def _expanded(store: Store, path: bytes) -> list[bytes]:
    paths = [encode(text) for text in itertools.islice(expand_braces(decode(path)), _MOST_EXPANSIONS + 1)]
    if len(paths) > _MOST_EXPANSIONS:
        raise ValueError(f"{store.shown(path)} expands to over {_MOST_EXPANSIONS:,} paths")
    return paths


def _split_glob(store: Store, path: bytes) -> tuple[bytes, list[str]]:
    parts = decode(path).split("/")
    for count, part in enumerate(parts):
        if has_wildcard(part) and store.look([encode("/".join(parts[: count + 1]))])[0].size != FOLDER:
            break
    else:
        count = len(parts)
    base = encode("/".join(parts[:count])) or (b"/" if path.startswith(b"/") else b"")
    if store.look([base])[0].size == ABSENT:
        raise FileNotFoundError(f"{store.shown(base)} does not exist. Check the path")
    return base, parts[count:]


def _matches(store: Store, base: bytes, glob: list[str], keep: Callable[[bytes], bool]) -> Iterator[File]:
    if not glob:
        return store.walk(base, lambda _: True, keep)
    return store.walk(
        base,
        lambda name: glob_matches(glob, decode(name).split("/"), partly=True),
        lambda name: glob_matches(glob, decode(name).split("/")) and keep(name),
    )


def _common_folder(folders: Sequence[bytes]) -> bytes:
    levels = zip(*(folder.split(b"/") for folder in set(folders)), strict=False)
    shared = [names[0] for names in itertools.takewhile(lambda names: len(set(names)) == 1, levels)]
    if len(shared) == 2 and shared[0].endswith(b":"):  # Web addresses with different hosts.
        shared.append(b"")
    return b"/".join(shared) or (b"/" if folders[0].startswith(b"/") else b"")


def _order(name: bytes) -> bytes:
    """By code point, a folder at a time, and alike on file systems that decompose accents."""
    if name.isascii():
        return name.replace(b"/", b"\0")
    return encode(unicodedata.normalize("NFC", decode(name))).replace(b"/", b"\0") + b"\0\0" + name


def has_wildcard(text: str) -> bool:
    return _WILDCARD.search(text) is not None


def glob_matches(pattern: Sequence[str], parts: Sequence[str], *, partly: bool = False) -> bool:
    """Whether a path lies at or under a match. With `partly`, also whether a match could lie under it."""
    if not pattern:
        return True
    if not parts:
        return partly
    if pattern[0] == "**":
        return glob_matches(pattern[1:], parts, partly=partly) or glob_matches(pattern, parts[1:], partly=partly)
    same = parts[0] == pattern[0] or fnmatch.fnmatchcase(parts[0], pattern[0])
    return same and glob_matches(pattern[1:], parts[1:], partly=partly)
