"""Images in conversations: which they are, where they stand, and the placeholder tokens that stand for them.

Inside a message's text, the character `IMAGE` stands for an image until the template writes it.
"""

import abc
import base64
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_loader._base.columns import Record
from jax_loader._base.deferred import DeferredArray
from jax_loader._base.errors import BadRecord, Origin
from jax_loader._nodes.chat.messages import IMAGE, Conversation
from jax_loader._nodes.chat.tokenizer import ChatTokenizer
from jax_loader._plan.facts import ImageFacts
from jax_loader._plan.node import Node

IMAGE_FIELDS = "images", "image"
MARK = "<image>"  # How LLaVA's and LLaMA-Factory's datasets place an image in text.


class Patcher(abc.ABC):
    """What `jl.vision.patches` gives. Its `repr` has every setting."""

    @abc.abstractmethod
    def as_step(self, upstream: Node) -> Node:
        """What `Source.map` makes of it."""

    @abc.abstractmethod
    def facts(self) -> ImageFacts: ...

    @abc.abstractmethod
    def signature(self) -> str:
        """The settings that decide how many patches an image has."""

    @abc.abstractmethod
    def planned(self, images: Sequence[Any], origin: Origin) -> tuple[DeferredArray, np.ndarray]:
        """The patches of all these images, and the grid of each. It reads only headers, and raises `BadRecord`."""


class Placeholder(NamedTuple):
    text: str
    id: int
    margins: tuple[int, int]  # How many tokens the template writes before and after it, to open and close an image.


def placeholder_of(tokenizer: ChatTokenizer, written: list[str], given: str | None) -> Placeholder:
    """`written` are the tokens that the template writes for an image part."""
    text, declared = given, tokenizer.special_tokens.get("image_token")
    if text is None and written and declared not in (None, *written):
        raise ValueError(
            f"The chat template writes {''.join(written)} for an image, but the model's image token is {declared}. "
            "Pass a template= that writes that token, with any others that the model expects around it"
        )
    if text is None:
        text = declared or (written[len(written) // 2] if len(written) in (1, 3) else None if written else MARK)
    if not isinstance(text, str) or text not in tokenizer.added_tokens:
        known = list(tokenizer.added_tokens)
        raise ValueError(
            f"chat needs a token to stand for image patches{f', and {given!r} is not one' * (given is not None)}. "
            f"Pass image_token= with one of the tokenizer's added tokens, such as {written or known[-5:]}"
        )
    margins = (written.index(text), written[::-1].index(text)) if text in written else (0, 0)
    return Placeholder(text, tokenizer.added_tokens[text]["id"], margins)


def images_of(record: Record, fields: Sequence[str]) -> list[Any]:
    """Those in the first of these fields that the record has."""
    value: Any = next((record[name] for name in fields if record.get(name) is not None), [])
    several = isinstance(value, list | tuple) or (
        isinstance(value, np.ndarray) and (value.ndim == 4 or value.dtype.kind in "OUS" or not len(value))
    )
    return list(value) if several else [value]


def placed(conversation: Conversation, listed: list[Any]) -> tuple[Conversation, list[Any]]:
    """The conversation with an `IMAGE` for each image, and the images in that order."""
    messages, own = list(conversation.messages), list(conversation.images)
    spoken = [at for at, message in enumerate(messages) if isinstance(message.get("content"), str)]
    if not own:
        for at in spoken:
            messages[at] = messages[at] | {"content": messages[at]["content"].replace(MARK, IMAGE)}
    count = count_images(Conversation(messages))
    if listed and not count and (asked := [at for at in spoken if messages[at]["role"] == "user"]):
        count, first = len(listed), messages[asked[0]]
        messages[asked[0]] = first | {"content": IMAGE * count + first["content"]}
    # A part may name its image's file while a column holds the file itself.
    images = listed if listed and not any(map(_is_image, own)) else [it for it in own if it is not None]
    if len(images) != count or (listed and images is not listed):
        raise BadRecord(
            f"its messages have places for {count} images, and it has {len(listed) + sum(map(_is_image, own))}. "
            f"Each needs one image part or {MARK} mark, and images= names the field that holds them"
        )
    return conversation._replace(messages=messages), list(map(_content, images))


def count_images(conversation: Conversation) -> int:
    return sum(text.count(IMAGE) for it in conversation.messages if isinstance(text := it.get("content"), str))


def _is_image(value: Any) -> bool:
    return value is not None and (not isinstance(value, str) or value.startswith("data:"))


def _content(image: Any) -> Any:
    """Without the wrapping of a data URL, or of a Hugging Face image that is not decoded."""
    if isinstance(image, Mapping):
        image = image.get("bytes") or image.get("path")
    if isinstance(image, str) and image.startswith("data:"):
        try:
            return base64.b64decode(image.partition(",")[2])
        except ValueError as error:
            raise BadRecord(f"its image's data URL is not valid base64: {error}") from None
    return image


def expanded(arrays: Sequence[np.ndarray], token: int, counts: np.ndarray) -> list[np.ndarray]:
    """The tokens, and any loss mask, with each image's placeholder so many times. No placeholder carries loss."""
    tokens, *masks = arrays
    places = tokens == token
    repeats = np.ones(len(tokens), np.intp)
    repeats[places] = counts
    return [array.repeat(repeats) for array in (tokens, *(mask & ~places for mask in masks))]
