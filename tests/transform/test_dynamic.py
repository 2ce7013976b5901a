import gc
import io
import itertools
import pickle
import threading

import cloudpickle
import jax.numpy as jnp
import numpy as np
import nvidia.dali.experimental.dynamic as ndd
import pytest
import soundfile
from nvidia.dali import fn

import jax_loader as jl
from jax_loader._transform.dynamic import hooks, operators
from tests.processes import output_of
from tests.support import assert_same, encoded, first_batch, numbers, run, write_photos

PICTURE = np.random.default_rng(0).integers(0, 256, (24, 24, 3), np.uint8)


@jl.dynamic
def crop_and_flip(batch, rng):
    image = ndd.decoders.image_random_crop(batch["image"], device=jl.decoder_device(), rng=rng)
    flips = ndd.random.coin_flip(batch_size=image.batch_size, rng=rng)
    return {**batch, "image": ndd.flip(ndd.resize(image, size=(16, 16)), horizontal=flips)}


def traced_crop_and_flip(s):
    image = fn.decoders.image_random_crop(s["image"], device=jl.decoder_device())
    flips = fn.random.coin_flip()
    return {**s, "image": fn.flip(fn.resize(image, size=(16, 16)), horizontal=flips)}


def uniform(batch, rng):
    return ndd.random.uniform(batch_size=batch["x"].batch_size, rng=rng)


def batch_of(source, function, **options):
    return first_batch(source, jl.dynamic(function), **options)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return jl.read_images(write_photos(tmp_path_factory.mktemp("photos"), 10)).shuffle()


def test_a_random_crop_and_flip_conforms(photos):
    jl.testing.check_source(photos, transform=crop_and_flip, steps=3)


@pytest.mark.parametrize("kind", ["JPEG", "BMP", "GIF"])
def test_it_gives_the_pixels_of_the_same_transform_traced(kind):
    """BMP is decoded 31 rows at a time, and GIF by Pillow."""
    source = jl.from_sequence([{"image": encoded(np.roll(PICTURE, at, 0), kind), "n": at} for at in range(70)])
    found = first_batch(source, crop_and_flip, seed=2**40)
    assert_same(found, first_batch(source, traced_crop_and_flip, seed=2**40))
    assert not np.array_equal(found["image"], first_batch(source, crop_and_flip)["image"])


def test_a_clone_repeats_a_draw_and_a_forgotten_rng_is_keyed_too():
    def draws(batch, rng):
        twin = rng.clone()
        return {"a": uniform(batch, rng), "again": uniform(batch, twin), "b": uniform(batch, None)}

    traced = first_batch(numbers(9), lambda s: {"a": fn.random.uniform(), "b": fn.random.uniform()})
    assert_same(batch_of(numbers(9), draws), traced | {"again": traced["a"]})


def test_without_prefetch_it_sees_real_values_on_the_callers_thread():
    seen = []

    def watching(batch, rng):
        seen.append((threading.current_thread(), np.asarray(ndd.as_tensor(batch["x"] * 2)).tolist(), batch["name"]))
        return {"x": batch["x"]}

    source = jl.from_sequence([{"x": at, "name": f"row {at}"} for at in range(6)])
    loader = source.compiled(3, transform=jl.dynamic(watching), prefetch=0)
    run(loader, loader.init(), 2)
    assert [values for _, values, _ in seen] == [[0], [2], [0], [2], [0, 2], [0, 2, 4], [6, 8, 10]]
    assert seen[-1] == (threading.current_thread(), [6, 8, 10], ["row 3", "row 4", "row 5"])


def test_every_kind_of_field_and_of_output():
    def reshaped(batch, rng):
        x = np.asarray(ndd.as_tensor(batch["obs"]["x"]))
        batch["obs"]["twice"] = batch["obs/x"] * 2
        del batch["obs"]["x"]
        sums = ndd.reductions.sum(batch["ragged"])
        return batch | {"numpy": x + 1, "list": list(map(len, batch["text"])), "one": 1.5, "sum": sums}

    records = [
        {"obs": {"x": at}, "text": "a" * at, "ragged": np.ones(at), "id": 2**40 + at, "half": jnp.bfloat16(at)}
        for at in (1, 2)
    ]
    source = jl.from_sequence(records)
    with source.compiled(2, transform=jl.dynamic(reshaped), nested=True, host=("text", "ragged", "id")) as loader:
        batch = loader.step(loader.init())[0]
    assert list(batch["obs"]) == ["twice"]
    assert (batch.pop("obs")["twice"].tolist(), batch.pop("half").dtype) == ([2, 4], jnp.bfloat16)
    assert list(map(len, batch.pop("ragged"))) == [1, 2]
    assert {name: value.tolist() for name, value in batch.items()} == {
        "text": ["a", "aa"],
        "id": [2**40 + 1, 2**40 + 2],
        "numpy": [2, 3],
        "list": [1, 2],
        "one": [1.5, 1.5],
        "sum": [1, 2],
    }


def test_only_the_fields_that_it_asks_for_are_read(tmp_path):
    source = jl.read_images(write_photos(tmp_path, 2))
    source.compiled(1).init()  # Takes the fingerprint, which samples the files.
    for file in tmp_path.rglob("*.jpg"):
        file.unlink()
    assert batch_of(source, lambda batch, rng: {"label": batch["label"] + 1})["label"].tolist() == [1, 2]


def test_writing_to_a_field_changes_the_batch_and_not_the_dataset():
    def overwriting(batch, rng):
        for row in batch["x"]:
            np.asarray(row)[0] += 1
        return batch

    data = np.zeros((3, 2), np.float32)
    for source in jl.from_arrays({"x": data}), jl.from_sequence([{"x": row} for row in data]):
        assert batch_of(source, overwriting)["x"].tolist() == [[1, 0]] * 3
    assert not data.any()


def test_a_batch_outlives_its_loader_even_if_it_is_a_view_of_an_input():
    source = jl.from_arrays({"x": np.ones((4, 2**16), np.float32)})
    with source.compiled(4, transform=jl.dynamic(lambda b, rng: {"x": ndd.reshape(b["x"], shape=(-1, 2))})) as loader:
        held = loader.step(loader.init())[0]["x"]
    gc.collect()
    assert all(np.full(held.shape, 7, np.float32).all() for _ in range(8))
    assert (np.asarray(held) == 1).all()


def test_a_co_source_joins_the_state():
    extra = numbers(3)
    loader = numbers(5).compiled(2, transform=jl.dynamic(lambda batch, rng: {"sum": 10 * batch["x"] + extra()["x"]}))
    rows, state = run(loader, loader.init(), 2)
    later = run(pickle.loads(pickle.dumps(loader)), state, 2)[0]
    assert [*rows["sum"], *later["sum"]] == [10 * (at % 5) + at % 3 for at in range(8)]


@pytest.mark.filterwarnings("ignore:Masked a bad record")
def test_bad_files_are_named_or_masked_even_in_the_first_row():
    jpeg = encoded(PICTURE, "JPEG")
    files = [b"<html>", jpeg, jpeg.replace(b"\xff\xdb", b"\xff\xe5"), jpeg]
    source, sound = (jl.from_sequence([{"image": file} for file in own]) for own in (files, [jpeg] * 4))
    with pytest.raises(jl.RecordError, match=r"record 0 .*an HTML or XML page"):
        first_batch(source, crop_and_flip)
    with pytest.raises(jl.RecordError, match=r"record 0 .*an HTML or XML page"):
        source[:1].compiled(1, transform=crop_and_flip).init()
    masked = first_batch(source, crop_and_flip, on_error="mask", max_bad_share=1)
    assert masked["valid"].tolist() == [False, True, False, True]
    np.testing.assert_array_equal(masked["image"][1::2], first_batch(sound, crop_and_flip)["image"][1::2])


def test_a_sound_is_checked_before_it_is_decoded():
    soundfile.write(file := io.BytesIO(), np.zeros(100), 8000, format="FLAC")
    files = [file.getvalue()] * 2 + [file.getvalue()[:21] + b"\xff" * 5 + file.getvalue()[26:]]
    with pytest.raises(jl.RecordError, match=r"record 2 .*limits.audio_samples"):
        batch_of(jl.from_sequence(files), lambda batch, rng: {"audio": ndd.decoders.audio(batch["value"])[0]})


def test_a_single_image_can_be_decoded_to_look_at():
    def sides(batch, rng):
        return {"side": [ndd.decoders.image(file).shape[0] for file in batch["value"]]}

    files = [encoded(PICTURE[:side], kind) for side, kind in ((3, "PNG"), (5, "GIF"))]
    assert batch_of(jl.from_sequence(files), sides)["side"].tolist() == [3, 5]


def test_an_error_of_the_users_own_is_never_masked():
    with pytest.raises(ZeroDivisionError):
        batch_of(numbers(4), lambda batch, rng: {"x": 1 // (4 - batch["x"].batch_size)}, on_error="mask")


def first(batch):
    return ndd.as_batch([batch.tensors[0]])


def eagerly(x):
    with ndd.EvalMode.eager:
        return x + 1


CALLS, EXTRA = itertools.count(), numbers(2)
REFUSED = {
    "ndd.batch_permutation: it mixes": lambda b, rng: ndd.batch_permutation(batch_size=b["x"].batch_size, rng=rng),
    "ndd.permute_batch: it mixes": lambda b, rng: ndd.permute_batch(b["x"], indices=[0]),
    "ndd.normalize: .*batch=True": lambda b, rng: ndd.normalize(b["v"], batch=True),
    "ndd.pad: .*shape=": lambda b, rng: ndd.pad(b["v"]),
    "ndd.readers.File: .*jl.read_images": lambda b, rng: next(ndd.readers.File(files=[__file__]).next_epoch(1))[1],
    "ndd.ExternalSource: .*position of its own": lambda b, rng: ndd.ExternalSource(lambda: 1)(),
    "ndd.random.coin_flip: it draws once": lambda b, rng: b["x"] + ndd.random.coin_flip(rng=rng),
    "ndd.noise.gaussian: it draws for 1 rows in a call with 2": lambda b, rng: ndd.noise.gaussian(first(b["v"])),
    "ndd.random.uniform: it has a generator of its own": lambda b, rng: uniform(b, ndd.random.RNG(seed=1)),
    r"rng\(\): it gives one number": lambda b, rng: rng(),
    "EvalMode.eager": lambda b, rng: eagerly(b["x"]),
    "ran ndd.random.uniform where its first call did not": lambda b, rng: b["x"].batch_size < 4 or uniform(b, rng),
    "ran ndd.random.uniform in its first call, but not": lambda b, rng: b["x"].batch_size == 4 or uniform(b, rng),
    "another 'y' when it was made a second time.*keep nothing between calls": lambda b, rng: next(CALLS),
    "another 'y' alone .*mix rows in jax_transform": lambda b, rng: b["x"] - np.mean(ndd.as_tensor(b["x"])).item(),
    "field 'v', which is not read": lambda b, rng: b["x"].batch_size < 4 or b["v"],
    "field 'z', but the source has only": lambda b, rng: b["z"],
    "called a source that its first call did not": lambda b, rng: EXTRA.shuffle()()["x"],
    "given 4 rows, and its 'y' has 1": lambda b, rng: first(b["x"]),
    "'y' is a str": lambda b, rng: "text",
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_exact_is_refused_by_name(message):
    source = jl.from_arrays({"x": np.arange(4), "v": np.ones((4, 2), np.float32)})
    with pytest.raises(ValueError, match=message):
        batch_of(source, lambda batch, rng: {"y": REFUSED[message](batch, rng)}, on_error="mask")


def test_mistakes_in_how_it_is_passed():
    with pytest.raises(TypeError, match=r"function of \(batch, rng\)"):
        jl.dynamic(lambda batch: batch)
    with pytest.raises(TypeError, match=r"goes in jl\.dynamic"):
        first_batch(numbers(2), lambda batch, rng: batch)
    with pytest.raises(TypeError, match="must return a dict"):
        batch_of(numbers(2), lambda batch, rng: batch["x"])
    with pytest.raises(RuntimeError, match="called twice"):
        batch_of(numbers(2), lambda batch, rng: {**EXTRA(), **EXTRA()})


def test_a_gpu_decoder_is_kept_off_the_hardware_engine():
    def checked(on_gpu=True, hardware_decoding=False, **constants):
        step = hooks.Step("ndd.decoders.image", ndd.decoders.image._schema, "mixed", constants, (), {}, 1, None, None)
        operators.check_operator(step, on_gpu=on_gpu, hardware_decoding=hardware_decoding)
        return constants

    assert (checked(), checked(hardware_decoding=True)) == ({"hw_decoder_load": 0}, {})
    with pytest.raises(ValueError, match=r"hw_decoder_load=0\.5"):
        checked(hw_decoder_load=0.5)
    with pytest.raises(ValueError, match="on the GPU, but this loader"):
        checked(on_gpu=False)


def test_dynamic_mode_outside_a_transform_is_as_it_was():
    batch_of(numbers(2), lambda batch, rng: batch)
    first, second = (np.asarray(ndd.random.uniform(rng=ndd.random.RNG(seed=1))) for _ in range(2))
    assert first == second
    assert ndd.pad(ndd.as_batch([np.ones(size, np.int32) for size in (1, 3)])).shape == [(3,), (3,)]


ELSEWHERE = """
import os, pickle, sys, warnings
from tests.support import encoded, first_batch
warnings.simplefilter("ignore")
loader, expected, window, jpeg, small = pickle.load(open(sys.argv[1], "rb"))
import jax_loader as jl, numpy as np
frame = jpeg.index(b"\\xff\\xc0")
for bad in jpeg[:frame] + jpeg[frame + 19 :], small:  # Each of these crashes DALI's decoder in a large batch.
    for row in range(0, 64, 16):
        source = jl.from_sequence([{"image": bad if at == row else jpeg} for at in range(64)])
        assert np.flatnonzero(~first_batch(source, window, on_error="mask", threads=4)["valid"]).tolist() == [row]
assert np.array_equal(loader.step(loader.init())[0]["image"], expected)
if not os.fork():
    sys.exit()
assert os.wait()[1] == 0
loader.step(loader.seek(loader.init(), step=9))  # The process ends while later batches are being made.
"""


def test_in_another_process_it_unpickles_survives_damaged_files_forks_and_exits(photos, tmp_path):

    window = jl.dynamic(lambda batch, rng: {"image": ndd.decoders.image_crop(batch["image"], crop=(24, 24))})
    noisy = jl.dynamic(lambda batch, rng: {"image": ndd.noise.gaussian(window(batch, rng)["image"], rng=rng)})
    loader = photos.compiled(256, transform=noisy)
    expected = np.asarray(loader.step(loader.init())[0]["image"])
    contents = loader, expected, window, encoded(PICTURE, "JPEG"), encoded(PICTURE[:8], "JPEG")
    (tmp_path / "work").write_bytes(cloudpickle.dumps(contents))
    assert "Traceback" not in output_of("-c", ELSEWHERE, tmp_path / "work")


@pytest.mark.filterwarnings("ignore:.*record")
def test_operators_that_met_a_bad_row_are_freed():
    def alive():
        gc.collect()
        return sum(issubclass(type(it), ndd._ops.Operator) for it in gc.get_objects())

    def cropped(batch, rng):
        return {"image": ndd.resize(ndd.decoders.image_random_crop(batch["image"], rng=rng), size=[8, 8])}

    source = jl.from_sequence([{"image": it} for it in (encoded(np.zeros((9, 9, 3), np.uint8)), b"junk")])
    with source.compiled(2, transform=jl.dynamic(cropped), on_error="mask", max_bad_share=1, prefetch=0) as loader:
        state = run(loader, loader.init(), 2)[1]
        before = alive()
        run(loader, state, 10)
        assert alive() <= before
