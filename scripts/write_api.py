"""Writes docs/api.md from the docstrings. A test checks that the page is current."""

from __future__ import annotations

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import jax_loader as jl

PAGE = Path(__file__).parents[1] / "docs" / "api.md"


def public() -> Iterator[tuple[str, Any]]:
    """Every public name with its object: a module's members after it, and a class's after it."""
    top = [(f"jl.{name}", getattr(jl, name)) for name in jl.__all__]
    top.sort(key=lambda entry: (isinstance(entry[1], ModuleType), not inspect.isfunction(entry[1])))
    for name, value in top:
        yield name, value
        if isinstance(value, ModuleType):
            yield from ((f"{name}.{member}", getattr(value, member)) for member in value.__all__)
        elif inspect.isclass(value):
            members = ((member, own) for member, own in vars(value).items() if not member.startswith("_"))
            yield from (
                (f"{value.__name__}.{m}", own) for m, own in members if callable(own) or isinstance(own, property)
            )


def signature(name: str, value: Any) -> str:
    """With defaults and without annotations: what a caller depends on."""
    if not inspect.isfunction(value):
        return name
    parameters = [
        p.replace(annotation=p.empty) for p in inspect.signature(value).parameters.values() if p.name != "self"
    ]
    return f"{name}{inspect.Signature(parameters)}"


def _markdown(docstring: str) -> str:
    def section(found: re.Match[str]) -> str:
        body = textwrap.dedent(found[2]).replace("\n    ", "\n  ")
        return f"{found[1]}:\n\n" + re.sub(r"(?m)^(\w+): ", r"- `\1`: ", body)

    def example(found: re.Match[str]) -> str:
        return f"```pycon\n{textwrap.dedent(found[1])}\n```"

    docstring = re.sub(r"(?ms)^Example:\n(.*)", example, docstring)
    return re.sub(r"(?m)^(Args|Attributes|Raises|Returns):\n((?: {4}.*\n?)+)", section, docstring)


def page() -> str:
    parts = [
        "# API reference",
        "The examples assume `import jax_loader as jl` and `import numpy as np`. Names that are not on this page are "
        "private.",
    ]
    for name, value in public():
        nested = name.count(".") > name.startswith("jl.")
        parts.append(f"{'###' if nested else '##'} {name}")
        if inspect.isfunction(value):
            call = textwrap.fill(signature(name, value), 110, subsequent_indent="    ", break_on_hyphens=False)
            parts.append(f"```text\n{call}\n```")
        parts.append(_markdown(inspect.getdoc(value) or ""))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
