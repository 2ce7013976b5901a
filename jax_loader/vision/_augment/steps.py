"""The choices for `augment=`. Each states its draws once, and then changes a uint8 RGB image in DALI or on the host.

The order in which the random operators are made decides their keys, so it is frozen.
"""

import abc
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from jax_loader._base.checks import LazyModule, one_of, whole_number
from jax_loader._transform.dali import dali, fn
from jax_loader._transform.presets import interval, number_in
from jax_loader._transform.recording import watch
from jax_loader.vision._augment.canvas import Canvas
from jax_loader.vision._output import Output

_core, _rand, _trivial = (
    LazyModule(f"nvidia.dali.auto_aug.{name}") for name in ("core", "rand_augment", "trivial_augment")
)
_BINS = 31  # Of magnitude, in both policies.
_OPERATIONS = (
    *("translate_x", "translate_y", "shear_x", "shear_y", "rotate", "brightness", "contrast", "color"),
    *("sharpness", "posterize", "solarize", "equalize", "auto_contrast", "identity"),
)
_MOVES = _OPERATIONS[:5]


class Augmentation(abc.ABC):
    @property
    def moves_pixels(self) -> bool:
        return False

    @abc.abstractmethod
    def draw(self, output: Output) -> tuple[Any, ...]:
        """DALI's nodes, or constants."""

    @abc.abstractmethod
    def in_dali(self, image: Any, output: Output, *draws: Any) -> Any: ...

    @abc.abstractmethod
    def on_host(self, canvas: Canvas, output: Output, *draws: Any) -> None:
        """`draws` are one row's values."""

    def _set(self, **checked: Any) -> None:
        for name, value in checked.items():
            object.__setattr__(self, name, value)


Step: TypeAlias = Augmentation | Callable[[Any], Any]
Augment: TypeAlias = str | Step | Sequence[str | Step] | None


class _Operation(NamedTuple):
    apply: Callable[[Canvas, Any], None]
    parameters: list[list[Any]]  # By magnitude and sign.

    @classmethod
    def like(cls, theirs: Any, scale: Any) -> "_Operation":
        """From an operation of one of DALI's suites. `scale` turns a translation into pixels."""

        def parameter(magnitude: float) -> Any:
            value = np.asarray(theirs.mag_to_param(magnitude)) * (scale if "translate" in theirs.name else 1)
            return value if value.ndim > 1 else value.tolist()

        low, high = theirs.mag_range or (0, 0)
        magnitudes = np.linspace(low, high, _BINS, dtype=np.float32)
        signs = 1, -1 if theirs.randomly_negate else 1
        return cls(getattr(Canvas, theirs.name), [[parameter(sign * it) for sign in signs] for it in magnitudes])


class _Policy(Augmentation):
    """Chooses among the operations of one of DALI's suites."""

    exclude: Sequence[str]
    translates_by_shares: ClassVar[bool]

    @abc.abstractmethod
    def _whole_suite(self) -> list[Any]: ...

    def __post_init__(self) -> None:
        names = [self.exclude] if isinstance(self.exclude, str) else self.exclude
        self._set(exclude=tuple(one_of("exclude", name, _OPERATIONS) for name in names))
        if set(self.exclude) == set(_OPERATIONS):
            raise ValueError("exclude leaves no operation to choose from")

    @property
    def moves_pixels(self) -> bool:
        return not set(_MOVES) <= set(self.exclude)

    def suite(self) -> list[Any]:
        return [operation for operation in self._whole_suite() if operation.name not in self.exclude]

    def _kept(self, *draws: Any) -> tuple[Any, ...]:
        """A small suite may have no use for a draw. DALI's graph would then drop it, and later keys would shift."""
        for draw in draws if self.exclude else ():
            watch(draw, lambda _: 0)
        return draws

    def _in_dali(self, image: Any, output: Output, number: Any, magnitude: Any, sign: Any) -> Any:
        shape = {"shape": output.size} if self.translates_by_shares else {}
        strength = {"magnitude_bin": _core.signed_bin(magnitude, sign), "num_magnitude_bins": _BINS}
        return _core.select(self.suite(), number, data=image, **strength, **shape)

    def _on_host(self, canvas: Canvas, output: Output, number: int, magnitude: int, sign: int) -> None:
        apply, parameters = host_suite(self, output.size)[number]
        apply(canvas, parameters[magnitude][sign])


@functools.lru_cache(maxsize=64)
def host_suite(policy: _Policy, size: tuple[int, int]) -> list[_Operation]:
    return [_Operation.like(it, size[::-1] if policy.translates_by_shares else 1) for it in policy.suite()]


@dataclass(frozen=True)
class RandAugment(_Policy):
    """For `augment=`: DALI's RandAugment (Cubuk et al., 2020), which applies `count` operations chosen at random.

    Args:
        count: The number of operations.
        magnitude: Their strength, from 0 to 30.
        exclude: Operations to leave out, of `translate_x`, `translate_y`, `shear_x`, `shear_y`, `rotate`, `brightness`,
            `contrast`, `color`, `sharpness`, `posterize`, `solarize`, `equalize`, `auto_contrast` and `identity`.
            Without the first five it moves no pixels, and so can augment images that have boxes or masks.
    """

    count: int = 2
    magnitude: int = 9
    _: KW_ONLY
    exclude: Sequence[str] = ()
    translates_by_shares = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(count=whole_number("count", self.count, 1, 16))
        self._set(magnitude=whole_number("magnitude", self.magnitude, 0, _BINS - 1))

    def _whole_suite(self) -> list[Any]:
        return list(_rand.get_rand_augment_suite(use_shape=True))

    def draw(self, output: Output) -> tuple[Any, ...]:
        return self._kept(_choice(len(self.suite()), shape=(self.count,)), _choice(2, shape=(self.count,)))

    def in_dali(self, image: Any, output: Output, *draws: Any) -> Any:
        numbers, signs = draws
        for at in range(self.count):
            image = self._in_dali(image, output, numbers[at], self.magnitude, signs[at])
        return image

    def on_host(self, canvas: Canvas, output: Output, *draws: Any) -> None:
        for number, sign in zip(*draws, strict=True):
            self._on_host(canvas, output, number, self.magnitude, sign)


@dataclass(frozen=True, kw_only=True)
class TrivialAugment(_Policy):
    """For `augment=`: DALI's TrivialAugment Wide (Müller and Hutter, 2021), one operation at a random strength.

    Args:
        exclude: As in `RandAugment`.
    """

    exclude: Sequence[str] = ()
    translates_by_shares = False

    def _whole_suite(self) -> list[Any]:
        return list(_trivial.get_trivial_augment_wide_suite())

    def draw(self, output: Output) -> tuple[Any, ...]:
        magnitude, sign = _choice(_BINS), _choice(2)
        return self._kept(_choice(len(self.suite())), magnitude, sign)

    def in_dali(self, image: Any, output: Output, *draws: Any) -> Any:
        return self._in_dali(image, output, *draws)

    def on_host(self, canvas: Canvas, output: Output, *draws: Any) -> None:
        self._on_host(canvas, output, *draws)


class _Sometimes(Augmentation):
    """A step that changes only some images. Its last draw says which."""

    probability: float

    def __post_init__(self) -> None:
        self._set(probability=number_in("probability", self.probability, 0, 1))

    def _strengths(self, output: Output) -> tuple[Any, ...]:
        return ()

    @abc.abstractmethod
    def _changed(self, image: Any, output: Output, *strengths: Any) -> Any: ...

    @abc.abstractmethod
    def _change(self, canvas: Canvas, output: Output, *strengths: Any) -> None: ...

    def draw(self, output: Output) -> tuple[Any, ...]:
        return *self._strengths(output), fn.random.coin_flip(probability=self.probability, dtype=dali.types.BOOL)

    def in_dali(self, image: Any, output: Output, *draws: Any) -> Any:
        strengths, chosen = draws[:-1], draws[-1]
        if chosen:
            image = self._changed(image, output, *strengths)
        return image

    def on_host(self, canvas: Canvas, output: Output, *draws: Any) -> None:
        if draws[-1]:
            self._change(canvas, output, *draws[:-1])


@dataclass(frozen=True)
class ColorJitter(_Sometimes):
    """For `augment=`: changes brightness, contrast, saturation and hue at random, in one linear step.

    Each amount may also be a range, `(lowest, highest)`.

    Args:
        brightness: The factor is drawn from `1 - brightness` to `1 + brightness`.
        contrast: Likewise. Levels are scaled around 128.
        saturation: Likewise.
        hue: The hue turns by up to this share of a full circle, either way. It is at most 0.5.
        probability: The share of images to change.
    """

    brightness: float | tuple[float, float] = 0.4
    contrast: float | tuple[float, float] = 0.4
    saturation: float | tuple[float, float] = 0.4
    hue: float | tuple[float, float] = 0.1
    _: KW_ONLY
    probability: float = 0.8

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(**{it: _around(it, getattr(self, it), 1, 0, 16) for it in ("brightness", "contrast", "saturation")})
        self._set(hue=_around("hue", self.hue, 0, -0.5, 0.5))

    def _strengths(self, output: Output) -> tuple[Any, ...]:
        return _uniform(self.brightness), _uniform(self.contrast), _uniform(self.saturation), _uniform(self.hue, 360)

    def _changed(self, image: Any, output: Output, *strengths: Any) -> Any:
        brightness, contrast, saturation, hue = strengths
        return fn.color_twist(image, brightness=brightness, contrast=contrast, saturation=saturation, hue=hue)

    def _change(self, canvas: Canvas, output: Output, *strengths: Any) -> None:
        canvas.twist(*strengths)


@dataclass(frozen=True)
class Grayscale(_Sometimes):
    """For `augment=`: turns a share of the images grey, in three equal channels."""

    probability: float = 0.2

    def _changed(self, image: Any, output: Output, *strengths: Any) -> Any:
        return fn.saturation(image, saturation=0.0)

    def _change(self, canvas: Canvas, output: Output, *strengths: Any) -> None:
        canvas.color(0)


@dataclass(frozen=True)
class Blur(_Sometimes):
    """For `augment=`: a Gaussian blur.

    Args:
        sigma: Its standard deviation, or a range to draw that from. It is in pixels of an output whose shorter side is
            224, and scales with that side.
        probability: The share of images to change.
    """

    sigma: float | tuple[float, float] = (0.1, 2.0)
    _: KW_ONLY
    probability: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(sigma=interval("sigma", self.sigma if np.ndim(self.sigma) else (self.sigma,) * 2, 32))

    def _strengths(self, output: Output) -> tuple[Any, ...]:
        return (_uniform(self.sigma, min(output.size) / 224),)

    def _changed(self, image: Any, output: Output, *strengths: Any) -> Any:
        return fn.gaussian_blur(image, sigma=strengths[0])

    def _change(self, canvas: Canvas, output: Output, *strengths: Any) -> None:
        canvas.blur(*strengths)


@dataclass(frozen=True)
class Solarize(_Sometimes):
    """For `augment=`: inverts the levels from `threshold` up, of 0 to 255, in a share of the images."""

    threshold: int = 128
    _: KW_ONLY
    probability: float = 0.2

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(threshold=whole_number("threshold", self.threshold, 0, 256))

    def _changed(self, image: Any, output: Output, *strengths: Any) -> Any:
        levels = [float(level if level < self.threshold else 255 - level) for level in range(256)]
        return fn.lookup_table(image, keys=list(range(256)), values=levels, dtype=dali.types.UINT8)

    def _change(self, canvas: Canvas, output: Output, *strengths: Any) -> None:
        canvas.solarize(self.threshold)


@dataclass(frozen=True)
class Erase(_Sometimes):
    """For `augment=`: fills a random rectangle with the mean colour, which normalises to zero (Zhong et al., 2020).

    Args:
        scale: The range of its area, as a share of the image's.
        ratio: The range of its shape, relative to the image's own. Above 1 it is taller.
        probability: The share of images to change.
    """

    scale: tuple[float, float] = (0.02, 1 / 3)
    ratio: tuple[float, float] = (0.3, 1 / 0.3)
    _: KW_ONLY
    probability: float = 0.25

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(scale=interval("scale", self.scale, 1), ratio=interval("ratio", self.ratio, 1000))

    def _strengths(self, output: Output) -> tuple[Any, ...]:
        area = _uniform(self.scale)
        ratio = dali.math.exp(_uniform((math.log(self.ratio[0]), math.log(self.ratio[1]))))
        shape = dali.math.min(dali.math.sqrt(fn.stack(area * ratio, area / ratio)), 1.0)
        return fn.random.uniform(range=(0.0, 1.0), shape=2) * (1 - shape), shape

    def _changed(self, image: Any, output: Output, *strengths: Any) -> Any:
        anchor, shape = strengths
        return fn.erase(image, anchor=anchor, shape=shape, axis_names="HW", normalized=True, fill_value=output.blank)

    def _change(self, canvas: Canvas, output: Output, *strengths: Any) -> None:
        canvas.erase(strengths[0], strengths[1], output.blank)


def _choice(count: int, **shape: Any) -> Any:
    return fn.random.uniform(values=list(range(count)), dtype=dali.types.INT32, **shape)


def _uniform(bounds: Any, scale: float = 1) -> Any:
    """DALI refuses an empty range. A choice of one value keeps the keys of later operators as they would be."""
    low, high = bounds[0] * scale, bounds[1] * scale
    return (
        fn.random.uniform(range=(low, high)) if np.float32(low) < np.float32(high) else fn.random.uniform(values=[low])
    )


def _around(name: str, amount: Any, centre: float, least: float, most: float) -> tuple[float, float]:
    """The range that an amount stands for, unless it is one."""
    if not isinstance(amount, tuple | list):
        amount = number_in(name, amount, 0, most - centre)
        return max(least, centre - amount), centre + amount
    if len(amount) != 2:
        raise TypeError(f"{name} must be a number or a pair, (lowest, highest), not {amount!r}")
    return (low := number_in(name, amount[0], least, most)), number_in(name, amount[1], low, most)


NAMED: dict[str, Augmentation] = {
    "rand_augment": RandAugment(),
    "trivial_augment": TrivialAugment(),
    "color_jitter": ColorJitter(),
    "grayscale": Grayscale(),
    "blur": Blur(),
    "solarize": Solarize(),
    "erase": Erase(),
}


def checked_augment(augment: Augment, *, beside: str | None = None) -> tuple[Step, ...]:
    """`beside` names what is tied to the pixels' places."""
    given: Any = augment or () if augment is None or isinstance(augment, list | tuple) else (augment,)
    steps = []
    for step in given:
        if isinstance(step, type) and issubclass(step, Augmentation):
            raise TypeError(f"augment takes an instance, not the class: write jl.vision.{step.__name__}()")
        steps.append(
            step if callable(step) or isinstance(step, Augmentation) else NAMED[one_of("augment", step, NAMED)]
        )
        if beside and isinstance(steps[-1], Augmentation) and steps[-1].moves_pixels:
            others = ", ".join(repr(name) for name, other in NAMED.items() if not other.moves_pixels)
            raise ValueError(
                f"augment={step!r} would move the pixels away from their {beside}. Choose from {others}, or give the "
                f"policy exclude={list(_MOVES)}"
            )
    return tuple(steps)
