"""Writes each record's string id once beside its prediction, on any number of hosts: a file for each."""

import argparse
import json
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jax_loader as jl


@jax.jit
def predict(features):
    """Stands for your model."""
    return features.argmax(-1)


def own_rows(array):
    """This host's rows, in the order of the fields in `host=`. Replicas hold the same rows."""
    shards = {shard.index[0].start or 0: shard.data for shard in array.addressable_shards}
    return np.concatenate([shards[start] for start in sorted(shards)])


def main(manifest, out, batch_size):
    sharding = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), PartitionSpec("data"))
    source = jl.read_manifest(manifest).select("id", "features")
    loader = source.compiled(batch_size, sharding=sharding, last_batch="pad", host=("id", "valid"))
    out.mkdir(parents=True, exist_ok=True)
    with open(out / f"predictions-{jax.process_index()}.jsonl", "w", encoding="utf-8") as file:
        for batch, _ in loader.epoch(loader.init()):
            predictions, real = own_rows(predict(batch["features"])), batch["valid"]
            for id_, prediction in zip(batch["id"][real].tolist(), predictions[real].tolist(), strict=True):
                print(json.dumps({"id": id_, "prediction": prediction}), file=file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", help='JSON Lines with "id" and "features"')
    parser.add_argument("out", type=Path)
    parser.add_argument("--batch-size", type=int, default=12)
    parser.add_argument("--coordinator", help="the first process's address and port, if there are several")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--process-id", type=int)
    args = parser.parse_args()
    if address := args.coordinator:
        jax.distributed.initialize(address, args.processes, args.process_id, coordinator_bind_address=address)
    main(args.manifest, args.out, args.batch_size)
