"""How many cells high and wide an image becomes. A cell is the square of patches that one token stands for.

Packed orders rest on these, so they are frozen. They repeat the floating-point steps of the processors that they match.
"""

import math

Grid = tuple[int, int]
_LARGEST_SCALE, _PRECISION = 100.0, 1e-5


def nearest_grid(height: int, width: int, cell: int, fewest: int, most: int) -> Grid:
    """The image's own size, unless that gives too few or too many cells. Qwen2-VL's rule."""
    rows, columns, pixels = round(height / cell), round(width / cell), height * width
    if rows * columns > most:
        shrink = math.sqrt(pixels / (most * cell * cell))
        rows, columns = (max(1, math.floor(side / shrink / cell)) for side in (height, width))
    elif rows * columns < fewest:
        grow = math.sqrt(fewest * cell * cell / pixels)
        rows, columns = (math.ceil(side * grow / cell) for side in (height, width))
    # Rounding up can pass the limit, as for a thin strip. Then the longer side gives way.
    shorter = min(rows, columns, math.isqrt(most))
    longer = min(max(rows, columns), most // shorter)
    return (shorter, longer) if height <= width else (longer, shorter)


def largest_grid(height: int, width: int, cell: int, most: int) -> Grid:
    """The image scaled up or down to as many cells as fit. SigLIP 2's rule."""

    def at(scale: float) -> Grid:
        return math.ceil(height * scale / cell), math.ceil(width * scale / cell)

    fits, too_large = _PRECISION / 10, _LARGEST_SCALE
    while too_large - fits >= _PRECISION:
        middle = (fits + too_large) / 2
        fits, too_large = (middle, too_large) if math.prod(at(middle)) <= most else (fits, middle)
    return at(fits)
