"""A JAX-first functional data loader."""
