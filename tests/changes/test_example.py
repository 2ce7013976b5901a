import collections
import re

from tests.processes import Process


def test_a_run_that_is_killed_before_each_change_gives_no_token_twice(tmp_path):
    for name in "web", "code":
        (tmp_path / f"{name}.txt").write_text("".join(f"{name[0] * (at % 90)}\n" for at in range(20_000)))
    command = ["examples/changing_course.py", tmp_path / "web.txt", tmp_path / "code.txt", "--log", "--save-every", 5]
    command += ["--checkpoints", tmp_path / "saved", "--batch-size", 2]
    steps, pulled = {}, range(0, 20_000, 2)
    for change in [], ["--length", 256], ["--code-share", 0.3], ["--pull", *pulled]:
        command += change
        with Process(command) as process:
            process.wait_until(lambda: process.output.count("Saved step") >= 2)  # Leaving the block kills it.
            output = process.output
        resumed = int(found[1]) if (found := re.search(r"Resumed at step (\d+)", output)) else 0
        assert resumed >= 10 * bool(change) and all(step in steps for step in range(resumed))
        steps = {step: pieces for step, pieces in steps.items() if step < resumed}  # The others were not saved.
        for step, *piece in re.findall(r"Step (\d+) has tokens \((\d+), (\d+)\) of .*/(\w+).txt, line (\d+)\n", output):
            steps.setdefault(int(step), []).append(piece)
    pieces = [piece for own in steps.values() for piece in own]
    tokens = collections.Counter((*line, at) for start, stop, *line in pieces for at in range(int(start), int(stop)))
    assert set(tokens.values()) == {1}
    assert all((*line, at - 1) in tokens for *line, at in tokens if at), "a document has a hole"
    late = [(name, int(line) - 1) for step in steps if step >= resumed for *_, name, line in steps[step]]
    assert {name for name, _ in late} == {"web", "code"}
    assert not [line for name, line in late if name == "web" and line in pulled]
