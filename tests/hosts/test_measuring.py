"""Three real processes divide the tokenising."""

import json

import numpy as np
import pytest

from jax_loader._cli.main import main
from tests.hosts import measuring
from tests.processes import job

pytestmark = pytest.mark.xdist_group("measuring")
HOSTS = 3


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("measuring")
    for copy in "plain", "published":
        (folder / copy).mkdir()
        measuring.write_corpus(folder / copy, shards=6, documents=800)
    for name in "ab":
        main(["index", str(folder / "published" / name), "--workers", "0", "--tokenizer", str(folder / "plain")])
    with job(HOSTS, "-m", measuring.__name__, folder) as processes:
        for process in processes:
            process.finish()
    return folder


@pytest.mark.parametrize("name", measuring.RUNS)
def test_hosts_give_the_stream_of_one_and_each_tokenises_its_share(folder, name):
    hosts = [json.loads((folder / f"{host}.json").read_text())[name] for host in range(HOSTS)]
    with measuring.RUNS[name](folder).compiled(measuring.BATCH) as loader:
        expected = [batch["tokens"] for batch, _ in loader.iterate(loader.init(), measuring.STEPS)]
    np.testing.assert_array_equal(np.concatenate([host["rows"] for host in hosts], axis=1), expected)
    shares = [HOSTS * host["share"] for host in hosts]
    if name == "not shared":
        assert min(shares) >= HOSTS
    else:
        assert max(shares) <= (1.2 if name == "published" else 2.5)
