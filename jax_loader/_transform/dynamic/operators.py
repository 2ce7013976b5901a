"""Runs one operator of a dynamic transform: refuses it if it cannot be exact, and shields decoders from bad files."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from jax_loader._base.errors import BadRecord
from jax_loader._images.recoding import repaired
from jax_loader._transform import purity
from jax_loader._transform.dali import ndd
from jax_loader._transform.dynamic.hooks import Step, batch_of, storage
from jax_loader._transform.purity import Inexact
from jax_loader._transform.runner import translated
from jax_loader._transform.screening import PREPARED_ON_ONE_THREAD, ImageScreen, check_sounds
from jax_loader._transform.tensors import as_tensors


def refusal(name: str, problem: str) -> Inexact:
    return Inexact(f"The transform cannot use {name}: it {problem}")


def check_operator(step: Step, *, on_gpu: bool, hardware_decoding: bool) -> None:
    name, given = step.schema.Name(), {**step.constants, **step.arguments}
    if step.schema.IsStateful() and not step.schema.HasRandomStateArg():
        raise refusal(step.name, purity.own_position(step.name))
    problem = purity.across_rows(name, whole_batch=bool(given.get("batch")), has_shape=given.get("shape") is not None)
    if problem and step.rows is not None:
        raise refusal(step.name, problem)
    if step.backend != "cpu" and not on_gpu:
        raise Inexact(
            f"The transform puts {step.name} on the GPU, but this loader runs it on the CPU. "
            "Use device=jl.decoder_device(), and call .gpu() only if that is 'gpu'"
        )
    uses_hardware = step.backend == "mixed" and purity.is_decoder(name, "image") and not hardware_decoding
    if uses_hardware and step.constants.setdefault("hw_decoder_load", 0.0):
        raise refusal(step.name, f"has hw_decoder_load={step.constants['hw_decoder_load']:g}, {purity.ON_HARDWARE}")


def run_operator(step: Step, files_of: Callable[[Any], list[Any]], screen: ImageScreen, gpu: int | None) -> Any:
    """A failure to build it is the program's fault, and a failure to run it some row's."""
    step.build()
    try:
        if purity.is_decoder(step.schema.Name(), "image"):
            return _decode(step, files_of(step.inputs[0]), screen)
        if purity.is_decoder(step.schema.Name(), "audio"):
            check_sounds(files_of(step.inputs[0]))
        return step.run(step.inputs, step.arguments, step.rows)
    except (RuntimeError, ValueError, IndexError, MemoryError) as error:
        raise translated(error, gpu, f"{step.name} failed") from error


def _decode(step: Step, files: Sequence[Any], screen: ImageScreen) -> Any:
    try:
        screened, safe = screen.screened(files)
        unchanged = all(map(operator.is_, screened, files))
        return _decode_screened(step, step.inputs[0] if unchanged else _as_input(step, screened), safe)
    except (BadRecord, RuntimeError):
        if len(files) > 1 or not (other := repaired(bytes(files[0]))):
            raise
        screened, safe = screen.screened([other])
        return _decode_screened(step, _as_input(step, screened), safe)


def _as_input(step: Step, files: Sequence[Any]) -> Any:
    return ndd.as_tensor(as_tensors(files)[0]) if step.rows is None else batch_of(as_tensors(files))


def _decode_screened(step: Step, encoded: Any, safe: bool) -> Any:
    inputs = [encoded, *step.inputs[1:]]
    if step.rows is None:
        return step.run(inputs, step.arguments, None)
    if step.rows <= PREPARED_ON_ONE_THREAD or (safe and not purity.asks_for_a_window(step.schema.Name())):
        return step.run(inputs, step.arguments, step.rows)
    images = []
    for start in range(0, step.rows, PREPARED_ON_ONE_THREAD):
        rows = slice(start, stop := min(start + PREPARED_ON_ONE_THREAD, step.rows))
        arguments = {name: _cut(batch, rows) for name, batch in step.arguments.items()}
        (decoded,) = step.run([_cut(batch, rows) for batch in inputs], arguments, stop - start)
        images += decoded
    return (type(decoded)(images, decoded.layout(), contiguous=False),)


def _cut(batch: Any, rows: slice) -> Any:
    """DALI's own `Batch.select` gives every row for a slice."""
    return batch_of(list(storage(batch))[rows])
