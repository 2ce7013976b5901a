"""MkDocs hooks that put the README and the files that the manual links to into the site."""

from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parents[1]


def on_files(files: Files, config: Any) -> Files:
    files.append(File.generated(config, "index.md", content=(ROOT / "README.md").read_text().replace("](docs/", "](")))
    files.append(
        File.generated(config, "CHANGELOG.md", content=(ROOT / "CHANGELOG.md").read_text().replace("](docs/", "]("))
    )
    for path in ROOT / "LICENSE", *ROOT.glob("examples/*.py"), *ROOT.glob("notebooks/*.ipynb"):
        files.append(File.generated(config, path.relative_to(ROOT).as_posix(), abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    return markdown.replace("](../", "](")
