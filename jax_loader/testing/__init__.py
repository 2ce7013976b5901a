"""The conformance suite, for proving that a source of your own keeps the loader's guarantees."""

from jax_loader.testing._guarantees import check_source

__all__ = ["check_source"]
