"""The evaluation preset that a model's own configuration describes, for Hugging Face's processors and for timm."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_loader._base.checks import one_of
from jax_loader._storage.json_values import parse_json
from jax_loader._storage.listing import Options, Path, named_files
from jax_loader._transform.graph import Transform
from jax_loader.vision._classification import Eval
from jax_loader.vision._output import MEAN, STD, Output, checked_output, height_and_width

_FILES = "preprocessor_config.json", "processor_config.json", "config.json"
_FILTERS = {2: "bilinear", 3: "bicubic"}  # By Pillow's number.

# A file may leave out whatever its processor's class has as a default.
_COMMON = {"image_mean": 0.5, "image_std": 0.5, "resample": 3, "size": 224, "crop_size": 224, "do_center_crop": False}
_IMAGENET = {"image_mean": MEAN, "image_std": STD}
_CENTRE = {"do_center_crop": True, "default_to_square": False}
_CLIP = _CENTRE | {"image_mean": (0.48145466, 0.4578275, 0.40821073), "image_std": (0.26862954, 0.26130258, 0.27577711)}
_PROCESSORS: dict[str, Mapping[str, Any]] = {
    "Beit": {},
    "Bit": _CLIP,
    "Blip": _CLIP | {"size": 384, "do_center_crop": False, "default_to_square": True},
    "ChineseCLIP": _CLIP,
    "CLIP": _CLIP,
    "ConvNext": {"size": 384, "default_to_square": False, "crop_pct": 224 / 256},
    "DeiT": {"size": 256, "do_center_crop": True},
    "DINOv3ViT": _IMAGENET | {"resample": 2},
    "MobileNetV1": _CENTRE | {"size": 256, "resample": 2},
    "MobileNetV2": _CENTRE | {"size": 256, "resample": 2},
    "Segformer": _IMAGENET | {"size": 512, "resample": 2},
    "Siglip": {"default_to_square": False},
    "ViT": {"resample": 2},
}
# For old files, which do not name their processor.
_BY_MODEL = {
    **{name.lower(): name for name in _PROCESSORS},
    **dict.fromkeys(("swin", "swinv2", "vit_mae", "vit_msn"), "ViT"),
    **dict.fromkeys(("convnextv2", "cvt", "regnet", "resnet"), "ConvNext"),
    "dinov2": "Bit",
}


def from_pretrained(
    folder: Path,
    *,
    dtype: Any = "float32",
    field: str = "image",
    test_size: bool = False,
    storage_options: Options = None,
) -> Transform:
    """The transform that a pretrained model was evaluated with: its size, crop, interpolation, mean and deviation.

    The result is within a mean of 1 in 255 of the model's own processor, with channels last. A processor that does
    more than a resize and a centre crop to one fixed size is refused.

    Args:
        folder: Has Hugging Face's `preprocessor_config.json`, or timm's `config.json`. It may be a URL, such as
            `hf://google/vit-base-patch16-224`.
        dtype: As in `train`.
        field: As in `train`.
        test_size: For timm, uses the model's `test_input_size` and `test_crop_pct` where it has them.
        storage_options: Passed to the fsspec file system.
    """
    checked_output(1, dtype, 0, 1)  # So that the file is not blamed for the argument.
    files = named_files(folder, _FILES, storage_options)
    settings = {}
    for number in np.flatnonzero(files.sizes >= 0).tolist():
        try:
            settings[number] = dict(parse_json(files.read(number)))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{files.path(number)} is not a JSON object ({error}). Download it again") from None
    model = settings.get(2, {})
    candidates = settings.get(0), settings.get(1, {}).get("image_processor"), model.get("pretrained_cfg")
    if (found := next((at for at, own in enumerate(candidates) if own), None)) is None:
        raise FileNotFoundError(
            f"{files.location} has neither a preprocessor_config.json nor timm's config.json. Name the model's folder, "
            "as huggingface_hub.snapshot_download(name) returns it, or write hf://OWNER/MODEL"
        )
    own: Any = candidates[found]
    try:
        output = _of_timm(own, dtype, test_size) if found == 2 else _of_processor(own, model.get("model_type"), dtype)
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"No preset can follow {files.path(found)}: {reason}. Use jl.vision.eval") from None
    return Eval(field, dataclasses.replace(output, may_reduce=False))


def _of_timm(settings: Mapping[str, Any], dtype: Any, test_size: bool) -> Output:
    tested = {name.removeprefix("test_"): it for name, it in settings.items() if name.startswith("test_") and it}
    settings = {name: value for name, value in settings.items() if value is not None} | (tested if test_size else {})
    channels, *size = settings["input_size"]
    if channels != 3:
        raise ValueError(f"the model takes {channels} channels, and presets give RGB")
    mean, std = settings.get("mean", MEAN), settings.get("std", STD)
    output = checked_output((size[0], size[1]), dtype, mean, std, settings.get("interpolation", "bicubic"))
    height, width = (math.floor(side / settings.get("crop_pct", 0.875)) for side in output.size)
    fits = {"center": "crop", "squash": "stretch", "border": "pad"}
    fit = fits[one_of("crop_mode", settings.get("crop_mode", "center"), fits)]
    output = output.fitted(fit, output.blank, (height, width))
    return dataclasses.replace(output, fit=dataclasses.replace(output.fit, rounds_side=height != width))


def _of_processor(given: Mapping[str, Any], model_type: str | None, dtype: Any) -> Output:
    if kind := given.get("image_processor_type") or given.get("feature_extractor_type"):
        name = re.sub("(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", kind)
    else:
        name = _BY_MODEL.get(model_type or "vit", model_type or "")
    if name not in _PROCESSORS:
        raise ValueError(f"its processor is for {name}, and those known are for {', '.join(_PROCESSORS)}")
    settings: dict[str, Any] = {**_COMMON, **_PROCESSORS[name], **{k: v for k, v in given.items() if v is not None}}
    if not settings.get("do_resize", True) or settings.get("do_pad"):
        raise ValueError("it does not resize, or it pads")
    if settings["resample"] not in _FILTERS:
        raise ValueError(f"resample={settings['resample']!r} is neither bilinear (2) nor bicubic (3)")
    fit, frame, size = _geometry(settings, name)
    # The processor computes (pixels * rescale_factor - mean) / std, and a preset starts from pixels / 255.
    scale = 255 * settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 255
    moments = (settings["image_mean"], settings["image_std"]) if settings.get("do_normalize", True) else (0, 1)
    mean, std = (np.divide(moment, scale).tolist() for moment in moments)
    output = checked_output(size, dtype, mean, std, _FILTERS[settings["resample"]]).fitted(fit, resize=frame)
    return dataclasses.replace(output, fit=dataclasses.replace(output.fit, rounds_down=True))


def _geometry(settings: Mapping[str, Any], name: str) -> tuple[str, tuple[int, int], tuple[int, int]]:
    """The `fit`, `resize` and `size` of `eval`."""
    size = settings["size"]
    if isinstance(size, int) and not settings.get("default_to_square", True):
        size = {"shortest_edge": size}
    if isinstance(size, Mapping) and (side := size.get("shortest_edge")) and not size.get("longest_edge"):
        if name == "ConvNext":
            frame = int(side / settings["crop_pct"])
            return ("crop", (frame, frame), (side, side)) if side < 384 else ("stretch", (side, side), (side, side))
        if settings["do_center_crop"]:
            return "crop", (side, side), _sides("crop_size", settings["crop_size"])
    both = _sides("size", size)
    return "stretch", both, _sides("crop_size", settings["crop_size"]) if settings["do_center_crop"] else both


def _sides(name: str, size: Any) -> tuple[int, int]:
    if not isinstance(size, Mapping):
        return height_and_width(name, size)
    if not (size.get("height") and size.get("width")):
        raise ValueError(f"with {name}={dict(size)} each photo has a size of its own, and a batch needs one")
    return height_and_width(name, (size["height"], size["width"]))
