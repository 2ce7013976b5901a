"""`read_zarr` and `read_hdf5` on what xarray wrote."""

import numpy as np
import pytest
import xarray
import zarr

import jax_loader as jl

pytestmark = pytest.mark.filterwarnings("ignore:The data type", "ignore:The codec")
HOURS = np.datetime64("2020-01-01", "ns") + np.array([0, 1, 2, 5]) * np.timedelta64(1, "h")
VARIABLES = {
    "packed": (
        ("time", "place"),
        [[290.5, np.nan]] * 4,
        {},
        {"dtype": "i2", "scale_factor": 0.01, "add_offset": 273.0, "_FillValue": -32767},
    ),
    "masked": ("time", np.float32([1, np.nan, 0, 4]), {}, {"_FillValue": -999.0}),
    "plain": ("time", [0.0, np.nan, 2, 3]),
    "count": ("time", np.int32([0, 1, 2, 3])),
    "flag": ("time", [True, False, False, True]),
    "when": ("time", np.array(["2020-05-01", "NaT", "1999", "2021"], "M8[ns]")),
    "lead": ("time", np.array([1, 2, 3, 4], "m8[h]").astype("m8[ns]")),
    "name": ("time", np.array(["a", "é", "", "abc"], object)),
    "code": ("time", np.array([b"a", b"bc", b"d", b"efg"])),
}


def saved(dataset, path, form):
    """The reader of the saved dataset, and xarray's own reading."""
    if form == "netcdf":
        dataset.to_netcdf(path := path.with_suffix(".nc"), engine="h5netcdf")
        return lambda **options: jl.read_hdf5(path, **options), xarray.load_dataset(path, engine="h5netcdf")
    dataset.to_zarr(path, zarr_format=form, consolidated=False)
    return lambda **options: jl.read_zarr(path, **options), xarray.load_dataset(path, engine="zarr", consolidated=False)


every_form = pytest.mark.parametrize("form", [2, 3, "netcdf"])


@every_form
def test_every_type_equals_xarrays(tmp_path, form):
    read, expected = saved(xarray.Dataset(VARIABLES, {"time": HOURS}), tmp_path / "a", form)
    records = list(read())
    assert records[0].keys() == expected.variables.keys()
    for name, variable in expected.variables.items():
        np.testing.assert_array_equal([record[name] for record in records], variable.values, err_msg=name)
    np.testing.assert_array_equal(records[0]["packed"], [290.5, np.nan])
    assert read(keys=["packed"], decode=False)[0]["packed"].tolist() == [1750, -32767]
    assert read(keys=["count"])._node.facts().starts().tolist() == [0, 3]


@every_form
def test_arrays_along_different_dimensions_are_not_paired(tmp_path, form):
    read, _ = saved(
        xarray.Dataset({"rain": ("time", np.ones(4)), "height": ("place", np.ones(4))}), tmp_path / "a", form
    )
    with pytest.raises(jl.LoaderError, match=r"'height' along 'place', 'rain' along 'time'.*keys="):
        read()
    assert read(keys=["rain"])[0] == {"rain": 1}


def test_netcdf_files_form_one_sequence_where_their_times_go_on(tmp_path):
    for name, hours in ("a", [0, 1, 2]), ("b", [3, 4, 5]), ("c", [9, 10]):
        times = HOURS[0] + np.array(hours, "m8[h]")
        saved(xarray.Dataset({"x": ("time", hours)}, {"time": times}), tmp_path / name, "netcdf")
    assert jl.read_hdf5(tmp_path)._node.facts().starts().tolist() == [0, 6]


def test_the_background_of_an_ome_image_is_not_a_missing_value(tmp_path):
    root = zarr.open_group(tmp_path, zarr_format=2, attributes={"multiscales": []})
    root.create_array("0", data=np.zeros((2, 2), "u1"), fill_value=0, attributes={"_ARRAY_DIMENSIONS": ["y", "x"]})
    np.testing.assert_array_equal(jl.read_zarr(tmp_path)[0]["0"], np.zeros(2, "u1"), strict=True)
