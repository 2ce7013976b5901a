"""Compiles the package's C code, for wheels and editable installs on Linux."""

from __future__ import annotations

import os
import runpy
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# Fused multiply-adds would round the weights differently on different CPUs.
_FLAGS = ("-std=c11", "-O3", "-ffp-contract=off", "-shared", "-fPIC", "-s")


class CompileLibrary(BuildHookInterface):
    def dependencies(self) -> list[str]:
        """Zig's C compiler, where the machine has none that works."""
        return ["ziglang>=0.14"] if sys.platform == "linux" and not _works(_own_compiler()) else []

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if sys.platform != "linux":  # It is used only beside DALI.
            return
        paths = runpy.run_path(str(Path(self.root, "jax_loader/_native/paths.py")))
        sources, library = paths["SOURCES"], paths["library_path"]()
        machine = sysconfig.get_platform().partition("-")[2]
        zig = [sys.executable, "-m", "ziglang", "cc", "-mcpu=baseline"]
        compiler = _own_compiler() if _works(_own_compiler()) else zig
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            subprocess.run([*compiler, *_FLAGS, *sources, "-o", made := Path(folder, "made.so")], check=True)
            for stale in library.parent.glob("*.so"):
                stale.unlink()
            made.rename(library)  # A program that is running keeps the file that it has mapped.
        build_data["artifacts"].append(library.relative_to(Path(self.root).resolve()).as_posix())
        build_data.update(pure_python=False, tag=f"py3-none-linux_{machine}")  # It is loaded with ctypes.


def _own_compiler() -> list[str]:
    return shlex.split(os.environ.get("CC") or "cc")


def _works(compiler: list[str]) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "probe.c")).write_text("#include <stdlib.h>\nvoid *probe(void) { return malloc(1); }\n")
        try:
            subprocess.run(
                [*compiler, *_FLAGS, source, "-o", Path(folder, "probe.so")], check=True, capture_output=True
            )
        except (OSError, subprocess.CalledProcessError):
            return False
    return True
