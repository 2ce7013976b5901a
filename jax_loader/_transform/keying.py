"""Makes DALI's random operators pure. All use of its pipelines' private API is in this file.

Each random operator has a hidden input, `_random_state`: a Philox key and counter. Sample `i` of a run draws from the
counter's high half plus `65537 * i`. So a key for each operator, and a counter of `65537 * position`, give every place
in the stream draws of its own, however the stream is cut into runs.
"""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jax_loader._base.errors import LoaderError
from jax_loader._state.keys import host_key
from jax_loader._transform.dali import dali, fn, install_command

_SKIP_PER_SAMPLE = 65537
_PHILOX = np.dtype([("key", "<u8"), ("low", "<u8"), ("high", "<u8"), ("phase", "<u4")])


def operators(outputs: Iterable[Any]) -> list[Any]:
    """The operators that `outputs` need, in the order in which the user made them."""
    found: dict[int, Any] = {}
    pending = [node.source for node in outputs]
    while pending:
        if id(operator := pending.pop()) not in found:
            found[id(operator)] = operator
            pending += [node.source for node in inputs_of(operator)]
    return sorted(found.values(), key=lambda operator: operator.id)


def inputs_of(operator: Any) -> list[Any]:
    return [node for entry in operator.inputs for node in (entry if isinstance(entry, list) else [entry])]


def schema_of(operator: Any) -> Any:
    return operator._op.schema


def schema_name(operator: Any) -> str:
    return getattr(type(operator._op), "schema_name", None) or type(operator._op).__name__


def device_of(operator: Any) -> str:
    return operator._op.device


def display_name(operator: Any) -> str:
    *modules, name = schema_name(operator).removesuffix("Impl").split("__")
    return ".".join(["fn", *modules, fn._to_snake_case(name)])


def side_effects(pipeline: Any) -> list[Any]:
    """Nodes that run although no output needs them."""
    return list(pipeline._sinks)


def argument(operator: Any, name: str) -> str | None:
    """A constant argument, as DALI prints it. There is no other way to read one back."""
    found = re.search(rf"^ +{name}: (.*)$", str(operator.spec), re.MULTILINE)
    return found[1] if found else None


def add_argument(operator: Any, name: str, value: Any) -> None:
    """Gives a constant argument to an operator that was made without it."""
    operator.spec.AddArg(name, value)


def has_argument_inputs(operator: Any) -> bool:
    return operator.spec.NumInput() > operator.spec.NumRegularInput()


def external_source_of(operator: Any) -> tuple[Any, bool]:
    """The name that the user gave it, and whether it calls the user's code for its data."""
    return operator._op._name, operator._callback is not None


def key_operators(
    pipeline: Any, random: Sequence[Any], twins: Mapping[int, Any], seeded_alike: Mapping[int, Any]
) -> dict[int, str]:
    """Gives each operator an input for its state, and returns the names to feed, by the number of their keys.

    Both mappings give, by an operator's id, the one whose key it shares. A twin has no number of its own.
    """
    originals = [operator for operator in random if id(operator) not in twins]
    ordinals = {id(operator): at for at, operator in enumerate(originals) if id(operator) not in seeded_alike}
    shared = {**twins, **seeded_alike}
    names = {at: f"random state {ordinal}" for at, ordinal in ordinals.items()}
    with pipeline:
        nodes = {at: fn.external_source(name=name, no_copy=True) for at, name in names.items()}
    for operator in random:
        node = nodes[id(shared.get(id(operator), operator))]
        operator.spec.AddArgumentInput("_random_state", node.name)
        operator._inputs = [*operator._inputs, node]
    return {ordinals[at]: name for at, name in names.items()}


def random_state(seed: int, ordinal: int, position: int, count: int) -> NDArray[np.uint32]:
    """For a run of `count` rows that starts at `position`. DALI reads the first row, so any slice serves too."""
    _fill(state := np.zeros(count, _PHILOX), seed, ordinal, position)
    return _as_words(state)


class RandomStates:
    """Those of every operator, for one run after another. DALI's tensors take longer to make than to fill."""

    def __init__(self, names: Mapping[int, str], count: int) -> None:
        self._states = {ordinal: np.zeros(count, _PHILOX) for ordinal in names}
        self._tensors = {names[at]: dali.tensors.TensorListCPU(_as_words(it)) for at, it in self._states.items()}

    def tensors(self, seed: int, position: int) -> dict[str, Any]:
        """By the input's name. This overwrites those of the call before."""
        for ordinal, state in self._states.items():
            _fill(state, seed, ordinal, position)
        return self._tensors


def _fill(state: np.ndarray, seed: int, ordinal: int, position: int) -> None:
    high, low = host_key(seed, f"transform operator {ordinal}")
    state["key"] = high << 32 | low
    state["high"] = _counters(len(state)) + np.uint64(position * _SKIP_PER_SAMPLE % 2**64)


def _as_words(state: np.ndarray) -> NDArray[np.uint32]:
    return state.view(np.uint32).reshape(len(state), 7)


@functools.lru_cache(maxsize=64)
def _counters(count: int) -> NDArray[np.uint64]:
    return np.arange(count, dtype=np.uint64) * np.uint64(_SKIP_PER_SAMPLE)


@functools.cache
def check_keying_works() -> None:
    """A DALI that ignored the hidden input would give a loader that is impure in silence."""

    def draws(seed: int, position: int, count: int) -> list[float]:
        pipeline = dali.Pipeline(batch_size=count, num_threads=1, device_id=None, prefetch_queue_depth=1)
        with pipeline:
            node = fn.random.uniform(range=(0, 1))
        (name,) = key_operators(pipeline, [node.source], {}, {}).values()
        pipeline.set_outputs(node)
        pipeline.feed_input(name, random_state(seed, 0, position, count))
        return pipeline.run()[0].as_array().tolist()

    problem = (
        f"DALI {dali.load().__version__} does not key its random operators as jax_loader expects, so batches would "
        f"not be reproducible. Run: {install_command()}"
    )
    try:
        whole = draws(1, 2**40, 3)
        works = whole[1:] == draws(1, 2**40 + 1, 2) and len({*whole, *draws(2, 2**40, 3)}) == 6
    except (RuntimeError, AttributeError, TypeError) as error:
        raise LoaderError(problem) from error
    if not works:
        raise LoaderError(problem)


def feed(pipeline: Any, name: str, tensors: Any) -> None:
    """`feed_input` without its checks, which cost 6 microseconds a sample with the GIL held."""
    backend = pipeline._pipe
    set_input = backend.SetExternalTensorInput if isinstance(tensors, list) else backend.SetExternalTLInput
    set_input(name, tensors, None, False)


def start_run(pipeline: Any) -> None:
    """`schedule_run` without its checks, which define a class on every call."""
    pipeline._pipe.Run()


def finish_run(pipeline: Any) -> list[Any]:
    """`share_outputs` and `release_outputs`, likewise. It waits without the GIL."""
    outputs = pipeline._pipe.ShareOutputs(None)
    pipeline._pipe.ReleaseOutputs()
    return list(outputs)
