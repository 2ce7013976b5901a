"""The package's C code, for loops over pixels and over a batch's files."""
