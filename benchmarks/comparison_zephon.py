"""What Zephon does when a run is resumed: `python -m benchmarks.comparison_zephon`. Its ranks run one after another."""

import itertools
import json
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orbax.checkpoint as ocp
from zephon import Pipeline
from zephon.io import Dataset
from zephon.work import MixtureSpec, StaticMixtureWorkSource

_LANES, _BEFORE, _AFTER = 2, 16, 32  # Rows on each side of the checkpoint.


class Run(NamedTuple):
    folder: Path
    batch_size: int = 4
    threads: int = 1
    packed: bool = False
    ranks: int = 1


def opened(run: Run, rank: int = 0) -> Any:
    data = Dataset.from_path("data", str(run.folder / "data"))
    work = StaticMixtureWorkSource([data], MixtureSpec({"data": 1.0}), chunk_size=64, seed=1, shuffle_within_shard=True)
    pipeline = Pipeline(work).map_transform(lambda record: record, parallelism=run.threads)
    if run.packed:
        pipeline = pipeline.pack_flat(8, algorithm="wrap")
    hosts = {"world_size": run.ranks, "global_rank": rank, "aggregate_dir": tempfile.mkdtemp(dir=run.folder)}
    return pipeline.batch(run.batch_size).options(canonical_replicas=_LANES, **hosts)


def rows_of(batches: Any, run: Run, count: int) -> list[list[int]]:
    taken = itertools.islice(batches, count // run.batch_size // run.ranks)
    return sorted([int(token) for token in it.payload["input_ids"]] for batch in taken for it in batch.records)


def undisturbed(run: Run) -> tuple[Any, list[list[int]]]:
    batches = iter(pipeline := opened(run))
    rows_of(batches, run, _BEFORE)
    return pipeline.checkpoint(), rows_of(batches, run, _AFTER)


def resumed(run: Run, saved: Any, expected: list[list[int]]) -> str:
    found = []
    try:
        for rank in range(run.ranks):
            (pipeline := opened(run, rank)).restore(saved)
            found += rows_of(iter(pipeline), run, _AFTER)
    except (ValueError, RuntimeError) as error:
        return f"refuses: {error}"
    return "yes" if sorted(found) == expected else "no"


def through_orbax(run: Run, saved: Any, expected: list[list[int]]) -> str:
    with ocp.StandardCheckpointer() as checkpointer:
        try:
            checkpointer.save(path := run.folder / "saved", tree := {"data": saved})
            checkpointer.wait_until_finished()
            restored = checkpointer.restore(path, tree)["data"]
        except (ValueError, TypeError) as error:
            return f"no: {error}"
    return resumed(run, restored, expected)


def main(folder: Path) -> None:
    (folder / "data").mkdir()
    for shard, numbers in enumerate(np.arange(1024).reshape(4, -1).tolist()):
        lines = (json.dumps({"input_ids": [number] * (1 + number % 5)}) + "\n" for number in numbers)
        (folder / f"data/{shard}.jsonl").write_text("".join(lines))
    run, packed = Run(folder), Run(folder, packed=True)
    plain = undisturbed(run)
    print("Resumes:", resumed(run, *plain))
    print("With more threads:", resumed(run._replace(threads=2), *plain))
    print("At half the batch size:", resumed(run._replace(batch_size=2), *plain))
    print("On two ranks:", resumed(run._replace(ranks=2), *plain))
    print("On two ranks after packing:", resumed(packed._replace(ranks=2), *undisturbed(packed)))
    print("Through Orbax:", through_orbax(run, *plain))
    print("Batches hold:", type(next(iter(opened(packed))).to_training()["input_ids"]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
