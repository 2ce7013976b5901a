import ast
import re

import pytest

from scripts import write_api
from tests.processes import ROOT, output_of

LAYERS = [
    re.findall(r"`(\w+)`", row)
    for row in re.findall(r"(?m)^\| (`\w+`[^|]*) \|", (ROOT / "docs/architecture.md").read_text())
]
ORDER = [name for layer in LAYERS for name in layer]


def imported(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


@pytest.mark.parametrize(
    "part",
    sorted(path.name for path in (ROOT / "jax_loader").glob("*") if "__" not in path.name and path.suffix != ".typed"),
)
def test_imports_follow_the_layers_that_the_manual_lists(part):
    path, allowed = ROOT / "jax_loader" / part, ORDER[: ORDER.index(part.removesuffix(".py")) + 1]
    for file in path.rglob("*.py") if path.is_dir() else [path]:
        for name in imported(file):
            # That one file checks what it imports, and can do without it.
            assert file.name == "transfer.py" or not name.startswith("jax._src"), f"{file} imports {name}"
            if name.partition(".")[0] == "jax_loader" and part != "_cli":
                assert name.split(".")[1:2] in [[layer] for layer in allowed], f"{file} imports {name}"


def test_importing_loads_nothing_heavy_and_starts_no_backend():
    script = """
import sys, jax_loader as jl, jax._src.xla_bridge as bridge
jl.from_arrays({"x": [1, 2]}).shuffle().compiled(2, transform=jl.vision.train(8))
heavy = {"nvidia.dali", "pyarrow", "matplotlib", "orbax", "flax", "PIL", "av", "google.protobuf", "s3fs"}
heavy |= {"array_record", "gcsfs", "grain", "h5py", "huggingface_hub", "jinja2", "ray", "tokenizers"}
heavy |= {"optax", "sklearn", "xarray", "yaml", "zarr"}
print(sorted(heavy & set(sys.modules)), bridge.backends_are_initialized())
"""
    assert output_of("-c", script).strip() == "[] False"


def test_the_api_reference_is_current_and_complete():
    assert write_api.PAGE.read_text() == write_api.page(), "Run python scripts/write_api.py"
    assert not [name for name, value in write_api.public() if not value.__doc__]


def test_locks_are_the_kind_that_survives_ctrl_c():
    bare = re.compile(r"threading\.(R?Lock|Event|Condition|Semaphore)\(")
    found = [file.name for file in (ROOT / "jax_loader").rglob("*.py") for _ in bare.findall(file.read_text())]
    assert sorted(found) == ["threads.py", "threads.py"]  # Neither is entered by `with`.


def test_no_folder_is_longer_than_a_screen():
    for package in (ROOT / "jax_loader").rglob("__init__.py"):
        assert len(list(package.parent.glob("*.py"))) <= 20, package.parent
