import pytest

import jax_loader as jl
from tests.support import Counting, first_batch, numbers, run


def test_an_indexed_filter_makes_one_pass_at_first_use_and_keeps_origins():
    items = Counting(30)
    source = jl.from_sequence(items).shuffle().filter(lambda record: record["x"] % 3 == 0)
    assert not items.reads
    assert (len(source), sorted(items.reads)) == (10, list(range(30)))
    loader = source.compiled(10, prefetch=0)
    rows, state = run(loader, loader.init(), 2)
    assert sorted(rows["x"][:10]) == sorted(rows["x"][10:]) == list(range(0, 30, 3))
    assert len(items.reads) == 50
    assert [origin.index for origin in loader.origins(state)] == loader.step(state)[0]["x"].tolist()


def test_a_changed_predicate_is_another_graph():
    even, odd = (numbers(10).filter(lambda r, rest=rest: r["x"] % 2 == rest).compiled(2) for rest in (0, 1))
    with pytest.raises(jl.StateMismatchError):
        odd.step(even.init())


@pytest.mark.parametrize(
    "source", [numbers(50), jl.from_iterable(lambda seed: range(50)), jl.mix({"a": numbers(5), "b": numbers(5)})]
)
def test_a_filter_that_keeps_nothing_fails_and_does_not_spin(source, monkeypatch):
    monkeypatch.setattr(jl.limits, "rejected_in_a_row", 1000)
    with pytest.raises(ValueError, match=r"filter\(<lambda>\) keeps no"):
        first_batch(source.filter(lambda record: False).take(4))


def test_a_filter_cannot_follow_randomness():
    with pytest.raises(ValueError, match="Filter first"):
        numbers(5).random_map(lambda record, rng: record).filter(bool)
