"""Ready-made transforms for images and video."""

from jax_loader.vision._classification import eval, train, views
from jax_loader.vision._detection import detection
from jax_loader.vision._mixing import cutmix, mixup
from jax_loader.vision._resize import resize
from jax_loader.vision._segmentation import segmentation
from jax_loader.vision._video import video

__all__ = ["cutmix", "detection", "eval", "mixup", "resize", "segmentation", "train", "video", "views"]
