"""Nested dicts, and the flat names that stand for them: `/` separates levels."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import jax

from jax_loader._base.errors import FieldError

T = TypeVar("T")


def is_under(name: str, parent: str) -> bool:
    """Whether `name` is `parent`, or a field at any depth inside it."""
    return name == parent or name.startswith(parent + "/")


def are_related(first: str, second: str) -> bool:
    return is_under(first, second) or is_under(second, first)


def under_any(names: Iterable[str], parents: Iterable[str]) -> list[str]:
    """The `names` that `parents` stand for, in the order of `parents`."""
    names = list(names)
    return list(dict.fromkeys(name for parent in parents for name in names if is_under(name, parent)))


def by_field(setting: Any) -> dict[str, Any]:
    """From one setting for all fields, which is kept under the empty name, or a dict of them."""
    return flatten(setting) if isinstance(setting, Mapping) else {"": setting}


def setting_for(settings: Mapping[str, T], name: str, default: T) -> T:
    """The setting for this field, or else for its nearest parent."""
    while name and name not in settings:
        name = name.rpartition("/")[0]
    return settings.get(name, default)


def flat_items(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from flat_items(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}" if prefix else key, value


def flatten(tree: Mapping[Any, Any]) -> dict[str, Any]:
    """Where two entries have one path, the later one counts, as in `{**record, "obs/image": new}`."""
    return dict(flat_items(tree))


def unflatten(flat: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for name, value in flat.items():
        *parents, last = name.split("/")
        level = tree
        for depth, parent in enumerate(parents, 1):
            if (path := "/".join(parents[:depth])) in flat:
                raise FieldError(f"The fields {path!r} and {name!r} cannot both be in a nested dict. Rename one")
            level = level.setdefault(parent, {})
        level[last] = value
    return tree


class NestedRecord(dict[str, Any]):
    """A record as it was given, flat or nested, that answers to both `["obs/image"]` and `["obs"]["image"]`."""

    def __missing__(self, name: str) -> Any:
        if inside := self._inside(name):
            # The fields move into the answer, so that a change to it is a change to the record.
            self[name] = unflatten({key[len(name) + 1 :]: dict.pop(self, key) for key in inside})
            return self[name]
        parent, _, last = name.rpartition("/") if isinstance(name, str) else ("", "", "")
        if parent and parent in self and isinstance(level := self[parent], Mapping) and last in level:
            return level[last]
        raise KeyError(name)

    def _inside(self, name: object) -> list[str]:
        return [key for key in self if str(key).startswith(f"{name}/")]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or any(is_under(str(key), str(name)) for key in flatten(self))

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def pop(self, name: str, *default: Any) -> Any:
        if self._inside(name):
            self[name]
        return super().pop(name, *default)


jax.tree_util.register_pytree_with_keys(
    NestedRecord,
    lambda record: ([(jax.tree_util.DictKey(name), record[name]) for name in sorted(record)], tuple(sorted(record))),
    lambda names, values: NestedRecord(zip(names, values, strict=True)),
)
