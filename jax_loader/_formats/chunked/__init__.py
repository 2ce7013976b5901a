"""Zarr, HDF5 and xarray: rows along one axis of arrays that stay in storage."""
