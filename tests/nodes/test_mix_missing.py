import io

import numpy as np
import pytest
import soundfile

import jax_loader as jl
from tests.support import assert_same, encoded, numbers, run


def rows_of(source, count=8, **options):
    with source.compiled(count, **options) as loader:
        return run(loader, loader.init(), 1)[0]


def with_force(count=4):
    return jl.from_arrays({"x": np.arange(100, 100 + count), "arm/force": np.ones((count, 3), np.float16)})


@pytest.mark.parametrize(
    "step", [lambda it: it, lambda it: it.map(dict), lambda it: jl.from_iterable(lambda _: iter(it))]
)
def test_a_lacking_field_is_zeros_and_marked(step):
    mixed = jl.mix({"a": step(numbers(4)), "b": step(with_force())}, missing="zeros")
    batch = rows_of(mixed)
    real = batch["x"] >= 100
    force = real[:, None] * np.ones(3, np.float16)
    assert_same(batch, {"x": batch["x"], "arm/force": force, "arm/force_valid": real})
    assert real.sum() == 4
    assert_same(rows_of(mixed.select("arm/force_valid")), {"arm/force_valid": real})
    assert_same(rows_of(mixed.select("arm")), {"arm/force": force, "arm/force_valid": real})
    assert_same(rows_of(mixed.select("x")), {"x": batch["x"]})


def test_by_default_it_is_an_error_and_sources_that_agree_gain_nothing():
    with pytest.raises(jl.LoaderError, match="arm/force"):
        rows_of(jl.mix({"a": numbers(4), "b": with_force()}))
    assert list(rows_of(jl.mix({"a": numbers(4), "b": numbers(3)}, missing="zeros"))) == ["x"]
    with pytest.raises(ValueError, match="missing"):
        jl.mix({"a": numbers(4)}, missing="ones")


def test_a_windows_own_marks_keep_their_shape():
    children = {
        "a": numbers(4),
        "b": with_force(2).window({"arm": [-1, 0]}, edge="repeat"),
        "c": with_force(9)[5:].window({"arm": [-1, 0]}),
    }
    batch = rows_of(jl.mix(children, missing="zeros"), 12)
    marks = dict(zip(batch["x"].tolist(), batch["arm/force_valid"].tolist(), strict=True))
    assert set(batch) == {"x", "arm/force", "arm/force_valid"}
    assert [marks[x] for x in (0, 100, 101, 106)] == [[False, False], [False, True], [True, True], [True, True]]


def test_nested_mixtures_and_single_records_that_lack_it():
    some = jl.from_sequence([{"x": 50, "arm": {"force": [1.0, 1.0, 1.0]}}, {"x": 5}])
    inner = jl.mix({"a": numbers(4), "b": with_force()}, missing="zeros")
    batch = rows_of(jl.mix({"inner": inner, "c": some, "d": numbers(2)}, missing="zeros"), 12)
    assert (batch["arm/force_valid"] == (batch["x"] >= 50)).all()
    assert (batch["arm/force"][:, 0] == (batch["x"] >= 50)).all()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", None])
def test_a_lacking_camera_is_black(kind):
    white = np.full((20, 30, 3), 255, np.uint8)
    camera = jl.from_sequence([{"x": 100, "wrist": encoded(white, kind) if kind else white}] * 3)
    mixed = jl.mix({"a": numbers(4), "b": camera.window({"wrist": 2})}, missing="zeros")
    transform = jl.vision.train(8, field="wrist", dtype=np.uint8)
    batch = rows_of(mixed, transform=transform)
    assert batch["wrist"].shape == (8, 2, 8, 8, 3) and batch["wrist_valid"].sum() == 4
    assert (255 * batch["wrist_valid"] == batch["wrist"].T).all()
    with mixed.compiled(8, transform=transform) as loader:
        assert "wrist_valid=False" in loader.show(loader.init())._repr_html_()


def test_lacking_text_is_empty_and_lacking_sound_is_silent():
    soundfile.write(file := io.BytesIO(), np.full(4000, 0.5), 8000, format="FLAC")
    spoken = jl.from_sequence([{"x": 100, "text": "hi", "audio": file.getvalue()}])
    mixed = jl.mix({"a": numbers(4), "b": spoken}, missing="zeros")
    silent = next(record for record in mixed if not record["audio_valid"])
    sound, rate = soundfile.read(io.BytesIO(silent["audio"]))
    assert silent["text"] == "" and len(sound) / rate == 0.5 and not sound.any()
    batch = rows_of(mixed.tokenize(str.encode).pad(4, fields=["tokens"]).select("tokens_length", "text_valid"))
    assert (batch["tokens_length"] == 2 * batch["text_valid"]).all()


def test_a_source_keeps_its_place_when_another_brings_a_new_field():
    old = jl.mix({"a": numbers(20).shuffle()}, missing="zeros").compiled(8)
    before, state = run(old, old.init(), 1)
    new = jl.mix({"a": numbers(20).shuffle(), "b": with_force()}, missing="zeros").compiled(8)
    after, _ = run(new, new.restore(state, allow_changed=True), 3)
    assert sorted([*before["x"], *after["x"][after["x"] < 100]]) == list(range(20))


def test_buckets_and_workers_follow_it():
    mixed = jl.mix({"a": numbers(4).shuffle(), "b": with_force().shuffle()}, missing="zeros")
    assert len(set(rows_of(mixed.bucket("arm/force_valid"))["arm/force_valid"].tolist())) == 1
    goals = numbers(9).window({"goal": jl.future("x"), "x": [[0, 1]]}).select("goal")
    doubled = numbers(9).map_batches(lambda batch: {"y": 2 * batch["x"]}, 4)
    everything = jl.mix({"goals": goals, "doubled": doubled, "force": with_force()}, missing="zeros")
    assert_same(rows_of(everything, 16, workers=1), rows_of(everything, 16))
