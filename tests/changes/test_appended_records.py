"""A file or an array that grows at its end keeps its place, and one whose old records changed does not."""

import csv
import json

import numpy as np
import pytest
import xarray
import zarr

import jax_loader as jl


def append_json(path, numbers):
    with path.open("a") as file:
        file.writelines(json.dumps({"x": number}) + "\n" for number in numbers)


def append_text(path, numbers):
    with path.open("a", newline="\r\n") as file:
        file.writelines(f"{number}\n" for number in numbers)


def append_csv(path, numbers):
    header = [] if path.exists() else [("x", "note")]
    with path.open("a", newline="") as file:
        csv.writer(file).writerows([*header, *((number, "two\nlines") for number in numbers)])


def append_zarr(path, numbers):
    group = zarr.open_group(path, mode="a")
    array = group["x"] if "x" in group else group.create_array("x", shape=(0,), dtype="int32", chunks=(4,))
    array.append(np.array(numbers))


def append_xarray(path, numbers):
    first = len(xarray.open_zarr(path, consolidated=False)["x"]) if path.exists() else 0
    days = np.datetime64("2020-01-01", "ns") + np.arange(first, first + len(numbers)).astype("m8[D]")
    options = {"append_dim": "time"} if first else {"encoding": {"x": {"chunks": (4,)}}}
    xarray.Dataset({"x": ("time", list(numbers))}, {"time": days}).to_zarr(path, consolidated=False, **options)


FORMATS = {
    "rows.jsonl": (append_json, jl.read_manifest),
    "rows.csv": (append_csv, lambda path: jl.read_manifest(path).select("x")),
    "rows.txt": (append_text, lambda path: jl.read_text(path).map(lambda it: {"x": int(it["text"])})),
    "rows.zarr": (append_zarr, jl.read_zarr),
    "array.zarr": (append_zarr, lambda path: jl.from_arrays({"x": zarr.open_group(path, mode="r")["x"]})),
    "days.zarr": (append_xarray, lambda path: jl.from_xarray(xarray.open_zarr(path, consolidated=False), "time")),
}


@pytest.mark.parametrize("block", [None, "auto"])
@pytest.mark.parametrize("name", FORMATS)
def test_no_record_is_repeated_or_lost(tmp_path, name, block):
    (append, read), state, seen = FORMATS[name], None, []
    for numbers, steps in (range(18), 2), (range(18, 23), 1), (range(23, 32), 5):
        append(tmp_path / name, numbers)
        loader = read(tmp_path / name).shuffle(block=block).compiled(4, prefetch=0)
        if state is not None:
            with pytest.raises(jl.StateMismatchError, match="repeats nothing"):
                loader.restore(state)
        state = loader.init() if state is None else loader.restore(state, allow_changed=True)
        for _ in range(steps):
            batch, state = loader.step(state)
            seen += batch["x"].tolist()
    assert sorted(seen) == list(range(32))


@pytest.mark.parametrize("name", FORMATS)
def test_a_longer_one_with_other_old_records_is_not_taken_for_it(tmp_path, name):
    append, read = FORMATS[name]
    for folder, numbers in ("old", range(10, 28)), ("new", [11, 10, *range(12, 40)]):
        (tmp_path / folder).mkdir()
        append(tmp_path / folder / name, numbers)
    old, new = (read(tmp_path / folder / name).shuffle().compiled(4, prefetch=0) for folder in ("old", "new"))
    with pytest.raises(jl.StateMismatchError, match="repeat the 4 rows"):
        new.restore(old.step(old.init())[1])
