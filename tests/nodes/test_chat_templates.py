"""`chat` on the published templates that `trl` ships, against the text and the masks that `transformers` gives."""

import importlib.util
import json
import re
from pathlib import Path

import pytest

import jax_loader as jl
from tests import chats
from tests.chats import call, result, says, tool, user
from tests.processes import output_of

if not all(map(importlib.util.find_spec, ["trl", "transformers"])):
    pytest.skip("needs: pip install --no-deps trl transformers regex safetensors", allow_module_level=True)

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
# The first revision of each template, and the later ones that end or open a turn in a way of their own.
LATER = "deepseekv3_v2", "gemma4_v2", "gemma4_v9", "llama3_1_v2", "mistral_v2"
NAMES = [it.stem for it in sorted(FOLDER.glob("*.jinja")) if not re.search(r"_(training|v\d+)$", it.stem)]
NAMES += [name for name in LATER if (FOLDER / f"{name}.jinja").exists()]
# Where the generation prompt opens a thinking block that the turn does not continue, no model could have generated the
# turn. Twins settle that in opposite ways. We leave out as much of the prompt as the text has.
OTHER_THINKING = "deepseekv4_1_flash", "gemma4_v9", "laguna", "minicpmv4_7", "nemotron_3", "qwen3_5_nothink"

SKY, SEA = call("sky", {"town": "SaidTown"}), call("sea", {"town": "SaidPort"})
SKY_RESULT, SEA_RESULT = result("sky", "GivenSky"), result("sea", "GivenSea")
ASKED, AGAIN, LAST = user("GivenFirst question"), user("GivenNext"), says("SaidLast answer.")
TOOLS = [tool("sky"), tool("sea")]
CONVERSATIONS = {
    "plain": [ASKED, says("SaidFirst"), AGAIN, LAST],
    "system": [{"role": "system", "content": "GivenSystem prompt"}, ASKED, LAST],
    "reasoning": [
        *(ASKED, says("SaidFirst", reasoning_content="SaidEarly")),
        *(AGAIN, says("SaidLast", reasoning_content="SaidLate")),
    ],
    "inline reasoning": [
        *(ASKED, says("<think>\nSaidEarly\n</think>\n\nSaidFirst")),
        *(AGAIN, says("<think>\nSaidLate\n</think>\n\nSaidLast")),
    ],
    "one call": [ASKED, says(None, SKY), SKY_RESULT, says("SaidFirst"), AGAIN, LAST],
    "a last call": [ASKED, says(None, SKY)],
    "two calls at once": [ASKED, says("SaidFirst", SKY, SEA), SKY_RESULT, SEA_RESULT, LAST],
    "two calls in a row": [
        ASKED,
        says("", SKY, reasoning_content="SaidEarly"),
        SKY_RESULT,
        says("", SEA),
        SEA_RESULT,
        LAST,
    ],
}
RECORDS = {
    name: {"messages": messages, "tools": TOOLS if "call" in name else None} for name, messages in CONVERSATIONS.items()
}
WORD, THINKING = (
    re.compile(r"(?:Said|Given)[A-Z][a-z]+"),
    re.compile(r"</?think>|<\|channel>thought|SaidEarly|SaidLate"),
)
# A model is served without the thoughts of its earlier turns. For gpt-oss, the text beside a call is one.
THOUGHTS = {name: {"SaidEarly"} for name in ("reasoning", "inline reasoning", "two calls in a row")}
THOUGHTS["two calls at once"] = {"SaidFirst"}
EVERYTHING = "system", "tools", "tool_calls", "tool_results", "reasoning", "content"

# What `apply_chat_template` does before it tokenizes. That needs no `tokenizers`, whose version it would insist on.
REFERENCE = """
import datetime, json, pathlib, sys, types
from unittest import mock
sys.modules["transformers.dependency_versions_check"] = types.ModuleType("unchecked")
from transformers.utils import chat_template_utils as chat

def rendered(source, record):
    try:
        texts, blocks = chat.render_jinja_template(
            [[{key: value for key, value in it.items() if value is not None} for it in record["messages"]]],
            record["tools"], chat_template=source, return_assistant_tokens_mask="endgeneration" in source,
            bos_token="<bos>", eos_token="<eos>",
        )
    except Exception:
        return None
    if "GivenFirst" not in texts[0] and isinstance(record["messages"][0]["content"], str):  # It only takes parts.
        parts = [it | {"content": [{"type": "text", "text": it["content"] or ""}]} for it in record["messages"]]
        return rendered(source, record | {"messages": parts})
    return texts[0], blocks[0] if blocks else []

job = json.loads((file := pathlib.Path(sys.argv[1])).read_text())
with mock.patch.object(chat, "datetime", now=lambda: datetime.date.fromisoformat(job["date"])):
    sources = {path.stem: path.read_text(encoding="utf-8") for path in map(pathlib.Path, job["files"])}
    found = {name: {case: rendered(text, it) for case, it in job["records"].items()} for name, text in sources.items()}
file.write_text(json.dumps(found))
"""


def reference(file):
    paths = (FOLDER / f"{name}{suffix}.jinja" for name in NAMES for suffix in ("", "_training"))
    job = {"files": [str(path) for path in paths if path.exists()], "records": RECORDS, "date": str(chats.DATE)}
    file.write_text(json.dumps(job))
    output_of("-c", REFERENCE, file)
    return json.loads(file.read_text())


def without_spaces(text):
    """Some twins also mark the line break after a stop token, which the model is given."""
    return "".join(text.split())


def faults(name, expected, folder, counts):
    source = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    special = [
        *sorted(set(re.findall(r"<\|?[\w▁\uff5c/]+\|?>|\[/?[A-Z_]+\]", source)) - {"<bos>", "<eos>"}),
        "<bos>",
        "<eos>",
    ]
    model = chats.write_byte_model(folder, source, special, bos_token="<bos>")
    records = jl.from_sequence(list(RECORDS.values()))
    strict, lenient = (records.chat(model, date=chats.DATE, allow_dropped=it) for it in ((), EVERYTHING))
    for at, case in enumerate(RECORDS):
        if expected[name][case] is None:
            continue
        text, blocks = expected[name][case]
        lost = {word for word in WORD.findall(json.dumps(RECORDS[case])) if word not in text}
        try:
            record, refused = strict[at], False
        except jl.RecordError as error:
            if not lost or "allow_dropped=" not in str(error):
                yield f"{name}, {case}: {error}"
            if "SaidLast" not in text:
                continue
            record, refused = lenient[at], True
        ours = chats.spelled(record["tokens"], special)
        learnt = chats.spelled(record["tokens"][record["loss_mask"]], special)
        if ours != text:
            # Given content=None, DeepSeek's templates write the calls that they drop for other empty content.
            if not (name.startswith("deepseek") and "SaidTown" in lost):
                yield f"{name}, {case}: the text is {ours!r}, not {text!r}"
        elif not refused and lost - THOUGHTS.get(case, set()):
            yield f"{name}, {case}: {lost} is dropped in silence"
        if WORD.findall(learnt) != [word for word in WORD.findall(ours) if word.startswith("Said")]:
            yield f"{name}, {case}: the mask covers {learnt!r}"
        counts["texts"].add(name)
        twin = (text, blocks) if blocks else expected.get(f"{name}_training", {}).get(case)
        if twin and twin[0] == ours and not refused:
            marked = "".join(ours[start:stop] for start, stop in twin[1])
            if name.startswith(OTHER_THINKING):
                learnt, marked = (THINKING.sub("", it) for it in (learnt, marked))
            if without_spaces(learnt) != without_spaces(marked):
                yield f"{name}, {case}: the mask covers {learnt!r}, and the twin's {marked!r}"
            counts["twins"].add(name)


def test_texts_equal_those_of_transformers_and_masks_those_of_the_marked_twins(tmp_path):
    expected, counts = reference(tmp_path / "reference.json"), {"texts": set(), "twins": set()}
    found = [fault for name in NAMES for fault in faults(name, expected, tmp_path / name, counts)]
    assert not found, "\n".join(found)
    assert min(map(len, counts.values())) >= 40, counts
    print("Templates compared:", {what: len(names) for what, names in counts.items()})
