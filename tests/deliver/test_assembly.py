"""Global arrays from pieces that lie on devices, as DALI's do on GPUs. None of this needs DALI."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_loader as jl
from jax_loader._deliver.assembly import Piece, deliver
from jax_loader._plan.layout import Placement
from tests.deliver.shardings import KINDS, assert_placed, cpus, treat_as_gpus

WHOLE = {
    "image": np.arange(1, 1 + 16 * 8 * 2).reshape(16, 8, 2).astype(jnp.bfloat16),
    "label": np.arange(1, 17, dtype=np.int32),
    "flag": np.ones(16, bool),
}


def check_assembly(sharding, missing=()):
    """Each lane leaves its images and flags on its device, and its labels on the host."""
    placement, pieces = Placement(sharding), []
    for gpu, rows in placement.share(16)[1]:
        if len(own := np.setdiff1d(rows, missing)):
            on_device = jax.device_put({name: WHOLE[name][own] for name in ("image", "flag")}, gpu)
            pieces.append(Piece(own, on_device | {"label": WHOLE["label"][own]}))
    expected = jax.tree.map(np.copy, WHOLE)
    for array in expected.values():
        array[list(missing)] = 0
    batch = deliver(pieces, 16, placement)
    assert_placed(batch, expected, sharding)
    return pieces, batch


def buffers(arrays):
    return {array.device: array.unsafe_buffer_pointer() for array in arrays}


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("missing", [(), (1, 6, 11, 12, 13, 14, 15)], ids=["whole", "gaps"])
def test_pieces_on_devices(name, missing, monkeypatch):
    treat_as_gpus(monkeypatch, cpus())
    check_assembly(KINDS[name](AxisType.Explicit), missing)


def test_a_piece_that_is_already_in_place_is_not_copied(monkeypatch):
    treat_as_gpus(monkeypatch, cpus())
    pieces, batch = check_assembly(KINDS["data"](AxisType.Auto))
    shards = [shard.data for shard in batch["image"].addressable_shards]
    assert buffers(shards) == buffers(piece.arrays["image"] for piece in pieces)


def test_rows_from_the_host_are_sent_once_and_replicas_copy_between_devices(monkeypatch):
    sent, device_put = [], jax.device_put
    monkeypatch.setattr("jax_loader._deliver.transfer._direct_route", lambda: None)
    monkeypatch.setattr(jax, "device_put", lambda array, to: sent.append(array) or device_put(array, to))
    sharding = KINDS["model x data"](AxisType.Auto)
    batch = deliver([Piece(np.arange(16), {"label": WHOLE["label"]})], 16, Placement(sharding))
    assert_placed(batch, {"label": WHOLE["label"]}, sharding)
    assert [len(array) for array in sent if isinstance(array, np.ndarray)] == [8, 8]


def test_pieces_that_disagree_are_refused():
    placement, first = Placement(KINDS["some devices"](AxisType.Auto)), Piece(np.arange(1), {"x": np.zeros((1, 3))})
    with pytest.raises(jl.LoaderError, match=r"'x' has rows of different shapes, \(3,\) and \(4,\)"):
        deliver([first, Piece(np.arange(1, 2), {"x": np.zeros((1, 4))})], 2, placement)
    with pytest.raises(jl.LoaderError, match=r"Only some records have the fields \['y'\]"):
        deliver([first, Piece(np.arange(1, 2), {"x": np.zeros((1, 3)), "y": np.zeros(1)})], 2, placement)


@pytest.mark.gpu
@pytest.mark.parametrize("spec", [P("data"), P(), P(None, "data")], ids=["rows", "replicated", "spatial"])
@pytest.mark.parametrize("missing", [(), (1, 14, 15)], ids=["whole", "gaps"])
def test_pieces_on_real_gpus(spec, missing):
    gpus = jax.local_devices()[: np.gcd(8, jax.local_device_count())]
    pieces, _ = check_assembly(NamedSharding(Mesh(np.array(gpus[::-1]), ("data",)), spec), missing)
    assert {piece.arrays["image"].device for piece in pieces} == set(gpus)
