"""Tokenizers and conversations that the tests and the benchmarks of `chat` share."""

import datetime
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
    """Every conversation of the sample data, as a record."""
    sources = (
        jl.read_manifest(folder / name).chat(tokenizer, field=field, date=DATE, **options) for name, field in FILES
    )
    return [record for source in sources for record in source]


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


def write_conversations(folder, count):
    """A model's folder, with `chat.jsonl` in it."""
    template = "{% for m in messages %}<turn>{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}"
    write_tokenizer(folder, template)
    turns = ([("user", "q" * (at % 7)), ("assistant", "xy" * (1 + at % 4))] * (1 + at % 2) for at in range(count))
    lines = [json.dumps({"messages": [{"role": role, "content": text} for role, text in own]}) for own in turns]
    (folder / "chat.jsonl").write_text("\n".join(lines))
    return folder / "chat.jsonl"
