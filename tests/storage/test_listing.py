import os
import pickle
import shutil

import fsspec
import pytest

from jax_loader._storage.listing import find_files, named_files
from jax_loader._storage.store import expand_braces

NAMES = ["a/deep/3.bin", "a/s-00.tar", "a/s-01.tar", "a b/s-02.tar", "top.tar"]


@pytest.fixture
def tree(tmp_path):
    root = tmp_path / "data [v1]"
    for name in [*NAMES, ".hidden/x.tar", "a/._s-00.tar", "a/_SUCCESS", "__MACOSX/a/s-00.tar"]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)
    return root


@pytest.fixture(params=["local", "memory", "s3"])
def place(request, tree):
    if request.param == "local":
        yield str(tree), None
    elif request.param == "s3":
        bucket = request.getfixturevalue("bucket")
        shutil.copytree(tree, bucket.folder / "data")
        yield f"{bucket.url}/data", bucket.options
    else:
        fs = fsspec.filesystem("memory")
        fs.pipe({f"/tree/{path.relative_to(tree)}": path.read_bytes() for path in tree.rglob("*") if path.is_file()})
        yield "memory://tree", None
        fs.rm("/tree", recursive=True)


def test_every_way_of_naming_files(place):
    root, options = place
    for suffix, names in {
        "": NAMES,
        "/": NAMES,
        "/top.tar": ["top.tar"],
        "/*.tar": ["top.tar"],
        "/*/*.tar": NAMES[1:4],
        "/**/*.tar": NAMES[1:],
        "/a/s-0[1-9].tar": ["s-01.tar"],
        "/a/s-{00..01}.tar": ["s-00.tar", "s-01.tar"],
        "/{a b,a}/s-*": NAMES[1:4],
        "/a/d*": ["deep/3.bin"],
    }.items():
        assert list(find_files(root + suffix, options).names) == names, suffix
    assert list(find_files([f"{root}/top.tar", f"{root}/a", f"{root}/top.tar"], options).names) == [
        *NAMES[:3],
        "top.tar",
    ]


def test_identity_is_the_same_on_any_storage_and_after_pickling(place, tree):
    files = pickle.loads(pickle.dumps(find_files(*place)))
    assert files.identity(5) == find_files(tree).identity(5) == (5, 3613470623, 2130595545)
    assert files.read(4) == b"top.tar"


def test_identity_tells_names_from_sizes(tree):
    first = find_files(tree).identity(5)
    (tree / "top.tar").write_text("longer than before")
    resized = find_files(tree).identity(5)
    (tree / "top.tar").rename(tree / "tops.tar")
    renamed = find_files(tree).identity(5)
    assert first.names == resized.names != renamed.names
    assert first.sizes != resized.sizes == renamed.sizes


def test_nothing_found(place):
    root, options = place
    with pytest.raises(FileNotFoundError, match=r"absent does not exist"):
        find_files(f"{root}/absent", options)
    with pytest.raises(FileNotFoundError, match=r"s-02\.tar does not exist"):
        find_files(f"{root}/a/s-{{00..02}}.tar", options)
    with pytest.raises(FileNotFoundError, match=r"no shards in .*nothing matches"):
        find_files(f"{root}/*.zip", options, what="shards")
    with pytest.raises(FileNotFoundError, match=r"only other files, such as .*s-00\.tar"):
        find_files(f"{root}/a", options, keep=lambda name: False)


def test_a_file_named_outright_is_always_kept(tree):
    assert len(find_files([tree / "top.tar", tree / ".hidden/x.tar"], keep=lambda name: False)) == 2


def test_home_relative_and_file_urls(tree, monkeypatch):
    monkeypatch.setenv("HOME", str(tree))
    monkeypatch.chdir(tree)
    found = [find_files(path) for path in ("~/top.tar", "top.tar", f"file://{tree}/top.tar", tree.glob("*.tar"))]
    monkeypatch.chdir("/")
    assert [files.read(0) for files in found] == [b"top.tar"] * 4


def test_files_inside_a_zip(tree, tmp_path):
    archive = shutil.make_archive(tmp_path / "all", "zip", tree)
    files = find_files(f"zip://a::{archive}")
    assert list(files.names) == ["deep/3.bin", "s-00.tar", "s-01.tar"]
    assert files.read(1) == b"a/s-00.tar"


@pytest.mark.parametrize(
    ("paths", "error", "message"),
    [
        ([], ValueError, "empty"),
        ("", ValueError, "empty"),
        (None, TypeError, "NoneType"),
        ({"train": "x"}, TypeError, "dict"),
        (["memory://a", "b"], ValueError, "mix local and memory"),
        ("nonsense://a", ValueError, "Cannot open nonsense://a"),
    ],
)
def test_wrong_arguments(paths, error, message):
    with pytest.raises(error, match=message):
        find_files(paths)


def test_a_pipe_is_refused_rather_than_waited_on(tmp_path):
    os.mkfifo(tmp_path / "x.tar")
    with pytest.raises(FileNotFoundError, match="not a regular file"):
        find_files(tmp_path)


def test_named_files_keep_their_order_and_mark_the_missing(place):
    root, options = place
    files = named_files(root, ["top.tar", "*.tar", "a", "./a/s-00.tar", "top.tar"], options)
    assert files.sizes.tolist() == [7, -1, -1, 10, 7]
    assert files.read(3) == b"a/s-00.tar"


def test_braces():
    assert list(expand_braces("{8..10}{a,b{1,2}}"))[:2] == ["8a", "8b1"]
    assert list(expand_braces("x{098..100}")) == ["x098", "x099", "x100"]
    assert list(expand_braces("{plain}")) == ["{plain}"]
