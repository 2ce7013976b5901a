import gzip
import io
import itertools
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jax_loader._base.errors import LoaderError, RecordError
from jax_loader._base.limits import limits
from jax_loader._formats import text_scan
from jax_loader._formats.text import read_text
from jax_loader._formats.text_encoding import Encoding
from jax_loader._formats.text_scan import scan_lines
from jax_loader._storage import scanning
from tests.formats.tables import rows

# In UTF-16 the bytes of Ċ and ਊ look like line ends, and U+2028 is one only to `splitlines`.
LINES = ["one line of plain text", "", "  café \t", "Ċਊ\u2028😀", "last"]
TEXT = "\n".join(LINES) + "\n"
SAVED = {
    "plain": TEXT.encode(),
    "no final newline": TEXT[:-1].encode(),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "mixed": TEXT.replace("\n", "\r\n", 2).encode(),
    "bom": TEXT.encode("utf-8-sig"),
    "utf-16": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": f"\ufeff{TEXT}".encode("utf-16-be"),
    "utf-16 without a mark": TEXT.encode("utf-16-le"),
    "utf-32": TEXT.encode("utf-32"),
    "gzip": gzip.compress(TEXT.encode("utf-16")),
}


def reader_of(*arguments, **options):
    return read_text(*arguments, **options)._node.reader


def texts(*arguments, **options):
    return [row["text"] for row in rows(reader_of(*arguments, **options))]


@pytest.mark.parametrize("name", SAVED)
def test_ways_of_saving(tmp_path, name):
    (tmp_path / "a.txt").write_bytes(SAVED[name])
    assert texts(tmp_path) == LINES
    assert texts(tmp_path, skip_blank=True) == [line for line in LINES if line]


def test_shakespeare(shared):
    folder = shared / "text/tinyshakespeare"
    assert texts(folder) == (folder / "input.txt").read_text().splitlines()


@settings(deadline=None, database=None, max_examples=200)
@given(st.text("a \nĊ", max_size=12), st.sampled_from(["utf-8", "utf-16-be", "utf-32-le"]), st.integers(1, 9))
def test_lines_do_not_depend_on_how_the_file_is_chunked(text, encoding, size):
    data = text.encode(encoding)
    bounds, filled = scan_lines((data[at : at + size] for at in range(0, len(data), size)), Encoding(encoding, 0))
    lines = list(io.StringIO(text))
    assert [data[start:stop].decode(encoding) for start, stop in itertools.pairwise(bounds)] == lines
    assert filled.tolist() == [bool(line.strip()) for line in lines]


def test_several_files_and_their_line_numbers(tmp_path):
    for name, text in {"a.txt": "a\n\nb", "b.txt": "", "c.txt": " \nc\n", "LICENSE": "no", "x.yaml": "en"}.items():
        (tmp_path / name).write_text(text)
    assert texts(tmp_path) == ["a", "", "b", " ", "c"]
    assert texts(tmp_path / "*.yaml") == ["en"]
    assert reader_of(tmp_path).key(4).endswith("c.txt, line 2")
    assert reader_of(tmp_path, skip_blank=True).key(2).endswith("c.txt, line 2")


def test_a_stray_carriage_return_does_not_split_a_line(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"a\rb\nc\n")
    assert texts(tmp_path) == ["a\rb", "c"]


def test_bad_bytes_spoil_one_line(tmp_path):
    (tmp_path / "a.txt").write_bytes("fine\ncafé\n".encode("cp1252"))
    source = read_text(tmp_path)
    assert source[0] == {"text": "fine"}
    with pytest.raises(RecordError, match=r"a\.txt, line 2.*0xe9 is not utf-8 text.*encoding='cp1252'"):
        source[1]
    assert read_text(tmp_path, encoding="cp1252")[1] == {"text": "café"}


def test_refusals(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("x" * 100)
    (tmp_path / "b.zst").write_bytes(b"\x28\xb5\x2f\xfd\x00")
    with pytest.raises(LoaderError, match=r"b\.zst is truncated"):
        read_text(tmp_path / "b.zst")
    with pytest.raises(ValueError, match="encoding='zip' is not a text encoding"):
        read_text(tmp_path, encoding="zip")
    monkeypatch.setattr(limits, "record_bytes", 99)
    with pytest.raises(RecordError, match=r"limits\.record_bytes"):
        read_text(tmp_path)[0]


@settings(deadline=None, database=None, max_examples=80, derandomize=True)
@given(st.text("aa \n\nĊ", max_size=30), st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]), st.booleans())
def test_lines_do_not_depend_on_how_the_file_is_divided_among_cores(text, encoding, skip_blank):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(scanning, "_SPAN_BYTES", 16)
        patch.setattr(text_scan, "_CHUNK_BYTES", 8)
        patch.setattr(text_scan, "_OVERHANG", 4)
        Path(folder, "a.txt").write_bytes(text.encode(encoding))
        expected = [line.rstrip("\n") for line in io.StringIO(text) if line.strip() or not skip_blank]
        assert texts(folder, skip_blank=skip_blank) == expected
