import h5py
import numpy as np
import pytest
import xarray
import zarr

import jax_loader as jl
from jax_loader._nodes.leaves.leaf import leaves_of
from tests.formats.chunked.test_zarr import chunk_reads  # noqa: F401
from tests.storage.fixtures import bucket  # noqa: F401
from tests.support import assert_same, first_batch

SHAPES = (12, 9, 8), (8, 8, 8), (9, 16, 11)


def case(number, shape=None):
    """Each voxel of `x` tells its case and its place."""
    shape = shape or SHAPES[number]
    places = np.moveaxis(np.indices(shape), 0, -1)
    x = np.concatenate([places, np.full((*shape, 1), number)], -1).astype(np.int16)
    return {"x": x, "mask": places.sum(-1).astype(np.uint8), "age": np.int32(40 + number), "spacing": np.ones(3, "f4")}


CASES = [case(number) for number in range(3)]
STACKED = {name: np.stack([case(number, SHAPES[0])[name] for number in range(3)]) for name in CASES[0]}


def save(group, arrays, leading=(), **options):
    create = getattr(group, "create_array", None) or group.create_dataset
    for name, values in arrays.items():
        chunks = (
            {"chunks": (*leading, 4, 4, 4, 4)[: values.ndim]} if values.ndim > 2 and "chunks" not in options else {}
        )
        create(name, data=np.asarray(values), **chunks)


def in_zarr(folder):
    save(root := zarr.open_group(folder, mode="w"), STACKED, (1,))
    return root


def zarr_groups(folder):
    root = zarr.open_group(folder, mode="w")
    for number, arrays in enumerate(CASES):
        save(root.create_group(f"case {number}"), arrays)
    return jl.read_zarr(folder, records="groups")


def hdf5_rows(folder):
    with h5py.File(folder / "a.h5", "w") as file:
        save(file, STACKED, (2,))
    return jl.read_hdf5(folder)


def hdf5_groups(folder):
    with h5py.File(folder / "a.h5", "w") as file:
        for number, arrays in enumerate(CASES):
            save(file.create_group(f"train/case {number}"), arrays)
        file["train/names"] = ["lung", "liver"]
    return jl.read_hdf5(folder, group="train", records="groups")


def hdf5_files(folder, url=None, **options):
    for number, arrays in enumerate(CASES):
        with h5py.File(folder / f"case {number}.h5", "w") as file:
            save(file, arrays, chunks=None)
    return jl.read_hdf5(url or folder, records="files", **options)


def in_xarray(folder):
    dims = {"x": ("n", *"zyxc"), "mask": ("n", *"zyx"), "age": "n", "spacing": ("n", "axis")}
    dataset = xarray.Dataset({f"{name}_": (dims[name], values) for name, values in STACKED.items()})
    dataset.to_zarr(folder, consolidated=False, encoding={"x_": {"chunks": (1, 4, 4, 4, 4)}})
    opened = xarray.open_zarr(folder, chunks=None, consolidated=False)
    return jl.from_xarray(opened, "n").rename({f"{name}_": name for name in STACKED})


SOURCES = {
    "records": lambda _: jl.from_sequence(CASES),
    "arrays": lambda _: jl.from_arrays(STACKED),
    "mapped": lambda folder: hdf5_groups(folder).map(dict),
    "zarr": lambda folder: jl.read_zarr(in_zarr(folder).store.root),
    **{it.__name__: it for it in (zarr_groups, hdf5_rows, hdf5_groups, hdf5_files, in_xarray)},
}


def assert_cut_from(source, batch):
    records = list(source)
    for row, start in enumerate(batch["patch_start"].tolist()):
        whole = records[batch["age"][row] - 40]
        region = tuple(slice(at, at + side) for at, side in zip(start, batch["mask"].shape[1:], strict=True))
        for name in "x", "mask":
            np.testing.assert_array_equal(batch[name][row], whole[name][region], strict=True)
        assert batch["x"][row, 0, 0, 0].tolist() == [*start, batch["age"][row] - 40]
    assert batch["spacing"].shape[1:] == (3,)


@pytest.mark.parametrize("name", SOURCES)
def test_an_image_and_its_mask_get_the_same_patch(tmp_path, name):
    source = SOURCES[name](tmp_path)
    assert_cut_from(source, first_batch(source.shuffle().patches((5, 8, 3))))
    assert_cut_from(source, first_batch(source.patches((8, 8, 8), stride=8)))


def test_cases_are_read_from_s3(bucket):  # noqa: F811
    source = hdf5_files(bucket.folder, bucket.url, storage_options=bucket.options)
    assert_cut_from(source, first_batch(source.patches((5, 8, 3))))


def test_every_start_is_drawn_and_does_not_depend_on_the_fields_in_use():
    source = jl.from_arrays({"x": np.zeros((600, 5, 4)), "y": np.zeros((600, 5, 4, 2))}).patches((3, 3))
    starts = first_batch(source)["patch_start"]
    _, counts = np.unique(starts, axis=0, return_counts=True)
    assert len(counts) == 6 and counts.min() > 70
    np.testing.assert_array_equal(first_batch(source.select("patch_start"))["patch_start"], starts)
    assert (first_batch(source, seed=1)["patch_start"] != starts).any()
    loader = source.compiled(600)
    assert (loader.step(loader.step(loader.init())[1])[0]["patch_start"] != starts).any()


@pytest.mark.parametrize("stride", [4, (3, 5, 2)])
def test_a_grid_covers_each_voxel_and_repeats_no_patch(stride):
    batch = first_batch(jl.from_sequence(CASES).patches((4, 5, 4), stride=stride))
    assert len(np.unique(batch["x"].reshape(-1, 4), axis=0)) == sum(map(np.prod, SHAPES))
    assert len(np.unique(batch["x"][:, 0, 0, 0], axis=0)) == len(batch["x"])


@pytest.mark.parametrize("lazy", [False, True])
def test_only_the_chunks_that_a_patch_touches_are_read(tmp_path, chunk_reads, lazy):  # noqa: F811
    root = in_zarr(tmp_path)
    source = jl.from_arrays(dict(root.arrays())) if lazy else jl.read_zarr(tmp_path)
    grid = jl.concat([source[1:], source[:1]]).patches((4, 4, 4), stride=4)
    assert len(grid) == 3 * 3 * 3 * 2 and not chunk_reads
    assert grid[5]["patch_start"].tolist() == [0, 5, 4]
    assert chunk_reads == {"x/c/1/0/1/1/0": 1, "x/c/1/0/2/1/0": 1}


def test_a_patch_of_a_row_past_the_limit_is_read(tmp_path):
    zarr.create_array(tmp_path, shape=(2, 10**5, 10**5), chunks=(1, 64, 64), dtype="u1", fill_value=7)
    assert (first_batch(jl.read_zarr(tmp_path).patches((8, 8)))["value"] == 7).all()


def test_a_split_keeps_the_patches_of_a_case_together():
    grid = jl.from_sequence([case(number, (4, 4, 8)) for number in range(30)]).patches((4, 4, 4), stride=2)
    ages = [{int(row["age"]) for row in part} for part in grid.split({"a": 0.5, "b": 0.5}).values()]
    assert all(ages) and not ages[0] & ages[1] and len(ages[0] | ages[1]) == 30
    with pytest.raises(ValueError, match="patches"):
        grid.window(2)


def test_arrays_of_other_sizes_are_refused_or_named():
    record = {"x": np.zeros((16, 16)), "half": np.zeros((8, 8)), "affine": np.eye(4)}
    source = jl.from_sequence([record])
    assert source.select("x", "affine").patches((8, 8))[0]["affine"].shape == (4, 4)
    with pytest.raises(jl.RecordError, match=r"'x' is \(16, 16\) and its 'half' is \(8, 8\).*fields="):
        source.patches((4, 8))[0]
    assert source.patches((4, 8), fields=["x"])[0]["half"].shape == (8, 8)
    with pytest.raises(jl.RecordError, match="needs arrays of 3 axes"):
        source.patches((2, 2, 2))[0]
    for arguments in {"shape": ()}, {"shape": (0, 2)}, {"shape": (2, 2), "stride": (1, 1, 1)}:
        with pytest.raises(ValueError, match=r"shape|stride"):
            source.patches(**arguments)


@pytest.mark.filterwarnings("ignore:Masked")
def test_a_small_or_damaged_case_is_a_bad_record(tmp_path):
    source = zarr_groups(tmp_path)
    with pytest.raises(jl.RecordError, match=r"case 1 .*\(9, 9, 8\) does not fit"):
        first_batch(source.patches((9, 9, 8)))
    (tmp_path / "case 2/x/c/0/3/2/0").write_bytes(b"junk")
    source = jl.read_zarr(tmp_path, records="groups").patches((8, 8, 8), stride=8)
    with pytest.raises(jl.RecordError, match=r"case 2 .*its chunk of 'x' is damaged"):
        first_batch(source)
    assert np.flatnonzero(~first_batch(source, on_error="mask", max_bad_share=1)["valid"]).tolist() == [8, 12]


def test_cases_keep_their_names_and_must_have_the_same_arrays(tmp_path):
    source = hdf5_groups(tmp_path)
    assert source._node.reader._record_names(np.array([2])) == ["case 2"]
    assert len(source.explode("x", "mask")) == 12 + 8 + 9
    with pytest.raises(jl.LoaderError, match="records="):
        jl.read_hdf5(tmp_path)
    with h5py.File(tmp_path / "a.h5", "a") as file:
        del file["train/case 1/mask"], file["train/case 1/age"]
        file["train/case 1/age"] = 0.5
        for group in file["train"].values():
            if isinstance(group, h5py.Group):
                group["site"] = "Zürich"
    with pytest.raises(jl.LoaderError, match=r"case 1 has .*keys="):
        jl.read_hdf5(tmp_path, group="train", records="groups")
    records = jl.read_hdf5(tmp_path, group="train", records="groups", keys=["age", "site"])
    assert list(records) == [{"age": age, "site": "Zürich"} for age in (40, 0.5, 42)]


def test_patches_conform_and_workers_give_the_same(tmp_path):
    source = hdf5_groups(tmp_path)
    both = jl.concat([source.patches((8, 8, 8)), source[:2].patches((8, 8, 8), stride=8)]).shuffle()
    jl.testing.check_source(both, steps=2)
    assert_same(first_batch(both, workers=1), first_batch(both))


@pytest.mark.parametrize("axes", [2, 3])
def test_show_draws_a_patch_under_its_mask(axes):
    image = np.random.default_rng(0).random((1, *[8] * axes))
    loader = jl.from_arrays({"mask": np.indices(image.shape)[-1] // 4, "image": image}).patches([8] * axes).compiled(1)
    (tile,) = loader.show(loader.init())._tiles
    pixels = np.asarray(tile[0])
    assert pixels.shape == (160, 160 * (4 if axes == 3 else 1), 3) and f"patch_start={[0] * axes}" in tile[1]
    is_gray = (pixels[..., 0] == pixels[..., 1]).all(0)
    assert is_gray[:80].all() and not is_gray[80:160].any()


def test_another_branch_of_the_same_source_gets_arrays(tmp_path):
    source = hdf5_rows(tmp_path)
    both = jl.zip({"a": source.patches((2, 2, 2)), "b": source.map(lambda record: {"top": record["mask"].max()})})
    assert first_batch(both)["b/top"].tolist() == [26] * 3


def test_each_bucket_gets_patches_of_unread_arrays(tmp_path):
    source = hdf5_groups(tmp_path).shuffle().bucket("age", [41, 50]).patches((2, 2, 2))
    with source.compiled({41: 2, 50: 1}) as loader:
        batches = [batch for batch, _ in loader.epoch(loader.init())]
    assert sorted(batch["x"].shape for batch in batches) == [(1, 2, 2, 2, 4), (2, 2, 2, 2, 4)]
    assert all(leaf.reader._lazy for leaf in leaves_of(source._node))
