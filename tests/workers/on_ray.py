"""Runs in a process of its own, so that Ray neither forks the tests' JAX nor outlives them."""

import contextlib
import os
import signal
import sys
import warnings
from pathlib import Path
from unittest import mock

import psutil
import ray
import ray.cluster_utils

import jax_loader as jl
from jax_loader._base.pool.mapping import map_on
from jax_loader._base.pool.ray import whole_cluster
from jax_loader._base.ray_cluster import LOOPBACK, offline
from jax_loader._cli.main import main
from tests.formats.shard_files import write_tar
from tests.hosts.measuring import tokenizer_of, write_corpus
from tests.support import numbers, write_photos
from tests.workers.support import assert_all_end, assert_same_batches, batches, pids_of, with_pid


def cluster_of(nodes):
    """A head and other nodes, of one CPU each. This process joins the head."""
    with offline() as options:
        options |= {"node_ip_address": LOOPBACK, "num_cpus": 1}
        cluster = ray.cluster_utils.Cluster(True, head_node_args=options | {"no_monitor": True})
        for _ in range(nodes - 1):
            cluster.add_node(**options)
        ray.init(cluster.address, _node_ip_address=LOOPBACK)
    return cluster


def lose_a_node(folder):
    cluster = cluster_of(2)
    source, preset = jl.read_images(write_photos(folder)).shuffle().map(with_pid), jl.vision.train(64)
    loader = source.compiled(6, transform=preset, workers=jl.ray_workers(2, num_cpus=1))
    pids, _ = pids_of(loader, loader.init(7), 2)
    assert len({psutil.Process(pid).ppid() for pid in pids}) == 2
    found = []
    for batch, _ in loader.iterate(loader.restore(loader.init(7)), 30):
        found.append(batch)
        if len(found) == 10:
            assert {pid for batch in found for pid in batch["pid"].tolist()} <= set(pids)
            cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)
    expected = batches(source, 6, 30, transform=preset)
    assert_same_batches(found, expected)
    assert len(set(found[-1]["pid"].tolist())) == 1
    loader.close()
    assert_all_end(pids)
    index_on(cluster, folder / "shards")
    count_tokens_on(cluster, write_corpus(folder, shards=2, documents=50))
    ray.shutdown()
    cluster.shutdown()


def count_tokens_on(cluster, folder):
    source = jl.read_manifest(folder / "a").shuffle().tokenize(tokenizer_of(folder))
    expected = (loader := source.pack(16).compiled(2, prefetch=0)).seek(loader.init(), step=9)
    with mock.patch("jax_loader._nodes.tokenize.Tokenize._text", side_effect=AssertionError("tokenised here")):
        assert main(["index", str(folder / "a"), "--ray", cluster.address, "--tokenizer", str(folder)]) == 0
        source = jl.read_manifest(folder / "a").shuffle().tokenize(tokenizer_of(folder))
        loader = source.pack(16).compiled(2, prefetch=0)
        assert loader.seek(loader.init(), step=9) == expected


def index_on(cluster, folder):
    folder.mkdir()
    for shard in range(3):
        write_tar(folder / f"{shard}.tar", {f"{at}.cls": b"%d" % (10 * shard + at) for at in range(2)})
    with mock.patch("jax_loader._storage.files.Window.at", side_effect=AssertionError("scanned here")):
        assert main(["index", str(folder), "--ray", cluster.address]) == 0
        os.environ["JAX_LOADER_CACHE"] = str(folder / ".new_host")
        assert [record["cls"] for record in jl.read_webdataset(folder)] == [0, 1, 10, 11, 20, 21]


def start_a_local_cluster(_):
    warnings.filterwarnings("error", "os.fork|This version of Ray")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    loader = numbers(9).map(with_pid).compiled(4, workers=jl.ray_workers(1), prefetch=0)
    batch, state = loader.step(loader.init())
    assert batch["x"].tolist() == [0, 1, 2, 3] and os.getpid() not in batch["pid"].tolist()
    assert list(map_on(whole_cluster(), lambda x: (x, os.environ["JAX_PLATFORMS"]), [1])) == [(1, "cpu")]
    assert signal.getsignal(signal.SIGTERM) is signal.default_int_handler
    processes = psutil.Process().children(recursive=True)
    ends = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):  # The actor of `map_on` is ending.
            assert "dashboard.py" not in " ".join(process.cmdline())
            ends += [end for own in process.net_connections() for end in (own.laddr, own.raddr) if end]
    assert ends and {end.ip.removeprefix("::ffff:") for end in ends} <= {LOOPBACK, "::1"}
    ray.shutdown()
    try:
        loader.step(state)
    except jl.LoaderError as error:
        print(error, ray.is_initialized())
    print("pids", *(process.pid for process in processes))


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
