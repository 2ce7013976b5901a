"""A `from_step` source's pytree as 32-bit words.

Stored so, it leaves the structure of `LoaderState` alone, and no checkpoint library can narrow or retype a leaf.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_loader._base.columns import is_numeric
from jax_loader._base.errors import FieldError

_INT_BYTES = 32
_PYTHON_FORMS = ("int", "float", "bool")


class _Leaf(NamedTuple):
    form: str  # "int", "float", "bool", "numpy", "scalar" (of NumPy), "jax" or "key"
    dtype: Any
    shape: tuple[int, ...]
    impl: str = ""

    def __str__(self) -> str:
        if self.form in _PYTHON_FORMS:
            return f"a Python {self.form}"
        return f"{self.impl or self.dtype}{list(self.shape)}"

    @property
    def size(self) -> int:
        size = _INT_BYTES if self.form == "int" else self.dtype.itemsize * math.prod(self.shape)
        return size + -size % 4


class UserState:
    """The structure, shapes and dtypes of one pytree."""

    def __init__(self, example: Any, *, jit: bool) -> None:
        self._jit = jit
        flat, structure = jax.tree.flatten_with_path(example)
        self._structure: Any = structure
        self._paths = ["state" + jax.tree_util.keystr(path) for path, _ in flat]
        self._leaves = [self._describe(path, value) for path, (_, value) in zip(self._paths, flat, strict=True)]
        self.size = sum(leaf.size for leaf in self._leaves)

    def __str__(self) -> str:
        return ", ".join(f"{path}: {leaf}" for path, leaf in zip(self._paths, self._leaves, strict=True))

    def checked(self, state: Any, *, traced: bool = False) -> Any:
        """`state`, with each leaf in the container that `init` used. Raises if it has changed in any other way."""
        values, structure = jax.tree.flatten(state)
        if structure != self._structure:
            now = {"state" + jax.tree_util.keystr(path) for path, _ in jax.tree.flatten_with_path(state)[0]}
            changed = ", ".join(sorted(now.symmetric_difference(self._paths))) or "state"
            raise FieldError(
                f"from_step: the structure changed at {changed}: init gave {self._structure}, and step {structure}. "
                "Give every leaf a value of its final shape in init"
            )
        for at, (path, was) in enumerate(zip(self._paths, self._leaves, strict=True)):
            if traced and was.form != "key":
                was = _Leaf("jax", was.dtype, was.shape)
                values[at] = jnp.asarray(values[at])
            found = self._describe(path, values[at])
            if found != was:
                if str(found) != str(was):
                    raise FieldError(f"from_step: {path} changed from {was} to {found}. Keep its shape and dtype fixed")
                values[at] = _in_form(was, np.array(values[at]))
        return self._structure.unflatten(values)

    def pack(self, state: Any) -> bytes:
        parts = []
        for path, leaf, value in zip(self._paths, self._leaves, jax.tree.leaves(state), strict=True):
            if leaf.form != "int":
                data = np.asarray(jax.random.key_data(value) if leaf.form == "key" else value, leaf.dtype).tobytes()
            elif int(value).bit_length() < 8 * _INT_BYTES:
                data = int(value).to_bytes(_INT_BYTES, "little", signed=True)
            else:
                raise FieldError(f"from_step: {path} is past the limit of {8 * _INT_BYTES - 1} bits. Use an array")
            parts.append(data.ljust(leaf.size, b"\0"))
        return b"".join(parts)

    def unpack(self, data: bytes) -> Any:
        values, at = [], 0
        for leaf in self._leaves:
            if leaf.form == "int":
                values.append(int.from_bytes(data[at : at + leaf.size], "little", signed=True))
            else:
                array = np.frombuffer(data, leaf.dtype, math.prod(leaf.shape), at)
                values.append(_in_form(leaf, array.reshape(leaf.shape).copy()))
            at += leaf.size
        return self._structure.unflatten(values)

    def pack_traced(self, state: Any) -> jax.Array:
        parts = [jnp.zeros(0, jnp.uint32)]
        for leaf, value in zip(self._leaves, jax.tree.leaves(state), strict=True):
            value = jnp.ravel(jax.random.key_data(value) if leaf.form == "key" else value)
            data = value.astype(jnp.uint8) if value.dtype == bool else value.view(jnp.uint8)
            fill = jnp.where(value[0] < 0, 255, 0) if leaf.form == "int" else 0
            parts.append(jnp.pad(data, (0, leaf.size - data.size), constant_values=fill).view(jnp.uint32))
        return jnp.concatenate(parts)

    def unpack_traced(self, words: jax.Array) -> Any:
        values, at = [], 0
        for leaf in self._leaves:
            own, dtype = words[at : at + leaf.size // 4], leaf.dtype
            at += leaf.size // 4
            data = own.view(jnp.uint8)[: dtype.itemsize * math.prod(leaf.shape)]
            array = (data != 0 if dtype == np.bool_ else data.view(dtype)).reshape(leaf.shape)
            values.append(_in_form(leaf, array) if leaf.form == "key" else array)
        return self._structure.unflatten(values)

    def _describe(self, path: str, value: Any) -> _Leaf:
        if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            shape = jax.random.key_data(value).shape
            return _Leaf("key", np.dtype(np.uint32), shape, str(jax.random.key_impl(value)))
        if type(value) in (int, float, bool):
            leaf = _Leaf(type(value).__name__, np.dtype(type(value)), ())
        elif isinstance(value, np.ndarray | np.generic | jax.Array) and is_numeric(value.dtype):
            form = "jax" if isinstance(value, jax.Array) else "numpy" if isinstance(value, np.ndarray) else "scalar"
            leaf = _Leaf(form, value.dtype, value.shape)
        else:
            raise FieldError(
                f"from_step: {path} is a {type(value).__name__}, which a checkpoint cannot hold. "
                "Use numbers, arrays and JAX keys, or from_iterable"
            )
        return leaf._replace(dtype=jax.dtypes.canonicalize_dtype(leaf.dtype)) if self._jit else leaf


def _in_form(leaf: _Leaf, array: Any) -> Any:
    if leaf.form == "key":
        return jax.random.wrap_key_data(array, impl=leaf.impl)
    if leaf.form in _PYTHON_FORMS:
        return array.item()
    return jnp.asarray(array) if leaf.form == "jax" else array[()] if leaf.form == "scalar" else array
