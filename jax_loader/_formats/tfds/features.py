"""`features.json` as flat fields. TFDS has written it in two forms: as its protobuf's JSON, and as type and content."""

import json
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from jax_loader._base.columns import Kind

_BY_CLASS = {
    "FeaturesDict": "featuresDict",
    "Sequence": "sequence",
    "Dataset": "sequence",
    "Tensor": "tensor",
    "Scalar": "tensor",
    "ClassLabel": "classLabel",
    "Image": "image",
    "LabeledImage": "image",
    "Video": "video",
    "Audio": "audio",
    "BBoxFeature": "boundingBox",
    "Text": "text",
    "Translation": "translation",
    "TranslationVariableLanguages": "translation",
}


class Field(NamedTuple):
    """A leaf of the features. In a shape, -1 is a length that varies."""

    kind: Kind
    sequences: tuple[int, ...]  # The length of each sequence that encloses it.
    shape: tuple[int, ...] = ()
    dtype: str = ""
    encoding: Literal["none", "bytes", "zlib", "png"] = "none"
    optional: bool = False
    classes: int = 0
    labels_file: str = ""


class Features:
    """Raises `ValueError` for a feature of an unknown class."""

    def __init__(self, root: Any) -> None:
        self.steps: list[str] = []  # The nested datasets: an RLDS episode's steps.
        self.yxyx_boxes: set[str] = set()
        self.fields = dict(sorted(self._flatten(root, (), ())))

    def _flatten(self, feature: Any, path: tuple[str, ...], sequences: tuple[int, ...]) -> Iterator[tuple[str, Field]]:
        class_name, kind, content = _unwrap(feature)
        name, shape, dtype = "/".join(path), _shape(content.get("shape")), content.get("dtype")
        if kind == "featuresDict":
            for key, child in content.get("features", {}).items():
                yield from self._flatten(child, (*path, key), sequences)
        elif kind == "sequence":
            self.steps += [name] * (class_name == "Dataset" and not sequences)
            yield from self._flatten(content["feature"], path, (*sequences, _length(content.get("length", 0))))
        elif kind == "translation":
            varies = class_name == "TranslationVariableLanguages" or bool(content.get("variableLanguagesPerExample"))
            for key in ("language", "translation") if varies else content["languages"]:
                yield "/".join((*path, key)), Field("text", sequences + (-1,) * varies)
        elif kind == "text":
            if content.get("use_encoder"):
                raise ValueError(f"the feature {name!r} holds the tokens of a text encoder, which TFDS no longer reads")
            yield name, Field("text", sequences)
        elif kind == "classLabel":
            file = "-".join(key.replace("/", ".") for key in path) + ".labels.txt"
            count = int(content.get("numClasses") or content.get("num_classes") or 0)
            yield name, Field("number", sequences, (), "int64", classes=count, labels_file=file)
        elif kind == "boundingBox":
            if str(content.get("bboxFormat") or content.get("bbox_format") or "YXYX").endswith("YXYX"):
                self.yxyx_boxes.add(name)
            yield name, Field("number", sequences, (4,), "float32")
        elif kind == "video":  # It is stored as its frames.
            yield name, Field("bytes", (*sequences, shape[0] if shape else -1))
        elif kind == "image" and dtype == "float32":
            yield name, Field("number", sequences, shape, dtype, "png")
        elif kind == "image" or content.get("lazyDecode") or content.get("lazy_decode"):
            yield name, Field("bytes", sequences)
        elif kind in ("tensor", "audio"):
            encoding, optional = str(content.get("encoding") or "none").lower(), bool(content.get("optional"))
            if encoding not in ("none", "bytes", "zlib"):
                raise ValueError(f"the feature {name!r} has the unknown encoding {encoding!r}")
            if dtype in ("string", "object", "str"):
                yield name, Field("bytes", sequences, shape, optional=optional)
            else:
                yield name, Field("number", sequences, shape, np.dtype(dtype).name, encoding, optional)  # type: ignore[arg-type]
        else:
            raise ValueError(f"the feature {name!r} is a {class_name}, which only its own Python code can decode")


def _unwrap(feature: Any) -> tuple[str, str | None, Any]:
    """The feature's class, its kind as the protobuf names it, and its settings."""
    class_name = feature.get("type", feature.get("pythonClassName", "")).rpartition(".")[2]
    if "type" not in feature:
        kind = next((kind for kind in _BY_CLASS.values() if kind in feature), None)
        return class_name, kind, feature.get(kind, {})
    kind, content = _BY_CLASS.get(class_name), feature["content"]
    if isinstance(content, str):
        content = json.loads(content)
    wrapped = kind != "featuresDict" or "proto_cls" in feature
    return class_name, kind, content if wrapped else {"features": content}


def _shape(shape: Any) -> tuple[int, ...]:
    return tuple(map(_length, shape.get("dimensions", ()) if isinstance(shape, dict) else shape or ()))


def _length(length: Any) -> int:
    return -1 if length is None else int(length)
