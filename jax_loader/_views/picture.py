"""What `Loader.show` returns: drawn rows, laid out as HTML or as one image."""

from __future__ import annotations

import base64
import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jax_loader._base import markup
from jax_loader._images.pillow import Image, ImageDraw

_SHEET_WIDTH = 1080
_LINE, _GAP = 14, 10


class Tile(NamedTuple):
    image: Any  # Pillow's, or `None` if the row has nothing to draw.
    caption: str
    origin: str


class Picture:
    """Some rows of a batch, each labelled with its origin."""

    def __init__(self, title: str, tiles: Sequence[Tile]) -> None:
        self._title, self._tiles = title, tiles

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a web page if the name ends in `.html`, and otherwise an image, such as a `.png`."""
        if Path(path).suffix.lower() in (".html", ".htm"):
            Path(path).write_text(f'<!doctype html><meta charset="utf-8">{self._repr_html_()}', encoding="utf-8")
        else:
            self._sheet().save(path)

    def _repr_html_(self) -> str:
        if not any(tile.image for tile in self._tiles):
            return markup.card(self._title, markup.table(("row", "origin"), [tile[1:] for tile in self._tiles]))
        figures = "".join(map(_figure, self._tiles))
        layout = "display:flex;flex-wrap:wrap;gap:10px;margin-top:6px"
        return markup.card(self._title, f'<div style="{layout}">{figures}</div>')

    def __repr__(self) -> str:
        lines = (markup.printable(f"{tile.caption}  <- {tile.origin}") for tile in self._tiles)
        return "\n".join([self._title, *lines])

    def _sheet(self) -> Any:
        sizes = [tile.image.size if tile.image else (_SHEET_WIDTH - 2 * _GAP, 0) for tile in self._tiles]
        width, height = max(size[0] for size in sizes), max(size[1] for size in sizes)
        across, step = max(1, _SHEET_WIDTH // (width + _GAP)), (width + _GAP, height + 2 * _LINE + _GAP)
        sheet = Image.new("RGB", (across * step[0] + _GAP, -(-len(sizes) // across) * step[1] + _GAP), "white")
        for at, tile in enumerate(self._tiles):
            cell = Image.new("RGB", (width, height + 2 * _LINE), "white")
            if tile.image:
                cell.paste(tile.image)
            for line, (words, colour) in enumerate([(tile.caption, "black"), (tile.origin, "gray")]):
                ImageDraw.Draw(cell).text((0, height + line * _LINE), markup.printable(words), fill=colour)
            sheet.paste(cell, (_GAP + at % across * step[0], _GAP + at // across * step[1]))
        return sheet


def _figure(tile: Tile) -> str:
    tile.image.save(file := io.BytesIO(), "PNG")
    encoded = base64.b64encode(file.getvalue()).decode()
    image = f'<img alt="" style="max-width:100%" src="data:image/png;base64,{encoded}">'
    origin = f'<div style="{markup.FAINT};font-size:11px">{markup.text(tile.origin)}</div>'
    style = f"width:{tile.image.width}px;max-width:100%;overflow-wrap:anywhere"
    return f'<div style="{style}">{image}<div>{markup.text(tile.caption)}</div>{origin}</div>'
