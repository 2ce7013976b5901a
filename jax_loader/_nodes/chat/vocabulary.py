"""Fingerprints a tokenizer by what it does, so that neither its file format nor its library's version matters."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jax_loader._fingerprint.data import Vocabulary
from jax_loader._state.cursor import digest

SAMPLE_TEXT = "The 12 quick Foxes don't jump; naïve café, 日本語.\n"
# They tell normalizers and pre-tokenizers apart. States store their ids, so they are frozen.
_PROBES = SAMPLE_TEXT, " a  b\t\r\n\n\n1.  23456 I'LL x_y+=z;\n\n", "e\u0301 \ufb01 \uff21 ÄÖ नमस्ते мир 🙂 a b c"
_SAMPLED_TOKENS = 2000


def vocabulary_of(tokenizer: Any, options: Mapping[str, Any], *settings: str) -> tuple[Vocabulary, ...]:
    """Of a Hugging Face tokenizer, whose `encode` takes `options`. Text made of its own tokens tests its merges."""
    tokens, ids = _by_id(tokenizer)
    sample = [token.replace("Ġ", " ").replace("▁", " ") for token in tokens[:: len(tokens) // _SAMPLED_TOKENS + 1]]
    texts = [*_PROBES, " ".join(sample), "".join(sample), "".join(reversed(sample))]
    table = "\0".join(tokens), ids
    encode = functools.partial(tokenizer.encode, add_special_tokens=False, **options)
    return _if_repeatable(lambda text: encode(text).ids, texts, *table, *settings)


def _by_id(tokenizer: Any) -> tuple[list[str], np.ndarray]:
    """Asking for each id takes a third of the time of `get_vocab`, which only ids with gaps need."""
    if None not in (tokens := list(map(tokenizer.id_to_token, range(tokenizer.get_vocab_size())))):
        return tokens, np.arange(len(tokens), dtype=np.int64)
    pairs = sorted((id_, token) for token, id_ in tokenizer.get_vocab().items())
    return [token for _, token in pairs], np.array([id_ for id_, _ in pairs], np.int64)


def vocabulary_of_function(encode: Callable[[str], Any]) -> tuple[Vocabulary, ...]:
    return _if_repeatable(encode, list(_PROBES))


def _if_repeatable(encode: Callable[[str], Any], texts: list[str], *more: Any) -> tuple[Vocabulary, ...]:
    """A tokenizer with BPE dropout gives other ids each time, and so has no fingerprint."""

    def ids(text: str) -> Any:
        try:
            return np.asarray(encode(text), np.int64)
        except Exception:  # Not every tokenizer has ids for every text.
            return "raises"

    first, second = (digest(*map(ids, texts)) for _ in range(2))
    return (Vocabulary(digest(first, *more)),) if first == second else ()
