"""`tokenize`: text to `tokens`."""

import functools
import itertools
import json
import pickle
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jax_loader._base.checks import name_of, whole_number
from jax_loader._base.columns import MISSING, Columns, Kind, Wanted
from jax_loader._base.errors import FieldError
from jax_loader._nodes.chat.vocabulary import SAMPLE_TEXT, vocabulary_of, vocabulary_of_function
from jax_loader._nodes.select import check_fields
from jax_loader._plan.facts import Facts, Traits
from jax_loader._plan.node import Node
from jax_loader._plan.purity import for_each_pure
from jax_loader._plan.stage import Stage, Staged
from jax_loader._plan.user_code import origin_of, record_error
from jax_loader._state.cursor import digest

_TRUNCATION = re.compile(rb'"truncation": ?(\{[^}]*\})')


class Tokenize(Stage):
    kind = "tokenize"

    def __init__(
        self,
        upstream: Node,
        tokenizer: Any,
        field: str,
        bos: int | None,
        eos: int | None,
        stored_truncation: bool = False,
    ) -> None:
        super().__init__(upstream)
        check_fields(upstream, [field], "tokenize")
        # Hugging Face's own objects encode a batch on their own threads. `transformers` wraps one.
        self._tokenizer = getattr(tokenizer, "backend_tokenizer", tokenizer)
        self._batched = type(self._tokenizer).__module__.partition(".")[0] == "tokenizers"
        if not self._batched and not callable(tokenizer):
            raise TypeError(
                f"tokenize needs a tokenizers.Tokenizer or a function from text to ids, not {tokenizer!r:.80}"
            )
        self._truncates = self._ignores_limit = False
        if self._batched:
            self._own_copy(stored_truncation)
        elif stored_truncation:
            raise ValueError("stored_truncation=True is for a Hugging Face tokenizer. A function's ids are all kept")
        self._field = field
        self._bos = [] if bos is None else [whole_number("bos", bos, 0, 2**31 - 1)]
        self._eos = [] if eos is None else [whole_number("eos", eos, 0, 2**31 - 1)]
        self.traits = Traits(tokenizes=(field, len(self._bos + self._eos)))
        self.fields()

    def _own_copy(self, stored_truncation: bool) -> None:
        """Takes the tokenizer as it is now, without its limits. `transformers` changes those with every call."""
        given = self._tokenizer
        if hasattr(given, "compile"):  # From tokenizers 1.0 on. It takes long, and lets go of the GIL.
            with ThreadPoolExecutor(1) as thread:
                compiled = thread.submit(given.compile)
                self._note_settings(given, stored_truncation)
            self._tokenizer = compiled.result()
            return
        settings = self._note_settings(given, stored_truncation)
        if hasattr(given, "to_str"):
            self._tokenizer = type(given).from_str(json.dumps(json.loads(settings) | self._options))
            self._tokenizer.encode_special_tokens = given.encode_special_tokens
            self._options.clear()

    def _note_settings(self, given: Any, stored_truncation: bool) -> bytes:
        # A compiled tokenizer tells its settings only in its pickle.
        settings: bytes = given.to_str().encode() if hasattr(given, "to_str") else pickle.dumps(given)
        limit = json.loads(found[1]) if (found := _TRUNCATION.search(settings)) else None
        self._truncates, self._ignores_limit = bool(limit and stored_truncation), bool(limit and not stored_truncation)
        self._limit = [f"{limit['max_length']} {limit.get('direction')}"] if limit and stored_truncation else []
        self._digest = digest(_TRUNCATION.sub(b'"truncation":null', settings, 1) if self._ignores_limit else settings)
        self._options: dict[str, None] = {"padding": None} | ({} if self._truncates else {"truncation": None})
        return settings

    @functools.cached_property
    def user_code(self) -> tuple[Any, ...]:  # type: ignore[override]
        if self._batched:
            return *vocabulary_of(self._tokenizer, self._options, *self._limit), self._digest
        return *vocabulary_of_function(lambda text: self._ids(self._tokenizer(text))), self._tokenizer

    def _encode(self, texts: list[str]) -> Sequence[Any]:
        return self._tokenizer.encode_batch(texts, add_special_tokens=False, **self._options)  # type: ignore[no-any-return]

    def signature(self) -> str:
        probed = self._encode([SAMPLE_TEXT]) if self._batched else ()
        sample = "".join(f", sample {digest(self._framed(encoding)):08x}" for encoding in probed)
        return f"tokenize({self._field}, bos={self._bos}, eos={self._eos}{sample})"

    @property
    def changed_default(self) -> str | None:
        return "Pass stored_truncation=True to tokenize" if self._ignores_limit else None

    def label(self) -> str:
        return f"tokenize({name_of(self._tokenizer)})"

    def fields(self) -> Mapping[str, Kind] | None:
        known = self.upstream.fields()
        return known and self._replaced(known, "number")

    def facts(self) -> Facts:
        return super().facts().with_field("tokens", ends=frozenset(self._bos + self._eos))

    def _replaced(self, columns: Mapping[str, Any], tokens: Any) -> dict[str, Any]:
        if "tokens" in columns and self._field != "tokens":
            raise FieldError("tokenize makes the field 'tokens', which the records already have. Rename theirs first")
        return {"tokens": tokens} | {name: column for name, column in columns.items() if name != self._field}

    def apply(self, rows: Staged, wanted: Wanted) -> Columns:
        if wanted is not None and "tokens" not in wanted:
            return rows.inner.read(wanted)
        columns = rows.inner.read(wanted and tuple(self._field if name == "tokens" else name for name in wanted))
        with rows.scope.runtime.meter.timing(rows.node_id, len(rows)):
            column = columns.get(self._field, [MISSING] * len(rows))
            texts = [self._text(rows, row, value) for row, value in enumerate(column)]
            if self._batched:
                encodings = self._encode(texts)
                if self._truncates and (cut := self._count_cut(texts, encodings)):
                    rows.scope.runtime.meter.count_truncated(rows.node_id, cut)
                return self._replaced(columns, self._all_framed(encodings))
            origin = functools.partial(origin_of, rows)
            encode, label = self._tokenizer, self.label()
            tokens = for_each_pure(
                rows.scope, rows.node_id, encode, len(rows), lambda row: self._framed(encode(texts[row])), label, origin
            )
            return self._replaced(columns, tokens)

    def _text(self, rows: Staged, row: int, value: Any) -> str:
        try:
            if isinstance(value, str):
                value.encode()  # A lone surrogate would fail the whole batch inside the tokenizer.
                return value
            if isinstance(value, bytes | memoryview):
                return str(value, "utf-8")
            found = "missing" if value is MISSING else "null" if value is None else f"a {type(value).__name__}"
        except UnicodeError as error:
            found = f"not valid UTF-8 ({error.reason})"  # type: ignore[attr-defined]
        raise record_error(origin_of(rows, row), f"tokenize needs text in the field {self._field!r}, which is {found}")

    def _count_cut(self, texts: list[str], encodings: Sequence[Any]) -> int:
        longest = max(map(len, encodings), default=0)
        return sum(len(it) == longest and self._was_cut(text, it) for text, it in zip(texts, encodings, strict=True))

    def _was_cut(self, text: str, encoding: Any) -> bool:
        if hasattr(encoding, "overflowing"):  # Before tokenizers 1.0.
            return bool(encoding.overflowing)
        return len(self._tokenizer.encode(text, add_special_tokens=False, padding=None, truncation=None)) > len(
            encoding
        )

    def _all_framed(self, encodings: Sequence[Any]) -> list[NDArray[np.int32]]:
        """Joined as bytes, since NumPy would let go of the GIL for each document."""
        if not (encodings and hasattr(encodings[0], "ids_dlpack")):  # Before tokenizers 1.0.
            return list(map(self._framed, encodings))
        bos, eos = (np.array(ids, np.int64).tobytes() for ids in (self._bos, self._eos))
        pieces = [piece for it in encodings for piece in (bos, np.from_dlpack(it.ids_dlpack), eos)]
        ids = self._ids(np.frombuffer(b"".join(pieces), np.int64)).astype(np.int32)  # type: ignore[arg-type]
        ends = itertools.accumulate((len(it) + len(self._bos + self._eos) for it in encodings), initial=0)
        return [ids[start:stop] for start, stop in itertools.pairwise(ends)]

    def _framed(self, encoded: Any) -> NDArray[np.int32]:
        return np.concatenate([self._bos, self._ids(encoded), self._eos], dtype=np.int32, casting="unsafe")

    def _ids(self, encoded: Any) -> np.ndarray:
        ids = encoded["input_ids"] if isinstance(encoded, Mapping) else getattr(encoded, "ids", encoded)
        array = np.asarray(list(ids) if isinstance(ids, bytes) else ids)
        if array.ndim != 1 or (array.size and (array.dtype.kind not in "iu" or abs(array).max() >= 2**31)):
            raise FieldError(f"{self.label()} must give a flat list of 32-bit integers, not {encoded!r:.80}")
        return array
