import jax
import numpy as np
import pytest

import jax_loader as jl
from tests.support import Counting, numbers, run, write_photos

SOURCES = {
    "indexed": lambda: numbers(7).shuffle(),
    "mix": lambda: jl.mix({"a": numbers(5).shuffle(), "b": numbers(3, 50)}),
    "take": lambda: jl.mix({"a": numbers(5).shuffle()}).take(4),
    "iterable": lambda: jl.from_iterable(lambda seed: ({"x": x} for x in range(3 + seed % 3))),
}


def rows(source, size, count, **options):
    with source.compiled(size, **options) as loader:
        return run(loader, loader.init(3), -(-count // size))[0]["x"][:count]


@pytest.mark.parametrize("size", [1, 4, 6])
@pytest.mark.parametrize("name", SOURCES)
def test_each_row_comes_n_times_running_at_any_batch_size(name, size):
    source = SOURCES[name]()
    np.testing.assert_array_equal(rows(source.repeat_each(3), size, 48), rows(source, 2, 16).repeat(3))


def test_copies_share_the_draws_before_it_and_have_their_own_after_it():
    def draw(record, rng):
        return {"x": rng.random()}

    assert len(set(rows(numbers(4).random_map(draw).repeat_each(3), 12, 12))) == 4
    assert len(set(rows(numbers(4).repeat_each(3).random_map(draw), 12, 12))) == 12


def test_a_record_is_read_once_for_all_its_copies():
    items = Counting(100)
    rows(jl.from_sequence(items).shuffle().repeat_each(4), 8, 8, prefetch=0)
    assert len(items.reads) == 2


def test_runs_survive_mix():
    mixed = jl.mix({"a": numbers(5).shuffle().repeat_each(3), "b": numbers(4, 50).repeat_each(3)}, {"a": 2, "b": 1})
    found = rows(mixed, 4, 36).reshape(-1, 3)
    assert (found == found[:, :1]).all()
    assert (found[:, 0] >= 50).sum() == 4


def test_steps_that_would_break_runs_are_refused():
    with pytest.raises(ValueError, match=r"runs of 3 rows.*keep_runs=False"):
        numbers(5).repeat_each(3).shuffle()
    assert sorted(rows(numbers(5).repeat_each(3, keep_runs=False).shuffle(), 5, 15)) == sorted([*range(5)] * 3)
    with pytest.raises(ValueError, match="repeat_each's n"):
        numbers(5).repeat_each(0)


def test_a_split_keeps_copies_on_one_side():
    parts = numbers(40).repeat_each(2, keep_runs=False).split({"a": 0.5, "b": 0.5})
    first, second = ({int(record["x"]) for record in part} for part in parts.values())
    assert first and second and not first & second


@pytest.mark.parametrize("name", ["indexed", "mix"])
def test_find_gives_every_step_that_holds_a_copy(name):
    with SOURCES[name]().repeat_each(3).compiled(4) as loader:
        batches, states = zip(*loader.iterate(loader.init(), 20), strict=True)
        found = loader.find(states[-1], 2 if name == "indexed" else jl.Origin("a", 2))
    assert found == [step for step, batch in enumerate(batches) if 2 in batch["x"].tolist()]


def test_it_steps_under_jit():
    with numbers(7).shuffle().repeat_each(3).compiled(4) as loader:
        state = loader.seek(loader.init(), step=5)
        np.testing.assert_array_equal(jax.jit(loader.step)(state)[0]["x"], loader.step(state)[0]["x"])


def test_new_weights_cannot_come_into_force_inside_a_run():
    def loader(weight):
        return jl.mix({"a": numbers(5), "b": numbers(3, 50)}, {"a": weight, "b": 1}).repeat_each(3).compiled(4)

    with loader(1) as old, loader(0) as new:
        with pytest.raises(jl.StateMismatchError, match="multiple of 3 rows"):
            new.restore(old.seek(old.init(), step=1))
        assert (new.step(new.restore(old.seek(old.init(), step=3)))[0]["x"] >= 50).all()


@pytest.mark.filterwarnings("ignore:Replaced a bad record")
@pytest.mark.parametrize(
    "chain",
    [
        lambda source: source.repeat_each(3),
        lambda source: source.repeat_each(3).take(24),
        lambda source: jl.mix({"a": source}).repeat_each(3),
    ],
)
def test_all_copies_of_a_bad_record_get_one_substitute(chain):
    source = numbers(9).map(lambda record: {"x": record["x"], "y": 1 // int(record["x"] != 4)})
    found = rows(chain(source), 4, 24, on_error="replace").reshape(-1, 3)
    assert 4 not in found
    assert (found == found[:, :1]).all()


@pytest.mark.parametrize("mixing", [jl.vision.mixup, jl.vision.cutmix])
def test_copies_are_augmented_apart_and_never_mixed_with_each_other(mixing, tmp_path):
    photos = jl.read_images(write_photos(tmp_path, 4, classes="abcd")).shuffle().repeat_each(3)
    with photos.compiled(12, transform=jl.vision.train(16)) as loader:
        assert len({image.tobytes() for image in np.asarray(loader.step(loader.init())[0]["image"])}) == 12
    with photos.compiled(12, transform=jl.vision.train(16), jax_transform=mixing(4, alpha=50)) as loader:
        assert ((np.asarray(loader.step(loader.init())[0]["label"]) > 0).sum(1) == 2).all()
