"""Feeds and runs one DALI pipeline on one device, for several threads at once.

DALI returns runs in the order in which they were fed, so each thread waits for the run before its own. After an error
the pipeline is unusable, and runs that were queued behind it are fed again to a new one.
"""

import contextlib
import re
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import CancelledError
from typing import Any

from jax_loader._base.byte_ranges import ByteRanges
from jax_loader._base.errors import BadRecord, LoaderError, SetupError
from jax_loader._base.threads import Latch, Lock
from jax_loader._transform import c_api, keying
from jax_loader._transform.dali import dali, dali_reason
from jax_loader._transform.graph import Graph
from jax_loader._transform.tensors import Files, as_tensors, form_of

_OUT_OF_MEMORY = (
    "DALI ran out of GPU memory. JAX takes 75% of it at start-up, and DALI must fit in the rest. Set "
    "XLA_PYTHON_CLIENT_MEM_FRACTION=0.6 before the program starts, or lower the batch size or prefetch. DALI said: "
)


_NAMED_SAMPLE = re.compile(r"Failed to decode sample #(\d+)")
_NO_VIDEO_DECODER = re.compile("Failed to create video decoder|not supported by (NVDEC|the GPU variant)")
_building = Lock()  # Pipelines of one graph share its Python operators.
_in_flight: set[Latch] = set()


def wait_for_runs() -> None:
    """A thread that is inside DALI when the interpreter ends aborts the process."""
    for done in _in_flight.copy():
        done.wait()


@contextlib.contextmanager
def inside_dali() -> Iterator[None]:
    """Makes `wait_for_runs` wait for the block."""
    done = Latch()
    try:
        _in_flight.add(done)
        yield
    finally:
        done.open()
        _in_flight.discard(done)


def translated(error: Exception, gpu: int | None, what: str = "the transform failed") -> Exception:
    """DALI's error as the machine's fault, or else as some row's."""
    reason = dali_reason(error)
    signs = "bad_alloc", "out of memory", "Can't allocate", "cudaErrorMemoryAllocation"
    exhausted = isinstance(error, MemoryError) or any(sign in reason for sign in signs)
    if exhausted:
        return LoaderError(("DALI ran out of memory: " if gpu is None else _OUT_OF_MEMORY) + reason)
    if gpu is not None and "CUDA" in reason:
        return LoaderError(f"DALI failed on GPU {gpu}: {reason}")
    if gpu is not None and _NO_VIDEO_DECODER.search(reason):
        return SetupError(
            f"GPU {gpu} has no decoder for this video: NVDEC's codecs differ between models. Convert it: "
            f"ffmpeg -i INPUT -c:v libx264 -pix_fmt yuv420p OUTPUT.mp4. DALI said: {reason}"
        )
    bad = BadRecord(f"{what}: {reason}")
    if sample := _NAMED_SAMPLE.search(reason):
        bad.row = int(sample[1])
    return bad


class _RunQueue:
    """A pipeline and its runs in flight, which finish in the order in which they were fed."""

    def __init__(self, pipeline: Any, forms: tuple[Any, ...], most_rows: int) -> None:
        self.pipeline, self.forms, self.most_rows = pipeline, forms, most_rows
        self.handle = c_api.is_usable() and c_api.handle_of(pipeline)
        # The inputs of each run not yet collected. DALI has not copied them, so they live as long as it may read them.
        self.pending: deque[Any] = deque()
        pipeline.pending = self.pending
        self.broken = False
        self.last = Latch()
        self.last.open()


class Runner:
    """While one thread waits for its run, the next feeds its own, so DALI's threads never idle between batches."""

    def __init__(self, graph: Graph, capacity: int, threads: int, gpu: int | None) -> None:
        self._graph, self._capacity, self._threads, self._gpu = graph, capacity, threads, gpu
        self._spare_states: dict[int, list[keying.RandomStates]] = {capacity: []}  # Only for runs of full size.
        self._feeding = Lock()
        self._queue: _RunQueue | None = None
        self._closed = False

    def run(self, inputs: Mapping[str, Any], seed: int, position: int, count: int) -> list[Any]:
        """DALI's outputs for `count` rows at consecutive positions. They are never overwritten."""
        spare = self._spare_states.get(count, [])
        try:
            states = spare.pop()
        except IndexError:
            states = keying.RandomStates(self._graph.random_states, count)
        tensors = {name: self._as_fed(name, data) for name, data in inputs.items()} | states.tensors(seed, position)
        outputs = self._run(tensors, tuple(map(form_of, inputs.values())), count)
        spare.append(states)  # Not after a failure, when DALI may still be reading them.
        return outputs

    def _run(self, tensors: Mapping[str, Any], forms: tuple[Any, ...], count: int) -> list[Any]:
        queue: _RunQueue | None
        while True:
            done = Latch()
            try:
                _in_flight.add(done)
                queue, earlier = self._feed(tensors, forms, count, done)
                earlier.wait()
                if queue.pending[0] is tensors:
                    return self._collect(queue)
                queue.broken = True  # An earlier run failed or was interrupted, so this one goes to a new pipeline.
            finally:
                done.open()
                _in_flight.discard(done)
                queue = None  # A failure's traceback must not keep the pipeline's threads.

    def _as_fed(self, name: str, data: Any) -> Any:
        direct = isinstance(data, Files | ByteRanges) and name in self._graph.only_parsed and c_api.is_usable()
        return c_api.TensorList(data) if direct else as_tensors(data)

    def _feed(
        self, tensors: Mapping[str, Any], forms: tuple[Any, ...], count: int, done: Latch
    ) -> tuple[_RunQueue, Latch]:
        with self._feeding:
            if self._closed:
                raise CancelledError
            queue = self._queue
            if queue is None or queue.broken or queue.forms != forms or count > queue.most_rows:
                self._capacity = max(self._capacity, count)  # A smaller last batch may be divided differently.
                most_rows = count if self._graph.bound_by_first_run else self._capacity
                queue = self._queue = _RunQueue(self._build(), forms, most_rows)
            try:
                queue.pending.append(tensors)
                for name, data in tensors.items():
                    if isinstance(data, c_api.TensorList):
                        data.feed(queue.handle, name)
                    else:
                        keying.feed(queue.pipeline, name, data)
                keying.start_run(queue.pipeline)
            except BaseException:
                self._queue = None  # Half a batch is queued. Runs before it are sound.
                raise
            earlier, queue.last = queue.last, done
            return queue, earlier

    def _collect(self, queue: _RunQueue) -> list[Any]:
        try:
            outputs = keying.finish_run(queue.pipeline)
            queue.pending.popleft()
            return outputs
        except BaseException as error:
            queue.broken = True
            if isinstance(error, Exception):
                raise translated(error, self._gpu) from error.with_traceback(None)
            raise
        finally:
            del queue  # Nor through this frame, or DALI's.

    def _build(self) -> Any:
        pipeline = dali.Pipeline(
            batch_size=self._capacity,
            num_threads=self._threads,
            device_id=self._gpu,
            seed=0,
            exec_dynamic=True,  # The older executor reuses the buffers of batches that users still hold.
            prefetch_queue_depth=1,
        )
        pipeline.set_outputs(*self._graph.computed.values())
        for node in self._graph.side_effects:
            pipeline.add_sink(node)
        try:
            with _building:
                pipeline.build()
        except (RuntimeError, MemoryError) as error:
            fault = translated(error, self._gpu)
            raise (
                ValueError(f"DALI cannot build the transform: {dali_reason(error)}")
                if isinstance(fault, BadRecord)
                else fault
            ) from error
        return pipeline

    def close(self) -> None:
        """Runs in flight keep their pipeline until they end."""
        self._closed = True
        self._queue = None
