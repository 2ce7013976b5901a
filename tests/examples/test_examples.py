import json
import re

import numpy as np
import pytest
from flax import nnx

import jax_loader as jl
from examples import behaviour_cloning, finetune, prioritised, transformer
from tests import chats
from tests.processes import Process, job, output_of
from tests.support import first_batch, write_photos


def test_the_resnet_saves_on_sigterm_and_resumes_on_another_number_of_processes(tmp_path):
    write_photos(tmp_path / "data/train", 24), write_photos(tmp_path / "data/val", 7)
    command = ["examples/resnet.py", tmp_path / "data", "--checkpoints", tmp_path / "saved", "--epochs", 10**5]
    command += ["--batch-size", 8, "--size", 16, "--width", 4, "--stages", 1, 1]

    def until_sigterm(processes):
        processes[0].wait_until(lambda: "of 7 right" in processes[0].output)
        processes[-1].popen.terminate()
        return [process.finish() for process in processes][0]  # noqa: RUF015

    with job(2, *command) as processes:
        saved = int(re.search(r"Saved step (\d+)", until_sigterm(processes))[1])
    with Process(command) as process:
        output = until_sigterm([process])
    assert f"Resumed at step {saved} on 1 processes" in output
    latest = int(re.search(r"Saved step (\d+)", output)[1])
    assert latest > saved
    assert (tmp_path / f"saved/{latest}/data").is_dir()


def test_linen_resumes_exactly(tmp_path, capsys):
    from examples import linen

    for folder, steps in ("whole", 120), ("parts", 50), ("parts", 120):
        linen.main(tmp_path / folder, steps)
    whole, _, resumed, parts = capsys.readouterr().out.splitlines()
    assert (resumed, parts) == ("Resumed at step 50", whole)
    assert float(whole.split()[-1]) > 0.9


def test_the_transformer_learns_and_resumes_with_sharded_sequences(tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"{'ab' * (at % 9)}\n" for at in range(99)))
    (tmp_path / "b.txt").write_text("".join(f"{'xyz' * (at % 7)}\n" for at in range(99)))
    command = ["examples/transformer.py", tmp_path / "a.txt", tmp_path / "b.txt", "--checkpoints", tmp_path / "saved"]
    command += ["--length", 32, "--width", 16, "--depth", 1, "--batch-size", 4]
    first = output_of(*command, "--steps", 3, devices=2)
    second = output_of(*command, "--steps", 100, "--share", 0.3)
    assert "Resumed at step 3" in second
    early, late = (float(re.search(r"loss (\S+)", output)[1]) for output in (first, second))
    assert late < early / 3


def test_the_transformers_documents_cannot_see_each_other():
    model = transformer.Transformer(6, 8, 1, nnx.Rngs(0))
    tokens = np.array([[1, 2, 3, 4, 5, 6], [9, 9, 9, 4, 5, 6]])
    layout = {"segment_ids": np.array([[1, 1, 1, 2, 2, 2]] * 2), "positions": np.array([[0, 1, 2] * 2] * 2)}
    logits = np.asarray(nnx.jit(lambda model, batch: model(batch))(model, {"tokens": tokens, **layout}))
    np.testing.assert_allclose(logits[0, 3:], logits[1, 3:], atol=1e-6)
    assert not np.allclose(logits[0, :3], logits[1, :3])


def test_behaviour_cloning_learns_from_two_frames(capsys):
    behaviour_cloning.main()
    early, late = map(float, re.findall(r"[\d.]+", capsys.readouterr().out))
    assert late < min(early / 4, 0.04)  # Guessing the mean gives 0.16.


def test_three_processes_write_each_id_once(tmp_path):
    expected = {f"clip é{at}": at % 3 for at in range(29)}
    lines = [json.dumps({"id": id_, "features": np.eye(3)[best].tolist()}) for id_, best in expected.items()]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    with job(3, "examples/evaluation.py", tmp_path / "a.jsonl", tmp_path / "out", devices=2) as processes:
        for process in processes:
            process.finish()
    written = [json.loads(line) for file in tmp_path.glob("out/*") for line in file.read_text().splitlines()]
    assert sorted(tuple(line.values()) for line in written) == sorted(expected.items())


def test_prioritised_sampling_resumes_exactly(tmp_path, capsys):
    for folder, steps in ("whole", 100), ("parts", 40), ("parts", 100):
        prioritised.main(tmp_path / folder, steps)
    whole, _, resumed, parts = capsys.readouterr().out.splitlines()
    assert (resumed, parts) == ("Resumed at step 40", whole)
    assert float(whole.split()[-1]) > 0.9


def test_packed_conversations_have_the_loss_that_they_have_alone(tmp_path):
    source = jl.read_manifest(chats.write_conversations(tmp_path, 12)).chat(tmp_path)
    model = transformer.Transformer(64, 8, 1, nnx.Rngs(0))
    packed, alone = (first_batch(source.pack(64, max_segments=most)) for most in (9, 1))
    assert len(packed["tokens"]) < len(alone["tokens"]) == 12
    np.testing.assert_allclose(finetune.summed_loss(model, packed), finetune.summed_loss(model, alone), rtol=1e-5)


def test_fine_tuning_resumes_on_another_number_of_devices(tmp_path, capsys):
    given = f"{chats.write_conversations(tmp_path, 50)} {tmp_path} --length 64 --width 16 --depth 1 --vocabulary 128"
    for folder, steps, devices in ("whole", 60, 2), ("parts", 5, 2), ("parts", 60, 1):
        command = f"{given} --checkpoints {tmp_path / folder} --steps {steps} --devices {devices}"
        finetune.main(finetune.parser.parse_args(command.split()))
    output = capsys.readouterr().out
    whole, early, parts = map(float, re.findall(r"loss ([\d.]+)", output))
    assert "Resumed at step 5 on 1 devices" in output
    assert parts == pytest.approx(whole, rel=1e-3)
    assert whole < early / 3
