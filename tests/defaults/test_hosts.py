"""Two real processes that disagree are stopped, and one that makes a loader alone is not."""

import json

from tests.defaults import disagreeing
from tests.processes import job


def test_hosts_that_disagree_are_refused():
    with job(2, "-m", disagreeing.__name__) as processes:
        lines = [next(line for line in it.finish().splitlines() if line.startswith("{")) for it in processes]
    hosts = list(map(json.loads, lines))
    assert hosts[1]["alone"] == [[1]] * 4
    assert [host["same"] for host in hosts] == [[[4]] * 4] * 2
    advice = {"seeds": "the same seed", "first shapes": "one shape", "later shapes": "one shape"}
    for case, words in advice.items():
        assert any(words in host[case] for host in hosts), (case, hosts)
