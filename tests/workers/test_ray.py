import os
import sys

import pytest

import jax_loader as jl
from jax_loader._base.ray_cluster import offline
from tests.processes import output_of
from tests.workers.support import assert_all_end


@pytest.fixture(autouse=True)
def frugal_ray(monkeypatch):
    """No call starts a cluster by itself, and no node starts processes that nothing would use."""
    monkeypatch.setenv("RAY_ENABLE_AUTO_CONNECT", "0")
    monkeypatch.setenv("RAY_enable_worker_prestart", "0")
    monkeypatch.setenv("RAY_prestart_worker_first_driver", "0")
    with offline():  # It warns, and so fails the test, before a Ray that cannot be kept off the network starts.
        pass


def test_photos_are_bit_identical_on_the_users_cluster_through_the_loss_of_a_node(tmp_path):
    output_of("-m", "tests.workers.on_ray", "lose_a_node", tmp_path)


def test_a_local_cluster_stays_on_loopback_forks_no_jax_and_ends_with_the_script(tmp_path):
    output = output_of("-m", "tests.workers.on_ray", "start_a_local_cluster", tmp_path)
    assert "fork" not in output
    assert "Ray was shut down under this loader. After loader.close(), it starts new workers False" in output
    assert_all_end(list(map(int, output.partition("pids")[2].splitlines()[0].split())))


@pytest.mark.parametrize(
    ("count", "options", "message"),
    [(0, {}, "at least 1"), (1, {"num_gpus": 1}, "no accelerator"), (1, {"cpus": 1}, "Invalid option keyword cpus")],
)
def test_bad_arguments_are_refused_at_once(count, options, message):
    with pytest.raises(ValueError, match=message):
        jl.ray_workers(count, **options)


def test_a_ray_without_the_private_names_still_gets_its_public_settings(monkeypatch):
    """No cluster starts here, since one would then ask the network where it is."""
    monkeypatch.delattr("ray._private.node.Node.start_api_server")
    monkeypatch.delattr("ray._private.accelerators.get_all_accelerator_resource_names")
    with pytest.warns(UserWarning, match="has no ray._private.node.Node.start_api_server"), offline() as options:
        assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
        assert sys.modules["ray._private.ray_constants"].ENABLE_RAY_CLUSTER is False
    assert options == {"include_dashboard": False, "num_gpus": 0, "resources": {"TPU": 0}}
