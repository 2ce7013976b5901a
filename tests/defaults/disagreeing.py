"""One of two processes. It prints what became of each way in which hosts can disagree."""

import json
import sys

import jax
import numpy as np
from jax.experimental import multihost_utils

import jax_loader as jl
from tests.support import numbers


def outcome(source, seed=0, size=8, **options):
    rows = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("data",)), jax.P("data"))
    try:
        with source.compiled(size, sharding=rows, **options) as loader:
            return [batch["x"].addressable_data(0).shape for batch, _ in loader.iterate(loader.init(seed), 4)]
    except jl.LoaderError as error:
        return str(error)


def shaped(groups):
    records = [{"g": group, "x": np.zeros(2 + group)} for group in groups]
    return jl.from_sequence(records)


if __name__ == "__main__":
    address, me = sys.argv[2], int(sys.argv[6])
    jax.distributed.initialize(address, 2, me, coordinator_bind_address=address)
    found = {"alone": outcome(numbers(16), size=2) if me else None}
    multihost_utils.sync_global_devices("one host has gone on without the other")
    found |= {
        "same": outcome(numbers(16).shuffle(), 3),
        "seeds": outcome(numbers(16).shuffle(), me, size=4),
        "first shapes": outcome(shaped([0] * 4 + [1] * 4).group("g", 4)),
        "later shapes": outcome(shaped([0] * 12 + [1] * 4)),
    }
    print(json.dumps(found))
    multihost_utils.sync_global_devices("both have finished")
