import pytest

from benchmarks import report
from benchmarks.results import Figure, Result, ratio


@pytest.mark.parametrize(("target", "verdict"), [(1.9, "met"), (2.5, "tie"), (3.5, "tie"), (4.1, "missed"), (None, "")])
def test_a_target_within_the_spread_is_a_tie(target, verdict):
    assert ratio({"ours": [1, 2, 3, 4, 5], "peer": [1] * 5}, "ours", "peer", target).verdict == verdict


def test_a_ceiling_is_judged_alike():
    verdicts = [Figure.of("", [1, 2, 3, 4, 5], at_most=limit).verdict for limit in (1.9, 3, 4.1)]
    assert verdicts == ["missed", "tie", "met"]


RATES = {
    "jax_loader": [90, 100, 120],
    "jax_loader, plain": [300] * 3,
    "slow": [10] * 3,
    "fast": [50] * 3,
    "loop": [200] * 3,
    "old commit": [70] * 3,
    "absent": "it is not installed",
}


def test_the_manual_has_the_fastest_peer_and_no_targets():
    figures = [ratio(RATES, "jax_loader", peer, 7) for peer in ("slow", "jax_loader, plain", "fast", "old", "absent")]
    figures += [ratio(RATES, "jax_loader", "loop", 7, ceiling=True), Figure("Memory", 3, at_most=1, unit=" MB")]
    result = Result(figures, RATES, "rows", unlisted=["old commit"])
    assert report.manual(result).replace("\N{MULTIPLICATION SIGN}", "x").split("\n\n") == [
        "| | Rows a second | Beside | Its rate | Ratio |\n| --- | ---: | --- | ---: | ---: |\n"
        "| jax_loader | 100 (90 to 120) | fast | 50 (50 to 50) | 2x (1.9 to 2.2) |\n"
        "| jax_loader | 100 (90 to 120) | loop | 200 (200 to 200) | 0.5x (0.475 to 0.55) |",
        "In the same run: jax_loader, plain: 300; slow: 10.",
        "Not run: absent (it is not installed).",
        "| | Measured |\n| --- | ---: |\n| Memory | 3 MB |",
    ]
    assert all(text in report.tables(result) for text in ("old commit", "≥ 7", "**missed**"))


def test_writing_fills_only_the_marked_places(tmp_path):
    (page := tmp_path / "page.md").write_text("a\n<!-- one -->\nold\n<!-- end -->\n<!-- two -->\nkept\n<!-- end -->\n")
    report.write("one", "new", "2 cores", tmp_path)
    assert page.read_text() == "a\n<!-- one -->\nnew\n<!-- end -->\n<!-- two -->\nkept\n<!-- end -->\n"
