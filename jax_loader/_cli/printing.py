"""Reports as text or as JSON."""

import importlib.metadata
import json
from collections.abc import Mapping
from typing import Any

from jax_loader._base.markup import printable


def print_json(report: Any) -> None:
    print(json.dumps(report, indent=2))


def print_facts(facts: Mapping[str, Any], indent: str = "") -> None:
    """Two columns that are safe on a terminal, whatever the file names hold."""
    names = [printable(name) for name in facts]
    for name, value in zip(names, facts.values(), strict=True):
        shown = f"{value:,}" if type(value) is int else printable(value)
        print(f"{indent}{name:<{max(map(len, names))}}  {shown}")


def version_of(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
