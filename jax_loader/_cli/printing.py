"""Output that is safe on a terminal, whatever the file names hold."""

from __future__ import annotations

import argparse
import json
from typing import Any


def printable(text: object) -> str:
    """One line, with control characters and undecodable bytes spelled out."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(text))


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of text")


def print_json(report: Any) -> None:
    print(json.dumps(report, indent=2))
