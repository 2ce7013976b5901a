"""The examples of DPO and of a vision-language fine-tune."""

import json
import re

import numpy as np
import pytest
from flax import nnx

import jax_loader as jl
from examples import dpo, vision_language
from examples.transformer import Transformer
from tests import chats, image_chats
from tests.support import encoded, first_batch


def losses_of(example, given, tmp_path, capsys, steps):
    """After 3 steps, and after all of them in a second run."""
    for last in 3, steps:
        example.main(example.parser.parse_args(f"{given} --checkpoints {tmp_path / 'saved'} --steps {last}".split()))
    output = capsys.readouterr().out
    assert "Resumed at step 3" in output
    return map(float, re.findall(r"loss ([\d.]+)", output))


def test_packed_image_conversations_have_the_summed_loss_of_each_alone(tmp_path):
    records = jl.from_sequence(image_chats.small_conversations(12))
    source = records.chat(image_chats.write_model(tmp_path), patches=jl.vision.patches(4, max_patches=9))
    source, rngs = source.select("tokens", "loss_mask", "patches", "grid"), nnx.Rngs(0)
    model = vision_language.VisionLanguageModel(Transformer(128, 8, 1, rngs, 261), 4, 9, image_chats.PIC, rngs)
    budgets = {"tokens": 128, "patches": 32}
    packed, alone = (first_batch(source.pack(budgets, max_segments=most, targets=True)) for most in (9, 1))
    assert len(packed["tokens"]) < len(alone["tokens"]) / 2
    expected, count = vision_language.summed_loss(model, alone)
    assert count == sum(record["loss_mask"].sum() for record in source)
    np.testing.assert_allclose(vision_language.summed_loss(model, packed), (expected, count), rtol=1e-5)
    misplaced = packed | {"patches": np.roll(packed["patches"], 1, 1)}
    assert float(vision_language.summed_loss(model, misplaced)[0]) != pytest.approx(float(expected), rel=1e-4)


def test_the_vision_language_model_learns_from_pixels_and_resumes(tmp_path, capsys):
    colours, lines = {"r": (255, 0, 0), "g": (0, 255, 0), "b": (0, 0, 255)}, []
    for at, (name, colour) in enumerate([*colours.items()] * 4):
        (tmp_path / f"{at}.png").write_bytes(encoded(np.full((4, 4 + at % 2 * 4, 3), colour, np.uint8)))
        lines.append(json.dumps(image_chats.conversation([f"{at}.png"], question="?", answer=name)))
    (tmp_path / "chats.jsonl").write_text("\n".join(lines))
    given = f"{tmp_path}/chats.jsonl {image_chats.write_model(tmp_path / 'model')} --placeholder {image_chats.PIC}"
    given += " --length 48 --patches 8 --patch-size 4 --width 32 --depth 1 --vocabulary 261"
    _, last = losses_of(vision_language, given, tmp_path, capsys, 99)
    assert last < np.log(3) / 2 / 2  # Half of what a blind model would reach over an answer's two tokens.


def test_dpo_scores_completions_whatever_the_padding_and_resumes(tmp_path, capsys):
    records = [
        {"prompt": [chats.user("q" * at)], "chosen": "yes"[: 1 + at % 3], "rejected": "no"} for at in range(1, 17)
    ]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, records)))
    folder, model = image_chats.write_model(tmp_path / "model"), Transformer(48, 8, 1, nnx.Rngs(0), 261)
    batches = (first_batch(dpo.padded_pairs(jl.from_sequence(records), folder, *it)) for it in ((23, 4), (40, 8)))
    score = nnx.jit(dpo.log_likelihood, static_argnums=2)
    np.testing.assert_allclose(*(score(model, batch, "chosen") for batch in batches), rtol=1e-5)

    given = f"{tmp_path}/pairs.jsonl {folder} --prompt 16 --completion 4 --width 16 --depth 1 --vocabulary 261 --beta 1"
    early, last = losses_of(dpo, given, tmp_path, capsys, 30)
    assert last < early / 3
