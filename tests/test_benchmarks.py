import pytest

from benchmarks.results import Figure, ratio


@pytest.mark.parametrize(("target", "verdict"), [(1.9, "met"), (2.5, "tie"), (3.5, "tie"), (4.1, "missed"), (None, "")])
def test_a_target_within_the_spread_is_a_tie(target, verdict):
    assert ratio({"ours": [1, 2, 3, 4, 5], "peer": [1] * 5}, "ours", "peer", target).verdict == verdict


def test_a_ceiling_is_judged_alike():
    verdicts = [Figure.of("", [1, 2, 3, 4, 5], at_most=limit).verdict for limit in (1.9, 3, 4.1)]
    assert verdicts == ["missed", "tie", "met"]
