"""Lists of class names, and numbering a held-out split's classes as its training split does."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TypeVar

from jax_loader._formats.finding.split_names import TRAIN

T = TypeVar("T")
Classes = tuple[str, ...]

_INTEGER = re.compile(r"(0|-?[1-9][0-9]{0,17})(\.0*)?")


def checked_classes(classes: Iterable[str] | None) -> Classes | None:
    if classes is None:
        return None
    if isinstance(classes, str | bytes | set | frozenset) or not isinstance(classes, Iterable):
        raise TypeError(f"classes must be a list of names in label order, not {type(classes).__name__}")
    names = tuple(unicodedata.normalize("NFC", str(name)) for name in classes)
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"classes lists {some(repeated)} more than once")
    return names


def integer_of(name: str) -> int | None:
    """The value of a name such as `7` or `7.0`. One with leading zeros is a code, and has none."""
    return int(found[1]) if (found := _INTEGER.fullmatch(name)) else None


def position_of(name: str, positions: Mapping[str, int]) -> int | None:
    """Spreadsheets write the class `7` as `7.0` too."""
    return positions.get(name if name in positions or (value := integer_of(name)) is None else str(value))


def counted_up(names: Collection[str], below: int) -> Classes | None:
    """`"0"`, `"1"` and so on, so that each name is its own label, if all are such numbers and are `below` this."""
    values = [value for name in names if (value := integer_of(name)) is not None and 0 <= value < below]
    return tuple(map(str, range(max(values) + 1))) if 0 < len(values) == len(names) else None


def spelling_of(name: str) -> str:
    """Equal for names that are probably one class."""
    return unicodedata.normalize("NFKC", name).casefold().rstrip(".")


def like_training(
    own: Sequence[str],
    siblings: Mapping[str, T],
    names_in: Callable[[T], Sequence[str]],
    ordered: Callable[[Collection[str]], Classes],
    location: str,
) -> Classes:
    """The training split's classes, and then those that only held-out splits have.

    So the training split never depends on the others. Where there is none, or it shares no class, these are `own`.

    Args:
        siblings: The other splits, by name.
        names_in: The class names that one of those has.
        ordered: The classes of a split that has these names and stands alone.
    """
    trained = names_in(siblings[TRAIN]) if TRAIN in siblings else ()
    spellings = {spelling_of(name): name for name in trained}
    if spellings.keys().isdisjoint(map(spelling_of, own)):
        return ordered(own)
    classes = ordered(trained)
    known = {name: at for at, name in enumerate(classes)}
    if not (unseen := {name for name in own if position_of(name, known) is None}):
        return classes
    for name in sorted(unseen):
        if (other := spellings.get(spelling_of(name))) is not None:
            raise ValueError(
                f"{location} has the class {name!r}, and its training split has {other!r}. "
                "Correct one, or list the classes in classes="
            )
    unseen.update(name for split, sibling in siblings.items() if split != TRAIN for name in names_in(sibling))
    added = sorted(unseen - known.keys())
    together = ordered([*trained, *added])
    return together if together[: len(classes)] == classes else (*classes, *added)


def advice_for(classes: Sequence[str], description: str) -> str:
    """How to number these classes as they were before a default changed."""
    return f"Pass classes={list(classes)}" if len(classes) <= 20 else f"Pass classes= with {description}"


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")
