"""Results as Markdown tables and an SVG chart, and their places in the docs."""

from __future__ import annotations

import html
import importlib.metadata
import platform
import re
import statistics
from pathlib import Path

import jax

from benchmarks.results import Figure, Rates, Result
from benchmarks.work import THREADS

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
_PACKAGES = ("jax", "nvidia-dali-cuda120", "grain", "torch", "tensorflow", "tensorflow-cpu", "spdl", "cyreal")
_PACKAGES += ("opencv-python-headless", "albumentations")


def tables(result: Result) -> str:
    if result.table:
        return result.table
    lines = []
    if result.rates:
        lines += [f"| Loader | {result.unit.capitalize()} a second | Lowest to highest |", "| --- | ---: | ---: |"]
        for name, own in result.rates.items():
            if isinstance(own, str):
                lines.append(f"| {name} | not run | {own} |")
            else:
                lines.append(f"| {name} | {_rate(statistics.median(own))} | {_rate(min(own))} to {_rate(max(own))} |")
        lines.append("")
    lines += ["| Figure | Measured | Quartiles | Target | |", "| --- | ---: | ---: | ---: | --- |"]
    return "\n".join([*lines, *map(_figure, result.figures)])


def _rate(rate: float) -> str:
    return f"{rate / 1e6:.2f} M" if rate >= 1e6 else f"{rate:,.0f}"


def _figure(figure: Figure) -> str:
    bounds = (("≥", figure.at_least), ("≤", figure.at_most))
    target = "".join(f"{sign} {bound:g}{figure.unit}" for sign, bound in bounds if bound is not None)
    if isinstance(figure.value, str):
        return f"| {figure.what} | {figure.value} | | {target} | |"
    spread = "{:.3g} to {:.3g}".format(*figure.spread) if figure.spread else ""
    verdict = figure.verdict.replace("missed", "**missed**")
    return f"| {figure.what} | {figure.value:.3g}{figure.unit} | {spread} | {target} | {verdict} |"


def machine(rounds: int, seconds: float) -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    device = "no GPU" if jax.default_backend() == "cpu" else jax.devices()[0].device_kind
    installed = {package.name.replace("_", "-"): package.version for package in importlib.metadata.distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in _PACKAGES if name in installed)
    return (
        f"{THREADS} cores of {found[1] if found else platform.machine()}, {device}; {rounds} rounds of {seconds:g} s.\n"
        f"Python {platform.python_version()}, {versions}."
    )


def chart(rates: Rates) -> str:
    ran = {name: own for name, own in rates.items() if not isinstance(own, str)}
    scale, parts = 400 / max(map(max, ran.values())), []
    for row, (name, own) in enumerate(sorted(ran.items(), key=lambda item: -statistics.median(item[1]))):
        y, median = 46 + 26 * row, statistics.median(own)
        colour = "#2f6fdf" if name.startswith("jax_loader") else "#b4b9c1"
        low, high = (250 + scale * rate for rate in (min(own), max(own)))
        parts += [
            f'<text x="240" y="{y + 4}" text-anchor="end">{html.escape(name)}</text>',
            f'<rect x="250" y="{y - 9}" width="{scale * median:.1f}" height="18" fill="{colour}"/>',
            f'<path d="M{low:.1f} {y}H{high:.1f}" stroke="#222"/>',
            f'<text x="{high + 6:.1f}" y="{y + 4}">{median:,.0f}</text>',
        ]
    size = f'width="720" height="{46 + 26 * len(ran)}"'
    head = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="#222">',
        f'<rect {size} fill="#fff"/>',
        '<text x="250" y="22" font-weight="bold">Photos a second: median, and range over rounds</text>',
    ]
    return "\n".join([*head, *parts, "</svg>\n"])


def write(name: str, text: str, machine: str) -> None:
    """Fills the places marked `<!-- name -->` and `<!-- machine -->` in the page that has the first."""
    pages = [page for page in PAGE.parent.rglob("*.md") if f"<!-- {name} -->" in page.read_text(encoding="utf-8")]
    if not pages:
        raise ValueError(f"No page of the docs has a place marked <!-- {name} -->")
    for mark, new in (name, text), ("machine", machine):
        before, start, rest = pages[0].read_text(encoding="utf-8").partition(f"<!-- {mark} -->\n")
        pages[0].write_text(f"{before}{start}{new}\n{rest[rest.index('<!-- end -->') :]}", encoding="utf-8")
