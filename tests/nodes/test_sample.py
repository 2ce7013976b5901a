from fractions import Fraction

import numpy as np
import pytest
from scipy import stats

import jax_loader as jl
from jax_loader._nodes.sample import alias_table
from tests.support import numbers, run


def draws(source, count, field="x"):
    loader = source.compiled(count)
    return run(loader, loader.init(1), 1)[0][field]


def test_weights_pass_a_chi_square_test_at_a_thousand_to_one():
    weights = np.array([1000, 1, 0, 1, 30, 1000, 1])
    counts = np.bincount(draws(numbers(7).sample(weights), 400_000), minlength=7)
    assert counts[2] == 0
    assert stats.chisquare(counts[weights > 0], 400_000 * weights[weights > 0] / weights.sum()).pvalue > 0.001


def test_balance_makes_values_and_their_records_equally_likely():
    source = jl.from_arrays({"x": np.arange(1001), "label": np.array(["rare"] + ["common"] * 1000)})
    counts = np.bincount(draws(source.shuffle().sample(balance="label").select("x"), 200_000))
    assert stats.chisquare(counts, [100_000] + [100] * 1000).pvalue > 0.001


@pytest.mark.parametrize("seed", range(20))
def test_the_table_holds_each_weight(seed):
    rng = np.random.default_rng(seed)
    weights = np.append(rng.choice([0, 1, 1, 3, 1e-6, 1e4], rng.integers(40)), 1) * rng.choice([1, 1e-300, 1e300])
    own, alias, height = alias_table(weights)
    assert own.min() >= 0 and own.max() <= height
    mass = own.copy()
    np.add.at(mass, alias, height - own)
    total = sum(map(Fraction, weights))
    np.testing.assert_allclose(mass / mass.sum(), [float(Fraction(it) / total) for it in weights], rtol=1e-6)


def test_each_draw_of_a_record_gets_its_own_randomness():
    assert len(set(draws(numbers(1).random_map(lambda r, rng: {"x": rng.random()}).sample([1]), 50))) == 50


def test_other_weights_are_refused_unless_allowed():
    before, after = (numbers(2).sample(weights).compiled(4) for weights in ([1, 2], [2, 1]))
    _, state = before.step(before.init())
    with pytest.raises(jl.StateMismatchError):
        after.restore(state)
    assert after.restore(state, allow_changed=True).offset == 4


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, -2, 1], r"weights\[1\] is -2"),
        ([1, 1, np.nan], r"weights\[2\] is nan"),
        ([np.inf, 1, 1], r"weights\[0\] is inf"),
        ([0, 0, 0], "all zero"),
        ([1, 1], r"each of the 3 records, not the shape \(2,\)"),
        ("label", "use balance="),
        (None, "either weights"),
    ],
)
def test_bad_weights(weights, message):
    with pytest.raises((ValueError, TypeError), match=message):
        numbers(3).sample(weights)
