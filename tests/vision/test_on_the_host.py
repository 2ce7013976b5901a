"""`transform_on="host"`, with CPU devices standing in for GPUs: bytes cross, and the devices normalise them."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_loader as jl
from jax_loader._loader import delivery
from tests.deliver.shardings import KINDS, assert_placed, cpus, mesh, treat_as_gpus
from tests.support import assert_same, encoded, first_batch, run

EVERY_LEVEL = np.arange(256, dtype=np.uint8).reshape(16, 16, 1).repeat(3, 2)
FILES = [encoded(np.roll(EVERY_LEVEL, at, 0)) for at in range(6)]
SOURCE = jl.from_sequence([{"image": file, "label": at} for at, file in enumerate([*FILES[:3], b"junk", *FILES[3:]])])
PRESET = jl.vision.compose(
    **{dtype: jl.vision.eval(16, resize=16, dtype=dtype) for dtype in ("float32", "float16", "bfloat16", "uint8")},
    views=jl.vision.views(8, mean=0.3, std=(0.1, 0.7, 3)),
)
OPTIONS = {"transform": PRESET, "on_error": "mask", "max_bad_share": 1, "last_batch": "pad", "prefetch": 0}
pytestmark = pytest.mark.filterwarnings("ignore:.*record 3")


@pytest.fixture(scope="module")
def expected():
    with SOURCE.compiled(8, **OPTIONS) as loader:
        return run(loader, loader.init(), 1)[0]


@pytest.fixture
def crossed(monkeypatch, expected):
    """The dtypes in which fields leave the host."""
    treat_as_gpus(monkeypatch, cpus())
    dtypes, deliver = {}, delivery.deliver

    def watched(pieces, *rest):
        dtypes.update({name: array.dtype.name for name, array in pieces[0].arrays.items()})
        return deliver(pieces, *rest)

    monkeypatch.setattr(delivery, "deliver", watched)
    return dtypes


@pytest.mark.parametrize("name", ["model x data", "one device", "explicit"])
def test_bytes_cross_and_give_the_values_of_the_host(name, expected, crossed):
    sharding = KINDS["data"](AxisType.Explicit) if name == "explicit" else KINDS[name](AxisType.Auto)
    with SOURCE.compiled(8, transform_on="host", sharding=sharding, **OPTIONS) as loader:
        with jax.transfer_guard("disallow"):
            batch, _ = loader.step(loader.init())
        assert {name: it.dtype for name, it in loader.spec.items()} == {name: it.dtype for name, it in batch.items()}
    assert_placed(batch, expected, sharding)
    assert crossed == dict.fromkeys(batch, "uint8") | {"label": "int32", "valid": "bool"}
    assert expected["float32"].any((1, 2, 3)).tolist() == [True] * 3 + [False] + [True] * 3 + [False]


def test_channels_may_lie_on_different_devices(expected, crossed):
    sharding = {"float32": NamedSharding(mesh(range(6), data=2, rgb=3), P("data", None, None, "rgb"))}
    with SOURCE.compiled(8, transform_on="host", sharding=sharding, **OPTIONS) as loader:
        assert_same(run(loader, loader.init(), 1)[0], expected)


def test_workers_send_bytes_and_a_field_that_stays_is_normalised_there(expected, crossed):
    with SOURCE.compiled(8, transform_on="host", workers=1, host="float16", **OPTIONS) as loader:
        batch, _ = loader.step(loader.init())
    assert_same(jax.device_get(batch), expected)
    assert (crossed["float32"], batch["float32"].committed, type(batch["float16"])) == ("uint8", False, np.ndarray)


def test_a_users_own_graph_runs_on_the_host_too(expected, crossed):
    def transform(fields):
        assert jl.decoder_device() == "cpu"
        return {"image": jl.vision.resize(fields["image"], 16)}

    assert_same(first_batch(SOURCE[:3], transform, transform_on="host"), {"image": expected["float32"][:3]})
    assert crossed == {"image": "uint8"}
