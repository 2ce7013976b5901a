import numpy as np
import pytest
from nvidia.dali import fn

import jax_loader as jl
from jax_loader.vision import _rendering
from jax_loader.vision._augment.steps import _OPERATIONS, NAMED
from tests.support import assert_same, encoded, first_batch
from tests.vision.test_geometry import SCENES
from tests.vision.test_host_path import RAW, errors, jpeg, textured

V = jl.vision
FRAMES = [textured(at, 60 + at, 90 - 9 * at) for at in range(6)]
CAMERAS = jl.from_sequence(
    [{"a": jpeg(it), "b": it if at % 2 else encoded(it), "action": at, "task": "lift"} for at, it in enumerate(FRAMES)]
)
GLOBAL = [["color_jitter", V.Blur(probability=1)], ["grayscale", V.Solarize(probability=0.5)]]
COMPOSED = {
    "multi-crop": V.compose(
        large=V.views(32, 2, field="a", augment=GLOBAL, **RAW),
        small=V.views(16, 3, field="a", scale=(0.2, 0.4), augment=None, interpolation="bicubic", **RAW),
    ),
    "cameras": V.compose(
        top=V.train((24, 32), field="a", fit="pad", fill=9, scale=(0.8, 1), augment=V.ColorJitter(0.2), **RAW),
        wrist=V.train(24, field="b", fit="crop", augment=V.Erase(probability=1), **RAW),
        whole=V.eval(20, field="b", fit="pad", **RAW),
    ),
}


@pytest.mark.parametrize("name", COMPOSED)
def test_it_conforms_and_draws_on_the_host_as_in_dalis_graph(name):
    source = CAMERAS.select("action", *{preset.field for _, preset in COMPOSED[name].presets})
    jl.testing.check_source(source.shuffle(), transform=COMPOSED[name], steps=2)
    found, expected = (first_batch(source, it) for it in (COMPOSED[name], lambda s: COMPOSED[name](s)))
    assert found.pop("action").tolist() == list(range(6))
    assert list(found) == [keyword for keyword, _ in COMPOSED[name].presets]
    for field, pixels in found.items():
        assert errors(pixels, expected[field]).max() < 1.5, field


def test_the_first_preset_draws_as_it_does_alone_and_the_second_otherwise():
    preset = V.train(16, field="a", augment="rand_augment")
    both = first_batch(CAMERAS, V.compose(one=preset, two=preset))
    np.testing.assert_array_equal(both["one"], first_batch(CAMERAS, preset)["a"])
    assert (errors(both["one"], both["two"]) > 0).all()


def test_a_file_is_decoded_once(monkeypatch):
    shapes, run_jobs = [], _rendering.run_jobs
    monkeypatch.setattr(_rendering, "run_jobs", lambda jobs: shapes.append(jobs.shape) or run_jobs(jobs))
    first_batch(CAMERAS, COMPOSED["multi-crop"], prefetch=0)
    assert shapes == [(6, 5)]  # The kernel decodes each row's file once, for all five views.


@pytest.mark.parametrize("path", ["host", "graph"])
def test_files_and_arrays_are_alike_in_one_field_and_in_windows(path):
    def batch(images):
        source = jl.from_sequence([{"image": it, "goal": images[0], "step": 0} for it in images])
        preset = V.compose(clip=V.train(16, augment="color_jitter", **RAW), aim=V.eval(8, field="goal", **RAW))
        return first_batch(source.window({"image": [0, 1]}), preset if path == "host" else lambda s: preset(s))

    arrays = [FRAMES[0]] * 4
    expected, file = batch(arrays), encoded(FRAMES[0])
    assert (expected["clip"].shape[1:], expected["aim"].shape[1:]) == ((2, 16, 16, 3), (8, 8, 3))
    np.testing.assert_array_equal(expected["clip"][:, 0], expected["clip"][:, 1])
    for images in [file] * 4, [file, *arrays[1:]], [*arrays[1:], file]:
        assert_same(batch(images), expected)


def test_boxes_and_masks_are_named_after_the_keyword_only_if_they_must_be():
    preset = V.compose(a=V.detection(8), b=V.detection(16), c=V.segmentation(8))
    made = {f"{keyword}{it}" for keyword in "ab" for it in ("", "_boxes", "_labels", "_boxes_length")}
    assert set(SCENES.compiled(2, transform=preset).spec) == made | {"c", "mask"}


def test_merging_two_presets_by_hand_never_loses_one():
    top, wrist = V.eval(8, field="a"), V.eval(8, field="b")
    arrays = jl.from_arrays(dict.fromkeys("ab", np.stack(FRAMES[:1])))
    with pytest.raises(ValueError, match=r"makes the field 'a'.*jl\.vision\.compose"):
        first_batch(arrays, lambda s: {**top(s), **wrist(s)})
    files = arrays.map(lambda record: {name: encoded(pixels) for name, pixels in record.items()})
    expected = first_batch(files, lambda s: {**top(s), **wrist(s)})
    assert_same(first_batch(arrays, lambda s: {"a": top(s)["a"], "b": wrist(s)["b"]}), expected)
    assert_same(first_batch(arrays, lambda s: wrist(top(s))), expected)


def test_a_function_among_the_steps_keeps_the_draws():
    def composed(*steps):
        return V.compose(one=V.train(16, field="a", augment=steps, **RAW), two=V.train(16, field="b", **RAW))

    plain, flipped = first_batch(CAMERAS, composed()), first_batch(CAMERAS, composed(lambda it: fn.flip(it)))
    assert max(errors(plain["one"][:, :, ::-1], flipped["one"]).max(), errors(plain["two"], flipped["two"]).max()) < 1


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: V.compose(), TypeError, "at least one"),
        (lambda: V.compose(top=lambda s: s), TypeError, "single presets.*top="),
        (lambda: V.compose(action=V.eval(8, field="a")), ValueError, "replace the field 'action'"),
        (lambda: V.compose(top=V.eval(8)), ValueError, "reads the field 'image'"),
        (lambda: V.views(8, 3, augment=[["blur"], []]), ValueError, "3 lists, one for each"),
        (lambda: V.train(8, augment=V.Blur), TypeError, r"jl\.vision\.Blur\(\)"),
        (lambda: V.train(8, flip=True), TypeError, "flip=0.5"),
        (lambda: V.train(8, fit="fill"), ValueError, "fit"),
        (lambda: V.RandAugment(2, 31), ValueError, "magnitude"),
        (lambda: V.ColorJitter(hue=0.6), ValueError, "hue"),
        (lambda: V.detection(8, augment=V.RandAugment()), ValueError, "away from their boxes.*exclude="),
    ],
)
def test_mistakes(make, error, message):
    with pytest.raises(error, match=message):
        first_batch(CAMERAS, make())


STEPS = [
    V.RandAugment(1, 25, exclude=_OPERATIONS[6:]),
    V.RandAugment(exclude=[it for it in _OPERATIONS if it != "solarize"]),
    V.TrivialAugment(exclude=_OPERATIONS[:10]),
    V.ColorJitter(0.8, (0.5, 0.5), 0, 0.5, probability=1),
    V.Grayscale(0.7),
    V.Blur(8.0, probability=1),
    V.Solarize(90, probability=0.7),
    V.Erase((0.4, 0.5), (1, 1), probability=0.9),
]


@pytest.mark.parametrize("step", STEPS, ids=lambda step: type(step).__name__)
def test_parameters_count_and_mean_the_same_in_dalis_graph(step):
    source = jl.from_arrays({"image": np.stack([textured(at % 4, 48, 48) for at in range(24)])})
    preset, default = (V.train(48, augment=it, scale=(1, 1), ratio=(1, 1), **RAW) for it in (step, type(step)()))
    found = first_batch(source, preset)["image"]
    assert errors(found, first_batch(source, lambda s: preset(s))["image"]).max() < 1
    assert errors(found, first_batch(source, default)["image"]).mean() > 2
    assert type(step)() in NAMED.values()


def test_each_view_has_its_own_augmentations():
    preset = V.views(16, 2, field="a", augment=[[V.Grayscale(1)], []], **RAW)
    colour = np.ptp(first_batch(CAMERAS, preset)["a"], axis=-1).max((2, 3))
    assert (colour[:, 0] <= 1).all()
    assert (colour[:, 1] > 10).all()
