"""Ready-made transforms for images and video."""

from jax_loader.vision._augment.steps import Blur, ColorJitter, Erase, Grayscale, RandAugment, Solarize, TrivialAugment
from jax_loader.vision._classification import eval, train, views
from jax_loader.vision._compose import compose
from jax_loader.vision._detection import detection
from jax_loader.vision._mixing import cutmix, mixup
from jax_loader.vision._patching.patcher import patches
from jax_loader.vision._pretrained import from_pretrained
from jax_loader.vision._resize import resize
from jax_loader.vision._segmentation import segmentation
from jax_loader.vision._size import size
from jax_loader.vision._video import video

__all__ = [
    "Blur",
    "ColorJitter",
    "Erase",
    "Grayscale",
    "RandAugment",
    "Solarize",
    "TrivialAugment",
    "compose",
    "cutmix",
    "detection",
    "eval",
    "from_pretrained",
    "mixup",
    "patches",
    "resize",
    "segmentation",
    "size",
    "train",
    "video",
    "views",
]
