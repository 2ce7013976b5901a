"""Ready-made transforms for images and video."""

from jax_loader.vision._classification import eval, train

__all__ = ["eval", "train"]
