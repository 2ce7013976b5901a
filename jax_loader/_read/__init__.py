"""The read layer: fetches the planned records and runs users' Python on them."""
