"""Virtual datasets, links and external storage, which reach other files."""

import time

import h5py
import numpy as np
import pytest

import jax_loader as jl
from tests.support import first_batch

X = np.arange(48, dtype=np.float32).reshape(8, 6)


def save(path, **datasets):
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, value in datasets.items():
            if isinstance(value, h5py.VirtualLayout):
                file.create_virtual_dataset(name, value, fillvalue=-1)
            else:
                file[name] = value
    return path


def gathered(folder, way, target="part.h5"):
    """A file whose `x` is `X`, which lies in `target`."""
    if way == "storage":
        (folder / target).write_bytes(b"head" + X.tobytes())
        with h5py.File(path := folder / "all.h5", "w") as file:
            file.create_dataset("x", X.shape, X.dtype, external=[(target, 4, 100), (target, 104, h5py.h5f.UNLIMITED)])
        return path
    save(folder / target, x=X)
    (layout := h5py.VirtualLayout(X.shape, X.dtype))[:] = h5py.VirtualSource(target, "x", X.shape)
    return save(folder / "all.h5", x=layout if way == "virtual" else h5py.ExternalLink(target, "x"))


every_way = pytest.mark.parametrize("way", ["virtual", "link", "storage"])


@every_way
def test_other_files_are_read_locally_and_on_s3(bucket, way):
    path = gathered(bucket.folder, way)
    for source in jl.read_hdf5(path), jl.read_hdf5(f"{bucket.url}/all.h5", storage_options=bucket.options):
        np.testing.assert_array_equal(first_batch(source[::-1])["x"], X[::-1], strict=True)


@every_way
def test_a_missing_file_is_refused(tmp_path, way):
    source = jl.read_hdf5(path := gathered(tmp_path, way))
    (tmp_path / "part.h5").unlink()
    with pytest.raises(jl.LoaderError, match=r"part\.h5 has vanished"):
        source[0]
    with pytest.raises(jl.LoaderError, match=r"needs the file 'part\.h5', which is missing"):
        jl.read_hdf5(path)


@every_way
@pytest.mark.parametrize("absolute", [False, True])
def test_a_file_outside_the_folder_needs_trust(tmp_path, way, absolute):
    (tmp_path / "data").mkdir()
    path = gathered(tmp_path / "data", way, str(tmp_path / "private") if absolute else "../private")
    with pytest.raises(jl.LoaderError, match="trust_paths=True"):
        jl.read_hdf5(path)
    np.testing.assert_array_equal(first_batch(jl.read_hdf5(path, trust_paths=True))["x"], X)


@every_way
def test_a_state_is_refused_once_a_linked_file_differs(tmp_path, way):
    state = jl.read_hdf5(path := gathered(tmp_path, way)).compiled(2).init()
    part = tmp_path / "part.h5"
    part.write_bytes(part.read_bytes().replace(X.tobytes(), X[::-1].tobytes()))
    with pytest.raises(jl.StateMismatchError, match="content differs"):
        jl.read_hdf5(path).compiled(2).step(state)


def test_virtual_selections_equal_h5pys(tmp_path):
    save(tmp_path / "part.h5", x=X, wide=np.array([300, -300, 5] * 2))
    layout, source = h5py.VirtualLayout((9, 2, 6), "i1"), h5py.VirtualSource("part.h5", "x", X.shape)
    layout[0:8:2, 0] = source[4:]
    layout[1] = source[2:4]
    layout[3:5, 1, ::2] = source[0]
    layout[8, 1] = h5py.VirtualSource("part.h5", "wide", (6,))
    with h5py.File(path := save(tmp_path / "all.h5", x=layout)) as file:
        np.testing.assert_array_equal([it["x"] for it in jl.read_hdf5(path)], file["x"][:], strict=True)
        np.testing.assert_array_equal(first_batch(jl.read_hdf5(path))["x"], file["x"][:])


def test_a_folder_with_a_file_and_its_sources_is_refused(tmp_path):
    gathered(tmp_path, "virtual")
    with pytest.raises(jl.LoaderError, match="read twice"):
        jl.read_hdf5(tmp_path)
    assert len(jl.read_hdf5(sorted(tmp_path.iterdir()))) == 16


def test_a_dangling_link_matters_only_if_it_is_chosen(tmp_path):
    path = save(tmp_path / "a.h5", x=X, gone=h5py.SoftLink("/nothing"), far=h5py.ExternalLink("b.h5", "x"))
    assert len(jl.read_hdf5(path, keys=["x"])) == 8
    with pytest.raises(jl.LoaderError, match=r"/gone .*does not exist.*keys="):
        jl.read_hdf5(path, keys=["gone"])


@pytest.mark.parametrize("data_at_the_end", [False, True])
def test_groups_that_link_twice_to_each_other_take_no_time(tmp_path, data_at_the_end):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["x"], group = X, file
        for _ in range(40):
            group["b"] = group = group.create_group("a")
        if data_at_the_end:
            group["y"] = X
    began = time.process_time()
    assert len(jl.read_hdf5(path, keys=["x"])) == 8
    if data_at_the_end:
        with pytest.raises(jl.LoaderError, match="thousands of paths"):
            jl.read_hdf5(path)
    else:
        assert jl.read_hdf5(path)[0].keys() == {"x"}
    assert time.process_time() - began < 20  # All 2**40 paths would take years.
