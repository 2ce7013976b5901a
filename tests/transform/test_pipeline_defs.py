import pickle
from functools import partial

import numpy as np
import pytest
from nvidia.dali import fn, pipeline_def, types
from nvidia.dali.plugin.jax import data_iterator

import jax_loader as jl
from tests.support import assert_same, first_batch, numbers, write_photos


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return jl.read_images(write_photos(tmp_path_factory.mktemp("photos"), 5))


def augmented(encoded, side=8):
    image = fn.resize(fn.decoders.image_random_crop(encoded), size=(side, side))
    if fn.random.coin_flip():
        image = fn.flip(image)
    return image


@pipeline_def(batch_size=2, num_threads=1, device_id=0, enable_conditionals=True)
def reader_deleted(s, side=8):
    return augmented(s["image"], side), s["label"]


@pipeline_def
def fed_by_name(side=8):
    return augmented(fn.external_source(name="image", dtype=types.UINT8), side), fn.external_source(name="label")


@pytest.mark.parametrize("transform", [reader_deleted, fed_by_name])
def test_a_pipeline_without_a_reader_works_as_it_is(photos, transform):
    expected = first_batch(photos, lambda s: {"0": augmented(s["image"]), "1": s["label"]})
    assert_same(first_batch(photos, transform), expected)
    with pickle.loads(pickle.dumps(photos.compiled(5, transform=partial(transform, side=4)))) as loader:
        assert loader.step(loader.init())[0]["0"].shape == (5, 4, 4, 3)


def test_an_iterators_output_map_names_the_fields():
    pair = data_iterator(lambda s, shard_id=0, num_shards=1: (s["x"] + 1, s["x"]), output_map=["next", "x"])
    assert first_batch(numbers(2), pair)["next"].tolist() == [1, 2]
    with pytest.raises(ValueError, match=r"output_map is \['a'\], but the pipeline has 2"):
        first_batch(numbers(2), data_iterator(lambda s: (s["x"], s["x"]), output_map=["a"]))


def test_an_external_source_keeps_its_layout_and_its_images_are_screened(photos):
    pixels = np.arange(24, dtype=np.uint8).reshape(1, 2, 4, 3)

    def channels_first():
        return fn.transpose(fn.external_source(name="x", layout="HWC"), perm=(2, 0, 1))

    flipped = first_batch(jl.from_arrays({"x": pixels}), lambda: fn.flip(channels_first()))["0"]
    np.testing.assert_array_equal(flipped, pixels.transpose(0, 3, 1, 2)[..., ::-1])
    with pytest.raises(jl.RecordError, match="an HTML or XML page"):
        first_batch(photos.map(lambda record: {**record, "image": b"<html>"}), fed_by_name)


def draws(*seeds):
    return first_batch(numbers(50), lambda s: {str(at): fn.random.uniform(seed=it) for at, it in enumerate(seeds)})


def test_operators_with_one_seed_draw_alike_and_move_no_others():
    plain, seeded = draws(None, -1, None, None), draws(7, -1, 7, None)
    assert not np.array_equal(plain["0"], plain["2"])
    assert_same(seeded, plain | {"2": plain["0"]})


def test_a_seed_without_effect_gives_the_rewrite():
    with pytest.raises(ValueError, match=r"seed=7 in fn.random.uniform would have no effect.*loader.init\(seed\)"):
        draws(7)
    with pytest.raises(ValueError, match=r"seed=12 in the decorator.*loader.init\(seed\)"):
        first_batch(numbers(2), pipeline_def(seed=12)(lambda s: s["x"] + 1))


@pytest.mark.parametrize(
    ("define", "error", "message"),
    [
        (lambda: fn.readers.file(files=[__file__])[1], ValueError, r'readers.file.*s\["label"\].*jl.read_images'),
        (lambda s: fn.readers.numpy(files=["a.npy"]), ValueError, r"fn.readers.numpy.*jl.read_numpy"),
        (lambda: fn.readers.caffe(path="x")[0], ValueError, r"fn.readers.caffe.*jl.from_sequence"),
        (
            lambda root: fn.readers.file(file_root=root + "/train")[1],
            TypeError,
            r'replace its reader with .*s\["image"\]',
        ),
        (lambda root, side: 0, TypeError, r"\(root, side\) cannot be called.*functools.partial"),
        (lambda: fn.external_source(lambda: np.zeros(2)), ValueError, r"source=\.\.\..*jl.from_iterable"),
        (lambda: fn.external_source([[1, 2]], num_outputs=2)[1], ValueError, r"source=\.\.\..*jl.from_iterable"),
        (lambda: fn.external_source(name="jpegs"), ValueError, r"name='jpegs'.*only \['x'\]"),
        (lambda: fn.external_source(), ValueError, r"name=None.*only \['x'\]"),
    ],
)
def test_what_cannot_work_gives_the_rewrite(define, error, message):
    with pytest.raises(error, match=message):
        numbers(4).compiled(2, transform=pipeline_def(define)).init()
