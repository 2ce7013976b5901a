"""The `preferences` step: a prompt and two completions as tokens, cut where TRL's `DPOTrainer` cuts them."""

import datetime
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jax_loader._base.checks import whole_number
from jax_loader._base.columns import Record
from jax_loader._base.errors import BadRecord
from jax_loader._nodes.chat.formatter import Formatter
from jax_loader._nodes.chat.messages import SHARED_FIELDS, Conversation, is_plain_text
from jax_loader._nodes.chat.stage import Encoded, TextStage
from jax_loader._nodes.chat.tokenizer import ChatTokenizer, shared_length
from jax_loader._plan.node import Node
from jax_loader._plan.rows import Origins
from jax_loader._state.cursor import digest

_SIDES = "chosen", "rejected"
_PROMPTS = "prompt", "conversations", "messages", "question"
_ALPACA = "instruction", "input", "history"
_FIELDS = *_PROMPTS, *_ALPACA, *_SIDES, *(f"{side}_messages" for side in _SIDES), *SHARED_FIELDS


class _Pair(NamedTuple):
    texts: tuple[str, ...]  # The prompt, then the prompt with each completion.
    plain: bool  # No template wrote them, so the tokenizer adds its own special tokens.
    lossy: bool


class Preferences(TextStage[_Pair]):
    kind = "preferences"

    def __init__(
        self,
        upstream: Node,
        tokenizer: Any,
        max_prompt: int | None = None,
        max_completion: int | None = None,
        template: str | None = None,
        variables: Mapping[str, Any] | None = None,
        date: datetime.date | None = None,
        allow_dropped: str | Sequence[str] = (),
    ) -> None:
        self._max_prompt = None if max_prompt is None else whole_number("max_prompt", max_prompt, 1)
        self._max_completion = None if max_completion is None else whole_number("max_completion", max_completion, 1)
        tops = {name.partition("/")[0] for name in upstream.fields() or _SIDES}
        if missing := [side for side in _SIDES if not tops & {side, f"{side}_messages"}]:
            raise ValueError(f"preferences needs the field {missing[0]!r}, and has {sorted(tops)}. Use .rename first")
        self._tokenizer, self._always_chat = ChatTokenizer(tokenizer), template is not None
        self._formatter = None
        if self._always_chat or self._tokenizer.templates:
            self._formatter = Formatter(self._tokenizer, template, variables, date, allow_dropped)
        self._date = date if self._formatter and self._formatter.dated else None
        super().__init__(upstream, read=_FIELDS, used_up=_FIELDS, made=("prompt", *_SIDES), on_clash="")

    @property
    def user_code(self) -> tuple[Any, ...]:  # type: ignore[override]
        return self._tokenizer.fingerprint

    def label(self) -> str:
        settings = {"max_prompt": self._max_prompt, "max_completion": self._max_completion, "date": self._date}
        return f"preferences({', '.join(f'{name}={value}' for name, value in settings.items() if value)})"

    def signature(self) -> str:
        template = self._formatter.digest if self._formatter else 0
        return f"{self.label()}, digest {digest(template, self._always_chat):08x}"

    def render(self, record: Record, origin: Callable[[], Origins]) -> _Pair:
        sides = [side if record.get(side) is not None else f"{side}_messages" for side in _SIDES]
        for side, name in zip(_SIDES, sides, strict=True):
            if record.get(name) is None:
                raise BadRecord(f"its {side!r} is missing or null. Drop it with .filter")
        given = {name for name, value in record.items() if value is not None and not _is_empty(value)}
        if (
            given <= {"prompt", *_SIDES}
            and all(is_plain_text(record[name]) for name in given)
            and not self._always_chat
        ):
            return self._plain(record.get("prompt") or "", [record[name] for name in sides])
        if self._formatter is None:
            raise BadRecord("it is a conversation, and the tokenizer has no chat template. Pass template=")
        if "instruction" in given and given.isdisjoint(_PROMPTS):
            alpaca = self._formatter.conversation({name: record.get(name) for name in _ALPACA}, ("messages",), True)
            record, given = {**record, "prompt": alpaca.messages}, given | {"prompt"}
        prompt = [name for name in _PROMPTS if name in given][:1]
        # `messages` beside whole conversations is a copy of the chosen one.
        if prompt == ["messages"] and not is_plain_text(record[sides[0]]) and record["messages"] == record[sides[0]]:
            prompt = []
        return self._chat(self._formatter, [self._formatter.conversation(record, [*prompt, it]) for it in sides])

    def _chat(self, formatter: Formatter, sides: list[Conversation]) -> _Pair:
        """The prompt is every message that the two sides share, short of either's last."""
        chosen, rejected = (side.messages for side in sides)
        shared = 0
        while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
            shared += 1
        if not shared:
            raise BadRecord("it has no 'prompt', and its chosen and rejected sides start with different messages")
        if any(side[shared]["role"] != "assistant" for side in (chosen, rejected)):
            raise BadRecord(
                f"its chosen and rejected sides differ in message {shared + 1}, which is not the assistant's"
            )
        prompt = formatter.text(sides[0]._replace(messages=chosen[:shared]), prompt=True)
        texts = [prompt, *map(formatter.text, sides)]
        return _Pair(tuple(it.text for it in texts), False, any(it.lost for it in texts))

    def _plain(self, prompt: str, sides: list[str]) -> _Pair:
        if not prompt:
            shared = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(*sides, strict=False))
            prompt = "".join(character for character, _ in shared).removesuffix(" ")
        if not prompt:
            raise BadRecord("it has no 'prompt', and its chosen and rejected sides start with different text")
        if (eos := self._tokenizer.special_tokens.get("eos_token")) is None:
            raise BadRecord("its completions need an end, and the tokenizer names no eos_token. Pass a model's folder")
        repeated = all(side.startswith(prompt) for side in sides)
        texts = (prompt, *(prompt * (not repeated) + side.removesuffix(eos) + eos for side in sides))
        try:
            "".join(texts).encode()  # A lone surrogate would fail the whole batch inside the tokenizer.
        except UnicodeError as error:
            raise BadRecord(f"its text is not valid Unicode: {error}") from None
        return _Pair(texts, True, False)

    def encode(self, rendered: list[_Pair]) -> list[Encoded]:
        plain, chats = ([text for it in rendered if it.plain is kind for text in it.texts] for kind in (True, False))
        tokens = {True: iter(self._tokenizer.encode_framed(plain)), False: iter(self._tokenizer.encode(chats))}
        encoded = []
        for pair in rendered:
            prompt, *sides = (next(tokens[pair.plain]) for _ in pair.texts)
            # A token may span the prompt's end, and a generation prompt may hold what the answers do not.
            split = min(shared_length(prompt, side) for side in sides)
            whole = prompt[:split], *(side[split:] for side in sides)
            kept = whole[0][-(self._max_prompt or split) :], *(side[: self._max_completion] for side in whole[1:])
            encoded.append(Encoded(kept, pair.lossy or sum(map(len, kept)) < sum(map(len, whole))))
        return encoded


def _is_empty(value: Any) -> bool:
    return isinstance(value, str | list | dict) and not value
