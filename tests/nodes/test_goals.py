"""Goals and tables of offsets in `window`."""

import jax
import numpy as np
import pytest

import jax_loader as jl
from tests.support import assert_same, encoded, first_batch, numbers, run

LENGTHS = [6, 1, 4, 9, 2, 5, 3, 7]
EPISODE = np.arange(len(LENGTHS)).repeat(LENGTHS)
LAST = (np.cumsum(LENGTHS) - 1)[EPISODE]
TABLE = np.add.outer([-1, 0], range(3))


def from_arrays():
    return jl.from_arrays({"obs/x": np.arange(len(LAST)), "obs/y": -np.arange(len(LAST)), "parent": EPISODE})


def from_episodes():
    numbered = np.split(np.arange(len(LAST)), np.cumsum(LENGTHS)[:-1])
    return jl.from_sequence([{"obs": {"x": it, "y": -it}} for it in numbered]).explode("obs")


each_source = pytest.mark.parametrize("steps", [from_arrays, from_episodes, lambda: from_arrays().map(dict)])


@each_source
def test_a_table_of_offsets_gives_a_chunk_at_each_step_of_history(steps):
    batch = first_batch(steps().window({"obs/x": TABLE, "obs/y": TABLE.T}, by="parent", edge="repeat"))
    asked = np.arange(len(LAST))[:, None, None] + TABLE
    expected = asked.clip((LAST + 1 - np.take(LENGTHS, EPISODE))[:, None, None], LAST[:, None, None])
    np.testing.assert_array_equal(batch["obs/x"], expected)
    np.testing.assert_array_equal(batch["obs/x_valid"], expected == asked)
    np.testing.assert_array_equal(batch["obs/y"], -expected.swapaxes(1, 2))


def test_tables_drop_edges_keep_their_shapes_apart_and_step_under_jit():
    source = jl.from_arrays({"a": np.arange(9), "b": np.arange(9)}).window({"a": [range(2), range(2, 4)], "b": 4})
    assert len(source) == 6 and source[1]["a"].tolist() == [[1, 2], [3, 4]] and source[1]["b"].tolist() == [1, 2, 3, 4]
    loader = numbers(9).window(TABLE, edge="repeat").shuffle().compiled(4)
    assert_same(jax.jit(loader.step)(loader.init())[0], loader.step(loader.init())[0])
    with pytest.raises(jl.StateMismatchError):
        numbers(9).window(TABLE.reshape(3, 2), edge="repeat").shuffle().compiled(4).step(loader.init())
    words = jl.from_sequence([{"word": it} for it in "abcd"]).window(TABLE)
    assert words[0]["word"] == [["a", "b", "c"], ["b", "c", "d"]]


@each_source
def test_a_goal_is_any_later_row_of_its_episode(steps):
    offsets = {"goal": jl.future("obs"), "again": jl.future("obs/x"), "near": jl.future("obs/x", within=2)}
    with steps().window(offsets, by="parent", edge="repeat").shuffle().compiled(len(LAST) * 400) as loader:
        batch, _ = run(loader, loader.init(), 1)
    own, goal = batch["obs/x"], batch["goal/x"]
    assert (batch["goal_valid"] == (own < LAST[own])).all() and (goal == own)[~batch["goal_valid"]].all()
    assert (goal == batch["again"]).all() and (goal == -batch["goal/y"]).all()
    assert set((batch["near"] - own).tolist()) == {0, 1, 2} and (batch["near"] <= LAST[own]).all()
    for row in np.flatnonzero(np.arange(len(LAST)) < LAST):
        drawn, counts = np.unique(goal[own == row], return_counts=True)
        assert drawn.tolist() == list(range(row + 1, LAST[row] + 1))
        assert (abs(counts - 400 / len(drawn)) < 4.5 * np.sqrt(400 / len(drawn))).all()


def test_rows_with_no_later_row_are_dropped_and_the_seed_draws():
    source = from_arrays().window({"goal": jl.future("obs/x"), "obs/y": [-1, 0]}, by="parent")
    first, second = (first_batch(source, seed=seed) for seed in (0, 1))
    assert len(source) == sum(max(0, length - 2) for length in LENGTHS) and "goal_valid" not in first
    assert (first["goal"] > first["obs/x"]).all() and (first["goal"] != second["goal"]).any()
    assert first["obs/y"].shape == (len(source), 2)
    assert_same(first_batch(source.select("goal")), {"goal": first["goal"]})


@pytest.mark.parametrize("steps", [from_arrays, from_episodes])
@pytest.mark.parametrize("stride", [1, 2])
def test_a_split_after_goals_keeps_episodes_whole(steps, stride):
    parts = steps().window({"goal": jl.future("obs/x")}, by="parent", stride=stride).split({"a": 0.5, "b": 0.5}, seed=1)
    first, second = ({EPISODE[row["goal"]] for row in part} for part in parts.values())
    assert first and second and not first & second
    with pytest.raises(ValueError, match="same data in two parts"):
        numbers(30).window({"goal": jl.future("x")}, stride=stride).split({"a": 0.5, "b": 0.5})


def test_goal_images_go_through_presets_and_are_shown():
    frames = [encoded(np.full((12, 12, 3), 20 * at, np.uint8)) for at in range(6)]
    steps = jl.from_sequence([{"image": frames, "time": range(6)}]).map(lambda r: {**r, "time": list(r["time"])})
    rows = steps.explode("image", "time").window({"goal": jl.future("image"), "then": jl.future("time")})
    presets = {name: jl.vision.eval(8, field=name, dtype=np.uint8) for name in ("image", "goal")}
    with rows.compiled(5, transform=jl.vision.compose(**presets)) as loader:
        batch, _ = run(loader, loader.init(), 1)
        assert "then=" in loader.show(loader.init())._repr_html_()
    assert (batch["goal"][:, 0, 0, 0] == 20 * batch["then"]).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: numbers(5).window(jl.future("x")), "needs a name"),
        (lambda: numbers(5).window({"x": jl.future("x")}), "would replace the field 'x'"),
        (lambda: numbers(5).map(dict).window({"x": jl.future("x")})[0], "would replace the field 'x'"),
        (lambda: numbers(5).window({"goal": jl.future("y")}), "no field 'y'"),
        (lambda: numbers(5).map(dict).window({"goal": jl.future("y")})[0], "no field 'y'"),
        (lambda: numbers(5).window({"goal": jl.future("x")}).cache(memory=99), r"cannot follow window\(goal=future"),
        (lambda: len(numbers(5).window({"goal": jl.future("x")}).group("x", 1)), r"cannot follow window\(goal=future"),
        (lambda: jl.future("x", within=0), "within"),
        (lambda: numbers(5).window([[0], [0, 1]]), "or a table"),
        (lambda: numbers(5).window([[[0]]]), "or a table"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((TypeError, ValueError, jl.LoaderError), match=message):
        call()
