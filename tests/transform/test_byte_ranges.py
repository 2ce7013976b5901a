"""Files from tar shards reach DALI with no object for each, and that changes no batch."""

import gc
import os

import numpy as np
import pytest
from nvidia.dali import fn

import jax_loader as jl
from jax_loader._base.byte_ranges import ByteRanges
from jax_loader._storage.memory_maps import open_files
from jax_loader._transform import c_api
from tests.formats.shard_files import write_tar
from tests.support import assert_same, first_batch, write_photos


@pytest.fixture
def files(tmp_path):
    return [record["image"] for record in jl.read_images(write_photos(tmp_path / "photos", 40))]


@pytest.fixture
def fed(monkeypatch):
    """The type of each column that goes through the C API."""
    kinds, make = [], c_api.TensorList.__init__
    monkeypatch.setattr(c_api.TensorList, "__init__", lambda own, data: kinds.append(type(data)) or make(own, data))
    return kinds


def shards(folder, files):
    (folder := folder / "shards").mkdir()
    for shard in range(3):
        rows = range(shard * 14, min(shard * 14 + 14, len(files)))
        members = {f"{row}.{name}": data for row in rows for name, data in (("jpg", files[row]), ("cls", b"%d" % row))}
        write_tar(folder / f"{shard}.tar", members)
    source = jl.read_webdataset(folder).rename({"jpg": "image", "cls": "label"})
    source[0]
    if not any(mapped.leased for mapped in open_files._mapped.values()):
        pytest.skip("this file system grants no leases, so nothing is mapped")
    return source


def listed(files):
    return jl.from_sequence([{"image": data, "label": row} for row, data in enumerate(files)])


def decode(fields):
    return {"image": fn.resize(fn.decoders.image_random_crop(fields["image"]), size=(9, 9)), "label": fields["label"]}


def test_they_give_the_batch_that_a_list_gives(tmp_path, files, fed):
    found = first_batch(shards(tmp_path, files)[::-1].shuffle().select("image", "label"), decode, prefetch=0)
    assert fed == [ByteRanges]
    assert_same(found, first_batch(listed(files)[::-1].shuffle(), decode, prefetch=0))


@pytest.mark.parametrize("transform", [decode, jl.vision.train(9)], ids=["graph", "preset"])
def test_a_damaged_file_among_them_is_masked(tmp_path, files, transform):
    files[17] = files[17][:40]
    with pytest.warns(UserWarning, match=r"1\.tar:17"):
        found = first_batch(shards(tmp_path, files), transform, on_error="mask", max_bad_share=1, prefetch=0)
    assert np.flatnonzero(~found["valid"]).tolist() == [17]


def test_other_steps_and_fields_on_the_host_get_lists(tmp_path, files, fed):
    source = shards(tmp_path, files)
    windows = first_batch(source.window({"image": [0]}), decode, prefetch=0)
    kept = first_batch(source, lambda it: {"n": it["image"].shape(), "file": it["image"]}, host=["file"], prefetch=0)
    assert_same(windows, first_batch(listed(files).window({"image": [0]}), decode, prefetch=0))
    assert kept["file"].tolist() == files
    assert ByteRanges not in fed


def test_an_output_that_is_a_view_of_them_outlives_the_shard(tmp_path):
    files = [bytes([row]) * 4096 for row in range(40)]
    batch = first_batch(shards(tmp_path, files), lambda it: {"data": fn.reshape(it["image"], shape=(64, 64))})
    open_files.release_all()
    gc.collect()
    os.truncate(tmp_path / "shards/0.tar", 0)
    assert [row.tobytes() for row in batch["data"]] == files
