import json
import re

import numpy as np
import pytest

import jax_loader as jl
from examples import grpo_prompts
from tests import chats

TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}{{ 'a:' if add_generation_prompt }}"


@pytest.fixture
def arguments(tmp_path):
    chats.write_tokenizer(tmp_path, TEMPLATE)
    records = [{"question": "?" * (1 + at // 3) + "xyz"[at % 3], "answer": str(at % 3)} for at in range(12)]
    (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, records)))
    common = f"{tmp_path}/questions.jsonl {tmp_path} --length 12 --vocabulary 128 --group 4 --steps 10"
    return lambda folder, rounds: grpo_prompts.parser.parse_args(
        f"{common} --checkpoints {tmp_path / folder} --rounds {rounds}".split()
    )


def test_a_batch_is_groups_of_unsolved_prompts_with_their_answers(arguments):
    args = arguments("unused", 1)
    loader = grpo_prompts.prompt_loader(jl.read_manifest(args.questions), np.arange(12) >= 4, args)
    batch, _ = loader.step(loader.init())
    records = np.array([origin.index for origin in batch["origin"]]).reshape(4, 4)
    assert (records == records[:, :1]).all()
    assert sorted(records[:, 0]) == [0, 1, 2, 3]
    assert list(map(str, batch["answer"])) == [str(at % 3) for at in records.ravel()]
    assert batch["tokens"][:, -2:].tolist() == [[ord("a") - 10, ord(":") - 10]] * 16


@pytest.mark.filterwarnings("ignore:Sharding info not provided")
def test_it_solves_prompts_and_resumes_exactly(arguments, capsys):
    grpo_prompts.main(arguments("whole", 3))
    whole = capsys.readouterr().out
    for rounds in 2, 3:
        grpo_prompts.main(arguments("parts", rounds))
    assert capsys.readouterr().out == whole
    solved = [int(count) for count in re.findall(r"(\d+) of 12", whole)]
    assert 0 < solved[1] < solved[2]
