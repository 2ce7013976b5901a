"""However the training process ends, and wherever its workers are stuck, no process is left."""

import os
import signal

import psutil
import pytest

from tests.processes import Process
from tests.workers.support import assert_all_end

# It has no `__main__` guard. Its first batch is good, and prefetch then leaves every worker stuck.
SCRIPT = """
import ctypes, os, pathlib, signal, subprocess, sys, time, warnings, jax_loader as jl
warnings.simplefilter("error")  # JAX warns of a fork.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.setpgrp()
ending, *ways = sys.argv[1:]
print("The script runs", flush=True)

def stuck(record):
    if record["x"] < 4:
        return {"y": -record["x"]}
    for way in ways:
        try:
            os.close(os.open(way, os.O_CREAT | os.O_EXCL))
            break
        except FileExistsError:
            pass
    if way == "program":
        subprocess.run(["sleep", "999"])
    if way == "C":
        ctypes.PyDLL(None).sleep(999)  # It keeps the GIL.
    time.sleep(999)

loader = jl.from_arrays({"x": list(range(99))}).map(stuck).compiled(4, workers=len(ways), threads=1)
batch, state = loader.step(loader.init())
print(batch["y"], flush=True)
while ending == "exit" and not os.path.exists("go"):
    time.sleep(0.01)
if ending != "exit":
    loader.step(state)
"""


@pytest.mark.parametrize(
    ("ending", "ways"),
    [("exit", ["C", "Python"]), ("Ctrl-C", ["C", "Python", "program"]), ("SIGKILL", ["program", "C"])],
)
def test_no_process_is_left(ending, ways, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    with Process(["train.py", ending, *ways], cwd=tmp_path) as script:
        script.wait_until(lambda: "[ 0 -1 -2 -3]" in script.output and all((tmp_path / it).exists() for it in ways))
        pid = script.popen.pid
        children = [child.pid for child in psutil.Process(pid).children(recursive=True)]
        # Nothing of theirs is in /dev/shm, so it may be full.
        assert not [it for own in (pid, *children) for it in mapped_by(own) if it.startswith("/dev/shm")]
        if ending == "exit":
            (tmp_path / "go").touch()
        else:
            os.killpg(pid, signal.SIGINT) if ending == "Ctrl-C" else os.kill(pid, signal.SIGKILL)
        assert_all_end([pid, *children])
        output, status = script.output, script.popen.wait()
    assert len(children) >= len(ways) and output.count("The script runs") == 1
    assert output.count("Traceback") == (ending == "Ctrl-C"), output
    assert status == {"exit": 0, "Ctrl-C": -signal.SIGINT, "SIGKILL": -signal.SIGKILL}[ending]


def mapped_by(pid):
    try:
        return [it.path for it in psutil.Process(pid).memory_maps()]
    except psutil.NoSuchProcess:
        return []
