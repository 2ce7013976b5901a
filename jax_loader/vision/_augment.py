"""The choices for `augment=`. Each takes and gives a uint8 RGB image of the output's size."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from jax_loader._base.checks import one_of
from jax_loader._transform.dali import dali, fn
from jax_loader.vision._output import Output

Step: TypeAlias = str | Callable[[Any], Any]
Augment: TypeAlias = Step | Sequence[Step] | None


def _rand_augment(image: Any, output: Output) -> Any:
    from nvidia.dali.auto_aug import rand_augment

    return rand_augment.rand_augment(image, n=2, m=9, shape=output.size)


def _trivial_augment(image: Any, output: Output) -> Any:
    from nvidia.dali.auto_aug import trivial_augment

    return trivial_augment.trivial_augment_wide(image)


def _color_jitter(image: Any, output: Output) -> Any:
    brightness, contrast, saturation = [fn.random.uniform(range=(0.6, 1.4)) for _ in range(3)]
    hue = fn.random.uniform(range=(-36.0, 36.0))
    if _chance(0.8):
        image = fn.color_twist(image, brightness=brightness, contrast=contrast, saturation=saturation, hue=hue)
    return image


def _grayscale(image: Any, output: Output) -> Any:
    if _chance(0.2):
        image = fn.saturation(image, saturation=0.0)
    return image


def _blur(image: Any, output: Output) -> Any:
    scale = min(output.size) / 224
    sigma = fn.random.uniform(range=(0.1 * scale, 2.0 * scale))
    if _chance(0.5):
        image = fn.gaussian_blur(image, sigma=sigma)
    return image


def _erase(image: Any, output: Output) -> Any:
    area = fn.random.uniform(range=(0.02, 1 / 3))
    ratio = dali.math.exp(fn.random.uniform(range=(math.log(0.3), -math.log(0.3))))
    shape = dali.math.min(dali.math.sqrt(fn.stack(area * ratio, area / ratio)), 1.0)
    anchor = fn.random.uniform(range=(0.0, 1.0), shape=2) * (1 - shape)
    if _chance(0.25):
        image = fn.erase(image, anchor=anchor, shape=shape, axis_names="HW", normalized=True, fill_value=output.blank)
    return image


def _chance(probability: float) -> Any:
    return fn.random.coin_flip(probability=probability, dtype=dali.types.BOOL)


_MOVING = {"rand_augment": _rand_augment, "trivial_augment": _trivial_augment}
_STEPS = {**_MOVING, "color_jitter": _color_jitter, "grayscale": _grayscale, "blur": _blur, "erase": _erase}


def checked_augment(augment: Augment, *, beside: str | None = None) -> tuple[Step, ...]:
    """`beside` names what is tied to the pixels' places."""
    several = augment is None or isinstance(augment, list | tuple)
    steps: tuple[Any, ...] = tuple(augment or ()) if several else (augment,)  # type: ignore[arg-type]
    for step in steps:
        if not callable(step) and one_of("augment", step, _STEPS) in _MOVING and beside:
            others = ", ".join(repr(name) for name in _STEPS if name not in _MOVING)
            raise ValueError(f"augment={step!r} would move the pixels away from their {beside}. Choose from {others}")
    return steps


def augmented(image: Any, steps: Sequence[Step], output: Output) -> Any:
    for step in steps:
        image = _STEPS[step](image, output) if isinstance(step, str) else step(image)
    return image
