"""`from_pretrained` against the models' steps, done by hand with Pillow. `benchmarks` runs their own processors."""

import io
import json

import numpy as np
import pytest
from PIL import Image

import jax_loader as jl
from tests.support import first_batch
from tests.vision.test_host_path import jpeg, textured

IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
MOMENTS = dict(zip(("image_mean", "image_std"), IMAGENET, strict=True))
DINO = {"image_processor_type": "BitImageProcessor", "size": {"shortest_edge": 256}, "crop_size": 224, **MOMENTS}
TIMM = {"input_size": [3, 224, 224], "crop_pct": 0.95, "test_input_size": [3, 288, 288], "test_crop_pct": 1.0}
# Their margins are 117, 119 and 160 at a shorter side of 256, so each way to round shows. The last could be reduced.
FILES = [jpeg(textured(at, *sides)) for at, sides in enumerate([(300, 400), (402, 300), (1000, 1500)])]


def folder_with(folder, **files):
    for name, settings in files.items():
        (folder / f"{name}.json").write_text(json.dumps(settings), encoding="utf-8-sig")
    return folder


def cropped(shorter, side, halve):
    def process(photo):
        resized = photo.resize([shorter * it // min(photo.size) for it in photo.size], Image.BICUBIC)
        left, top = (halve((it - side) / 2) for it in resized.size)
        return resized.crop((left, top, left + side, top + side))

    return process


def stretched(side, method):
    return lambda photo: photo.resize((side, side), method)


CONVNEXT = {"feature_extractor_type": "ConvNextFeatureExtractor", "crop_pct": 0.875, **MOMENTS}
MODELS = {
    "ViT": (
        {"preprocessor_config": {"size": 224}, "config": {"model_type": "vit"}},
        stretched(224, Image.BILINEAR),
        (0.5, 0.5),
    ),
    "DINOv2": ({"preprocessor_config": DINO}, cropped(256, 224, int), IMAGENET),
    "in a processor": ({"processor_config": {"image_processor": DINO}}, cropped(256, 224, int), IMAGENET),
    "raw": (
        {"preprocessor_config": DINO | {"do_rescale": False, "do_normalize": False}},
        cropped(256, 224, int),
        (0, 1 / 255),
    ),
    "ResNet": ({"preprocessor_config": CONVNEXT | {"size": 224}}, cropped(256, 224, int), IMAGENET),
    "ConvNeXt": ({"preprocessor_config": CONVNEXT | {"size": 384}}, stretched(384, Image.BICUBIC), IMAGENET),
    "timm": ({"config": {"pretrained_cfg": TIMM}}, cropped(235, 224, round), IMAGENET),
    "timm, test": ({"config": {"pretrained_cfg": TIMM}}, cropped(288, 288, round), IMAGENET),
}


@pytest.mark.parametrize("name", MODELS)
def test_it_gives_what_the_model_was_evaluated_with(name, tmp_path):
    files, process, (mean, std) = MODELS[name]
    preset = jl.vision.from_pretrained(folder_with(tmp_path, **files), test_size="test" in name, field="value")
    for found, file in zip(first_batch(jl.from_sequence(FILES), preset)["value"], FILES, strict=True):
        assert np.abs((found * std + mean) * 255 - np.asarray(process(Image.open(io.BytesIO(file))))).mean() < 0.4


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"preprocessor_config": {"image_processor_type": "DetrImageProcessor"}}, "is for Detr, and those known"),
        ({"preprocessor_config": {"size": 8}, "config": {"model_type": "levit"}}, "is for levit"),
        ({"preprocessor_config": DINO | {"do_center_crop": False}}, "each photo has a size of its own"),
        ({"preprocessor_config": DINO | {"resample": 1}}, "resample=1"),
        ({"preprocessor_config": DINO | {"crop_size": 300}}, "at least as large"),
        ({"preprocessor_config": [1]}, "not a JSON object"),
        ({"config": {"pretrained_cfg": {"input_size": [1, 8, 8]}}}, "1 channels"),
        ({"config": {"pretrained_cfg": {"tag": "a"}}}, "lacks 'input_size'"),
    ],
)
def test_what_no_preset_can_follow_is_refused_with_its_file(files, message, tmp_path):
    with pytest.raises(ValueError, match=rf"{next(iter(files))}\.json.*{message}"):
        jl.vision.from_pretrained(folder_with(tmp_path, **files))


def test_a_models_name_is_not_a_folder():
    with pytest.raises(FileNotFoundError, match="snapshot_download"):
        jl.vision.from_pretrained("google/vit-base-patch16-224")
