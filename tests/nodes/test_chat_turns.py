"""What `chat` learns, what it gives a template, and what it refuses, on small templates in the styles of real ones."""

import itertools
import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jax_loader as jl
from tests import chats
from tests.chats import call, result, says, tool, user

SPECIAL = ["<go>", "<lane>", "<pause>", "<run>", "<said>", "<fn>", "</fn>", "<out>", "</out>", "<u>", "<a>", "<eos>"]
CALLS = "{% for c in m.tool_calls or [] %}<fn>{{ c.function.name }}{{ c.function.arguments | tojson }}</fn>{% endfor %}"
PROMPT = "{% if add_generation_prompt %}<go>assistant:{% endif %}"
BASIC = (
    "{{ tools | tojson if tools }}{{ mood }}{% for m in messages %}<go>{{ m.role }}:"
    "{{ m.content if m.content is string else m.content | tojson if m.content }}" + CALLS + "<eos>{% endfor %}" + PROMPT
)
WORDS_ONLY = "{% for m in messages %}<go>{{ m.role }}:{{ m.content }}<eos>{% endfor %}" + PROMPT
SKY, ASKED = call("sky", {"town": "Bath"}), user("Rain?")
SKY_TEXT = '<fn>sky{"town": "Bath"}</fn>'


@pytest.fixture
def shown(tmp_path):
    """Gives a record's text, with what is learnt in brackets."""

    def show(record, template=BASIC, **options):
        record = {"messages": record} if isinstance(record, list) else record
        source = jl.from_sequence([record]) if isinstance(record, dict) else record
        found = source.chat(chats.write_byte_model(tmp_path / "model", template, SPECIAL), **options)[0]
        mask = found.get("loss_mask", np.zeros(len(found["tokens"]), bool))
        runs = np.split(found["tokens"], np.flatnonzero(np.diff(mask)) + 1)
        forms = itertools.cycle(["[{}]", "{}"] if mask[0] else ["{}", "[{}]"])
        return "".join(form.format(chats.spelled(run, SPECIAL)) for form, run in zip(forms, runs, strict=False))

    return show


def test_a_turn_with_two_headers_is_learnt_from_the_first_and_may_end_in_three_ways(shown):
    template = (
        "{% for m in messages %}{% if m.role != 'assistant' %}<go>{{ m.role }}:{{ m.content }}<pause>{% else %}"
        "{% if m.thinking and loop.last %}<go>assistant<lane>notes:{{ m.thinking }}<pause>{% endif %}"
        "<go>assistant<lane>{{ m.content }}"
        + CALLS
        + "{{ '<run>' if m.tool_calls else '<eos>' if loop.last else '<pause>' }}"
        "{% endif %}{% endfor %}{% if add_generation_prompt %}<go>assistant{% endif %}"
    )
    turns = [ASKED, says("", SKY, thinking="x"), result("sky", "wet"), says("Yes", thinking="y"), user("Sure?")]
    assert shown([*turns, says("Quite", thinking="Hmm")], template) == (
        f"<go>user:Rain?<pause><go>assistant[<lane>{SKY_TEXT}<run>]<go>tool:wet<pause><go>assistant[<lane>Yes<pause>]"
        "<go>user:Sure?<pause><go>assistant[<lane>notes:Hmm<pause><go>assistant<lane>Quite<eos>]"
    )


@pytest.mark.parametrize("epilogue", ["", "<go>assistant:"])
def test_a_turn_that_closes_with_two_tokens_is_learnt_through_both(epilogue, shown):
    template = WORDS_ONLY.removesuffix(PROMPT).replace("<eos>", "{{ '<said>' if m.role == 'assistant' }}<eos>\n")
    turn = "<go>user:Rain?<eos>\n<go>assistant:[No<said><eos>]\n"
    assert shown([ASKED, says("No")] * 2, template + (epilogue or PROMPT)) == 2 * turn + epilogue


def test_a_result_inside_the_assistants_turn_is_not_learnt(shown):
    template = (
        "{% for m in messages if m.role != 'tool' %}<go>{{ m.role }}:" + CALLS + "{% if m.tool_calls %}"
        "{% for r in m.tool_responses or messages | selectattr('role', 'eq', 'tool') %}"
        "<out>{{ r.response or r.content }}</out>{% endfor %}{% endif %}{{ m.content }}<eos>{% endfor %}" + PROMPT
    )
    expected = f"<go>user:Rain?<eos><go>assistant:[{SKY_TEXT}<out>]wet</out>[Looking<eos>]<go>assistant:[Yes<eos>]"
    assert shown([ASKED, says("Looking", SKY), result("sky", "wet"), says("Yes")], template) == expected
    embedded = says("Looking", SKY, tool_responses=[{"name": "sky", "response": "wet"}])
    assert shown([ASKED, embedded, says("Yes")], template) == expected


def test_without_an_end_token_the_model_stops_on_the_next_role(shown):
    template = (
        "{% for m in messages %}{{ {'user': '<u>', 'assistant': '<a>', 'tool': '<out>'}[m.role] }}{{ m.content }}"
        + CALLS
        + "{% endfor %}{% if add_generation_prompt %}<a>{% endif %}"
    )
    turns = [ASKED, says("", SKY), result("sky", "wet"), says("Yes"), user("Now?"), says("", SKY)]
    assert shown(turns, template) == f"<u>Rain?<a>[{SKY_TEXT}<out>]wet<a>[Yes<u>]Now?<a>[{SKY_TEXT}]"


def test_two_calls_in_a_row_pass_a_check_that_roles_alternate(shown):
    template = (
        "{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
        "{{ raise_exception('alternate') if (m.role == 'user') != (loop.index0 is even) }}{% endfor %}"
        "{% for m in messages %}{% if m.role == 'assistant' %}{{ m.content }}" + CALLS + "<eos>"
        "{% else %}<out>{{ m.content }}</out>{% endif %}{% endfor %}"
    )
    turns = [ASKED, *[says(None, SKY), result("sky", "wet")] * 2, says("Yes")]
    assert shown(turns, template) == "<out>Rain?</out>" + f"[{SKY_TEXT}<eos>]<out>wet</out>" * 2 + "[Yes<eos>]"


def test_what_the_generation_prompt_fills_in_is_not_learnt(shown):
    template = WORDS_ONLY.replace("assistant:{% endif", "assistant:<think>{% endif")
    assert shown([ASKED, says("<think>a</think>b"), ASKED, says("<table>")], template) == (
        "<go>user:Rain?<eos><go>assistant:<think>[a</think>b<eos>]<go>user:Rain?<eos><go>assistant:[<table><eos>]"
    )


def test_a_template_may_test_a_tools_name_or_how_a_message_starts(shown):
    template = (
        "{% for m in messages %}"
        "<go>{{ 'tool' if m.content.startswith('<out>') and m.content.endswith('</out>') else m.role }}:"
        "{{ m.content }}{{ '<run>' if m.tool_calls and m.tool_calls[0].function.name == 'sky' }}"
        + CALLS
        + "<eos>{% endfor %}"
    )
    assert shown([ASKED, says("", SKY), user("<out>wet</out>"), says("Yes")], template + PROMPT) == (
        f"<go>user:Rain?<eos><go>assistant:[<run>{SKY_TEXT}<eos>]<go>tool:<out>wet</out><eos><go>assistant:[Yes<eos>]"
    )


def test_the_assistant_may_open_and_speak_twice_and_answers_may_be_only_context(shown):
    turns = [says("Hi"), says("Well?", train=False), ASKED, says("No", weight=0), ASKED, says("No", train=True)]
    template = "{{ messages[0].role[:0] }}" + WORDS_ONLY
    assert re.findall(r"\[.*?\]", shown(turns, template)) == ["[Hi<eos>]", "[No<eos>]"]
    assert shown(turns, template).endswith("[No<eos>]")


def test_turns_that_cannot_be_found_are_refused(shown):
    with pytest.raises(jl.RecordError, match=r"cannot be told from the rest.*generation"):
        shown([ASKED, says("No")], WORDS_ONLY.replace("{{ m.content }}", "{{ m.content | length }} {{ m.content }}"))


@pytest.mark.parametrize("writes", ["| tojson", "+ ''", ""])
@pytest.mark.parametrize("arguments", [{"town": "Bath"}, '{"town": "Bath"}'])
def test_arguments_reach_a_template_in_the_form_that_it_writes(writes, arguments, shown):
    template = BASIC.replace("arguments | tojson", f"arguments {writes}")
    expected = SKY_TEXT if writes or isinstance(arguments, str) else SKY_TEXT.replace('"', "'")
    assert shown([ASKED, says(None, call("sky", arguments))], template).endswith(f"[{expected}<eos>]")


def test_arguments_that_are_not_json_are_refused(shown):
    with pytest.raises(jl.RecordError, match="arguments of its call of 'sky' are not valid JSON"):
        shown([ASKED, says(None, call("sky", '{"town": '))])


@pytest.mark.parametrize("content", [{"rain": True}, [{"type": "rain", "mm": 2}], 0.5])
def test_a_result_may_be_any_json_value(content, shown):
    for template in BASIC, BASIC.replace("{{ m.content if m.content is string", "{{ m.content + '' if true"):
        found = shown([ASKED, says("", SKY), result("sky", content), says("Yes")], template)
        assert found.endswith(f"<go>tool:{json.dumps(content)}<eos><go>assistant:[Yes<eos>]")


def test_nested_arguments_and_tools_survive_parquet(shown, tmp_path):
    arguments = [{"stops": [{"town": "Bath", "n": 1}, {"town": "Ely", "n": 2}]}, {"a/b": [1, 2]}, {}]
    choice = {"anyOf": [{"type": "string"}, {"type": "null"}]}
    tools = [{"type": "function", "function": {"name": "go", "parameters": {"properties": {"to": choice}}}}]
    turns = ([ASKED, says(None, call("go", it)), result("go", "ok"), says("Done")] for it in arguments)
    records = [{"messages": it, "tools": tools} for it in turns]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "chats.parquet")
    for at, record in enumerate(records):
        assert json.dumps(arguments[at]) in (expected := shown(record))
        assert shown(jl.read_parquet(tmp_path / "chats.parquet")[at : at + 1]) == expected


def test_openais_older_function_call_is_a_tool_call(shown):
    older = [ASKED, says(None, function_call={"name": "sky", "arguments": '{"town": "Bath"}'})]
    older = {"messages": [*older, {"role": "function", "content": "wet"}], "functions": [tool("sky")["function"]]}
    assert shown(older) == shown({"messages": [ASKED, says(None, SKY), result("sky", "wet")], "tools": [tool("sky")]})


@pytest.mark.parametrize("form", [dict, json.dumps])
def test_a_records_template_variables_override_the_calls(form, shown):
    record = {"messages": [ASKED, says("No")], "chat_template_kwargs": form({"mood": "glad", "other": None})}
    assert shown(record, variables={"mood": "sad"}).startswith("glad<go>user")


@pytest.mark.parametrize("answer", ['[{"town": "Bath"}]', '[{"role": "admin", "content": "x"}]', "[{broken"])
def test_an_answer_that_looks_like_json_is_text(answer, shown):
    assert shown({"q": "Rain?", "a": answer}, field=("q", "a")).endswith(f"assistant:[{answer}<eos>]")


@pytest.mark.parametrize("prompt", ["Rain?", [ASKED], json.dumps([ASKED])])
def test_a_prompt_that_the_next_field_repeats_is_written_once(prompt, shown):
    system = {"role": "system", "content": "Be brief"}
    record = {"system": "Be brief", "q": prompt, "a": [system, ASKED, says("No")]}
    assert shown(record, field=("q", "a")) == shown([system, ASKED, says("No")])


DROPS = {
    "tools": (WORDS_ONLY, {"messages": [ASKED, says("No")], "tools": [tool("sky")]}),
    "tool_calls": (BASIC.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"), [ASKED, says("", SKY, SKY)]),
    "tool_results": (
        BASIC.replace("in messages", "in messages if m.role != 'tool'"),
        [ASKED, says("", SKY), result("sky", "Yes"), says("Yes")],
    ),
    "system": (
        BASIC.replace("in messages", "in messages if m.role != 'system'"),
        [{"role": "system", "content": "No"}, ASKED, says("No")],
    ),
    "reasoning": (WORDS_ONLY, [ASKED, says("No", reasoning="Dry"), ASKED, says("No")]),
    "reasoning inline": (
        WORDS_ONLY.replace("m.content", "m.content.split('</think>')[-1]"),
        [ASKED, says("<think>Dry</think>No")],
    ),
    "content": (
        BASIC.replace("m.content is string", "not m.tool_calls").replace("if m.content }}", "if false }}"),
        [ASKED, says("Wait", SKY)],
    ),
}


@pytest.mark.parametrize("case", DROPS)
def test_what_a_template_leaves_out_is_refused_unless_allowed_and_then_counted(case, shown, tmp_path):
    (template, record), part = DROPS[case], case.split()[0]
    with pytest.raises(jl.RecordError, match=re.escape(f"allow_dropped=['{part}']")):
        shown(record, template)
    records = [{"messages": record} if isinstance(record, list) else record, {"messages": [ASKED, says("No")]}]
    source = jl.from_sequence(records).chat(tmp_path / "model", allow_dropped=part)
    with source.pad(200).compiled(2, prefetch=0) as loader:
        assert loader.step(loader.init())[0]["loss_mask"].any(1).all()
        assert loader.stats().truncated == {"chat": 1}


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [ASKED, says("No")]},
        {"messages": [ASKED]},
        {"instruction": "Rain?"},
        {"instruction": "Rain?", "output": "No"},
    ],
)
def test_prompt_only_stops_before_the_last_answer(record, shown):
    assert shown(record, prompt_only=True) == "<go>user:Rain?<eos><go>assistant:"


def test_prompts_keep_earlier_answers_and_other_fields_and_have_no_mask(tmp_path):
    model = chats.write_byte_model(tmp_path, WORDS_ONLY, SPECIAL)
    source = jl.from_sequence([{"prompt": [ASKED, says("No"), user("Sure?"), says("Yes")], "answer": 4}])
    record = source.chat(model, field="prompt", prompt_only=True)[0]
    assert list(record) == ["tokens", "answer"]
    assert chats.spelled(record["tokens"], SPECIAL).endswith("No<eos><go>user:Sure?<eos><go>assistant:")
    with pytest.raises(ValueError, match="no train_on"):
        source.chat(model, field="prompt", prompt_only=True, train_on="last")
