"""The manual's code runs, page by page, in a folder of small datasets. So does every notebook."""

import dataclasses
import re
import shlex

import nbformat
import pytest
from nbclient import NotebookClient

import jax_loader as jl
from jax_loader._cli.main import main
from tests import chats, manual_files
from tests.processes import ROOT
from tests.support import write_photos

PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```$", page.read_text())


def skip_without_downloads(page):
    if chats.MODELS[0] in page.read_text():
        chats.folder_or_skip(chats.MODELS[0])


@pytest.fixture
def folder(tmp_path, monkeypatch):
    write_photos(tmp_path / "data/train", 40), write_photos(tmp_path / "data/val", 9)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.filterwarnings("ignore:Sharding info not provided")
@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if blocks(page, "python")])
def test_python_blocks(name, folder):
    skip_without_downloads(PAGES[name])
    (script := folder / "page.py").write_text("\n".join(blocks(PAGES[name], "python")))  # DALI reads the source.
    manual_files.write_named(folder, script.read_text())
    names = {"__name__": "page"}
    exec(compile(script.read_text(), script, "exec"), names)
    assert any(isinstance(value, jl.Source | jl.Loader) for value in names.values())


def test_shell_blocks(folder):
    """The README's two commands make an environment, so `.ci/run` and `scripts/check_packaging.py` run those."""
    lines = [
        line
        for name, page in PAGES.items()
        if name != "README.md"
        for block in blocks(page, "sh")
        for line in block.splitlines()
    ]
    assert lines
    manual_files.write_named(folder, " ".join(lines))
    for line in lines:
        program, *arguments = shlex.split(line)
        assert (program, main(arguments)) == ("jax-loader", 0), line
    install, tests = blocks(PAGES["README.md"], "sh")[1].strip().rsplit(" && ", 1)
    assert {install, tests} <= set((ROOT / ".ci/run").read_text().splitlines())


@pytest.mark.parametrize("name", PAGES)
def test_links(name):
    for path, anchor in re.findall(
        r"\]\(([^)#]*)#?([^)]*)\)", re.sub(r"(?ms)^```.*?^```$", "", PAGES[name].read_text())
    ):
        target = PAGES[name].parent / path if path else PAGES[name]
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
    assert name == "README.md" or f"docs/{name}" in PAGES["README.md"].read_text()


def test_every_limit_is_stated():
    assert all(f"| `{field.name}` |" in PAGES["errors.md"].read_text() for field in dataclasses.fields(jl.limits))


@pytest.mark.parametrize("name", sorted(path.name for path in ROOT.glob("notebooks/*.ipynb")))
def test_notebooks(name, tmp_path, monkeypatch):
    skip_without_downloads(ROOT / "notebooks" / name)
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    notebook = nbformat.read(ROOT / "notebooks" / name, 4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    NotebookClient(notebook, timeout=240, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("text/html" in output.get("data", ()) for output in outputs)
    assert not [output.text for output in outputs if re.search("(?<!Tqdm)Warning", output.get("text", ""))]
