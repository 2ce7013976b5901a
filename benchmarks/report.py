"""Results as Markdown: in full with their targets for the terminal, and beside the fastest peer for the manual."""

from __future__ import annotations

import importlib.metadata
import platform
import re
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

import jax

from benchmarks.results import Figure, Result
from benchmarks.work import THREADS

_DOCS = Path(__file__).parents[1] / "docs"
_PACKAGES = ("jax", "nvidia-dali-cuda120", "grain", "torch", "tensorflow", "tensorflow-cpu", "spdl", "cyreal")
_PACKAGES += ("opencv-python-headless", "albumentations")


def tables(result: Result) -> str:
    """Every rate and figure, with its target and verdict."""
    if not result.figures:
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


def manual(result: Result) -> str:
    """Each of our rates beside its fastest peer, then the other rates, then the figures that are not rates."""
    if result.table:
        return result.table
    rates = {name: own for name, own in result.rates.items() if name not in result.unlisted}
    ran = {name: own for name, own in rates.items() if not isinstance(own, str)}
    pairs, unit, parts = _beside_fastest(result.figures, ran), f"{result.unit.capitalize()} a second", []
    if pairs:
        rows = [f"| {a} | {_range(ran[a])} | {b} | {_range(ran[b])} | {_value(it)} |" for (a, b), it in pairs.items()]
        parts.append([f"| | {unit} | Beside | Its rate | Ratio |", "| --- | ---: | --- | ---: | ---: |", *rows])
    others = [name for name in ran if not any(name in pair for pair in pairs)]
    if others and pairs:
        listed = "; ".join(f"{name}: {_rate(statistics.median(ran[name]))}" for name in others)
        parts.append([f"In the same run: {listed}."])
    elif others:
        parts.append([f"| | {unit} |", "| --- | ---: |", *(f"| {name} | {_range(ran[name])} |" for name in others)])
    if absent := [f"{name} ({why})" for name, why in rates.items() if isinstance(why, str)]:
        parts.append([f"Not run: {'; '.join(absent)}."])
    if rows := [f"| {figure.what} | {_value(figure)} |" for figure in result.figures if not figure.pair]:
        parts.append(["| | Measured |", "| --- | ---: |", *rows])
    return "\n\n".join(map("\n".join, parts))


def _beside_fastest(figures: Sequence[Figure], ran: Mapping[str, list[float]]) -> dict[tuple[str, str], Figure]:
    """For each contender of ours, its ceiling and its fastest peer. Our other settings count only if it has no peer."""
    groups: dict[tuple[str, bool], dict[tuple[str, str], Figure]] = {}
    for figure in figures:
        if figure.pair and all(name in ran for name in figure.pair):
            groups.setdefault((figure.pair[0], figure.ceiling), {})[figure.pair] = figure

    def strength(pair: tuple[str, str]) -> tuple[bool, float]:
        return not pair[1].startswith("jax_loader"), statistics.median(ran[pair[1]])

    return {(best := max(group, key=strength)): group[best] for group in groups.values()}


def _range(rates: list[float]) -> str:
    return f"{_rate(statistics.median(rates))} ({_rate(min(rates))} to {_rate(max(rates))})"


def _value(figure: Figure) -> str:
    if isinstance(figure.value, str):
        return figure.value
    spread = " ({:.3g} to {:.3g})".format(*figure.spread) if figure.spread else ""
    return f"{figure.value:.3g}{figure.unit}{spread}"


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


def write(name: str, text: str, machine: str, docs: Path = _DOCS) -> None:
    """Fills the place marked `<!-- name -->` in the docs, and `<!-- machine -->` if the same page has that mark."""
    pages = [page for page in docs.rglob("*.md") if f"<!-- {name} -->" in page.read_text(encoding="utf-8")]
    if not pages:
        raise ValueError(f"No page of the docs has a place marked <!-- {name} -->")
    for mark, new in (name, text), ("machine", machine):
        before, start, rest = pages[0].read_text(encoding="utf-8").partition(f"<!-- {mark} -->\n")
        if start:
            pages[0].write_text(f"{before}{start}{new}\n{rest[rest.index('<!-- end -->') :]}", encoding="utf-8")
