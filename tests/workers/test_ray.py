import pytest

import jax_loader as jl
from tests.processes import output_of
from tests.workers.support import assert_all_end


@pytest.fixture(autouse=True)
def frugal_ray(monkeypatch):
    """No call starts a cluster by itself, and no node starts processes that nothing would use."""
    monkeypatch.setenv("RAY_ENABLE_AUTO_CONNECT", "0")
    monkeypatch.setenv("RAY_enable_worker_prestart", "0")
    monkeypatch.setenv("RAY_prestart_worker_first_driver", "0")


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
