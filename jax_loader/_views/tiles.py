"""Works out what a batch's fields are, and draws and labels some of its rows."""

import numbers
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jax_loader._base.checks import whole_number
from jax_loader._base.columns import Indices, is_loss_mask
from jax_loader._base.errors import Origin
from jax_loader._base.markup import printable
from jax_loader._images.pillow import Image, ImageDraw, ImageOps
from jax_loader._plan.graph import classes_of, walk
from jax_loader._plan.node import Node
from jax_loader._plan.rows import Origins, flat_origins
from jax_loader._state.state import LoaderState
from jax_loader._transform.presets import Preset
from jax_loader._views.picture import Picture, Tile

_Row = dict[str, np.ndarray]
_ORIGINS_NAMED = 6
_VALUES_SHOWN = 8
_SIDE = 160
_MOST_FRAMES = 4
_STRIP = (960, 18)
# Paul Tol's bright scheme, which colour-blind readers can tell apart.
_COLOURS = np.array(
    [(68, 119, 170), (238, 102, 119), (34, 136, 51), (204, 187, 68), (102, 204, 238), (170, 51, 119)], np.uint8
)


def draw_batch(
    state: LoaderState,
    batch: Mapping[str, Any],
    host_rows: Indices,
    origins: Sequence[Origins | None],
    rows: int | Iterable[int],
    root: Node,
    transform: Any,
) -> Picture:
    on_devices = {
        name: it for name, it in batch.items() if isinstance(it, jax.Array) and it.shape[:1] == (len(origins),)
    }
    held = _held_rows(on_devices) or {row: {} for row in host_rows.tolist()}
    notes = dict.fromkeys(held, "")
    for name, values in batch.items():
        for row, value in zip(host_rows.tolist(), values, strict=True) if isinstance(values, np.ndarray) else ():
            if row in notes and name != "origin":
                notes[row] += f", {name}={textwrap.shorten(str(value)[:200], 60)}"
    if isinstance(rows, numbers.Integral):
        chosen = list(held)[: whole_number("rows", rows, 1)]
    else:
        chosen = [whole_number("A row", row) for row in rows]  # type: ignore[union-attr]
    if not chosen or not set(chosen) <= set(held):
        raise ValueError(f"show can draw this host's rows, from {min(held)} to {max(held)}, not {chosen}")
    painter, joined = _Painter(classes_of(root) or (), transform), any(node.children for node in walk(root))
    tiles = [
        Tile(
            painter.image(held[at]),
            f"{at}: " + (painter.caption(held[at]) + notes[at]).removeprefix(", "),
            _named(origins[at], joined),
        )
        for at in chosen
    ]
    return Picture(f"Step {state.step:,}, epoch {state.epoch:,}: {len(tiles)} of {len(origins):,} rows", tiles)


def _held_rows(batch: Mapping[str, jax.Array]) -> dict[int, _Row]:
    """The rows of which this host has every field. Parts of a row that lie on other hosts stay zero."""
    arrays, held = {}, None
    for name, array in batch.items():
        arrays[name], own = np.zeros(array.shape, array.dtype), set[int]()
        for shard in array.addressable_shards:
            arrays[name][shard.index] = shard.data
            own.update(range(len(array))[shard.index[0]])
        held = own if held is None else held & own
    return {row: {name: array[row] for name, array in arrays.items()} for row in sorted(held or ())}


def _named(origins: Origins | None, joined: bool) -> str:
    def name(origin: Origin) -> str:
        return (f"{origin.source}: " if joined else "") + (origin.key or f"record {origin.index:,}")

    if origins is None:
        return "padding"
    parts = flat_origins([origins])
    more = f" and {len(parts) - _ORIGINS_NAMED} more" if len(parts) > _ORIGINS_NAMED else ""
    return ", ".join(map(name, parts[:_ORIGINS_NAMED])) + more


class _Painter:
    def __init__(self, classes: Sequence[str], transform: Any) -> None:
        self._classes, self._preset = classes, transform if isinstance(transform, Preset) else Preset()

    def image(self, row: _Row) -> Any:
        if strips := _token_strips(row):
            return segments(strips)
        if (scan := _scan(row)) is not None:
            return scan
        photos = [name for name, value in row.items() if value.ndim >= 3 and value.shape[-1] <= 4 and value.size]
        planes = {name: value for name, value in row.items() if value.ndim == 2 and min(value.shape) > 4}
        if photos:
            masks = [p for p in planes.values() if p.dtype.kind in "iub" and p.shape == row[photos[0]].shape[-3:-1]]
            return self._photo(row, self._pixels(photos[0], row[photos[0]]), masks[0].astype(int) if masks else None)
        for name, plane in planes.items():
            if name == "audio" or self._preset.spectrogram:
                return spectrogram(plane)
            return photo(stretched(plane)[..., None])
        return None

    def _photo(self, row: _Row, pixels: np.ndarray, mask: np.ndarray | None) -> Any:
        boxes_name, labels_name = self._preset.box_fields
        if (boxes := row.get(boxes_name)) is None or boxes.shape[1:] != (4,):
            return photo(pixels, mask)
        boxes = boxes[: row.get(f"{boxes_name}_length", len(boxes))].astype(float)
        labels = row[labels_name][: len(boxes)].astype(int).tolist() if labels_name in row else [0] * len(boxes)
        names = [self._class(label) if labels_name in row else "" for label in labels]
        return with_boxes(photo(pixels, mask, large=True), boxes, labels, names)

    def _pixels(self, name: str, values: np.ndarray) -> np.ndarray:
        if values.dtype == np.uint8:
            return values
        if (scaling := self._preset.mean_and_std(name)) and values.shape[-1] == 3:
            levels = (np.nan_to_num(values.astype(np.float32)) * scaling[1] + scaling[0]) * 255
            return levels.round().clip(0, 255).astype(np.uint8)
        return stretched(values)

    def caption(self, row: _Row) -> str:
        if "valid" in row and not row["valid"]:
            return "not valid"
        if strips := _token_strips(row):
            return "; ".join(
                f"{ids.max()} segments, {np.mean(ids > 0):.1%} full"
                + ("" if loss is None else f", {np.count_nonzero(loss):,} tokens with loss (dark)")
                for ids, loss in strips
            )
        drawn = any(value.ndim >= 2 and value.size > 16 for value in row.values())
        words = [self._label(row["label"])] if "label" in row and row["label"].ndim <= 1 else []
        for name, value in row.items():
            if name not in ("label", "valid") and not (drawn and value.ndim and name != "patch_start"):
                shown = ", ".join(f"{item:.4g}" if type(item) is float else str(item) for item in _first(value))
                words.append(f"{name}={shown}" if not value.ndim else f"{name}=[{shown}]")
        return ", ".join(words)

    def _label(self, label: np.ndarray) -> str:
        if not label.ndim:
            return self._class(label.item())
        likeliest = np.argsort(-label.astype(float))[:2].tolist()
        return " + ".join(f"{float(label[at]):.2f} {self._class(at)}" for at in likeliest if label[at] > 0.005)

    def _class(self, label: Any) -> str:
        return self._classes[label] if type(label) is int and 0 <= label < len(self._classes) else f"label {label}"


def _first(value: np.ndarray) -> list[Any]:
    return value.reshape(-1)[:_VALUES_SHOWN].tolist() + ["…"] * (value.size > _VALUES_SHOWN)


def photo(pixels: np.ndarray, mask: np.ndarray | None = None, *, large: bool = False) -> Any:
    """`pixels` is uint8, with channels last. Views and video frames are put side by side."""
    frames = pixels.reshape(-1, *pixels.shape[-3:])
    frames = frames[np.unique(np.linspace(0, len(frames) - 1, _MOST_FRAMES).round().astype(int))]
    frames = frames[..., :3] if frames.shape[-1] >= 3 else frames[..., :1].repeat(3, -1)
    if mask is not None:
        frames = np.where((mask != 0)[..., None], frames // 2 + _COLOURS[mask % len(_COLOURS)] // 2, frames)
    scale = _SIDE * (1.5 if large else 1) / max(frames.shape[1:3])
    joined = Image.fromarray(np.concatenate(list(frames), axis=1))
    method = Image.Resampling.NEAREST if scale >= 2 else Image.Resampling.BICUBIC
    return joined.resize((max(1, round(joined.width * scale)), max(1, round(joined.height * scale))), method)


def _scan(row: _Row) -> Any:
    """A patch under its mask, as a few slices if it has three axes. `None` for any other row."""
    axes = row["patch_start"].size if "patch_start" in row else 0
    grids = [value for value in row.values() if value.ndim in (axes, axes + 1) and value.size > 16]
    if axes not in (2, 3) or not grids:
        return None
    extent = max(grids, key=np.size).shape[:axes]
    # Of arrays of one extent, a mask has whole numbers and the fewest distinct ones.
    alike = [value for value in row.values() if value.shape[:axes] == extent and value.ndim <= axes + 1]
    image, *others = sorted(alike, key=lambda it: (it.ndim, it.dtype.kind not in "iub", len(np.unique(it))))[::-1]
    masks = [value.astype(int) for value in others if value.ndim == axes and value.dtype.kind in "iub"]
    slices = np.unique(np.linspace(0, extent[0] - 1, _MOST_FRAMES).round().astype(int)) if axes == 3 else None
    pixels = (image if image.dtype == np.uint8 else stretched(image)).reshape(*extent, -1)[slices]
    return photo(pixels, masks[-1][slices] if masks else None)


def with_boxes(image: Any, boxes: np.ndarray, labels: Sequence[int], names: Sequence[str]) -> Any:
    """Boxes are left, top, right and bottom, as fractions of the image."""
    pen = ImageDraw.Draw(image)
    for box, label, name in zip(np.nan_to_num(boxes).clip(0, 1), labels, names, strict=True):
        (left, right), (top, bottom) = sorted(box[::2] * (image.width - 1)), sorted(box[1::2] * (image.height - 1))
        colour = tuple(_COLOURS[label % len(_COLOURS)].tolist())
        pen.rectangle((left, top, right, bottom), outline=colour, width=2)
        pen.rectangle(pen.textbbox((left + 2, top), printable(name)), fill=colour)
        pen.text((left + 2, top), printable(name), fill="white")
    return image


def spectrogram(features: np.ndarray) -> Any:
    """Time runs to the right, and pitch upwards."""
    levels = Image.fromarray(stretched(features).T[::-1]).resize((240, 100), Image.Resampling.NEAREST)
    return ImageOps.colorize(levels, "#000004", "#fcfdbf", "#b73779")


def _token_strips(row: _Row) -> list[tuple[np.ndarray, np.ndarray | None]]:
    """The segment ids of each packed or padded sequence, and its loss mask if it has one."""
    masks = {name: value for name, value in row.items() if is_loss_mask(name) and value.ndim == 1}
    strips = []
    for name, ids in row.items():
        if name.endswith("segment_ids") and ids.ndim == 1:
            fitting = [it for it in masks if len(masks[it]) == len(ids)]
            own = [it for it in fitting if name.startswith(it.rpartition("/")[0])]
            strips.append((ids, masks[own[0]] if own else None))
    for name, mask in {} if strips else masks.items():
        ids = np.arange(len(mask)) < row.get(f"{name}_length", len(mask))
        strips.append((ids[:: -1 if mask[~ids].any() else 1].astype(int), mask))  # It may be padded on the left.
    return strips


def segments(strips: Sequence[tuple[np.ndarray, np.ndarray | None]]) -> Any:
    """A colour for each segment, which is pale where a token carries no loss."""
    drawn = []
    for ids, loss in strips:
        colours = _COLOURS[(ids - 1) % len(_COLOURS)]
        colours = colours if loss is None else np.where((loss != 0)[:, None], colours, 170 + colours // 3)
        colours = np.where((ids > 0)[:, None], colours, np.uint8(221))
        drawn.append(np.asarray(Image.fromarray(colours[None]).resize(_STRIP, Image.Resampling.NEAREST)))
    return Image.fromarray(np.concatenate(drawn))


def stretched(values: np.ndarray) -> np.ndarray:
    """uint8 that spans the range of the finite values."""
    values = values.astype(np.float32)
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
    return (np.nan_to_num((values - low) / (high - low or 1)).clip(0, 1) * 255).round().astype(np.uint8)
