"""A Hugging Face tokenizer, from an object or a model's folder, and where its tokens lie in a text."""

import functools
import itertools
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jax_loader._base.checks import require
from jax_loader._nodes.chat.folder import json_object, read_folder, special_tokens
from jax_loader._nodes.chat.vocabulary import vocabulary_of
from jax_loader._state.cursor import digest

Span = tuple[int, int]  # Characters.
_STAND_IN = re.compile("▁|^<0x..>$")  # SentencePiece's ways to write a single byte.


class ChatTokenizer:
    """A tokenizer that never pads or truncates. `encode` adds no special token, since a template writes them all.

    Attributes:
        templates: The model's own, by name.
        special_tokens: The variables that templates use, such as `bos_token`.
        revised: It comes from a folder, and is not what the `tokenizer.json` there gives by itself.
    """

    revised = False

    def __init__(self, given: Any) -> None:
        require("tokenizers", extra="chat", purpose="chat")
        if isinstance(given, str | os.PathLike):
            text, templates, special, self.revised = read_folder(Path(given).expanduser())
        elif hasattr(backend := getattr(given, "backend_tokenizer", given), "to_str"):
            text, templates = backend.to_str(), getattr(given, "chat_template", None)
            special = getattr(given, "special_tokens_map", {})
        else:
            raise TypeError(f"chat needs a fast Hugging Face tokenizer or a model's folder, not {given!r:.80}")
        if isinstance(templates, list):
            templates = {entry["name"]: entry["template"] for entry in templates}
        self.templates: dict[str, str] = {"default": templates} if isinstance(templates, str) else templates or {}
        self.special_tokens = special_tokens(special)
        settings = json_object(text, given)
        self.added_tokens = {token["content"]: token for token in settings["added_tokens"]}
        edges = [re.escape(text) for text, token in self.added_tokens.items() if _always_cuts(token)]
        self._edge = re.compile("|".join(edges) or "(?!)")
        self._byte_level = '"ByteLevel"' in json.dumps(settings.get("decoder"))
        limited = settings.get("padding") or settings.get("truncation")
        self.settings = json.dumps(settings | {"padding": None, "truncation": None}) if limited else text

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_backend", "_sizes")}

    @functools.cached_property
    def _backend(self) -> Any:
        tokenizer = require("tokenizers", extra="chat", purpose="chat").Tokenizer.from_str(self.settings)
        return tokenizer if hasattr(tokenizer, "encode_batch") else tokenizer.compile()  # From tokenizers 1.0 on.

    @functools.cached_property
    def fingerprint(self) -> tuple[Any, ...]:
        """For `Node.user_code`. States check the vocabulary; passes and caches also check every stored setting."""
        ends = (self.special_tokens.get(name, "") for name in ("bos_token", "eos_token"))
        return *vocabulary_of(self._backend, {}, *ends), digest(self.settings, repr(self.special_tokens))

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """A tokenizer first cuts at special tokens, so a system prompt that the texts share is encoded just once."""
        cuts = [found.start() if (found := self._edge.search(text, 1)) else 0 for text in texts]
        halves = [(text[:cut], text[cut:]) for text, cut in zip(texts, cuts, strict=True)]
        distinct = list(dict.fromkeys(itertools.chain(*halves)))
        encode = getattr(self._backend, "encode_batch_fast", self._backend.encode_batch)
        ids = {text: it.ids for text, it in zip(distinct, encode(distinct, add_special_tokens=False), strict=True)}
        return [np.array(ids[first] + ids[rest], np.int32) for first, rest in halves]

    def encode_framed(self, texts: list[str]) -> list[np.ndarray]:
        """With the special tokens that the tokenizer puts around plain text, such as BOS."""
        return [np.array(it.ids, np.int32) for it in self._backend.encode_batch(texts)]

    @functools.cached_property
    def _sizes(self) -> np.ndarray:
        """The bytes of text that each token stands for."""
        vocabulary = self._backend.get_vocab()
        spelled = vocabulary if self._byte_level else (_STAND_IN.sub(" ", token).encode() for token in vocabulary)
        sizes = np.zeros(max(vocabulary.values()) + 1, np.int64)
        sizes[list(vocabulary.values())] = list(map(len, spelled))
        for token in self.added_tokens.keys() & vocabulary.keys():
            sizes[vocabulary[token]] = len(token.encode())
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
                last = shared_length(through, tokens)
                mask[shared_length(before, tokens) : last + (last < len(through))] = start < stop
        return mask


def _always_cuts(token: Mapping[str, Any]) -> bool:
    """Whether the text before this added token is encoded as it would be alone."""
    bracketed = token["content"][0] + token["content"][-1] in ("<>", "[]")  # So it overlaps no other.
    return bracketed and token["special"] and not any(map(token.get, ["lstrip", "single_word", "normalized"]))


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    count = min(len(first), len(second))
    return int(np.append(first[:count] != second[:count], True).argmax())
