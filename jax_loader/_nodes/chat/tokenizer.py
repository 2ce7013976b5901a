"""A Hugging Face tokenizer, from an object or a model's folder, and where its tokens lie in a text."""

import functools
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jax_loader._base.checks import require
from jax_loader._base.errors import LoaderError
from jax_loader._storage.json_values import parse_json

Span = tuple[int, int]  # Characters.


class ChatTokenizer:
    """It never pads or truncates, and adds no special token: the template has them all.

    Attributes:
        templates: The model's own, by name.
        special_tokens: The variables that templates use, such as `bos_token`.
    """

    def __init__(self, given: Any) -> None:
        require("tokenizers", extra="chat", purpose="chat")
        if isinstance(given, str | os.PathLike):
            text, templates, special = _read_folder(Path(given).expanduser())
        elif hasattr(backend := getattr(given, "backend_tokenizer", given), "to_str"):
            text, templates = backend.to_str(), getattr(given, "chat_template", None)
            special = getattr(given, "special_tokens_map", {})
        else:
            raise TypeError(f"chat needs a fast Hugging Face tokenizer or a model's folder, not {given!r:.80}")
        if isinstance(templates, list):
            templates = {entry["name"]: entry["template"] for entry in templates}
        self.templates: dict[str, str] = {"default": templates} if isinstance(templates, str) else templates or {}
        self.special_tokens = {
            name: str(token["content"] if isinstance(token, Mapping) else token)
            for name, token in special.items()
            if name.endswith("_token") and isinstance(token, str | Mapping)
        }
        settings = json.loads(text) | {"padding": None, "truncation": None}
        self.added_tokens = {token["content"]: token for token in settings["added_tokens"]}
        self._byte_level = '"ByteLevel"' in json.dumps(settings.get("decoder"))
        self.settings = json.dumps(settings)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_backend", "_sizes")}

    @functools.cached_property
    def _backend(self) -> Any:
        tokenizer = require("tokenizers", extra="chat", purpose="chat").Tokenizer.from_str(self.settings)
        return tokenizer if hasattr(tokenizer, "encode_batch") else tokenizer.compile()  # From tokenizers 1.0 on.

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        encode = getattr(self._backend, "encode_batch_fast", self._backend.encode_batch)
        return [np.array(encoding.ids, np.int32) for encoding in encode(texts, add_special_tokens=False)]

    @functools.cached_property
    def _sizes(self) -> np.ndarray:
        """The bytes of text that each token stands for."""

        def size(token: str) -> int:
            if token in self.added_tokens:
                return len(token.encode())
            return len(token) if self._byte_level else len(re.sub("▁|^<0x..>$", " ", token).encode())

        vocabulary = self._backend.get_vocab()
        sizes = np.zeros(max(vocabulary.values()) + 1, np.int64)
        sizes[list(vocabulary.values())] = list(map(size, vocabulary))
        return sizes

    def mask(self, text: str, tokens: np.ndarray, spans: Sequence[Span]) -> np.ndarray:
        """True for each token that overlaps a span. From version 1.0 on, `tokenizers` gives no offsets."""
        mask, ends = np.zeros(len(tokens), bool), self._sizes[tokens].cumsum()
        spelled = len(ends) and ends[-1] == len(text.encode())
        for start, stop in spans:
            if spelled:
                first = ends.searchsorted(len(text[:start].encode()), "right")
                mask[first : ends.searchsorted(len(text[:stop].encode())) + 1] = start < stop
            else:  # The tokenizer adds spaces or normalises, so find how far the tokens of each prefix agree.
                before, through = self.encode([text[:start], text[:stop]])
                last = _agreeing(through, tokens)
                mask[_agreeing(before, tokens) : last + (last < len(through))] = start < stop
        return mask


def _agreeing(first: np.ndarray, second: np.ndarray) -> int:
    count = min(len(first), len(second))
    return int(np.append(first[:count] != second[:count], True).argmax())


def _read_folder(folder: Path) -> tuple[str, Any, dict[str, Any]]:
    def settings(name: str) -> dict[str, Any]:
        try:
            return dict(parse_json((folder / name).read_bytes())) if (folder / name).exists() else {}
        except (ValueError, TypeError) as error:
            raise LoaderError(f"{folder / name} is not a JSON object: {error}. Download it again") from None

    if not (tokenizer := settings("tokenizer.json")):
        raise FileNotFoundError(
            f"{folder} is not a folder with a tokenizer.json. For a model on the Hub, pass "
            'huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "*.jinja"])'
        )
    config = settings("chat_template.json") | settings("special_tokens_map.json") | settings("tokenizer_config.json")
    files = {file.stem: file for file in folder.glob("additional_chat_templates/*.jinja")}
    if (default := folder / "chat_template.jinja").exists():
        files["default"] = default
    templates = {name: file.read_text(encoding="utf-8-sig") for name, file in files.items()}
    return json.dumps(tokenizer), templates or config.get("chat_template"), config
