import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jax_loader as jl
from tests import chats
from tests.chats import says, user
from tests.support import first_batch

SPECIAL = ["<go>", "<eos>"]
TEMPLATE = (
    "{% for m in messages %}<go>{{ m.role[0] }}:{{ m.content }}<eos>{% endfor %}"
    "{% if add_generation_prompt %}<go>a:{{ prefill }}{% endif %}"
)
HISTORY = [user("Hi"), says("Hello"), user("Rain?")]
YES, NO = says("Yes"), says("Yet no")
PROMPT = "<go>u:Hi<eos><go>a:Hello<eos><go>u:Rain?<eos><go>a:"
# From `DPOTrainer`, by `python -m benchmarks --only chat_reference`.
REFERENCE = {}


@pytest.fixture
def model(tmp_path):
    return chats.write_byte_model(tmp_path / "model", TEMPLATE, SPECIAL)


def texts(source):
    return [chats.spelled(source[0][name], SPECIAL) for name in ("prompt", "chosen", "rejected")]


def sharegpt(message):
    return {"from": {"user": "human", "assistant": "gpt"}[message["role"]], "value": message["content"]}


LAYOUTS = {
    "explicit": {"prompt": HISTORY, "chosen": [YES], "rejected": [NO]},
    "implicit": {"chosen": [*HISTORY, YES], "rejected": [*HISTORY, NO]},
    "repeated": {"prompt": HISTORY, "chosen": [*HISTORY, YES], "rejected": [*HISTORY, NO]},
    "repeated text": {
        "prompt": "Hi",
        "chosen": [*HISTORY, YES],
        "rejected": [*HISTORY, NO],
        "messages": [*HISTORY, YES],
    },
    "with a copy": {"chosen": [*HISTORY, YES], "rejected": [*HISTORY, NO], "messages": [*HISTORY, YES]},
    "text answers": {"prompt": HISTORY, "chosen": "Yes", "rejected": "Yet no"},
    "sharegpt": {"conversations": list(map(sharegpt, HISTORY)), "chosen": sharegpt(YES), "rejected": sharegpt(NO)},
    "alpaca": {
        "history": [["Hi", "Hello"]],
        "instruction": "Rain?",
        "input": "",
        "chosen": "Yes",
        "rejected": "Yet no",
    },
    "llama factory": {"chosen_messages": [*HISTORY, YES], "rejected_messages": [*HISTORY, NO]},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_and_file_gives_one_prompt_and_two_completions(layout, model, tmp_path):
    record = LAYOUTS[layout] | {"score": 3}
    (lines := tmp_path / "pairs.jsonl").write_text(json.dumps(record))
    pq.write_table(pa.Table.from_pylist([record]), table := tmp_path / "pairs.parquet")
    for source in jl.from_sequence([record]), jl.read_manifest(lines), jl.read_parquet(table):
        assert texts(pairs := source.preferences(model)) == [PROMPT, "Yes<eos>", "Yet no<eos>"]
        assert list(pairs[0]) == ["prompt", "chosen", "rejected", "score"]


@pytest.mark.parametrize("prompt", [{"prompt": "It is"}, {}])
def test_plain_text_takes_no_template_and_ends_with_eos(prompt, model):
    start = "" if prompt else "It is"
    source = jl.from_sequence([prompt | {"chosen": f"{start} wet", "rejected": f"{start} dry<eos>"}])
    assert texts(source.preferences(model)) == ["It is", " wet<eos>", " dry<eos>"]


def test_plain_text_goes_through_a_template_that_is_named(model):
    source = jl.from_sequence([{"prompt": "Rain?", "chosen": "Yes", "rejected": "No"}])
    assert texts(source.preferences(model, template="default")) == ["<go>u:Rain?<eos><go>a:", "Yes<eos>", "No<eos>"]


def test_the_prompt_ends_where_either_side_leaves_the_generation_prompt(model):
    source = jl.from_sequence([LAYOUTS["explicit"]]).preferences(model, variables={"prefill": "Yes"})
    assert texts(source) == [PROMPT + "Ye", "s<eos>", "t no<eos>"]


def test_the_prompt_is_cut_once_from_its_start_and_cuts_are_counted(model):
    short = {"prompt": "a", "chosen": "b", "rejected": "c"}
    source = jl.from_sequence([LAYOUTS["implicit"], short]).preferences(model, max_prompt=6, max_completion=4)
    assert texts(source) == ["n?<eos><go>a:", "Yes<eos>", "Yet "]
    padded = source.pad(6, fields="prompt", side="left").pad(4, fields=["chosen", "rejected"])
    with padded.compiled(2, prefetch=0) as loader:
        batch, _ = loader.step(loader.init())
        assert loader.stats().truncated == {"preferences": 1}
    assert batch["prompt"][1].tolist() == [0, 0, 0, 0, 0, ord("a")]
    assert batch["rejected_length"].tolist() == [4, 2]


def test_packed_pairs_share_a_segment_id(model):
    records = [{"prompt": "p" * n, "chosen": "c" * n, "rejected": "r" * (9 - n)} for n in range(1, 9)]
    packed = jl.from_sequence(records).preferences(model).pack({"prompt": 16, "chosen": 20, "rejected": 20})
    rows, found = first_batch(packed), []
    for at, segments in enumerate(rows["prompt_segment_ids"]):
        for segment in range(1, segments.max() + 1):
            found.append([(rows[f"{it}_segment_ids"][at] == segment).sum() for it in ("prompt", "chosen", "rejected")])
    assert sorted(found) == [[n, n + 1, 10 - n] for n in range(1, 9)]
    jl.testing.check_source(packed.shuffle(), batch_size=2, steps=2)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "a", "chosen": "b", "rejected": None}, "'rejected' is missing or null"),
        ({"chosen": "b", "rejected": "c"}, "no 'prompt'"),
        ({"chosen": [user("a"), YES], "rejected": [user("b"), NO]}, "no 'prompt'"),
        ({"chosen": [*HISTORY, YES], "rejected": [*HISTORY[:2], user("Sun?"), NO]}, "differ in message 3"),
        (LAYOUTS["explicit"] | {"tools": [chats.tool("sky")]}, "leaves out its tools"),
    ],
)
def test_a_bad_pair_is_named(record, message, model):
    with pytest.raises(jl.RecordError, match=f"record 0.*{message}"):
        jl.from_sequence([record]).preferences(model)[0]
