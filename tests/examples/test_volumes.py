import re

import pytest

from examples import volumes
from tests.processes import job


def test_volumes_learn_and_resume_on_another_number_of_processes(tmp_path, capsys):
    volumes.write_spheres(data := tmp_path / "cases.h5")
    with job(2, "examples/volumes.py", data, "--checkpoints", tmp_path / "parts", "--steps", 5) as processes:
        for process in processes:
            process.finish()
    for folder in "whole", "parts":
        volumes.main(volumes.parser.parse_args(f"{data} --checkpoints {tmp_path / folder} --steps 60".split()))
    whole, resumed, parts = capsys.readouterr().out.splitlines()
    assert resumed == "Resumed at step 5 on 1 processes"
    (dice, norm), (_, resumed_norm) = (map(float, re.findall(r"\d\.\d+", it)) for it in (whole, parts))
    assert dice > 0.7 and resumed_norm == pytest.approx(norm, rel=1e-3)
