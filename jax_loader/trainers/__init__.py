"""Puts loaders into Tunix's and MaxText's trainers, with the state in their own checkpoints. It imports neither."""

from jax_loader.trainers._maxtext import maxtext_iterators
from jax_loader.trainers._tunix import train_tunix

__all__ = ["maxtext_iterators", "train_tunix"]
