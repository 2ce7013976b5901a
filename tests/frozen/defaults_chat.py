"""Conversations and tokenizers that the second release turned into other tokens than today's defaults do.

It wrote the JSON beside this module. Never write that again: `python -m tests.frozen.defaults_chat` is kept only to
show how it was made.
"""

import json
import tempfile
import warnings
from pathlib import Path

import jax

import jax_loader as jl
from tests.chats import call, result, says, tool, user, write_byte_model, write_tokenizer

STORED = Path(__file__).with_suffix(".json")
WORDS = "{{ mood }}{% for m in messages %}<go>{{ m.role[0] }}:{{ m.content }}<eos>{% endfor %}"
CALLS = "{{ tools | tojson if tools }}" + WORDS.replace("<eos>", "{{ m.tool_calls | tojson if m.tool_calls }}<eos>")
ASKED, LAST = user("Rain?"), says("<new>Yes")
# By name: the template, the one record that differs from the others, and the arguments.
CHATS = {
    "plain": (WORDS, {"messages": [ASKED, LAST]}, {}),
    "calls": (CALLS, {"messages": [ASKED, says(None, call("sky", {"a": 1})), result("sky", "wet"), LAST]}, {}),
    "arguments as text": (CALLS, {"messages": [ASKED, says(None, call("sky", '{"a": 1}'))]}, {}),
    "function_call": (CALLS, {"messages": [ASKED, says("So", function_call={"name": "f", "arguments": "{}"})]}, {}),
    "train": (WORDS, {"messages": [ASKED, says("No", train=False), ASKED, LAST]}, {}),
    "kwargs": (WORDS, {"messages": [ASKED, LAST], "chat_template_kwargs": {"mood": "calm"}}, {}),
    "no content": (WORDS, {"messages": [{"role": "user", "text": "Rain?"}, LAST]}, {}),
    "repeated prompt": (WORDS, {"prompt": "Rain?", "chosen": [ASKED, LAST]}, {"field": ("prompt", "chosen")}),
    "dropped tools": (WORDS, {"messages": [ASKED, LAST], "tools": [tool("sky")]}, {}),
    "listed token": (WORDS, {"messages": [ASKED, LAST]}, {}),
}


def source_of(name, folder, file="", **more):
    if name == "stored truncation":
        from tokenizers import Tokenizer

        write_tokenizer(folder, "")
        documents = jl.from_sequence([{"text": "abcdefgh"[at:]} for at in range(7)])
        return documents.tokenize(Tokenizer.from_file(str(folder / "tokenizer.json")), **more)
    template, special, arguments = CHATS[name]
    config = {"added_tokens_decoder": {"258": {"content": "<new>"}}} if name == "listed token" else {}
    write_byte_model(folder, template, ["<go>", "<eos>"], **config)
    others = [{"prompt": "q", "chosen": "a" * at, "messages": [user("q"), says("a" * at)]} for at in range(1, 5)]
    source = jl.from_sequence([*others, special]).chat(folder / file, **arguments, **more)
    return source.select("tokens", "loss_mask")


def loader_of(source):
    return source.shuffle().pack(8 if list(source[0]) == ["tokens"] else 64).compiled(1, last_batch="fill", prefetch=0)


def batches_from(loader, state):
    """As many as cover an epoch, each as the text of its tokens and of its mask."""
    names = "tokens", "loss_mask"
    return [
        " ".join("".join(map(chr, batch[it][0] + 48)) for it in names if it in batch)
        for batch in (jax.device_get(batch) for batch, _ in loader.iterate(state, 8))
    ]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    runs = {}
    for case in [*CHATS, "stored truncation"]:
        with loader_of(source_of(case, Path(tempfile.mkdtemp()))) as opened:
            start = opened.seek(opened.init(7), step=1)
            state = [it.tolist() for it in jax.tree.leaves(start)]
            runs[case] = {"state": state, "batches": batches_from(opened, start)}
    lines = (f"{json.dumps(case)}: {json.dumps(run, ensure_ascii=False)}" for case, run in runs.items())
    STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
