"""One process of the job in test_processes.py. It writes down what its own devices were given."""

import argparse
import json
import os
import signal
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jax_loader as jl
from jax_loader.vision._patching import patcher
from tests.image_chats import small_conversations
from tests.support import Counting, numbers

BATCH = 24


def walk(state):
    key, own = jax.random.split(state["key"])
    return {"n": state["n"], "bits": jax.random.bits(own)}, {"key": key, "n": state["n"] + 1}


def documents():
    return jl.from_sequence([{"tokens": np.arange(at * 7 % 23) + 100 * at} for at in range(200)])


def chat(folder, noted=lambda record: record, version=None):
    source = jl.read_manifest(folder / "model/chat.jsonl")
    source = source.map(noted) if version else source
    return source.chat(folder / "model").shuffle().pack(64, strategy="best_fit", window=64, version=version)


def image_chat(folder):
    patches = jl.vision.patches(2, max_patches=4, dtype="uint8")
    source = jl.from_sequence(small_conversations(200)).chat(folder / "seeing", patches=patches)
    return (
        source.select("tokens", "loss_mask", "patches", "grid").shuffle().pack({"tokens": 96, "patches": 12}, window=64)
    )


def loaders(folder, sharding):
    sources = {
        "photos": jl.read_images(folder / "photos").shuffle(),
        "mixture": jl.mix({"a": numbers(17).shuffle(), "b": numbers(5, 100).shuffle()}, {"a": 0.7, "b": 0.3}),
        "stepped": jl.from_step(lambda key: {"key": key, "n": 0}, walk, length=50),
        "windows": documents().explode("tokens").window({"tokens": [-1, 0]}, by="parent", edge="repeat").shuffle(),
        "sampled": numbers(30).sample(np.arange(30)),
        "groups": numbers(50).map(lambda r: {**r, "k": r["x"] % 3}).shuffle().group("k", 4),
        "buckets": documents().shuffle().bucket(lambda r: len(r["tokens"]), [8, 22]).pad(22, buckets=[8]),
        "mixed buckets": jl.mix({"a": numbers(17).shuffle(), "b": numbers(30, 9)}).repeat_each(2).bucket("x", [12, 40]),
        "chat": chat(folder),
        "image chat": image_chat(folder),
        "packed": documents().shuffle().pack(16, window=32),
        "best_fit": documents().cache(folder / "tokens", shard_records=16).shuffle().pack(32, strategy="best_fit"),
    }
    transforms = {"photos": jl.vision.train(48, dtype="uint8")}
    sizes = {"buckets": {8: 2 * BATCH, 22: BATCH}, "mixed buckets": {12: BATCH, 40: 2 * BATCH}}
    return {
        name: s.compiled(sizes.get(name, BATCH), transform=transforms.get(name), sharding=sharding)
        for name, s in sources.items()
    }


def held(array):
    return [[shard.index[0].start or 0, np.asarray(shard.data).tolist()] for shard in array.addressable_shards]


def train(folder, stop, killed_at):
    """A running total stands for the model: it needs a collective, and is saved beside the states."""
    mesh = Mesh(np.array(jax.devices()), ("data",))
    running = loaders(folder, NamedSharding(mesh, PartitionSpec("data")))
    total = jax.jit(lambda: np.int32(0), out_shardings=NamedSharding(mesh, PartitionSpec()))()
    tree = {"total": total, **{name: loader.init(7) for name, loader in running.items()}}
    add = jax.jit(lambda total, pixels: total + pixels.astype("int32").sum())
    with ocp.CheckpointManager(folder / "checkpoints") as manager:
        if manager.latest_step() is not None:
            tree = manager.restore(None, args=ocp.args.StandardRestore(tree))
        for name, loader in running.items():
            loader.check_hosts(tree[name])
        while (step := tree["photos"].step) < stop:
            batches = {}
            for name, loader in running.items():
                batches[name], tree[name] = loader.step(tree[name])
            tree["total"] = add(tree["total"], batches["photos"]["image"])
            report = {"total": int(tree["total"]), "batches": jax.tree.map(held, batches)}
            (folder / f"step {step} of {jax.process_count()} by {jax.process_index()}.json").write_text(
                json.dumps(report)
            )
            if step == killed_at and jax.process_index() == 2:
                os.kill(os.getpid(), signal.SIGKILL)
            if step % 2:
                manager.save(step, args=ocp.args.StandardSave(tree))
                manager.wait_until_finished()


def failure_of(action):
    try:
        action()
    except (ValueError, jl.LoaderError) as error:
        return str(error)


def probe(folder):
    """On 4 processes of 2 devices."""
    me, devices, report = jax.process_index(), np.array(jax.devices()), {}
    by_rows = NamedSharding(Mesh(devices, ("data",)), PartitionSpec("data"))
    meshes = {
        "data": Mesh(devices, ("data",)),
        "model across hosts": Mesh(devices.reshape(2, 4), ("data", "model")),
        "model first": Mesh(devices.reshape(2, 4), ("model", "data")),
        "interleaved": Mesh(devices.reshape(4, 2).T.ravel(), ("data",)),
    }
    for name, mesh in meshes.items():
        items = Counting(100)
        loader = jl.from_sequence(items).compiled(16, sharding=NamedSharding(mesh, PartitionSpec("data")), prefetch=0)
        report[name] = {"held": held(loader.step(loader.init())[0]["x"]), "reads": sorted(items.reads)}
    for count in (97, 3):
        loader = (
            numbers(count, 1)
            .shuffle()
            .compiled(16, sharding=by_rows, last_batch="pad", transform=lambda s: {"x": s["x"] * 1})
        )
        sums = [[int(batch[name].sum()) for name in ("valid", "x")] for batch, _ in loader.epoch(loader.init())]
        report[f"evaluating {count}"] = [len(sums), *np.sum(sums, axis=0).tolist()]
    for name, source, seed in ("files", numbers(10 + (me == 2)), 0), ("seed", numbers(10), int(me == 3)):
        loader = source.compiled(8, sharding=by_rows)
        report[f"other {name}"] = failure_of(lambda loader=loader, seed=seed: loader.check_hosts(loader.init(seed)))
    tokenised = []
    packed = chat(folder, lambda record: tokenised.append(1) or record, 1).compiled(16, sharding=by_rows, prefetch=0)
    origins = [packed.origins(packed.seek(packed.init(), step=step)) for step in range(8)]
    tokenised.clear()
    list(packed.iterate(packed.init(), 8))
    report["share tokenised"] = len(tokenised) / sum(len(row) for batch in origins for row in batch)
    seeing = image_chat(folder).compiled(8, sharding=by_rows, prefetch=0)
    _, state = seeing.step(seeing.init())
    with mock.patch.object(patcher, "resized", wraps=patcher.resized) as decode:
        own = held(seeing.step(seeing.seek(state, step=5))[0]["grid"])
    report["decoded and held"] = decode.call_count, sum(int(np.array(rows).any(-1).sum()) for _, rows in own)
    chooser = jl.from_sequence(items := Counting(100)).shuffle().compiled(8, sharding=by_rows, host="origin")
    batch, _ = chooser.step(chooser.init(), indices=np.arange(90, 10, -10))
    report["chosen"] = [items.reads, [origin.index for origin in batch["origin"]], held(batch["x"])]
    report["no sharding"] = failure_of(numbers(10).compiled(8).init)
    loader = numbers(20).shuffle().compiled(8, sharding=by_rows)
    traced, _ = jax.jit(lambda loader, state: loader.step(state))(loader, loader.init())
    report["traced"] = [held(traced["x"]), held(loader.step(loader.init())[0]["x"])]
    report["shown"] = repr(loader.show(loader.init()))
    (folder / f"probe by {me}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    for option in "--stop", "--killed-at", "--processes", "--process-id":
        parser.add_argument(option, type=int)
    parser.add_argument("--coordinator", required=True)
    args = parser.parse_args()
    jax.distributed.initialize(
        args.coordinator, args.processes, args.process_id, coordinator_bind_address=args.coordinator
    )
    if args.killed_at:
        probe(args.folder)
    train(args.folder, args.stop, args.killed_at)
