"""A model's folder gives the tokens of its `AutoTokenizer`, or is refused."""

import json
import shutil

import pytest

import jax_loader as jl
from tests import chats
from tests.chats import says, user

TEMPLATE = "{% for m in messages %}<go>{{ m.content }}<eos>{% endfor %}"
DIGITS = {"type": "Sequence", "pretokenizers": [{"type": "Digits", "individual_digits": True}, chats.BYTE_LEVEL]}
WORDS = {"type": "Split", "pattern": {"Regex": r"\d|\D+"}, "behavior": "Isolated", "invert": False}
REGEX = {"type": "Sequence", "pretokenizers": [WORDS, chats.BYTE_LEVEL | {"use_regex": False}]}
TEXT = "12 e\u0301 <new><named><listed>"
TWELVE, GO, EOS = 256, 257, 258
LISTED = {"content": "<new>", "special": False, "normalized": False, "lstrip": True, "rstrip": False}


def write_model(folder, model_type=None, pre_tokenizer=DIGITS, **config):
    """Its vocabulary has "12", which its own pre-tokenizer never lets through."""
    chats.write_byte_model(folder, TEMPLATE, ["<go>", "<eos>"], **config)
    settings = json.loads((file := folder / "tokenizer.json").read_text())
    settings["model"]["vocab"] |= {"12": TWELVE, "<go>": GO, "<eos>": EOS}
    settings["model"]["merges"] = [["1", "2"]]
    settings["added_tokens"] = [token | {"id": token["id"] + 1} for token in settings["added_tokens"]]
    file.write_text(json.dumps(settings | {"pre_tokenizer": pre_tokenizer}))
    if model_type:
        (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return folder


def conversations(text=TEXT):
    return jl.from_sequence([{"messages": [user(text), says(text)]}])


def first_turn(model, text):
    tokens = conversations(text).chat(model)[0]["tokens"].tolist()
    return tokens[1 : tokens.index(EOS)]


@pytest.mark.parametrize(
    ("model_type", "name", "merged"),
    [
        ("llama", "GPT2Tokenizer", True),
        (None, "GPT2TokenizerFast", True),
        ("gpt2", None, True),
        ("olmo2", "GPT2Tokenizer", False),
        ("llama", "PreTrainedTokenizerFast", False),
        ("llama", "LlamaTokenizerFast", False),
        ("qwen2", "GPT2Tokenizer", False),
    ],
)
def test_the_tokenizers_class_decides_how_text_is_split_unless_the_file_is_named(model_type, name, merged, tmp_path):
    write_model(tmp_path, model_type, tokenizer_class=name)
    assert first_turn(tmp_path, "12") == ([TWELVE] if merged else list(b"12"))
    assert first_turn(tmp_path / "tokenizer.json", "12") == list(b"12")


def test_tokens_that_only_the_config_lists_are_whole(tmp_path):
    listed = {
        "added_tokens_decoder": {"259": LISTED},
        "pad_token": "<named>",
        "additional_special_tokens": ["<listed>"],
    }
    assert first_turn(write_model(tmp_path, **listed), "a <new><named><listed>") == [ord("a"), 259, 260, 261]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"tokenizer_class": "OwnTokenizer"}, "its class OwnTokenizer"),
        ({"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}}, "code of its own"),
        ({"split_special_tokens": True}, "sets split_special_tokens"),
        ({"tokenizer_class": "GPT2Tokenizer", "pre_tokenizer": REGEX}, "config.json decides"),
        ({"tokenizer_class": "GPT2Tokenizer", "model_type": "novel"}, "a 'novel' model"),
    ],
)
def test_a_folder_whose_tokens_cannot_be_known_is_refused(config, cause, tmp_path):
    with pytest.raises(ValueError, match=f"{cause}.*AutoTokenizer.*tokenizer.json"):
        conversations().chat(write_model(tmp_path, **config))
    assert first_turn(tmp_path / "tokenizer.json", "12") == list(b"12")


def test_a_state_fits_the_same_model_elsewhere_and_no_other_tokenizer_or_template(tmp_path):
    def loader(model, **options):
        return conversations().chat(model, **options).pad(99).compiled(1)

    state = loader(write_model(tmp_path / "here")).init()
    loader(shutil.copytree(tmp_path / "here", tmp_path / "there")).restore(state)
    for other in (
        loader(write_model(tmp_path / "more", pad_token="<named>")),
        loader(tmp_path / "here", template=TEMPLATE + " "),
    ):
        with pytest.raises(jl.StateMismatchError):
            other.restore(state)


@pytest.mark.parametrize(
    ("model_type", "name", "config"),
    [
        *((it, "GPT2Tokenizer", {}) for it in (None, "llama", "olmo2", "granite", "phi3", "qwen2", "qwen3_5")),
        *((None, f"{it}Tokenizer", {}) for it in ("Qwen2", "Cohere", "GPTNeoX", "Llama", "Gemma", "PreTrained")),
        *((it, None, {}) for it in ("llama", "gpt2", "qwen3", "cohere2", "mistral")),
        ("gpt2", "GPT2Tokenizer", {"add_prefix_space": True}),
        *(("llama", "LlamaTokenizer", {"pre_tokenizer": None, "legacy": it}) for it in (False, True)),
        ("llama", "LlamaTokenizer", {"pre_tokenizer": None, "add_prefix_space": False}),
    ],
)
def test_folders_agree_with_transformers(model_type, name, config, tmp_path):
    transformers = pytest.importorskip("transformers", reason="needs transformers", exc_type=ImportError)
    decoder = {"257": {"content": "<go>", "special": True}, "258": {"content": "<eos>", "special": True}, "259": LISTED}
    named = dict.fromkeys(["bos_token", "unk_token", "sep_token", "cls_token", "mask_token"], "<eos>")
    config |= named | {
        "added_tokens_decoder": decoder,
        "pad_token": "<named>",
        "additional_special_tokens": ["<listed>"],
    }
    write_model(tmp_path, model_type, tokenizer_class=name and f"{name}Fast", **config)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path).apply_chat_template([user(TEXT), says(TEXT)])
    assert conversations().chat(tmp_path)[0]["tokens"].tolist() == theirs["input_ids"]
