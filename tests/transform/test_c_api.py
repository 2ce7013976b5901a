"""Files reach DALI through its C API, wherever no output could outlive them."""

import numpy as np
import pytest
from nvidia.dali import fn

import jax_loader as jl
from jax_loader._transform import c_api
from tests.support import assert_same, first_batch, write_photos


@pytest.fixture
def fed(monkeypatch):
    names, feed = [], c_api.TensorList.feed
    monkeypatch.setattr(c_api.TensorList, "feed", lambda *given: names.append(given[-1]) or feed(*given))
    return names


def test_both_routes_give_one_batch(tmp_path, fed, monkeypatch):
    def transform(fields):
        image = fn.decoders.image_random_crop(fields["image"])
        return {"image": fn.resize(image, size=(9, 9)), "bytes": fields["image"].shape()}

    source = jl.read_images(write_photos(tmp_path, 40))
    found = first_batch(source, transform, prefetch=0)
    assert len(fed) == 1, "Test this version of DALI, and add it to c_api._TESTED"
    assert found["bytes"][:, 0].tolist() == [len(record["image"]) for record in source]
    monkeypatch.setattr(c_api, "_TESTED", ())
    monkeypatch.setattr(c_api, "is_usable", c_api.is_usable.__wrapped__)
    assert_same(first_batch(source, transform, prefetch=0), found)
    assert len(fed) == 1


def test_an_output_that_may_be_a_view_of_its_input_keeps_that_alive(fed):
    source = jl.from_arrays({"n": np.arange(4)}).map(lambda record: {"data": bytes([record["n"]]) * 4096})
    loader = source.compiled(1, transform=lambda fields: {"data": fn.reshape(fields["data"], shape=(64, 64))})
    batches = [batch["data"] for batch, _ in loader.iterate(loader.init(), 4)]
    assert [np.unique(batch).tolist() for batch in batches] == [[0], [1], [2], [3]]
    assert not fed


def test_empty_files_can_be_fed(fed):
    source = jl.from_sequence([{"data": data} for data in (b"", b"abc", bytearray(2))])
    assert first_batch(source, lambda fields: {"n": fields["data"].shape()[0]})["n"].tolist() == [0, 3, 2]
    assert fed
