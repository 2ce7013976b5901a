"""A run with `repeat_each` keeps its place when `exclude` is first put before it."""

import numpy as np
import pytest

import jax_loader as jl
from tests.support import numbers, run


def same(record):
    return record


def prompts(solved=None):
    source = numbers(20).shuffle()
    return (source if solved is None else source.exclude(solved)).map(same).repeat_each(4).map(same)


@pytest.mark.parametrize("steps", [0, 3, 9, 13])
@pytest.mark.parametrize("mixed", [False, True])
def test_the_other_rows_follow_in_their_order(steps, mixed):
    def loader_of(solved):
        return (jl.mix({"prompts": prompts(solved)}) if mixed else prompts(solved)).compiled(8)

    before = loader_of(None)
    state = before.seek(before.init(3), step=steps)
    ahead = run(before, state, 15)[0]["x"]
    after = loader_of(solved := [ahead[0], ahead[4], ahead[12]])
    found, later = run(after, after.restore(state), 10)
    assert found["x"].tolist() == ahead[~np.isin(ahead, solved)][:80].tolist()
    assert later.step == steps + 10


def test_a_state_within_a_run_is_refused():
    before = prompts().compiled(6)
    with pytest.raises(jl.StateMismatchError, match="from a multiple of 4 rows"):
        prompts([1]).compiled(6).restore(before.step(before.init())[1])


def test_other_data_is_still_refused():
    before = prompts().compiled(8)
    with pytest.raises(jl.StateMismatchError):
        numbers(21).shuffle().exclude([1]).map(same).repeat_each(4).map(same).compiled(8).restore(before.init())
