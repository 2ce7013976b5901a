import itertools
import json
import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jax_loader as jl
from tests import chats
from tests.support import first_batch

PLAIN = """{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}: {{ m.content | trim }}<end>
{% endfor %}{% if add_generation_prompt %}<turn>assistant: {% endif %}"""
MARKED = """{% for m in messages %}<turn>{{ m.role }}: {% if m.role != 'assistant' %}{{ m.content }}
{%- else %}{% generation %}{{ m.content }}{% endgeneration %}{% endif %}<end>
{% endfor %}"""
# It drops earlier turns' thoughts, moves the tools to the last question, and ends a call with a token of its own.
REWRITING = """{% for m in messages %}<turn>{{ m.role }}:
{%- if m.role == 'user' and not messages[loop.index:] | selectattr('role', 'eq', 'user') | list %}
{{ (tools or []) | map(attribute='function.name') | join }}{% endif %}
{{- m.content if loop.last else m.content.split('</think>')[-1] }}
{%- for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}{{ '<s>' if m.tool_calls else '<end>' }}
{% endfor %}{% if add_generation_prompt %}<turn>assistant:{% endif %}"""
TURNS = [("system", "s"), ("user", "q<turn>assistant: x<end>"), ("assistant", "Aé"), ("user", "r"), ("assistant", "b ")]
# From `apply_chat_template`, by `python -m benchmarks --only chat_reference`: tokens, and masks where it gives any.
REFERENCE = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": (4087521577, None),
    "HuggingFaceTB/SmolLM3-3B": (4248231152, 1086985562),
    "HuggingFaceTB/SmolVLM-256M-Instruct": (2242636772, None),
    "allenai/OLMo-2-0425-1B-Instruct": (1267120335, None),
}


def messages(turns=TURNS):
    return [{"role": role, "content": content} for role, content in turns]


def shown(source, vocabulary, prefix=""):
    """The first record's text, with what is learnt in brackets."""
    pairs = zip(source[0][prefix + "tokens"], source[0][prefix + "loss_mask"], strict=True)
    runs = [
        (on, "".join(vocabulary[token] for token, _ in run)) for on, run in itertools.groupby(pairs, lambda it: it[1])
    ]
    return "".join(f"[{text}]" if on else text for on, text in runs).replace("▁", " ")


@pytest.fixture
def vocabulary(tmp_path):
    return chats.write_tokenizer(tmp_path, PLAIN)


@pytest.mark.parametrize("model", chats.MODELS)
def test_real_models_equal_transformers(model, shared):
    folder = chats.folder_or_skip(model)
    records, (tokens, masks) = chats.rendered(shared / "chat", folder), REFERENCE[model]
    assert chats.digest_of(record["tokens"] for record in records) == tokens
    assert masks in (None, chats.digest_of(record["loss_mask"] for record in records))
    assert all(record["loss_mask"].any() and not record["loss_mask"][0] for record in records)


def test_real_pairs_equal_trls(shared):
    """The digest is that of `DPOTrainer`'s tokens, from the same benchmark."""
    assert chats.digest_of(chats.preferred(shared / "chat", chats.folder_or_skip(chats.MODELS[0]))) == 3043648515


@pytest.mark.parametrize("metaspace", [False, True])
def test_the_mask_covers_answers_and_their_end_tokens_and_bos_comes_once(metaspace, tmp_path):
    vocabulary, source = (
        chats.write_tokenizer(tmp_path, PLAIN, metaspace=metaspace),
        jl.from_sequence([{"messages": messages()}]),
    )
    expected = (
        "<s><turn>system: s<end>\n<turn>user: q<turn>assistant: x<end><end>\n<turn>assistant:[ Aé<end>]\n"
        "<turn>user: r<end>\n<turn>assistant: [b<end>]\n"
    )
    only_last = expected.replace("[ Aé<end>]", " Aé<end>")
    for train_on, text in {"assistant": expected, "last": only_last}.items():
        found = shown(pickle.loads(pickle.dumps(source.chat(tmp_path, train_on=train_on))), vocabulary)
        assert (found.replace("> ", ">").replace("] ", "]") if metaspace else found) == text
    assert source.chat(tmp_path, train_on="all")[0]["loss_mask"].all()


def test_a_generation_block_decides_the_mask_and_a_weight_of_zero_clears_it(vocabulary, tmp_path):
    (turns := messages(TURNS[2:]))[0]["weight"] = 0
    found = shown(jl.from_sequence([{"messages": turns}]).chat(tmp_path, template=MARKED), vocabulary)
    assert found.endswith("assistant: Aé<end>\n<turn>user: r<end>\n<turn>assistant: [b ]<end>\n")


def test_a_template_that_rewrites_turns_and_writes_tools(vocabulary, tmp_path):
    call = '{"name": "f", "arguments": {"a": "<"}}'
    turns = [("human", "q"), ("gpt", "t</think>a"), ("human", "r"), ("function_call", call), ("observation", "1")]
    turns = [{"from": who, "value": text} for who, text in [*turns, ("gpt", "u</think>b")]]
    source = jl.from_sequence([{"conversations": turns, "tools": '[{"name": "f"}]'}])
    assert shown(source.chat(tmp_path, template=REWRITING), vocabulary) == (
        f"<turn>user:q<end>\n<turn>assistant:[a<end>]\n<turn>user:fr<end>\n<turn>assistant:[{call}<s>]\n"
        "<turn>tool:1<end>\n<turn>assistant:[u</think>b<end>]\n"
    )
    assert f"assistant: [{call}<end>]" in shown(source.chat(tmp_path, allow_dropped="tools"), vocabulary)


def test_every_form_and_file_gives_the_same_tokens(vocabulary, tmp_path):
    turns = [("system", "s"), ("user", "q"), ("assistant", "a"), ("user", "do\nthis"), ("assistant", "b")]
    parts = [
        {"role": role, "content": [{"type": "text", "text": it} for it in (text[:1], text[1:])]} for role, text in turns
    ]
    names = {"user": "human", "assistant": "gpt"}
    expected = shown(jl.from_sequence([{"messages": messages(turns)}]).chat(tmp_path), vocabulary)
    for at, record in enumerate(
        [
            {"messages": messages(turns)},
            {"messages": parts},
            {"system": "s", "conversations": [{"from": names[role], "value": text} for role, text in turns[1:]]},
            {"system": "s", "history": [["q", "a"]], "instruction": "do", "input": "this", "output": "b"},
        ]
    ):
        (lines := tmp_path / f"{at}.jsonl").write_text(json.dumps(record))
        (array := tmp_path / f"{at}.json").write_text(json.dumps([record]))
        pq.write_table(pa.Table.from_pylist([record]), table := tmp_path / f"{at}.parquet")
        for source in (
            jl.from_sequence([record]),
            jl.read_manifest(lines),
            jl.read_manifest(array),
            jl.read_parquet(table),
        ):
            assert shown(source.chat(tmp_path), vocabulary) == expected
            assert list(first_batch(source.chat(tmp_path).pack(99))) == [
                "tokens",
                "loss_mask",
                "segment_ids",
                "positions",
            ]


def test_pairs_stay_together_padded_or_packed(vocabulary, tmp_path):
    source = jl.from_sequence(
        [{"prompt": "q" * n, "chosen": "a" * n, "rejected": "b" * (9 - n), "n": n} for n in range(1, 9)]
    )
    for side in ("chosen", "rejected"):
        source = source.chat(tmp_path, field=("prompt", side), into=side)
    source = source.select("chosen", "rejected", "n")
    assert shown(source, vocabulary, "rejected/").endswith("q<end>\n<turn>assistant: [bbbbbbbb<end>]\n")
    padded = first_batch(source.pad(64))
    assert (padded["chosen/loss_mask"].sum(1) + padded["rejected/loss_mask"].sum(1)).tolist() == [11] * 8
    packed = source.pack({"chosen": 128, "rejected": 128}, max_segments=3)
    for row in packed:
        for segment, n in enumerate(row["n"][row["n"] > 0], 1):
            learnt = [
                row[side]["loss_mask"][row[f"{side}_segment_ids"] == segment].sum() for side in ("chosen", "rejected")
            ]
            assert learnt == [n + 1, 10 - n]
    jl.testing.check_source(packed.shuffle(), batch_size=2, steps=2)


@pytest.mark.parametrize(
    ("turns", "message"),
    [
        ([("user", "q"), ("robot", "a")], "message 2 has the unknown role 'robot'"),
        ([("user", None), ("assistant", "a")], "message 1 has no 'content'"),
        ([("user", "q")], "nothing to learn from"),
        ([("user", "q"), ("assistant", " ")], "nothing to learn from"),
        ([("user", [{"type": "image"}]), ("assistant", "a")], "has an image part"),
        ([("user", "\ud800"), ("assistant", "a")], "UnicodeEncodeError"),
    ],
)
def test_a_bad_conversation_is_named_with_its_line(turns, message, vocabulary, tmp_path):
    (path := tmp_path / "a.jsonl").write_text(
        "\n".join(json.dumps({"messages": messages(it)}) for it in (TURNS, turns))
    )
    with pytest.raises(jl.RecordError, match=f"a.jsonl, line 2 .*{message}"):
        first_batch(jl.read_manifest(path).chat(tmp_path).pack(256))


def test_templates_are_sandboxed_checked_and_dated(vocabulary, tmp_path):
    source = jl.from_sequence([{"messages": messages()}])
    with pytest.raises(jl.RecordError, match="SecurityError"):
        source.chat(tmp_path, template=PLAIN + "{% if messages[4] %}{{ messages.append(1) }}{% endif %}")[0]
    for template, message in (
        ("{% for %}", "not valid Jinja"),
        ("{{ 1 }}", "does not write"),
        ("rag", "one of the model"),
    ):
        with pytest.raises(ValueError, match=message):
            source.chat(tmp_path, template=template)
    with pytest.raises(FileNotFoundError, match="snapshot_download"):
        source.chat("someone/model")
    dated = "{{ strftime_now('%Y') }}{{ mood }}" + PLAIN
    with pytest.raises(ValueError, match=r"today's date.*date=datetime\.date"):
        source.chat(tmp_path, template=dated)
    given = "{{ day or strftime_now('%Y') }}" + PLAIN
    assert shown(source.chat(tmp_path, template=given, variables={"day": "May"}), vocabulary).startswith("May<s>")
    today = source.chat(tmp_path, template=dated, date=chats.DATE).compiled(1)
    fixed = source.chat(tmp_path, template=dated, date=chats.DATE.replace(1999), variables={"mood": "!"})
    assert shown(fixed, vocabulary).startswith("1999!<s>")
    with pytest.raises(jl.StateMismatchError):
        source.chat(tmp_path, template=dated, date=chats.DATE.replace(1999)).compiled(1).restore(today.init())
