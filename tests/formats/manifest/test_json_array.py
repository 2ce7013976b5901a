import gzip
import json

import pytest

import jax_loader as jl
from jax_loader._formats.manifest import json_array

ITEMS = [{"text": text, "n": at} for at, text in enumerate(['],[{"', "\\", '\\"},', "é\u5b2c\n", "", "\\\\"])]


@pytest.mark.parametrize("chunk", [4, 12, 1 << 20])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32-be"])
@pytest.mark.parametrize("indent", [None, 8])
def test_items_equal_jsons_own(chunk, encoding, indent, tmp_path, monkeypatch):
    monkeypatch.setattr(json_array, "_CHUNK_BYTES", chunk)
    text = "\ufeff" * (encoding == "utf-32-be") + " " + json.dumps(ITEMS, indent=indent, ensure_ascii=False) + "\r\n"
    (tmp_path / "a.json").write_bytes(text.encode(encoding))
    (tmp_path / "b.json").write_text("[ ]")
    (tmp_path / "c.json.gz").write_bytes(gzip.compress(json.dumps(ITEMS[:1]).encode()))
    assert list(jl.read_manifest(tmp_path)) == ITEMS + ITEMS[:1]


def test_real_files(shared):
    path = shared / "chat/glaive_toolcall_en_demo.json"
    assert list(jl.read_manifest(path)) == json.loads(path.read_text())


def test_a_bad_item_is_named_with_its_line(tmp_path):
    (path := tmp_path / "a.json").write_text('[\n{"a": 1},\n\n {"a":\n x}, 7, {"a": 2}]')
    source = jl.read_manifest(path)
    assert (len(source), source[3]) == (4, {"a": 2})
    with pytest.raises(jl.RecordError, match=r"a.json, line 4, item 2 .*not valid JSON"):
        source[1]
    with pytest.raises(jl.RecordError, match=r"line 5, item 3 .*not a JSON object"):
        source[2]


@pytest.mark.parametrize(
    ("text", "message"),
    [('[{"a": 1}, {"a"', "stops before"), ('[{"a": 1}]\n[{"a": 2}]', "outside its brackets"), ("[]", "no records")],
)
def test_what_is_not_one_array_is_refused(text, message, tmp_path):
    (path := tmp_path / "a.json").write_text(text)
    with pytest.raises(jl.LoaderError, match=message):
        jl.read_manifest(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_indented_objects_and_mixed_layouts(encoding, tmp_path, monkeypatch):
    monkeypatch.setattr(json_array, "_CHUNK_BYTES", 12)
    texts = {
        "a.json": json.dumps(ITEMS[0], indent=2),
        "b.json": "".join(json.dumps(item, indent=1) + "\r\n" for item in ITEMS[1:3]),  # As jq writes.
        "c.json": json.dumps(ITEMS[3:5]),
        "d.jsonl": json.dumps(ITEMS[5]),
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text, encoding)
    assert list(jl.read_manifest(tmp_path / "a.json")) == ITEMS[:1]
    assert list(jl.read_manifest(sorted(tmp_path.iterdir()))) == ITEMS
    with pytest.raises(ValueError, match=r"a\.json seems to hold data"):
        jl.read_manifest(tmp_path)
    (tmp_path / "a.json").write_text(texts["a.json"][:-1])
    with pytest.raises(jl.LoaderError, match="stops before"):
        jl.read_manifest(tmp_path / "a.json")


def test_strings_are_records_of_text(tmp_path):
    texts = [item["text"] for item in ITEMS]
    (tmp_path / "a.json").write_text(json.dumps([*texts, 7], indent=1))
    (tmp_path / "b.jsonl").write_text("\n".join(map(json.dumps, texts)))
    source = jl.read_manifest(tmp_path / "a.json")
    assert list(source[:-1]) == list(jl.read_manifest(tmp_path / "b.jsonl")) == [{"text": text} for text in texts]
    with pytest.raises(jl.RecordError, match=r"item 7 .*not a string"):
        source[6]
