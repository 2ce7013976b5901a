"""jax_loader beside its peers. Run `python -m benchmarks --help`."""
