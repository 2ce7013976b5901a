import gzip
import json

import numpy as np
import pytest

from jax_loader._base.errors import LoaderError, RecordError
from jax_loader._formats.manifest.jsonl import JsonLines
from jax_loader._formats.manifest.reader import read_manifest
from jax_loader._storage.listing import find_files
from jax_loader._storage.unpack import Unpacked
from tests.formats.tables import records

RECORDS = [
    {"Text": "é\u2028", "n": 1, "ids": [1, 2], "boxes": [[1, 2.5]], "chat": [{"role": "user"}], "any": 1},
    {"Text": "", "n": 2.5, "ids": [], "boxes": [], "chat": [], "any": "one"},
    {"Text": "c", "n": None, "ids": [3], "boxes": [[None, 1]]},
]
TEXT = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


@pytest.fixture
def lines(tmp_path):
    def read(content, name="a.jsonl"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_manifest(tmp_path)

    return read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", TEXT),
        ("a.JSONL", TEXT.replace("\n", "\r\n \r\n").encode("utf-16")),
        ("c4.00000.json.gz", gzip.compress(TEXT.encode("utf-8-sig"))),
        ("a.txt", TEXT[:-1]),
    ],
    ids=["plain", "windows", "gzip", "txt"],
)
def test_matches_the_json_module(lines, name, content):
    assert records(lines(content, name)) == RECORDS


def test_dtype_and_rank_do_not_depend_on_the_record(lines):
    source = lines(TEXT)
    assert source[0]["n"].dtype == np.float64
    assert (source[1]["ids"].dtype, source[1]["boxes"].dtype, source[1]["boxes"].shape) == (
        np.int64,
        np.float64,
        (0, 2),
    )
    assert source[2]["boxes"] == [[None, 1]]


def test_lengths(lines, tmp_path):
    lines(TEXT)
    table = JsonLines(Unpacked(find_files(tmp_path)), None, ())
    assert table.lengths(np.array([2, 0, 1]), "ids").tolist() == [1, 2, 0]
    assert table.lengths(np.array([0]), "chat") is None


def test_objects_are_flattened(lines):
    assert records(lines('{"a": {"b": {"c": 1}}, "big": 99999999999999999999}\n{"a": null, "big": 1}')) == [
        {"a/b/c": 1, "big": 99999999999999999999},
        {"big": 1},
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [(b'{"x": 2,', "not valid JSON"), (b"3", "not a JSON object"), (b"[" * 999, "json_depth"), (b"\xff", "not utf-8")],
    ids=["cut", "number", "deep", "bytes"],
)
def test_a_bad_line_spoils_only_itself(lines, line, cause):
    source = lines(b'{"x": 1}\n\n' + line + b'\n{"x": 3}\n')
    assert [source[0], source[2]] == [{"x": 1}, {"x": 3}]
    with pytest.raises(RecordError, match=rf"a\.jsonl, line 3.*{cause}"):
        source[1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no records"),
        ("{'x': 1}\n", "line 1: the record is not valid JSON.*No other line"),
    ],
)
def test_files_without_a_record_on_each_line(lines, content, message):
    with pytest.raises(LoaderError, match=message):
        lines(content)


def test_fields_are_the_same_however_the_lines_are_split_among_files(tmp_path):
    texts = ["", *(json.dumps(record) + "\n" for record in [*RECORDS, {"ids": [], "late": [[1], [2]]}])]
    (tmp_path / "whole.jsonl").write_text("".join(texts))
    for number, text in enumerate(texts):
        (tmp_path / f"part-{number}.jsonl").write_text(text)
    whole, parts = (
        JsonLines(Unpacked(find_files(tmp_path / name)), None, ("Text",)) for name in ("whole.jsonl", "part-*")
    )
    rows, names = np.arange(4), tuple(whole.kinds)
    assert repr(parts.read(rows, names)) == repr(whole.read(rows, names))
    assert list(parts.kinds.items()) == list(whole.kinds.items())
    assert parts.lengths(rows, "ids").tolist() == [2, 0, 1, 0]
    assert parts.lengths(rows, "late") is None
    assert list(parts.texts("Text")) == ["é\u2028", "", "c", ""]
