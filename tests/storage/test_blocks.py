import pickle
import threading
import time
import weakref

import numpy as np
import pytest

from jax_loader._base.threads import run_all
from jax_loader._storage.blocks import BlockCache


def get(cache, key, loads, rows=None):
    return cache.get(key, lambda: loads.append(key) or np.full(100, key, np.uint8), len, rows)


def test_caches_share_one_budget_and_drop_the_least_recent(limit):
    limit("block_cache_bytes", 300)
    first, second, loads = BlockCache("a"), BlockCache("b"), []
    for cache, key in (first, 1), (first, 2), (second, 1), (first, 1), (second, 3), (first, 1), (first, 2):
        assert get(cache, key, loads)[0] == key
    assert loads == [1, 2, 1, 3, 2]


def test_a_block_that_holds_a_cache_gives_back_the_bytes_of_both(limit):
    limit("block_cache_bytes", 200)
    outer, loads = BlockCache("outer"), []

    def holder():
        get(inner := BlockCache("inner"), 0, loads)
        return inner

    held = outer.get("holder", holder, lambda _: 100)
    get(held, 0, loads)
    del held
    for key in 1, 2, 1, 2:
        get(outer, key, loads)
    assert loads == [0, 1, 2]


def test_blocks_go_with_their_cache_and_are_not_pickled():
    cache, loads = BlockCache("a"), []
    block = weakref.ref(get(cache, 1, loads))
    get(pickle.loads(pickle.dumps(cache)), 1, loads)
    assert loads == [1, 1]
    assert block() is not None
    del cache
    assert block() is None


def test_threads_that_ask_together_load_once_and_survive_a_failure():
    cache, loads, barrier = BlockCache("a"), [], threading.Barrier(6)

    def load():
        loads.append(None)
        time.sleep(0.02)
        if len(loads) == 1:
            raise OSError
        return b"block"

    def ask(_):
        barrier.wait()
        try:
            return cache.get(0, load, len)
        except OSError:
            return b"failed"

    assert sorted(run_all(ask, range(6))) == [b"block"] * 5 + [b"failed"]
    assert len(loads) == 2


@pytest.mark.parametrize("rows", [1, None])
def test_thrashing_is_reported_once(limit, rows):
    limit("block_cache_bytes", 300)
    cache = BlockCache("data.parquet", 1000)
    with pytest.warns(UserWarning, match=r"data\.parquet.*shuffle\(block=1000\)") as caught:
        for key in np.random.default_rng(0).integers(0, 20, 500).tolist():
            get(cache, key, [], rows)
    assert len(caught) == 1


def test_many_epochs_in_order_are_not_thrashing(limit):
    limit("block_cache_bytes", 300)
    cache, loads = BlockCache("data.parquet", 50), []
    for key in list(range(20)) * 10:
        get(cache, key, loads, rows=50)
    assert len(loads) == 200
