"""Installs the package as users do, each time into a new environment outside the checkout, and runs it.

It needs uv, and the Pythons named. The git URL gives what is committed. The wheel is built as on a machine with no C
compiler.
"""

from __future__ import annotations

import argparse
import subprocess
import tarfile
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
_BUILT = "from jax_loader._native.library import is_built; assert is_built()"
_AUGMENTING = """
import numpy as np
import jax_loader as jl

source = jl.from_arrays({"image": np.zeros((5, 8, 8, 3), np.uint8)})
loader = source.compiled(4, transform=jl.vision.train(4, augment=["rand_augment", "blur"]))
assert loader.step(loader.init())[0]["image"].shape == (4, 4, 4, 3)
"""
_WITHOUT_DALI = """
import numpy as np
import jax_loader as jl

np.arange(99, dtype=np.uint16).tofile("tokens.bin")
loader = jl.read_tokens("tokens.bin", 9, dtype="uint16").shuffle().pack(4).compiled(2)
assert loader.step(loader.init())[0]["tokens"].shape == (2, 4)
source = jl.from_arrays({"image": np.zeros((5, 8, 8, 3), np.uint8)})
jl.testing.check_source(source.shuffle())
try:
    source.compiled(2, transform=jl.vision.train(4)).init()
except ImportError as error:
    print(error)
"""


def run(*command: object, cwd: Path) -> str:
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"{command} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def require(condition: bool, failure: str) -> None:
    if not condition:
        raise SystemExit(failure)


def build(folder: Path) -> Path:
    run("env", "CC=no-compiler", "uv", "build", "--out-dir", folder, ROOT, cwd=folder)  # The sdist, then its wheel.
    (wheel,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
    with zipfile.ZipFile(wheel) as zipped, tarfile.open(sdist) as tarred:
        for names in zipped.namelist(), tarred.getnames():
            require(any(name.endswith("jax_loader/py.typed") for name in names), "py.typed is not packaged")
    return wheel


def check(python: str, url: str, folder: Path) -> None:
    folder.mkdir()
    programs = folder / "venv" / "bin"
    run("uv", "venv", "--python", python, "venv", cwd=folder)
    run("uv", "pip", "install", "--python", programs / "python", f"jax-loader[demo] @ {url}", cwd=folder)
    run(programs / "python", "-c", _BUILT, cwd=folder)
    run(programs / "python", "-c", _AUGMENTING, cwd=folder)
    first, second = (run(programs / "jax-loader", "demo", "--steps", steps, cwd=folder) for steps in (10, 40))
    require("Resumed" not in first and "Resumed at step 10" in second, f"The demo did not resume:\n{second}")
    accuracy = float(second.partition("accuracy: ")[2].partition("%")[0])
    require(accuracy > 60, f"The demo did not learn:\n{second}")
    run("uv", "pip", "uninstall", "--python", programs / "python", "nvidia-dali-cuda120", cwd=folder)
    advice = run(programs / "python", "-c", _WITHOUT_DALI, cwd=folder)
    require('pip install "nvidia-dali-cuda120' in advice, f"Without DALI, a transform said: {advice!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--pythons", nargs="+", default=["3.11", "3.14", "3.15"], help="versions or paths (default: %(default)s)"
    )
    parser.add_argument("--sources", nargs="+", choices=["wheel", "git"], default=["wheel", "git"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        urls = {"wheel": build(Path(scratch)).as_uri(), "git": f"git+{ROOT.as_uri()}"}
        for number, python in enumerate(args.pythons):
            for source in args.sources:
                check(python, urls[source], Path(scratch, f"{source}-{number}"))
                print(f"Python {python}, from the {source} URL: works, with DALI and without")


if __name__ == "__main__":
    main()
