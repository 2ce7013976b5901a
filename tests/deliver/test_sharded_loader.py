"""Whatever the sharding, a loader gives the batches that it gives on one device."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_loader as jl
from tests.deliver.shardings import KINDS, assert_placed, cpus, mesh
from tests.support import numbers, write_photos

ARRAYS = {"image": np.arange(21 * 8 * 4, dtype=np.float32).reshape(21, 8, 4), "label": np.arange(21, dtype=np.int32)}

every_sharding = pytest.mark.parametrize("name", KINDS)
both_axis_types = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])


def assert_like_one_device(source, sharding, *, plain=None, steps=3, **options):
    with (plain or source).compiled(16, **options) as one, source.compiled(16, sharding=sharding, **options) as many:
        runs = zip(one.iterate(one.init(3), steps), many.iterate(many.init(3), steps), strict=True)
        for (expected, expected_state), (batch, state) in runs:
            assert_placed(batch, expected, sharding)
            assert state == expected_state
        for field, spec in many.spec.items():
            assert (spec.shape, spec.dtype) == (batch[field].shape, batch[field].dtype)
            assert spec.sharding.is_equivalent_to(batch[field].sharding, spec.ndim)


def augment(s):
    from nvidia.dali import fn

    image = fn.resize(fn.decoders.image_random_crop(s["image"], device=jl.decoder_device()), size=(8, 8))
    return {"image": fn.flip(image, horizontal=fn.random.coin_flip()), "label": s["label"]}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = write_photos(tmp_path_factory.mktemp("photos"), 21)
    (root / "dog" / "0004.jpg").write_bytes(b"not a picture")
    return jl.read_images(root).shuffle()


@every_sharding
@both_axis_types
@pytest.mark.parametrize("last_batch", ["fill", "pad"])
def test_arrays(name, kind, last_batch):
    assert_like_one_device(jl.from_arrays(ARRAYS).shuffle(), KINDS[name](kind), last_batch=last_batch)


@every_sharding
def test_augmented_photos_with_padding_and_a_masked_record(photos, name):
    with jax.default_device(cpus()[0]), pytest.warns(UserWarning, match="0004.jpg"):
        sharding = KINDS[name](AxisType.Explicit)
        assert_like_one_device(photos, sharding, steps=2, transform=augment, last_batch="pad", on_error="mask")


@every_sharding
def test_a_source_of_jax_arrays(name):
    source = jl.from_arrays(jax.device_put(ARRAYS, cpus()[2])).shuffle()
    plain = jl.from_arrays(ARRAYS).shuffle()
    assert_like_one_device(source, KINDS[name](AxisType.Explicit), plain=plain, last_batch="pad")


@both_axis_types
@pytest.mark.parametrize("spec", [P("data"), P()], ids=["sharded", "replicated"])
def test_a_source_of_jax_arrays_that_lie_on_the_mesh(kind, spec):
    grid, arrays = mesh(kind=kind, data=4, model=2), {name: array[:20] for name, array in ARRAYS.items()}
    source = jl.from_arrays(jax.device_put(arrays, NamedSharding(grid, spec))).shuffle()
    plain = jl.from_arrays(arrays).shuffle()
    assert_like_one_device(source, NamedSharding(grid, P("data", "model")), plain=plain, last_batch="pad")


@both_axis_types
@pytest.mark.parametrize("name", ["data", "spatial", "interleaved", "one device", "by field"])
def test_a_jax_transform_that_mixes_rows(name, kind):
    def shuffled(batch, key):
        order = jax.random.permutation(key, 16)
        return batch | {"image": batch["image"] + batch["image"][order], "other": batch["label"][order]}

    assert_like_one_device(jl.from_arrays(ARRAYS), KINDS[name](kind), jax_transform=shuffled)


@pytest.mark.parametrize("name", ["data x model", "replicated", "sequence", "one device"])
@pytest.mark.parametrize("on_device", [False, True], ids=["numpy", "jax"])
def test_donating_a_batch_harms_neither_the_source_nor_other_batches(name, on_device):
    sharding, expected = KINDS[name](AxisType.Auto), {field: array[:16].copy() for field, array in ARRAYS.items()}
    arrays = jax.device_put(expected, cpus()[5]) if on_device else jax.tree.map(np.copy, expected)
    spoil = jax.jit(lambda batch: jax.tree.map(lambda array: array * -2, batch), donate_argnums=0)
    with jl.from_arrays(arrays).compiled(16, sharding=sharding) as loader:
        held, _ = loader.step(loader.init())
        for batch, _ in loader.iterate(loader.init(), 6):
            assert_placed(spoil(batch), jax.tree.map(lambda array: array * -2, expected), sharding)
        assert_placed(held, expected, sharding)


@every_sharding
def test_each_row_is_read_once(name):
    reads = collections.Counter()
    source = jl.from_arrays(ARRAYS).map(lambda record: reads.update([int(record["label"])]) or record)
    with source.compiled(16, sharding=KINDS[name](AxisType.Auto), prefetch=0, threads=1, deterministic=False) as loader:
        state = loader.init()
        reads.clear()
        loader.step(state)
    assert reads == collections.Counter(range(16))


def test_three_records_on_eight_devices():
    with numbers(3, start=1).compiled(8, sharding=KINDS["data"](AxisType.Explicit), last_batch="pad") as loader:
        ((batch, state),) = loader.epoch(loader.init())
    assert int(jnp.sum(batch["valid"])) == 3
    assert [shard.data.tolist() for shard in batch["x"].addressable_shards] == [[1], [2], [3], *[[0]] * 5]
    assert (state.epoch, state.offset) == (1, 0)


def test_the_memory_kind_is_kept():
    sharding = KINDS["data x model"](AxisType.Auto).with_memory_kind("pinned_host")
    with numbers(8).compiled(8, sharding=sharding) as loader:
        batch, _ = loader.step(loader.init())
    assert batch["x"].sharding.memory_kind == "pinned_host"
    assert batch["x"].tolist() == list(range(8))


def test_a_field_that_the_sharding_cannot_divide_is_named():
    loader = jl.from_arrays({"tokens": np.zeros((4, 7))}).compiled(4, sharding=KINDS["sequence"](AxisType.Auto))
    with loader, pytest.raises(jl.LoaderError, match=r"'tokens' has the shape \(4, 7\).*dict by field"):
        loader.step(loader.init())


def test_a_misspelt_field_in_the_sharding_is_named():
    loader = numbers(8).compiled(8, sharding={"y": KINDS["data"](AxisType.Auto)})
    with loader, pytest.raises(ValueError, match=r"'y', but a batch has \['x'\]"):
        loader.step(loader.init())
