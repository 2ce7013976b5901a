import numpy as np
import pytest
from nvidia.dali import fn, types
from nvidia.dali.auto_aug import rand_augment

import jax_loader as jl
from jax_loader._transform import keying
from tests.support import assert_same, first_batch, numbers, run, write_photos


def augmented(s):
    image = fn.resize(fn.decoders.image_random_crop(s["image"], device=jl.decoder_device()), size=(24, 24))
    image = fn.brightness(
        fn.flip(image, horizontal=fn.random.coin_flip()), brightness=fn.random.uniform(range=(0.5, 1.5))
    )
    noisy = fn.noise.gaussian(image, stddev=20)
    if fn.random.coin_flip(dtype=types.BOOL):
        image = fn.brightness(noisy, brightness=fn.random.uniform(range=(0.5, 1.0)))
    return {"image": rand_augment.rand_augment(image, n=1, m=9, shape=(24, 24)), "label": s["label"]}


@pytest.fixture(scope="module")
def pixels(tmp_path_factory):
    source = jl.read_images(write_photos(tmp_path_factory.mktemp("photos"), 10))

    def pixels(size=24, seed=0, **options):
        loader = source.compiled(size, transform=augmented, **options)
        return run(loader, loader.init(seed), 24 // size)[0]

    return pixels


@pytest.mark.parametrize(("size", "threads"), [(1, 1), (3, 4), (8, 1), (8, 4), (24, 4)])
def test_pixels_do_not_depend_on_batch_size_or_threads(pixels, size, threads):
    assert_same(pixels(size, threads=threads), pixels(threads=1))


def test_pixels_differ_between_rows_epochs_and_seeds(pixels):
    assert len({image.tobytes() for seed in (0, 1) for image in pixels(seed=seed)["image"]}) == 48


def draws(s):
    return {"x": s["x"], "a": fn.random.uniform(range=(0, 1)), "b": fn.random.uniform(range=(0, 1))}


def test_operators_rows_and_seeds_are_independent():
    first, second = (first_batch(numbers(4000), draws, seed) for seed in (0, 1))
    columns = [first["a"], first["b"], np.roll(first["a"], 1), second["a"]]
    assert np.abs(np.corrcoef(columns) - np.eye(4)).max() < 0.06


@pytest.mark.parametrize("policy", ["pad", "drop", "partial"])
def test_a_rows_draws_do_not_depend_on_the_last_batch_policy(policy):
    def second_epoch(policy):
        loader = numbers(10).compiled(4, transform=draws, last_batch=policy)
        return run(loader, loader.seek(loader.init(), epoch=1), 2)[0]["a"].tolist()

    assert second_epoch(policy) == second_epoch("fill")


def test_the_order_of_operands_changes_no_draw():
    def summed(flip):
        def transform(s):
            a, b = fn.random.uniform(range=(0, 1)), fn.random.normal()
            return {"sum": b + a if flip else a + b}

        return first_batch(numbers(5), transform)

    assert_same(summed(True), summed(False))


def test_a_dali_that_ignores_the_key_is_refused(monkeypatch):
    monkeypatch.setattr(keying, "_SKIP_PER_SAMPLE", 1)
    with pytest.raises(jl.LoaderError, match="would not be reproducible"):
        keying.check_keying_works.__wrapped__()


def noise_in_a_branch(s):
    x = fn.cast(s["x"], dtype=types.FLOAT)
    if s["x"] > 2:
        x = fn.noise.gaussian(x)
    return {"x": x}


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (noise_in_a_branch, r"fn.noise.gaussian.*Compute it before the branch"),
        (lambda s: {"x": fn.permute_batch(s["x"], indices=fn.batch_permutation())}, "fn.batch_permutation.*mixes"),
        (lambda s: {"x": fn.readers.file(files=[__file__])[1]}, "fn.readers.file.*position of its own"),
        (lambda s: {"x": fn.normalize(s["x"], batch=True)}, "fn.normalize"),
        (lambda s: {"x": fn.pad(s["x"])}, "fn.pad.*shape="),
        (lambda s: {"x": fn.external_source(source=lambda: np.zeros(4))}, "external_source"),
        (lambda s: {"x": s["x"].gpu() + 1}, "on the GPU.*decoder_device"),
    ],
)
def test_an_operator_that_cannot_be_pure_is_refused_by_name(transform, message):
    with pytest.raises(ValueError, match=message):
        numbers(8).compiled(4, transform=transform).init()
