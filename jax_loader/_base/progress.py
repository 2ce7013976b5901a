"""Progress bars for terminals and notebooks."""

from __future__ import annotations

import sys
import warnings
from typing import Any


def progress_bar(label: str, total: int | None, *, unit: str = "record", asked: bool = False, done: int = 0) -> Any:
    """A tqdm bar. Unless the user `asked` for it, it shows only once the work has taken a second."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # In a notebook without ipywidgets, tqdm warns and then falls back to text.
        from tqdm.auto import tqdm

    tqdm.monitor_interval = 0  # Its monitor thread would outlive every loader.
    interactive = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return tqdm(
        desc=label,
        total=total,
        initial=done,
        unit=unit,
        unit_scale=unit == "B",
        delay=0 if asked else 1,
        mininterval=0.1 if interactive else 10,
        dynamic_ncols=True,
    )
