"""Ready-made transforms for sound."""

from jax_loader._sounds.duration import duration
from jax_loader.audio._augment import Noise, SpecAugment
from jax_loader.audio._features import log_mel, whisper

__all__ = ["Noise", "SpecAugment", "duration", "log_mel", "whisper"]
