"""Tokenizers and conversations that the tests and the benchmarks of `chat` share."""

import datetime
import itertools
import json

import numpy as np

import jax_loader as jl
from jax_loader._state.cursor import digest

MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM3-3B",
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    "allenai/OLMo-2-0425-1B-Instruct",
)
FILES = (
    ("alpaca_en_demo.json", "messages"),
    ("glaive_toolcall_en_demo.json", "messages"),
    ("v1_sft_demo.jsonl", "messages"),
    ("v1_dpo_demo.jsonl", "chosen_messages"),
    ("v1_dpo_demo.jsonl", "rejected_messages"),
)
DATE = datetime.date(2026, 1, 2)
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}


def model_folder(name):
    from huggingface_hub import snapshot_download

    return snapshot_download(
        name, allow_patterns=["tokenizer*.json", "config.json", "special_tokens_map.json", "*.jinja"]
    )


def folder_or_skip(name):
    import pytest

    try:
        return model_folder(name)
    except OSError:
        pytest.skip(f"needs the tokenizer of {name}")


def rendered(folder, tokenizer, **options):
    """Every conversation of the sample data, as a record. Most of the models' templates know nothing of tools."""
    options |= {"date": DATE, "allow_dropped": ["tools", "tool_results"]}
    sources = (jl.read_manifest(folder / name).chat(tokenizer, field=field, **options) for name, field in FILES)
    return [record for source in sources for record in source]


def pairs(folder):
    """The sample's preference pairs as conversations and as plain text, each with and without a prompt field."""
    lines = (folder / "v1_dpo_demo.jsonl").read_text(encoding="utf-8").splitlines()

    def plain(turns):
        return [{"role": it["role"], "content": "".join(part["value"] for part in it["content"])} for it in turns]

    sides = ("chosen", "rejected")
    whole = [{side: plain(record[f"{side}_messages"]) for side in sides} for record in map(json.loads, lines)]
    explicit = [{"prompt": it["chosen"][:-1], **{side: it[side][-1:] for side in sides}} for it in whole]
    texts = [{name: turns[-1]["content"] for name, turns in it.items()} for it in explicit]
    joined = [{side: f"{it['prompt']} {it[side]}" for side in sides} for it in texts]
    return whole, explicit, texts, joined


def preferred(folder, tokenizer):
    """The prompt, chosen and rejected tokens of all `pairs`, in a row."""
    sources = (jl.from_sequence(layout).preferences(tokenizer, date=DATE) for layout in pairs(folder))
    return [record[name] for source in sources for record in source for name in ("prompt", "chosen", "rejected")]


def digest_of(rows):
    return digest(*(np.asarray(row, np.int64) for row in rows))


def write_tokenizer(folder, template, special=("<s>", "<turn>", "<end>"), *, metaspace=False):
    """A model's folder, whose tokens are single characters but for a few that span a turn's edge."""
    characters = [chr(code) for code in range(10, 127)] + list("▁é")
    merges = [["▁" if metaspace else " ", "A"]]
    vocabulary = {token: at for at, token in enumerate([*characters, "".join(merges[0]), *special])}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": False}
    bos = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    settings = {
        "version": "1.0",
        "truncation": {"max_length": 4, "strategy": "LongestFirst", "stride": 0, "direction": "Right"},
        "added_tokens": [{"id": vocabulary[token], "content": token, **flags} for token in special],
        "pre_tokenizer": spaces if metaspace else None,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": bos,
            "pair": [*bos, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [vocabulary["<s>"]], "tokens": ["<s>"]}},
        },
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
    }
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(settings))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"bos_token": {"content": "<s>"}, "chat_template": template})
    )
    return list(vocabulary)


def write_byte_model(folder, template, special, **config):
    """A model's folder, with a token for each byte and for each of `special`, whose last is the EOS."""
    printable = [code for code in range(256) if chr(code).isprintable() and code != 32]
    others = (chr(256 + at) for at in itertools.count())
    vocabulary = {chr(code) if code in printable else next(others): code for code in range(256)}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    settings = {
        "version": "1.0",
        "added_tokens": [{"id": at, "content": token, **flags} for at, token in enumerate(special, 256)],
        "pre_tokenizer": BYTE_LEVEL,
        "decoder": BYTE_LEVEL,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(settings))
    config = {"chat_template": template, "eos_token": special[-1], **config}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def spelled(tokens, special):
    """The text of a byte model's tokens."""
    return b"".join(bytes([it]) if it < 256 else special[it - 256].encode() for it in tokens.tolist()).decode()


def user(text):
    return {"role": "user", "content": text}


def says(text, *calls, **more):
    return {"role": "assistant", "content": text, **({"tool_calls": list(calls)} if calls else {}), **more}


def call(name, arguments):
    return {"id": f"call{name:0>5}", "type": "function", "function": {"name": name, "arguments": arguments}}


def result(name, content):
    return {"role": "tool", "name": name, "tool_call_id": f"call{name:0>5}", "content": content}


def tool(name):
    parameters = {"type": "object", "properties": {"town": {"type": "string", "description": "d"}}, "required": []}
    return {"type": "function", "function": {"name": name, "description": "GivenManual", "parameters": parameters}}


def write_conversations(folder, count):
    """A model's folder, with `chat.jsonl` in it."""
    template = "{% for m in messages %}<turn>{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}"
    write_tokenizer(folder, template)
    turns = ([("user", "q" * (at % 7)), ("assistant", "xy" * (1 + at % 4))] * (1 + at % 2) for at in range(count))
    lines = [json.dumps({"messages": [{"role": role, "content": text} for role, text in own]}) for own in turns]
    (folder / "chat.jsonl").write_text("\n".join(lines))
    return folder / "chat.jsonl"
