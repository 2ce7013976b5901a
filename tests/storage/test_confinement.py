import fsspec
import pytest

from jax_loader._storage.confinement import DatasetFolder, OutsideFolder


@pytest.fixture
def root(tmp_path):
    for name in "set/a.txt", "set/inner/b.txt", "set-2/private.txt":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "set/near.txt").symlink_to("inner/b.txt")
    return tmp_path / "set"


def test_names_within_the_folder_are_read_also_through_a_link_to_it(root):
    (alias := root.parent / "alias").symlink_to(root)
    names = ["a.txt", "inner/../a.txt", "near.txt", f"{root}/a.txt", "missing/c.txt", "nul\0"]
    for folder in root, alias:
        assert (DatasetFolder(folder).files(names, "list").sizes > 0).tolist() == [True] * 4 + [False] * 2
        assert len(DatasetFolder(folder).find(".", "list")) == 3


@pytest.mark.parametrize("name", ["../set-2/private.txt", "{}-2/private.txt", "far.txt", "door/private.txt"])
def test_a_name_that_leaves_needs_trust(root, name):
    (root / "far.txt").symlink_to("../set-2/private.txt")
    (root / "door").symlink_to("../set-2")
    names = ["a.txt", name.format(root)]
    with pytest.raises(OutsideFolder, match=r"list names .* outside the dataset's folder.*trust_paths=True"):
        DatasetFolder(root).files(names, "list")
    assert DatasetFolder(root, trust_paths=True).files(names, "list").read(1) == b"set-2/private.txt"


@pytest.mark.parametrize("pattern", ["..", "{..,..}/set-2", "{inner,../set-2}", "../*/private.txt", "{1..99999}"])
def test_a_pattern_cannot_leave(root, pattern):
    with pytest.raises(OutsideFolder):
        DatasetFolder(root).find(pattern, "card")


def test_a_listing_cannot_leave_by_a_link(root):
    (root / "inner/door").symlink_to("../../set-2")
    with pytest.raises(OutsideFolder, match=r"door/private.txt' is reached by a symbolic link"):
        DatasetFolder(root).find("inner", "card")


def test_the_hub_cache_may_link_to_its_blobs_and_no_further(tmp_path):
    repository = tmp_path / "datasets--me--set"
    for folder in tmp_path / "blobs/ab", repository / "blobs", (snapshot := repository / "snapshots/1"):
        folder.mkdir(parents=True)
    for file in tmp_path / "blobs/ab/shared", repository / "blobs/own", tmp_path / "token":
        file.write_text(file.name)
    (repository / "blobs/shared").symlink_to("../../blobs/ab/shared")
    (repository / "blobs/token").symlink_to("../../token")
    for name in "own", "shared", "token":
        (snapshot / name).symlink_to(f"../../blobs/{name}")
    assert DatasetFolder(snapshot).files(["own", "shared"], "card").read(1) == b"shared"
    with pytest.raises(OutsideFolder):
        DatasetFolder(snapshot).files(["token"], "card")


@pytest.mark.parametrize("name", ["../b", "/other/b", "a/../../b", "%2e%2e/b", "..\\b", "memory://other/b", "a::b"])
def test_a_remote_name_cannot_leave(root, name):
    fsspec.filesystem("memory").pipe("/confined/a", b"a")
    folder = DatasetFolder("memory://confined")
    assert folder.files(["x/../a"], "list").read(0) == folder.files(["memory://confined/a"], "list").read(0) == b"a"
    with pytest.raises(OutsideFolder):
        folder.files([name], "list")
    with pytest.raises(OutsideFolder):
        DatasetFolder(root).check(["memory://confined/a"], "list")
