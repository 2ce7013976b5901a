"""Reads a model's folder as `AutoTokenizer` does, without `transformers`.

`AutoTokenizer` does not always use `tokenizer.json` as it is. It adds the tokens that `tokenizer_config.json` lists,
and most of its classes keep only the file's vocabulary and merges, and bring their own normalizer and pre-tokenizer.
The tables here follow transformers 5.27. A folder that they do not settle is refused.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jax_loader._base.errors import LoaderError

_FILE = "tokenizer.json"
_GENERIC_CLASSES = "PreTrainedTokenizer", "TokenizersBackend", "PythonBackend"
# By the `model_type` in config.json: the class that is used whichever the folder declares, and the class by default.
_FORCED = {
    "qwen2": "Qwen2Tokenizer",
    "qwen3_5(_moe(_text)?)?": "Qwen3_5Tokenizer",
    r"glm.*|granite(moe.*)?|mi[sx]tral.*|ministral.*|olmo[23]|olmo_hybrid|flex_olmo|phi3(_v)?|phimoe|llava(_next)?|"
    r"ernie4_5.*|internlm[23]|jamba|kimi_(k25|linear)|minicpm(3|v.*)|minimax_m2|molmo2?|nemotron|pixtral|smolvlm|"
    r"stablelm|gpt_bigcode": "TokenizersBackend",
}
_DEFAULT = {
    "qwen[23](_(moe|vl|next|audio|5_vl|5_omni|vl_moe|omni_moe))?": "Qwen2Tokenizer",
    "gemma(2|3n?(_text)?)?": "GemmaTokenizer",
    "cohere2?|aya_vision": "CohereTokenizer",
    "gpt2|gpt_neo|gptj|opt|phi|starcoder2|dbrx": "GPT2Tokenizer",
    "gpt_neox|mpt|olmoe?|mamba2?|falcon_mamba": "GPTNeoXTokenizer",
    "idefics2?": "LlamaTokenizer",
    "llama|idefics3": "TokenizersBackend",
}
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?%s+|\p{N}| ?[^\s%s\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_FLAGS = "single_word", "lstrip", "rstrip", "normalized", "special"


class Folder(NamedTuple):
    settings: str  # The tokenizer, as JSON.
    templates: Any
    config: dict[str, Any]
    revised: bool  # It is not what `tokenizer.json` alone gives.


def json_object(text: str | bytes, where: Any) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError) as error:
        raise LoaderError(
            f"The tokenizer in {where} is damaged, with no JSON object: {error}. Download it again"
        ) from None


def read_folder(path: Path) -> Folder:
    """From a folder, or from its `tokenizer.json`, which is then used exactly as it is."""
    folder, file = (path.parent, path) if (exact := path.is_file()) else (path, path / _FILE)

    def stored(name: str) -> dict[str, Any]:
        return json_object((folder / name).read_bytes(), folder / name) if (folder / name).exists() else {}

    if not file.exists():
        raise FileNotFoundError(
            f"{path} is not a folder with a {_FILE}. For a model on the Hub, pass "
            'huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "*.jinja"])'
        )
    special, own = stored("special_tokens_map.json"), stored("tokenizer_config.json")
    config = stored("chat_template.json") | special | own
    files = {it.stem: it for it in folder.glob("additional_chat_templates/*.jinja")}
    if (default := folder / "chat_template.jinja").exists():
        files["default"] = default
    templates = {name: it.read_text(encoding="utf-8-sig") for name, it in files.items()} or config.get("chat_template")
    text = file.read_text(encoding="utf-8-sig")
    if exact:
        return Folder(text, templates, config, False)

    served = config if "added_tokens_decoder" in own else config | special
    if isinstance(named := served.get("extra_special_tokens"), Mapping):
        served = served | dict(named)
    settings = json_object(text, file)
    if not isinstance(settings.get("model"), dict):
        raise LoaderError(f"The tokenizer in {file} is damaged, with no model. Download it again")
    changes = _pipeline(folder, settings, served, stored("config.json"))
    changes |= _added_tokens(settings, served, stored("added_tokens.json"))
    revised = bool(changes) or special_tokens(served) != special_tokens(config)
    return Folder(json.dumps(settings | changes) if changes else text, templates, served, revised)


def special_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """The variables that templates use, such as `bos_token`."""
    named = {name: it for name, it in config.items() if name.endswith("_token") and isinstance(it, str | Mapping)}
    return {name: str(it["content"] if isinstance(it, Mapping) else it) for name, it in named.items()}


def _pipeline(folder: Path, settings: dict[str, Any], config: dict[str, Any], model: dict[str, Any]) -> dict[str, Any]:
    """The settings that the tokenizer's class in `transformers` replaces with others."""

    def unknown(cause: str, remedy: str = "Pass") -> ValueError:
        return ValueError(
            f"The tokens that transformers gives for {folder} cannot be told from its files: {cause}. {remedy} "
            f"AutoTokenizer.from_pretrained(folder), or the path of its {_FILE} to use that file as it is"
        )

    def by_type(table: Mapping[str, str]) -> str | None:
        return next((name for types, name in table.items() if re.fullmatch(types, str(model_type))), None)

    model_type, remote = model.get("model_type"), config.get("auto_map") or ()
    declared = str(config.get("tokenizer_class") or model.get("tokenizer_class") or "").removesuffix("Fast")
    name = by_type(_FORCED) or declared or by_type(_DEFAULT) or "TokenizersBackend"
    if remote and (isinstance(remote, list) or "AutoTokenizer" in remote):
        raise unknown("its tokenizer is code of its own")
    if option := next(filter(config.get, ["split_special_tokens", "fix_mistral_regex"]), None):
        raise unknown(f"it sets {option}")
    stored = json.dumps(settings.get("pre_tokenizer"))
    if name in _GENERIC_CLASSES or (name == "LlamaTokenizer" and '"ByteLevel"' in stored):
        return {}
    if (parts := _parts_of_class(name, config)) is None or "merges" not in settings["model"]:
        raise unknown(f"its class {name} may not use {_FILE} as it is")
    normalizer, pre_tokenizer = parts
    options = {"ignore_merges": False, "byte_fallback": name in ("LlamaTokenizer", "GemmaTokenizer")}
    same = all(bool(settings["model"].get(option)) == value for option, value in options.items())
    if same and _steps([settings.get("normalizer"), settings.get("pre_tokenizer")]) == _steps(list(parts)):
        return {}
    if model_type is None and '"Regex"' in stored and '"Regex"' not in json.dumps(pre_tokenizer):
        raise unknown(f"{name} and {_FILE} split text differently, and config.json decides", "Add that file, or pass")
    if model_type is not None and not (by_type(_FORCED) or by_type(_DEFAULT)):
        raise unknown(f"{name} and {_FILE} differ, and it is not known which a {model_type!r} model uses")
    unk = special_tokens(config).get("unk_token", "<unk>") if name == "GemmaTokenizer" else None
    rebuilt = settings["model"] | options | {"unk_token": unk, "fuse_unk": options["byte_fallback"]}
    return {"normalizer": normalizer, "pre_tokenizer": pre_tokenizer, "model": rebuilt}


def _parts_of_class(name: str, config: Mapping[str, Any]) -> tuple[Any, Any] | None:
    """The normalizer and the pre-tokenizer of a class in `transformers`."""
    nfc, prefix = {"type": "NFC"}, config.get("add_prefix_space")
    byte_level = {"type": "ByteLevel", "add_prefix_space": bool(prefix), "trim_offsets": True, "use_regex": True}
    scheme = "never" if prefix is False else "always" if config.get("legacy") else "first"

    def sequence(*steps: Any) -> dict[str, Any]:
        return {"type": "Sequence", "pretokenizers": list(steps)}

    def split(behavior: str, **pattern: str) -> dict[str, Any]:
        return {"type": "Split", "pattern": pattern, "behavior": behavior, "invert": False}

    def qwen(*letters: str) -> dict[str, Any]:
        return sequence(split("Isolated", Regex=_QWEN_WORDS % letters), byte_level | {"use_regex": False})

    return {
        "GPT2Tokenizer": (None, byte_level),
        "GPTNeoXTokenizer": (nfc, byte_level),
        "CohereTokenizer": (nfc, sequence({"type": "Digits", "individual_digits": True}, byte_level)),
        "Qwen2Tokenizer": (nfc, qwen(r"\p{L}", r"\p{L}")),
        "Qwen3_5Tokenizer": (nfc, qwen(r"[\p{L}\p{M}]", r"\p{L}\p{M}")),
        "LlamaTokenizer": (None, {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}),
        "GemmaTokenizer": (
            {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
            split("MergedWithPrevious", String=" "),
        ),
    }.get(name)


def _steps(parts: list[Any]) -> list[Any]:
    """Normalizers and pre-tokenizers in a row, without what only changes offsets."""
    steps = []
    for part in filter(None, parts):
        inner = part.get("normalizers", part.get("pretokenizers"))
        steps += [part | {"trim_offsets": None}] if inner is None else _steps(inner)
    return steps


def _added_tokens(settings: dict[str, Any], config: dict[str, Any], older: dict[str, int]) -> dict[str, Any]:
    """The tokenizer's added tokens, if the other files list more, or give one other flags."""
    tokens = {token["content"]: token for token in settings.get("added_tokens", ())}
    listed = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    special = [*special_tokens(config).values(), *(listed if isinstance(listed, list) else ())]
    special = [token["content"] if isinstance(token, Mapping) else token for token in special]
    if (by_id := config.get("added_tokens_decoder")) is None:
        kinds = {text: {"special": text in special, "normalized": text not in special} for text in older}
        by_id = {at: {"content": text, **kinds[text]} for text, at in older.items() if text not in tokens}
    wanted = {by_id[at]["content"]: by_id[at] for at in sorted(by_id, key=int)}
    wanted |= {text: {"special": True} for text in special if text and text not in tokens and text not in wanted}

    vocabulary = settings["model"].get("vocab", {})
    ids = vocabulary if isinstance(vocabulary, dict) else {entry[0]: at for at, entry in enumerate(vocabulary)}
    next_id, changed = max([len(ids), *(token["id"] + 1 for token in tokens.values())]), False
    for text, token in wanted.items():
        flags = {flag: bool(token.get(flag, flag == "normalized" and not token.get("special"))) for flag in _FLAGS}
        if text in tokens and all(bool(tokens[text].get(flag)) == flags[flag] for flag in _FLAGS[:-1]):
            continue
        number = tokens[text]["id"] if text in tokens else ids.get(text, next_id)
        tokens[text], changed = {"id": number, "content": text, **flags}, True
        next_id = max(next_id, number + 1)
    return {"added_tokens": sorted(tokens.values(), key=lambda token: token["id"])} if changed else {}
