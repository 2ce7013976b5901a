import pytest

from examples import speech
from tests.processes import job


def test_speech_learns_and_resumes_on_another_number_of_processes(tmp_path, capsys):
    speech.write_notes(tmp_path / "data")
    command = f"{tmp_path / 'data'} --buckets 2 --seconds 20 --checkpoints {tmp_path}/{{}} --steps {{}}"
    with job(2, "examples/speech.py", *command.format("parts", 4).split()) as processes:
        for process in processes:
            process.finish()
    for folder in "whole", "parts":
        speech.main(speech.parser.parse_args(command.format(folder, 20).split()))
    whole, resumed, parts = capsys.readouterr().out.splitlines()
    assert resumed == "Resumed at step 4 on 1 processes"
    assert float(parts.split()[-1]) == pytest.approx(loss := float(whole.split()[-1]), rel=1e-3)
    assert loss < 0.4  # Guessing gives 1.39.
