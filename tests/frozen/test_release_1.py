"""What the first release gave, for each kind of source and each preset. If one of these fails, change the code."""

import dataclasses
import json
import shutil

import numpy as np
import pytest

import jax_loader as jl
from tests.frozen import release_1
from tests.frozen.release_1 import STORED

RUNS = json.loads((STORED / "runs.json").read_text())
PIXELS = ("image", "video")
# These readers have been corrected in ways that their first indexes cannot show, so those are built again.
CORRECTED = ("csv", "coco")


@pytest.fixture(scope="module")
def data():
    return release_1.in_memory(STORED / "data")


@pytest.fixture
def stored_indexes(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_LOADER_CACHE", str(tmp_path))
    return shutil.copytree(STORED / "indexes", tmp_path / "indexes")


@pytest.mark.parametrize("name", RUNS)
def test_the_order_and_the_state_stay(name):
    assert release_1.run(release_1.loaders(STORED / "data")[name]()) == RUNS[name]


@pytest.mark.parametrize("name", release_1.readers(""))
def test_stored_indexes_give_the_same_records(name, data, stored_indexes):
    def contents():
        return {file.read_bytes() for file in stored_indexes.glob("*.index")}

    before = contents()
    assert release_1.run(release_1.loaders(data)[name]()) == RUNS[name]
    # A tar index is carried over to its next version, which test_frozen.py shows to need no scan.
    assert contents() == before or name in (*CORRECTED, "webdataset")


@pytest.mark.parametrize(
    ("name", "expected"),
    {
        "colons": [{"question:": "who", "answer:": "me"}, {"question:": "where", "answer:": "here"}],
        "prose": [{"text": "hello; world"}, {"text": "good; day"}],
        "quotes": [
            {"token": token, "tag": tag}
            for token, tag in zip(["He", '"', "Paris", '"', "said"], [1, 2, 0, 2, 1], strict=True)
        ],
        "link at the end": [{"txt": "A"}, {"txt": "A"}],
        "link in the middle": [{"txt": "A"}, {"txt": "C"}, {"txt": "C"}],
        "ids": [{"image_id": "a7"}, {"image_id": "007"}],
        "empty shard": [{"id": 16777217}, {"id": 2}],
    }.items(),
)
def test_no_stored_index_serves_a_wrong_reading(name, expected, stored_indexes):
    found = list(release_1.misread(release_1.in_memory(STORED / "misread"))[name]())
    assert found == expected
    assert not any(isinstance(value, float) for record in found for value in record.values())


@pytest.mark.parametrize("name", release_1.presets(""))
def test_a_presets_draws_stay(name):
    """Pixels may move by rounding. Another crop, flip, operation or strength moves them much further."""
    with np.load(STORED / "draws.npz") as stored:
        expected = {key.partition("|")[2]: stored[key] for key in stored if key.startswith(name + "|")}
    found = release_1.drawn(release_1.presets(STORED / "data")[name])
    assert {field: (a.dtype, a.shape) for field, a in found.items()} == {
        field: (a.dtype, a.shape) for field, a in expected.items()
    }
    for field, array in expected.items():
        if field in PIXELS:
            level = 1 if array.dtype == np.uint8 else 1 / 255 / 0.225
            by_row = np.abs(found[field].astype(float) - array).reshape(len(array), -1).mean(1) / level
            assert by_row.mean() <= 1 and by_row.max() <= 3
        else:
            np.testing.assert_allclose(found[field], array, atol=1e-2 if field == "audio" else 1e-5, err_msg=field)


def test_public_attributes_stay():
    assert vars(jl.Origin("source", 1)) == {"source": "source", "index": 1, "key": None}
    error = jl.RecordError(jl.Origin("source", 1, "key"), "why")
    assert (error.origin.key, error.reason) == ("key", "why")
    assert issubclass(jl.RecordError, jl.LoaderError) and issubclass(jl.StateMismatchError, jl.LoaderError)
    limits = "image_pixels record_bytes unpacked_shard_bytes json_depth rejected_in_a_row unpacked_cache_bytes"
    assert {*limits.split(), "block_cache_bytes", "prefetch_bytes", "open_files"} <= dataclasses.asdict(
        jl.limits
    ).keys()
    with release_1.numbers(4).compiled(2, prefetch=0) as loader:
        loader.step(loader.init())
        stats = loader.stats()
    assert {"nodes", "steps", "elapsed", "waiting", "bad_records"} <= vars(stats).keys()
    assert {"records", "seconds", "waiting"} <= vars(stats["from_arrays"]).keys()
    assert list(stats) == ["plan", "from_arrays", "deliver"]
