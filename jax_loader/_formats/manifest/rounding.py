"""Tells when a number in a text file has a value that float64 does not keep.

Every long fraction, such as a third written to twenty places, is rounded, and nobody minds. Ids and timestamps are
large numbers whose last digits count.
"""

import decimal
import math

from jax_loader._base.errors import FieldError

LARGE = 1e7


def is_rounded(number: object) -> bool:
    """Whether this text overflows float64, or is a large number in full with digits that float64 loses."""
    if not isinstance(number, str) or not any(map(str.isdigit, number)) or abs(value := float(number)) < LARGE:
        return False
    if math.isinf(value) or "e" in number.lower():
        return math.isinf(value)
    places = len(number.partition(".")[2])
    return decimal.Decimal(number) not in (decimal.Decimal(repr(value)), decimal.Decimal(f"{value:.{places}f}"))


def rounding_error(where: str, number: str, column: str, keep_it: str) -> FieldError:
    return FieldError(
        f"{where}: {column!r} is a column of floats, in which {number:.40} would become {float(number)!r}. "
        f"{keep_it}, leave the column out with select, or pass round_numbers=True"
    )
