"""The examples in public docstrings run, and print what they show. Arguments that share a name point to each other."""

import doctest
import inspect

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest
from PIL import Image

import jax_loader as jl
from scripts import write_api

EXAMPLES = {name: text for name, value in write_api.public() if ">>>" in (text := inspect.getdoc(value) or "")}


@pytest.fixture
def small_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = tmp_path / "data"
    for number in range(12):
        (folder := data / "train" / ("cat", "dog")[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (64, 48), (20 * number, 0, 0)).save(folder / f"{number}.jpg")
    (data / "lines.txt").write_text("first line\nsecond line\n")
    (data / "reviews.csv").write_text("text,mood\nLoved it,good\nToo long,bad\n")
    pyarrow.parquet.write_table(pyarrow.csv.read_csv(data / "reviews.csv"), data / "reviews.parquet")


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, small_files):
    example = doctest.DocTestParser().get_doctest(EXAMPLES[name], {"jl": jl, "np": np}, name, None, None)
    report = []
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example, out=report.append)
    assert attempted and not failed, "".join(report)


def test_every_example_is_one_that_runs():
    assert {"jl.from_arrays", "Source.compiled", "Loader.step"} <= set(EXAMPLES)
    assert "```python" not in write_api.page(), "Write it under Example:, with >>>"


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda source: source.cache("unused", on_error="mask"), r'pass "skip".*compiled\(on_error=\)'),
        (lambda source: source.statistics(on_error="replace"), r'pass "skip".*compiled\(on_error=\)'),
        (lambda source: source.compiled(1, on_error="skip"), r'pass "mask" or "replace".*cache\(on_error=\)'),
        (lambda source: source.pack(4, overlong=True), 'overlong="truncate"'),
        (lambda source: source.pad(4, truncate="error"), r"True or False.*pack\(overlong=\)"),
        (lambda source: source.pad(4, buckets=[2], group="task"), r"\.group\(field, size\)"),
    ],
)
def test_a_value_from_another_method_names_the_right_one(mistake, advice):
    with pytest.raises((TypeError, ValueError), match=advice):
        mistake(jl.from_sequence([{"tokens": [1, 2]}]))
