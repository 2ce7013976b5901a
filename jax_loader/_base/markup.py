"""HTML for notebooks. Every value is escaped, and styles are inline, so that they suit light and dark themes."""

import html
from collections.abc import Iterable, Sequence

_CELL = "padding:1px 14px 1px 0;white-space:pre-wrap;overflow-wrap:anywhere;vertical-align:top"
FAINT = "opacity:.65"


def printable(value: object) -> str:
    """One line, with control characters and undecodable bytes spelled out."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(value))


def text(value: object) -> str:
    return html.escape(printable(value))


def card(title: str, *parts: str) -> str:
    """`parts` are markup already. The class keeps MathJax away from dollar signs in names."""
    style = "display:inline-block;font:13px/1.45 sans-serif;border:1px solid #8886;border-radius:6px;padding:8px 12px"
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{style}"><b>{text(title)}</b>{"".join(parts)}</div>'


def table(head: Sequence[str], rows: Iterable[Sequence[object]], marked: int | None = None) -> str:
    """A row is highlighted if it has anything in the column `marked`."""
    rows = list(rows)
    sides = ["right" if any(isinstance(row[at], int | float) for row in rows) else "left" for at in range(len(head))]
    lines = [_row("th", head, sides, f"{FAINT};font-weight:normal")] if any(head) else []
    for row in rows:
        lines.append(_row("td", row, sides, "background:#f803" if marked is not None and row[marked] else ""))
    return f'<table style="margin:6px 0 0;border-collapse:collapse;font:inherit">{"".join(lines)}</table>'


def bar(share: float, label: str) -> str:
    filled = f'<div style="width:{100 * share:.1f}%;height:6px;border-radius:3px;background:#2f81f7"></div>'
    return f'<div>{text(label)}</div><div style="min-width:240px;border-radius:3px;background:#8884">{filled}</div>'


def _row(tag: str, values: Sequence[object], sides: Sequence[str], style: str) -> str:
    shown = [f"{v:,.3f}" if isinstance(v, float) else f"{v:,}" if type(v) is int else v for v in values]
    cells = (
        f'<{tag} style="{_CELL};text-align:{side};{style}">{text(value)}</{tag}>'
        for value, side in zip(shown, sides, strict=True)
    )
    return f"<tr>{''.join(cells)}</tr>"
