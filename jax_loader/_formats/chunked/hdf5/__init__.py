"""HDF5. Names of other files are resolved here and never by the library, which would open any file on the machine."""

from jax_loader._formats.chunked.hdf5.reader import read_hdf5 as read_hdf5
