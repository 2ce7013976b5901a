"""Workers read the array that the training process has mapped, whatever has become of its file's name."""

import os
import pickle

import numpy as np
import pytest

import jax_loader as jl
from jax_loader._base.pool.messages import loads
from jax_loader._loader.workers.mapped_files import MappedFile, MappedFiles
from jax_loader._loader.workers.shipping import shipped
from tests.workers.support import pids_of, with_pid

OLD = np.arange(10**5, dtype=np.int32)
UNSAMPLED = 777


@pytest.fixture
def path(tmp_path):
    np.save(tmp_path / "x.npy", OLD)
    return tmp_path / "x.npy"


def replace(path, at=UNSAMPLED):
    np.save(path.with_name("new.npy"), np.where(at == OLD, -1, OLD).astype(OLD.dtype))
    path.with_name("new.npy").replace(path)


def test_a_worker_and_its_replacement_read_the_old_values(path):
    source = jl.from_arrays({"x": np.load(path, "r")[UNSAMPLED:]}).map(with_pid)
    replace(path)
    with source.compiled(2, workers=1, prefetch=0) as loader:
        assert loader.step(loader.init())[0]["x"].tolist() == [UNSAMPLED, UNSAMPLED + 1]
        path.unlink()
        os.kill(pids_of(loader, loader.init(), 1)[0][0], 9)
        assert loader.step(loader.init())[0]["x"].tolist() == [UNSAMPLED, UNSAMPLED + 1]


@pytest.mark.parametrize("deleted", [False, True])
def test_an_array_whose_name_is_gone_or_reused_arrives_unchanged(path, deleted):
    old = np.load(path, "r")
    path.unlink() if deleted else replace(path)
    new = old if deleted else np.load(path, "r")
    for found, expected in zip(loads(shipped(lambda meter: [old, new]))(None), (OLD, new), strict=True):
        np.testing.assert_array_equal(found, expected)


def as_on_another_node(array) -> MappedFile:
    return pickle.loads(pickle.dumps(MappedFiles().reduced(array)[1][0]))._replace(descriptor=None)


@pytest.mark.parametrize("when", ["before", "after"])
def test_another_node_refuses_a_replaced_file(path, when):
    array = np.load(path, "r")
    file = as_on_another_node(array)
    assert file.mapped()[file.span.start :].view(OLD.dtype).tolist() == OLD.tolist()
    replace(path)
    os.utime(path, (0, 0))
    file = as_on_another_node(array) if when == "before" else file._replace(named_at=file.named_at - 10**9)
    with pytest.raises(jl.LoaderError, match=r"x\.npy is not the file that the training process has mapped"):
        file.mapped()


def test_another_node_may_have_its_own_copy_but_not_other_data(path):
    np.save(path.with_name("copy.npy"), OLD)
    np.save(path.with_name("other.npy"), OLD + 1)
    file = as_on_another_node(np.load(path, "r"))
    assert file._replace(name=str(path.with_name("copy.npy"))).mapped().tobytes() == path.read_bytes()
    with pytest.raises(jl.LoaderError, match="differs on this machine"):
        file._replace(name=str(path.with_name("other.npy"))).mapped()
