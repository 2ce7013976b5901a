"""Transforms in DALI's dynamic mode, which are called for every batch and not traced."""

from jax_loader._transform.dynamic.transform import dynamic

__all__ = ["dynamic"]
