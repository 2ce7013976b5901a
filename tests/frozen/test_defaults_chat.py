"""A state from before `chat` or `tokenize` changed a default is refused with advice, and that advice resumes it."""

import json
import re

import pytest

import jax_loader as jl
from tests.frozen import defaults_chat

RUNS = json.loads(defaults_chat.STORED.read_text(encoding="utf-8"))
VERBATIM = "arguments as text", "function_call", "train", "kwargs", "no content", "repeated prompt"
# What the error says, and the arguments that follow it.
WAYS = dict.fromkeys(VERBATIM, ("Pass verbatim=True to chat", {"verbatim": True})) | {
    "dropped tools": ("Pass allow_dropped=['tools'] to chat", {"allow_dropped": ["tools"]}),
    "listed token": ("tokenizer.json in place of its folder", {"file": "tokenizer.json"}),
    "stored truncation": ("Pass stored_truncation=True", {"stored_truncation": True}),
}


def resumed(name, folder, **arguments):
    with defaults_chat.loader_of(defaults_chat.source_of(name, folder, **arguments)) as loader:
        state = loader.restore(dict(zip(("header", "nodes", "payload"), RUNS[name]["state"], strict=True)))
        return defaults_chat.batches_from(loader, state)


@pytest.mark.parametrize("name", RUNS)
def test_an_old_state_resumes_as_its_error_advises(name, tmp_path):
    advice, arguments = WAYS.get(name, (None, {}))
    if advice:
        with pytest.raises(jl.StateMismatchError, match=re.escape(advice)):
            resumed(name, tmp_path)
    assert resumed(name, tmp_path, **arguments) == RUNS[name]["batches"]


def test_a_new_state_tells_a_verbatim_chat_from_another(tmp_path):
    first, second = (defaults_chat.loader_of(defaults_chat.source_of("train", tmp_path, verbatim=it)) for it in (0, 1))
    with pytest.raises(jl.StateMismatchError):
        second.restore(first.init())
