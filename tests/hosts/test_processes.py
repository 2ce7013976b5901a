"""A job on 4 real processes loses one to SIGKILL, and comes back on 2, then 3, then 1."""

import json
import signal

import numpy as np
import pytest

from tests.chats import write_conversations
from tests.hosts import worker
from tests.image_chats import write_model
from tests.processes import job
from tests.support import write_photos

pytestmark = pytest.mark.xdist_group("hosts")
STEPS = {4: range(3), 2: range(2, 6), 3: range(6, 8), 1: range(8, 10)}  # Step 2 was not saved, so it comes again.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    write_photos(folder / "photos", 31), write_conversations(folder / "model", 400)
    write_model(folder / "seeing")
    with job(4, "-m", worker.__name__, folder, "--stop", 10, "--killed-at", 2, devices=2) as processes:
        processes[2].wait_until(lambda: processes[2].popen.poll() == -signal.SIGKILL)
        processes[0].wait_until(lambda: sum(bool(f.stat().st_size) for f in folder.glob("step 2 of 4 *")) == 4)
    for count in (2, 3, 1):
        with job(count, "-m", worker.__name__, folder, "--stop", STEPS[count].stop) as processes:
            for process in processes:
                process.finish()
    return folder


def reports(folder, pattern):
    return [json.loads(file.read_text()) for file in sorted(folder.glob(pattern))]


@pytest.mark.parametrize(
    "name",
    [
        "photos",
        "mixture",
        "stepped",
        "windows",
        "sampled",
        "groups",
        "buckets",
        "mixed buckets",
        "chat",
        "image chat",
        "packed",
        "best_fit",
    ],
)
def test_global_batches_equal_those_of_one_uninterrupted_process(folder, name):
    loader = worker.loaders(folder, None)[name]
    batches = [batch for batch, _ in loader.iterate(loader.init(7), 10)]
    for count, steps in STEPS.items():
        for step in steps:
            hosts = reports(folder, f"step {step} of {count} by *")
            assert len(hosts) == count
            for field, expected in batches[step].items():
                shards = sorted(shard for host in hosts for shard in host["batches"][name][field])
                np.testing.assert_array_equal(np.concatenate([rows for _, rows in shards]), expected)
    if name == "photos":
        assert hosts[0]["total"] == sum(int(np.sum(batch["image"], dtype=np.int32)) for batch in batches)


@pytest.fixture
def probes(folder):
    found = reports(folder, "probe by *")
    assert len(found) == 4
    return found


@pytest.mark.parametrize(
    ("mesh", "rows_of_host_1"),
    [
        ("data", range(4, 8)),
        ("model across hosts", range(8)),
        ("model first", range(8, 16)),
        ("interleaved", [2, 3, 10, 11]),
    ],
)
def test_each_host_reads_its_share_once_and_replicas_agree(probes, mesh, rows_of_host_1):
    for host in probes:
        assert all(rows == list(range(start, start + len(rows))) for start, rows in host[mesh]["held"])
        assert host[mesh]["reads"] == sorted({row for _, rows in host[mesh]["held"] for row in rows})
    assert probes[1][mesh]["reads"] == list(rows_of_host_1)


def test_evaluation_counts_each_record_once_in_equal_steps(probes):
    assert [host["evaluating 97"] for host in probes] == [[7, 97, 97 * 98 // 2]] * 4
    assert [host["evaluating 3"] for host in probes] == [[1, 3, 6]] * 4


def test_every_host_is_told_which_one_differs(probes):
    for host in probes:
        assert "process 2 differs from process 0 in the number of records" in host["other files"]
        assert "process 3 differs from process 0 in the seed" in host["other seed"]
        assert "4 processes" in host["no sharding"]
        assert "sharding=NamedSharding" in host["no sharding"]


def test_tracing_and_showing_work_on_several_hosts(probes):
    for at, host in enumerate(probes):
        assert host["traced"][0] == host["traced"][1]
        assert [line.partition(":")[0] for line in host["shown"].splitlines()[1:]] == [str(2 * at), str(2 * at + 1)]


def test_each_host_reads_its_own_share_of_chosen_indices(probes):
    for at, host in enumerate(probes):
        reads, origins, shards = host["chosen"]
        assert sorted(reads, reverse=True) == origins == [rows[0] for _, rows in shards] == [90 - 20 * at, 80 - 20 * at]


def test_each_host_decodes_only_the_images_of_its_own_rows(probes):
    assert all(decoded == held > 0 for decoded, held in (host["decoded and held"] for host in probes))


def test_with_stored_lengths_each_host_tokenises_only_its_share(probes):
    assert all(0 < host["share tokenised"] <= 1.2 / 4 for host in probes)
