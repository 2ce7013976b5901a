import itertools
from collections import Counter

import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jax_loader as jl
from jax_loader._plan.permutation import Keys, low_bits, permute, permute_halves
from jax_loader._state.keys import fold
from tests import model
from tests.support import numbers, run

SURPRISE = 1e-4  # All of these are seeded, so a pass is a pass for ever.


def orders(size, epochs, seed=0, **options):
    loader = numbers(size).shuffle(**options).compiled(size * epochs)
    return np.asarray(loader.step(loader.init(seed))[0]["x"]).reshape(epochs, size)


def one_key(key):
    return Keys(tuple(np.array([word], np.uint32) for word in key), None)


def test_fold_is_threefry():
    expected = jax.extend.random.threefry_2x32(np.array([7, 2**32 - 1], np.uint32), np.array([3, 9], np.uint32))
    assert fold((7, 2**32 - 1), (3, 9)) == tuple(expected.tolist())


@pytest.mark.parametrize("size", [1, 2, 3, 255, 256, 257, 258, 511, 513, 1024, 1025, 70_001])
@pytest.mark.parametrize("block", [None, 1, 7, 64])
def test_each_epoch_is_a_permutation(size, block):
    assert (np.sort(orders(size, 3, block=block), axis=1) == np.arange(size)).all()


@pytest.mark.parametrize("size", [3, 4, 5])
def test_small_permutations_are_uniform_over_epochs_and_seeds(size):
    loader = numbers(size).shuffle().compiled(size)
    by_seed = [[origin.index for origin in loader.origins(loader.init(seed))] for seed in range(1500)]
    for drawn in (orders(size, 24_000).tolist(), by_seed):
        seen = Counter(map(tuple, drawn))
        assert stats.chisquare([seen[order] for order in itertools.permutations(range(size))]).pvalue > SURPRISE


@pytest.mark.parametrize("size", [200, 257, 1000])
def test_no_pattern_between_neighbours_or_epochs(size):
    drawn = orders(size, 2000)
    for gap in (1, 2, 16, 32):
        # Places that differ in one half only are where a Feistel network is weakest.
        steps = (drawn[:, gap:] - drawn[:, :-gap]) % size
        assert stats.chisquare(np.bincount(steps.ravel(), minlength=size)[1:]).pvalue > SURPRISE
    assert stats.chisquare(np.bincount(((drawn[1:] - drawn[:-1]) % size).ravel())).pvalue > SURPRISE
    assert stats.chisquare(np.bincount(((drawn - np.arange(size)) % size).ravel())).pvalue > SURPRISE
    assert (
        stats.chisquare(
            np.bincount(drawn[:, 0] * 10 // size), np.bincount(np.arange(size) * 10 // size) * 2000 / size
        ).pvalue
        > SURPRISE
    )


def test_seeds_and_epochs_give_unrelated_orders():
    drawn = np.concatenate([orders(5000, 3, seed) for seed in (0, 1, 2, 2**32, 2**32 + 1)])
    assert np.abs(np.corrcoef(drawn) - np.eye(len(drawn))).max() < 0.06


@pytest.mark.parametrize("seed", range(5))
def test_the_first_batch_of_sorted_data_has_every_class(seed):
    loader = jl.from_arrays({"label": np.arange(50_000) // 5000}).shuffle().compiled(128)
    assert set(np.asarray(loader.step(loader.init(seed))[0]["label"]).tolist()) == set(range(10))


@pytest.mark.parametrize("size", [5, 256, 257, 1_281_167, 2**32 + 5, 2**40])
def test_the_order_is_the_frozen_one_in_numpy_and_jax(size):
    key, index = model.key_for(3, "shuffle", 1), np.array([0, 1, 2, size // 2, size - 1])
    expected = [model.permuted(at, size, key) for at in index.tolist()]
    assert permute(index, size, one_key(key)).tolist() == expected
    if size < 2**31:
        assert jax.jit(lambda index: permute(index, size, one_key(key)))(index).tolist() == expected
    else:
        halves = [jnp.asarray(half.astype(np.uint32)) for half in np.divmod(index, 2 ** low_bits(size))]
        left, right = jax.jit(lambda *halves: permute_halves(*halves, size, one_key(key)))(*halves)
        assert [a << low_bits(size) | b for a, b in zip(left.tolist(), right.tolist(), strict=True)] == expected


def test_a_trillion_records_spread_over_their_whole_range():
    loader = jl.from_sequence(range(2**40)).shuffle().compiled(4096)
    indices = np.array([origin.index for origin in loader.origins(loader.seek(loader.init(), step=10**9))])
    assert len(set(indices.tolist())) == 4096
    assert stats.kstest(indices / 2**40, "uniform").pvalue > SURPRISE
    assert stats.chisquare(np.bincount(indices % 64)).pvalue > SURPRISE


def test_blocks_keep_reads_local_and_still_mix():
    first, second = orders(10_030, 2, block=100)
    for window in first[:9600].reshape(-1, 800):
        assert 8 <= len(set((window // 100).tolist())) <= 10
        assert len(set((window[:40] // 100).tolist())) >= 6
    assert set((first[:800] // 100).tolist()) != set((second[:800] // 100).tolist())
    loader = numbers(10_030).shuffle(block=100).compiled(59)
    assert (run(loader, loader.init(), 340)[0]["x"] == np.concatenate([first, second])).all()


def test_a_shuffle_with_its_own_seed_ignores_the_loaders():
    assert (orders(50, 2, 0) != orders(50, 2, 1)).any()
    loader = jl.zip({"a": numbers(50).shuffle(seed=4), "b": numbers(50).shuffle(seed=4)}).compiled(100)
    first, second = (loader.step(loader.init(seed))[0] for seed in (0, 1))
    assert first["a/x"].tolist() == first["b/x"].tolist() == second["a/x"].tolist()
    assert first["a/x"][:50].tolist() != first["a/x"][50:].tolist()


@pytest.mark.parametrize("size", [1, 23, 24, 25, 700, 1000, 4099])
@pytest.mark.parametrize(("block", "stripes"), [(1, 24), (7, 1), (50, 3), (50, 8), (300, 12)])
def test_each_striped_epoch_is_a_permutation(size, block, stripes):
    found = orders(size, 3, block=block, stripes=stripes, batch_size=24)
    assert (np.sort(found, axis=1) == np.arange(size)).all()


@pytest.mark.parametrize("hosts", [2, 4, 8])
def test_hosts_share_few_striped_blocks_in_every_epoch(hosts):
    found = orders(20_037, 3, block=50, stripes=8, batch_size=64)
    host = (np.arange(found.size) % 64 // (64 // hosts)).reshape(found.shape)
    for blocks, owners in zip(found // 50, host, strict=True):
        assert len(np.unique(blocks * hosts + owners)) <= 401 + 3 * hosts
    assert len({frozenset(blocks[owners == 0]) for blocks, owners in zip(found // 50, host, strict=True)}) == 3


def test_a_striped_batch_draws_on_a_block_for_each_stripe():
    order = orders(20_037, 1, block=50, stripes=16, batch_size=64)[0]
    batches = order[: 313 * 64].reshape(-1, 64)
    assert {len(set(batch // 50)) for batch in batches} <= set(range(16, 33))
    assert (np.abs(np.diff(order)) == 1).mean() < 0.05
    assert abs(stats.spearmanr(order, np.arange(len(order))).statistic) < 0.15


def test_the_striped_order_stays():
    assert orders(1000, 2, block=30, stripes=4, batch_size=12)[:, [0, 1, 500, 999]].tolist() == [
        [714, 698, 780, 838],
        [266, 243, 811, 509],
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stripes": 4, "batch_size": 8}, "go together"),
        ({"block": 5, "stripes": 4}, "go together"),
        ({"block": 5, "stripes": 3, "batch_size": 8}, "must divide"),
        ({"block": 5, "stripes": 0, "batch_size": 8}, "stripes"),
    ],
)
def test_stripes_are_checked(options, message):
    with pytest.raises(ValueError, match=message):
        numbers(9).shuffle(**options)
