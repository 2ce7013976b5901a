"""Shows the loader each operator that a dynamic transform runs. All use of dynamic mode's private API is in this file.

DALI has no hook for this, so three of its methods are wrapped. Outside a transform they do what they did before.
"""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jax_loader._transform.dali import dali, ndd
from jax_loader._transform.recording import current_call


class Step(NamedTuple):
    """One operator, about to run."""

    name: str  # As users write it.
    schema: Any
    backend: str
    constants: dict[str, Any]  # A change counts until the operator has been built.
    inputs: Sequence[Any]
    arguments: Mapping[str, Any]
    rows: int | None  # `None` for single tensors.
    build: Callable[[], None]
    run: Callable[[Sequence[Any], Mapping[str, Any], int | None], Any]


def _name(operator: Any) -> str:
    return "ndd." + getattr(operator, "_fn_path", operator._op_path)


@functools.cache
def install() -> None:
    base = ndd._ops.Operator
    process, run, pull = base._process_params.__func__, base._run, ndd.ExternalSource.__call__

    def keyed_process(operator: Any, backend: str, device: Any, rows: int | None, *inputs: Any, **given: Any) -> Any:
        if (call := current_call.get()) is None:
            return process(operator, backend, device, rows, *inputs, **given)
        call.check_mode()
        rng = given.pop("rng", None)
        converted, arguments = process(operator, backend, device, rows, *inputs, **given)
        if operator._has_random_state_arg:
            arguments["_random_state"] = call.random_state(_name(operator), rng, rows)
        return converted, arguments

    def checked_run(operator: Any, context: Any, *inputs: Any, batch_size: int | None = None, **arguments: Any) -> Any:
        def proceed(inputs: Sequence[Any], arguments: Mapping[str, Any], rows: int | None) -> Any:
            return run(operator, context, *inputs, batch_size=rows, **arguments)

        if (call := current_call.get()) is None:
            return proceed(inputs, arguments, batch_size)
        described = _name(operator), operator._schema, operator._backend, operator._init_args
        build = functools.partial(operator._init_backend, context, inputs, arguments)
        try:
            return call.run(Step(*described, inputs, arguments, batch_size, build, proceed))
        except BaseException:
            _release(operator)
            raise

    def checked_pull(source: Any, *args: Any, **kwargs: Any) -> Any:
        if call := current_call.get():
            call.refuse_external_source()
        return pull(source, *args, **kwargs)

    base._process_params, base._run = classmethod(keyed_process), checked_run
    ndd.ExternalSource.__call__ = functools.wraps(pull)(checked_pull)


def _release(operator: Any) -> None:
    """Lets an operator that has failed be freed, with its decoder and its batch.

    DALI keeps it in a finaliser of its call, which puts it back in its cache. A random one keeps that call in turn.
    """
    operator._last_invocation, operator._cache = None, weakref.WeakValueDictionary()


def storage(data: Any) -> Any:
    """The backend's tensor, or list of them, behind a `Tensor` or a `Batch`."""
    return data.evaluate()._storage


def batch_of(tensors: Any) -> Any:
    """From the backend's tensors on the host, without a copy."""
    listed = isinstance(tensors, list)
    return ndd.as_batch(
        dali.tensors.TensorListCPU(tensors, tensors[0].layout(), contiguous=False) if listed else tensors
    )


def finished(batch: Any) -> Any:
    """Its storage, once the GPU has written it."""
    tensors = storage(batch)
    if batch.device.device_type == "gpu":
        ndd.EvalContext.current().cuda_stream.synchronize()
    return tensors


def forget_operators(context: Any) -> None:
    """They are in a cycle with the context's cache, and each random one holds its last batch."""
    context._instance_cache.clear()
