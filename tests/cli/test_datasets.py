"""Each command on each kind of dataset."""

import json

import h5py
import numpy as np
import pytest
import xarray
import zarr
import zstandard

import jax_loader as jl
from tests.formats import test_lerobot
from tests.formats.hub_files import DATA, write_files, write_repositories
from tests.videos import video, with_damaged_packet

ROWS = np.arange(120, dtype=np.float32).reshape(40, 3)
# The format, the records, and the flags that choose them.
CASES = {
    "zoo": ("tfds", 7, "--split", "train[:7]"),
    "pushed": ("huggingface", 5, "--split", "train[:5]"),
    "card": ("huggingface", 2, "--config", "sheet"),
    "captions": ("huggingface", 2, "--split", "train"),
    "robot": ("lerobot", 21),
    "rows.zarr": ("zarr", 40),
    "rows.h5": ("hdf5", 40, "--group", "inner"),
    "rows.nc": ("netcdf", 40),
    "videos": ("videos", 2),
    "rows.json": ("manifest", 40),
    "rows.jsonl.zst": ("manifest", 40),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = write_repositories(tmp_path_factory.mktemp("datasets"))
    (root / "zoo").symlink_to(DATA / "tfds/tfrecord/zoo")
    (root / "pushed").symlink_to(DATA / "hub/pushed")
    test_lerobot.write(root / "robot", 3)
    zarr.create_group(root / "rows.zarr").create_array("x", data=ROWS, chunks=(8, 3))
    with h5py.File(root / "rows.h5", "w") as file:
        file["inner/x"] = ROWS
    xarray.Dataset({"x": (("time", "level"), ROWS)}).to_netcdf(root / "rows.nc", engine="scipy")
    records = [{"x": row} for row in ROWS.tolist()]
    files = {
        "videos/walk/a.mp4": video(20),
        "videos/run/b.mp4": video(24),
        "rows.json": json.dumps(records, indent=1),
        "rows.jsonl.zst": zstandard.compress("\n".join(map(json.dumps, records)).encode()),
    }
    return write_files(root, files)


def every_command_works(cli, path, cache, kind, records, *flags):
    report = cli("inspect", path, *flags, "--json")
    assert (report["format"], report["records"]) == (kind, records)
    exec(report["code"], names := {})
    assert {len(array) for array in names["batch"].values()} == {32}
    assert cli("check", path, *flags, "--json")["bad"] == []
    assert cli("bench", path, *flags, "--seconds", 0.01, "--batch-size", 2, "--json")["records_per_second"] > 0
    assert cli("cache", path, cache, *flags, "--json")["records"] == len(jl.read_cache(cache)) == records


@pytest.mark.parametrize("name", CASES)
def test_every_command_recognises_it(cli, folder, tmp_path, name):
    every_command_works(cli, folder / name, tmp_path / "cache", *CASES[name])


@pytest.mark.parametrize(
    ("name", "flags", "listed"),
    [
        ("zoo", ("--split", "dev"), "train"),
        ("zoo", ("--config", "huge"), "small"),
        ("card", ("--config", "x"), "sheet"),
    ],
)
def test_an_unknown_split_or_config_lists_those_that_exist(cli, folder, name, flags, listed):
    error = cli("check", folder / name, *flags, status=2)
    assert flags[1] in error and listed in error


def test_check_names_a_damaged_clip_and_a_damaged_chunk(cli, tmp_path):
    write_files(tmp_path / "clips", {"a.mp4": video(20), "b.mp4": with_damaged_packet(video(20), 0)})
    assert [bad["key"] for bad in cli("check", tmp_path / "clips", "--json", status=1)["bad"]] == ["b.mp4"]
    zarr.create_group(tmp_path / "rows.zarr").create_array("x", data=ROWS, chunks=(2, 3))
    (tmp_path / "rows.zarr/x/c/3/0").write_bytes(b"junk")
    assert [bad["index"] for bad in cli("check", tmp_path / "rows.zarr", "--json", status=1)["bad"]] == [6, 7]


@pytest.mark.parametrize(
    "flags", [("--length", 0), ("--raw",), ("--dtype", "uint16"), ("--images", "."), ("--partial",)]
)
def test_a_flag_for_another_format_is_refused(cli, folder, flags):
    assert f"{flags[0]} is for" in cli("inspect", folder / "rows.json", "--format", "manifest", *flags, status=2)


@pytest.mark.parametrize(("name", "format_"), [("shard.00000.mds", "MDS"), ("data/0.lance", "Lance")])
def test_a_format_that_nothing_reads_is_named(cli, tmp_path, name, format_):
    write_files(tmp_path, {name: "x", "index.json": '[{"version": 2}]'})
    assert f"holds {format_} data" in cli("inspect", tmp_path, status=2)


def test_a_partial_download_needs_its_flag(cli, tmp_path):
    write_files(tmp_path, {"data/train-00000-of-00002.jsonl": '{"x": 1}'})
    assert "is missing" in cli("inspect", tmp_path, status=2)
    assert "check_files=False" in cli("inspect", tmp_path, "--partial", "--json")["code"]
