"""What four loaders do when a run is resumed. Each cell of the table is the outcome of trying it."""

from __future__ import annotations

import itertools
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import jax_loader as jl
from benchmarks.harness import Setting, alone
from benchmarks.job import by_rows, job_of
from benchmarks.results import Result

_RECORDS, _BEFORE, _AFTER = 96, 16, 32  # Rows, in all and on each side of the checkpoint.


class Run(NamedTuple):
    folder: Path
    batch_size: int = 8  # Over all hosts.
    workers: int = 1
    packed: bool = False
    saved: Any = None


class Opened(NamedTuple):
    batches: Iterator[dict[str, Any]]  # With `id`, and with `draw`, which stands for augmentation.
    save: Callable[[], Any]


def _record(number: int, rng: Any, packed: bool) -> dict[str, Any]:
    shape = (1 + number % 5,) * packed
    return {"id": np.full(shape, number, np.int32), "draw": np.full(shape, rng.integers(2**30), np.int32)}


def ours(run: Run) -> Opened:
    source = jl.from_sequence(range(_RECORDS * 4)).shuffle()
    source = source.random_map(lambda record, rng: _record(record["value"], rng, run.packed))
    source = source.pack(8) if run.packed else source
    loader = source.compiled(run.batch_size, workers=run.workers, sharding=by_rows())
    iterator = loader.iterator(run.saved or loader.init(1))
    return Opened(iterator, lambda: iterator.state)


def grain_loader(run: Run) -> Opened:
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    data = grain.MapDataset.range(_RECORDS * 4).seed(1).shuffle().random_map(partial(_record, packed=run.packed))
    shard = grain.sharding.ShardByJaxProcess()
    if run.packed:  # `ElasticIterator` rules out packers, so each host packs its own slice.
        own = data[shard.shard_index :: shard.shard_count].to_iter_dataset()
        rows = grain.experimental.ConcatThenSplitIterDataset(own, length_struct={"id": 8, "draw": 8})
        iterator = iter(rows.batch(run.batch_size // shard.shard_count))
    else:
        processes = grain.MultiprocessingOptions(run.workers)
        iterator = iter(
            grain.experimental.ElasticIterator(data, run.batch_size, shard, multiprocessing_options=processes)
        )
    if run.saved:
        iterator.set_state(run.saved)
    return Opened(iterator, iterator.get_state)


def dali_iterator(run: Run) -> Opened:
    from nvidia.dali import Pipeline, fn, types
    from nvidia.dali.plugin.jax import DALIGenericIterator

    host, hosts = jax.process_index(), jax.process_count()
    options = {"seed": 1, "enable_checkpointing": True, "checkpoint": run.saved}
    with (pipeline := Pipeline(run.batch_size // hosts, run.workers, None, **options)):
        files = {"files": [str(run.folder / "record")] * _RECORDS, "labels": list(range(_RECORDS))}
        _, number = fn.readers.file(**files, shuffle_after_epoch=True, shard_id=host, num_shards=hosts, name="files")
        pipeline.set_outputs(number, fn.random.uniform(range=(0, 2**30), dtype=types.INT32))
    iterator = DALIGenericIterator([pipeline], ["id", "draw"], reader_name="files")
    return Opened(iterator, lambda: iterator.checkpoints()[0])


class _TorchRecords:
    def __len__(self) -> int:
        return _RECORDS

    def __getitem__(self, number: int) -> dict[str, Any]:
        import torch

        return {"id": number, "draw": torch.randint(2**30, ())}


def torch_loader(run: Run) -> Opened:
    import torch
    from torchdata.stateful_dataloader import StatefulDataLoader
    from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

    torch.manual_seed(1)
    sampler = StatefulDistributedSampler(data := _TorchRecords(), hosts := jax.process_count(), jax.process_index())
    options = {"sampler": sampler, "num_workers": run.workers, "multiprocessing_context": "spawn"}
    loader = StatefulDataLoader(data, run.batch_size // hosts, **options)
    if run.saved:
        loader.load_state_dict(run.saved)
    return Opened(iter(loader), loader.state_dict)


Library = Callable[[Run], Opened]
Rows = list[tuple[Any, Any]]


def _rows(batches: Iterator[dict[str, Any]], steps: int) -> Rows:
    def own(values: Any) -> list[Any]:
        return np.asarray(values.addressable_data(0) if isinstance(values, jax.Array) else values).tolist()

    return [row for it in itertools.islice(batches, steps) for row in zip(own(it["id"]), own(it["draw"]), strict=True)]


def undisturbed(library: Library, run: Run) -> tuple[Any, Rows]:
    """The state at the checkpoint, and the rows after it."""
    batches, save = library(run)
    _rows(batches, _BEFORE // run.batch_size)
    return save(), _rows(batches, _AFTER // run.batch_size)


def resumed(library: Library, run: Run) -> Rows | None:
    try:
        return _rows(library(run).batches, _AFTER // run.batch_size)
    except (AssertionError, ValueError, RuntimeError):
        return None


def plain_orbax(library: Library, run: Run) -> bool:
    import orbax.checkpoint as ocp

    with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
        try:
            checkpointer.save(path := Path(folder, "saved"), tree := {"data": run.saved})
            checkpointer.wait_until_finished()
            restored = checkpointer.restore(path, tree)["data"]
        except (ValueError, TypeError):
            return False
    return resumed(library, run._replace(saved=restored)) == resumed(library, run)


def gives_jax_arrays(library: Library, run: Run) -> bool:
    return isinstance(next(library(run).batches)["id"], jax.Array)


def _column(library: Library, folder: Path) -> dict[str, str]:
    def verdict(found: Rows | None, expected: Rows) -> str:
        if found is None:
            return "refuses"
        if sorted(found) == sorted(expected):
            return "yes"
        return "records only" if sorted(row[0] for row in found) == sorted(row[0] for row in expected) else "no"

    def on_two_hosts(run: Run) -> str:
        saved, expected = alone(partial(undisturbed, library, run))
        with job_of(2, folder) as everywhere:
            first, second = everywhere(resumed, library, run._replace(saved=saved))
        return verdict(first and second and first + second, expected)

    saved, expected = alone(partial(undisturbed, library, run := Run(folder)))
    again = run._replace(saved=saved)
    changes = {
        "Resumes with the same records and random draws": again,
        "The same, with another number of workers or threads": again._replace(workers=2),
        "The same, at another batch size": again._replace(batch_size=4),
    }
    cells = {what: verdict(alone(partial(resumed, library, own)), expected) for what, own in changes.items()}
    cells["The same, on another number of hosts"] = on_two_hosts(run)
    packing = on_two_hosts(run._replace(packed=True)) if library in (ours, grain_loader) else "has no packer"
    trials = {"Orbax saves its state with no handler": plain_orbax, "Batches are `jax.Array`s": gives_jax_arrays}
    cells["The same, on another number of hosts after packing"] = packing
    return cells | {what: "yes" if alone(partial(trial, library, again)) else "no" for what, trial in trials.items()}


def comparison(at: Setting) -> Result:
    (at.scratch / "record").write_bytes(b"record")
    libraries = {"jax_loader": ours, "Grain": grain_loader, "DALI's iterator": dali_iterator, "PyTorch": torch_loader}
    columns = [_column(library, at.scratch) for library in libraries.values()]
    rows = [["", *libraries], ["---"] * 5, *([what, *(column[what] for column in columns)] for what in columns[0])]
    return Result([], table="\n".join(f"| {' | '.join(row)} |" for row in rows))
