"""The choices for `augment=`. Each draws in DALI, and then changes a uint8 RGB image in DALI or on the host.

The order in which the random operators are made decides their keys, so it is frozen.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jax_loader._base.checks import LazyModule, one_of
from jax_loader._transform.dali import dali, fn
from jax_loader.vision._canvas import Canvas
from jax_loader.vision._output import Output

Step: TypeAlias = str | Callable[[Any], Any]
Augment: TypeAlias = Step | Sequence[Step] | None

_rand, _trivial = (LazyModule(f"nvidia.dali.auto_aug.{name}") for name in ("rand_augment", "trivial_augment"))
_BINS = 31  # Of magnitude, in both policies.


class Augmentation:
    """One named step, for images of one output's size."""

    moves_pixels = False

    def __init__(self, output: Output) -> None:
        self.output = output

    def draw(self) -> tuple[Any, ...]:
        raise NotImplementedError

    def in_dali(self, image: Any) -> Any:
        """Makes the same draws as `draw`."""
        raise NotImplementedError

    def on_host(self, canvas: Canvas, *draws: Any) -> None:
        """`draws` are one row's."""
        raise NotImplementedError


class _Operation(NamedTuple):
    apply: Callable[[Canvas, Any], None]
    parameters: list[list[Any]]  # By magnitude and sign.

    @classmethod
    def like(cls, theirs: Any, scale: Any = 1) -> "_Operation":
        """From an operation of one of DALI's suites. `scale` turns a translation into pixels."""

        def parameter(magnitude: float) -> Any:
            value = np.asarray(theirs.mag_to_param(magnitude)) * (scale if "translate" in theirs.name else 1)
            return value if value.ndim > 1 else value.tolist()

        low, high = theirs.mag_range or (0, 0)
        magnitudes = np.linspace(low, high, _BINS, dtype=np.float32)
        signs = 1, -1 if theirs.randomly_negate else 1
        return cls(getattr(Canvas, theirs.name), [[parameter(sign * it) for sign in signs] for it in magnitudes])


class _RandAugment(Augmentation):
    moves_pixels = True
    count, magnitude = 2, 9

    @functools.cached_property
    def suite(self) -> list[_Operation]:
        return [_Operation.like(it, self.output.size[::-1]) for it in _rand.get_rand_augment_suite(use_shape=True)]

    def draw(self) -> tuple[Any, ...]:
        return _choice(len(self.suite), shape=(self.count,)), _choice(2, shape=(self.count,))

    def in_dali(self, image: Any) -> Any:
        return _rand.rand_augment(image, n=self.count, m=self.magnitude, shape=self.output.size)

    def on_host(self, canvas: Canvas, *draws: Any) -> None:
        for number, sign in zip(*draws, strict=True):
            self.suite[number].apply(canvas, self.suite[number].parameters[self.magnitude][sign])


class _TrivialAugment(Augmentation):
    moves_pixels = True

    @functools.cached_property
    def suite(self) -> list[_Operation]:
        return list(map(_Operation.like, _trivial.get_trivial_augment_wide_suite()))

    def draw(self) -> tuple[Any, ...]:
        return _choice(_BINS), _choice(2), _choice(len(self.suite))

    def in_dali(self, image: Any) -> Any:
        return _trivial.trivial_augment_wide(image)

    def on_host(self, canvas: Canvas, *draws: Any) -> None:
        magnitude, sign, number = draws
        self.suite[number].apply(canvas, self.suite[number].parameters[magnitude][sign])


class _Sometimes(Augmentation):
    """A step that changes only some images. Its last draw says which."""

    probability: float

    def strengths(self) -> tuple[Any, ...]:
        return ()

    def changed(self, image: Any, *strengths: Any) -> Any:
        raise NotImplementedError

    def change(self, canvas: Canvas, *strengths: Any) -> None:
        raise NotImplementedError

    def draw(self) -> tuple[Any, ...]:
        return *self.strengths(), fn.random.coin_flip(probability=self.probability, dtype=dali.types.BOOL)

    def in_dali(self, image: Any) -> Any:
        *strengths, chosen = self.draw()
        if chosen:
            image = self.changed(image, *strengths)
        return image

    def on_host(self, canvas: Canvas, *draws: Any) -> None:
        if draws[-1]:
            self.change(canvas, *draws[:-1])


class _ColorJitter(_Sometimes):
    probability = 0.8

    def strengths(self) -> tuple[Any, ...]:
        return *[fn.random.uniform(range=(0.6, 1.4)) for _ in range(3)], fn.random.uniform(range=(-36.0, 36.0))

    def changed(self, image: Any, *strengths: Any) -> Any:
        brightness, contrast, saturation, hue = strengths
        return fn.color_twist(image, brightness=brightness, contrast=contrast, saturation=saturation, hue=hue)

    def change(self, canvas: Canvas, *strengths: Any) -> None:
        canvas.twist(*strengths)


class _Grayscale(_Sometimes):
    probability = 0.2

    def changed(self, image: Any, *strengths: Any) -> Any:
        return fn.saturation(image, saturation=0.0)

    def change(self, canvas: Canvas, *strengths: Any) -> None:
        canvas.color(0)


class _Blur(_Sometimes):
    probability = 0.5

    def strengths(self) -> tuple[Any, ...]:
        scale = min(self.output.size) / 224
        return (fn.random.uniform(range=(0.1 * scale, 2.0 * scale)),)

    def changed(self, image: Any, *strengths: Any) -> Any:
        return fn.gaussian_blur(image, sigma=strengths[0])

    def change(self, canvas: Canvas, *strengths: Any) -> None:
        canvas.blur(*strengths)


class _Erase(_Sometimes):
    probability = 0.25

    def strengths(self) -> tuple[Any, ...]:
        area = fn.random.uniform(range=(0.02, 1 / 3))
        ratio = dali.math.exp(fn.random.uniform(range=(math.log(0.3), -math.log(0.3))))
        shape = dali.math.min(dali.math.sqrt(fn.stack(area * ratio, area / ratio)), 1.0)
        return fn.random.uniform(range=(0.0, 1.0), shape=2) * (1 - shape), shape

    def changed(self, image: Any, *strengths: Any) -> Any:
        (anchor, shape), fill = strengths, self.output.blank
        return fn.erase(image, anchor=anchor, shape=shape, axis_names="HW", normalized=True, fill_value=fill)

    def change(self, canvas: Canvas, *strengths: Any) -> None:
        canvas.erase(strengths[0], strengths[1], self.output.blank)


def _choice(count: int, **shape: Any) -> Any:
    return fn.random.uniform(values=list(range(count)), dtype=dali.types.INT32, **shape)


NAMED: dict[str, type[Augmentation]] = {
    "rand_augment": _RandAugment,
    "trivial_augment": _TrivialAugment,
    "color_jitter": _ColorJitter,
    "grayscale": _Grayscale,
    "blur": _Blur,
    "erase": _Erase,
}


def checked_augment(augment: Augment, *, beside: str | None = None) -> tuple[Step, ...]:
    """`beside` names what is tied to the pixels' places."""
    several = augment is None or isinstance(augment, list | tuple)
    steps: tuple[Any, ...] = tuple(augment or ()) if several else (augment,)  # type: ignore[arg-type]
    for step in steps:
        if not callable(step) and NAMED[one_of("augment", step, NAMED)].moves_pixels and beside:
            others = ", ".join(repr(name) for name, kind in NAMED.items() if not kind.moves_pixels)
            raise ValueError(f"augment={step!r} would move the pixels away from their {beside}. Choose from {others}")
    return steps


def augmented(image: Any, steps: Sequence[Step], output: Output) -> Any:
    for step in steps:
        image = NAMED[step](output).in_dali(image) if isinstance(step, str) else step(image)
    return image
