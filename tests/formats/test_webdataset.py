import gzip
import io
import os
import shutil
import subprocess
import tarfile

import numpy as np
import pytest
import zstandard

import jax_loader as jl
from jax_loader._base.errors import BadRecord, LoaderError
from jax_loader._formats.webdataset.reader import WebDatasetReader
from tests.formats.shard_files import flip_byte, records, write_tar
from tests.frozen import release_1

LONG = "ünï/" + "folder/" * 14 + "name" * 20


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.fixture
def read(tmp_path):
    return lambda members, **options: WebDatasetReader(write_tar(tmp_path / "x.tar", members, **options))


def test_keys_fields_and_clutter(read):
    clutter = ["./v1.2/._a.jpg", "./.DS_Store", "Thumbs.db", "__MACOSX/a.jpg", "__meta__/a.json", "LICENSE"]
    members = {"./v1.2/a.jpg": b"A", "b.JPG": b"B", **dict.fromkeys(clutter, b"?"), "./v1.2/a.seg.png": b"a"}
    reader = read(members | {"./b.seg.png": b""})
    assert records(reader) == [{"jpg": b"A", "seg.png": b"a"}, {"jpg": b"B", "seg.png": b""}]
    assert reader.key(0) == "x.tar:v1.2/a"


@pytest.mark.parametrize("odd", [b"5", b" 5 ", b"+5", b"\xef\xbb\xbf5", b"0" * 30 + b"5"])
def test_labels(read, odd):
    labels = [b"0", b"007\n", b"-12\r\n", odd, b"9" * 18]
    found = read({f"{at}.cls": label for at, label in enumerate(labels)}).read(np.arange(5), None)["cls"]
    assert (found.dtype, found.tolist()) == (np.int64, [0, 7, -12, 5, 10**18 - 1])


def test_values(read):
    array = np.asfortranarray(np.arange(6, dtype=">i2").reshape(2, 3))
    members = {"a.cls": b"-3\r\n", "a.txt": "\ufeffé\n".encode(), "a.meta.json": b'{"k": [1]}', "a.npy": npy(array)}
    reader = read(members | {"a.txt.gz": gzip.compress(b"packed"), "a.cls.zst": zstandard.compress(b"4")})
    assert records(reader) == [
        {"cls": -3, "txt": "é\n", "meta.json": {"k": [1]}, "npy": array.tolist(), "txt.gz": "packed", "cls.zst": 4}
    ]
    assert reader.read(np.array([0]), ("npy",))["npy"][0].dtype == np.int16


@pytest.mark.parametrize(
    ("field", "data", "message"),
    [
        ("cls", b"cat", "b'cat' is not a whole number"),
        ("cls", b"1,2", "b'1,2' is not a whole number"),
        ("cls", b"1,", "b'1,' is not a whole number"),
        ("cls", b"", "b'' is not a whole number"),
        ("cls", b"9" * 19, "64 bits"),
        ("cls", b"9" * 30, "64 bits"),
        ("txt", b"caf\xe9", "utf-8"),
        ("json", b"{", "Expecting"),
        ("json", b"[" * 100_000, r"jl\.limits\.json_depth"),
        ("npy", npy(np.array([{}])), "pickled"),
        ("npy", npy(np.zeros(9)).replace(b"(9,), }         ", b"(9999999999,), }"), "is truncated"),
        ("npy", npy(np.zeros(9)).replace(b"(9,)", b"(9,("), "header"),
        ("txt.gz", gzip.compress(b"abc")[:-2], "gzip"),
        ("txt.zst", zstandard.compress(b"abc")[:-2], "zstd"),
        ("txt.zst", zstandard.compress(bytes(2_000_000)), r"jl\.limits\.record_bytes"),
        ("txt.gz", gzip.compress(bytes(2_000_000)), r"jl\.limits\.record_bytes"),
        ("jpg", bytes(1_000_001), r"jl\.limits\.record_bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_member_spoils_only_itself(read, limit, field, data, message):
    limit("record_bytes", 1_000_000)
    reader = read({f"a.{field}": data, "a.bin": b"fine", "b.bin": b"good"})
    with pytest.raises(BadRecord, match=message):
        records(reader, [0])
    assert records(reader, [0], ("bin",)) + records(reader, [1]) == [{"bin": b"fine"}, {"bin": b"good"}]


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_long_names(read, format, mode):
    reader = read({f"{LONG}.a": b"1", "short.a": b"2", f"{LONG}.b": b"3"}, format=format, mode=mode)
    assert records(reader) == [{"a": b"1", "b": b"3"}, {"a": b"2"}]
    assert reader.key(0) == f"x.tar:{LONG}"


@pytest.mark.parametrize("format", ["gnu", "pax", "ustar"])
def test_archives_from_the_tar_command(tmp_path, format):
    if "GNU" not in subprocess.getoutput("tar --version"):
        pytest.skip("needs GNU tar")
    folder = tmp_path / "files" / ("v1.2" if format == "ustar" else LONG)
    folder.mkdir(parents=True)
    (folder / "a.jpg").write_bytes(b"shared")
    os.link(folder / "a.jpg", folder / "b.jpg")
    (folder / "c.jpg").symlink_to("/nowhere")
    subprocess.run(["tar", f"--format={format}", "-cf", tmp_path / "x.tar", "-C", tmp_path / "files", "."], check=True)
    assert records(WebDatasetReader(tmp_path / "x.tar", skip_links=True)) == [{"jpg": b"shared"}] * 2


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_members_past_8_gib(tmp_path, format):
    info = tarfile.TarInfo("a.bin")
    info.size = 9 << 30
    with open(tmp_path / "x.tar", "wb") as file:
        file.write(info.tobuf(format))
        file.seek(info.size, os.SEEK_CUR)
        file.write(write_tar(tmp_path / "rest.tar", {"b.bin": b"beyond"}).read_bytes())
    assert records(WebDatasetReader(tmp_path / "x.tar"), [1]) == [{"bin": b"beyond"}]


def test_equal_keys_in_different_or_joined_shards_stay_apart(tmp_path):
    parts = [{"a.jpg": b"0", "a.cls": b"0"}, {}, {"a.cls": b"2", "a.jpg": b"2"}, {"a.jpg": b"3"}]
    paths = [write_tar(tmp_path / f"{number}.tar", part) for number, part in enumerate(parts)]
    (tmp_path / "0_stats.json").write_text("{}")
    expected = [{"jpg": b"0", "cls": 0}, {"jpg": b"2", "cls": 2}, {"jpg": b"3"}]
    assert records(WebDatasetReader(tmp_path)) == expected
    (tmp_path / "joined").write_bytes(b"".join(path.read_bytes() for path in paths))
    assert records(WebDatasetReader(tmp_path / "joined")) == expected


def test_nothing_is_extracted(tmp_path, cache, monkeypatch):
    (work := tmp_path / "a/b").mkdir(parents=True)
    monkeypatch.chdir(work)
    reader = WebDatasetReader(write_tar(work / "x.tgz", {"../up.txt": b"1", f"{tmp_path}/abs.txt": b"2"}, "w:gz"))
    assert records(reader) == [{"txt": "1"}, {"txt": "2"}]
    assert not [*tmp_path.rglob("*.txt"), *cache.rglob("*.txt")]


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda path: os.truncate(path, 2100), r"truncated.*2,100, inside the member b\.jpg at offset 1,536"),
        (lambda path: os.truncate(path, 1600), "truncated.*header at offset 1,536"),
        (lambda path: os.truncate(path, 1536), "truncated.*1,536, with no end marker"),
        (lambda path: os.truncate(path, 0), "has no bytes"),
        (lambda path: flip_byte(path, 1540), "damaged.*offset 1,536"),
        (lambda path: path.write_text("<html>Not found</html>"), "not a tar file"),
        (lambda path: write_tar(path, {"no extension": b""}), "holds no records"),
        (lambda path: write_tar(path, {f"a.{i}.jpg": b"" for i in range(4100)}), "first dot"),
    ],
)
def test_bad_shards(tmp_path, harm, message):
    path = write_tar(tmp_path / "x.tar", {"a.jpg": b"a" * 600, "b.jpg": b"b" * 600})
    harm(path)
    with pytest.raises(LoaderError, match=rf"x\.tar.*{message}"):
        WebDatasetReader(path)


def test_real_shards_match_the_library(shared, tmp_path):
    from webdataset import tariterators

    paths = sorted((shared / "webdataset").glob("*/*.t[ag][rz]"))
    assert len(paths) == 9
    decoders = {"cls": int, "txt.gz": lambda data: gzip.decompress(data).decode()}
    for path in paths:
        with open(path, "rb") as stream:
            members = tariterators.tar_file_expander([{"url": str(path), "stream": stream}])
            samples = list(tariterators.group_by_keys(members))
        reader = WebDatasetReader(shutil.copy(path, tmp_path))
        assert [reader.key(i) for i in range(len(reader))] == [f"{path.name}:{s['__key__']}" for s in samples]
        assert records(reader) == [
            {name: decoders.get(name, bytes)(data) for name, data in sample.items() if not name.startswith("__")}
            for sample in samples
        ]


def test_links_are_followed_within_the_archive_and_others_are_refused(tmp_path):
    (tmp_path / "secret.txt").write_text("outside")
    long = "d" * 120
    members = {
        "./early.txt": "in/a.txt",
        "in/a.txt": b"A",
        f"{long}/b.txt": b"B",
        "in/up.txt": f"../{long}/./b.txt",
        "chain.txt": "in/up.txt",
        "folder": "in",
        "through.txt": "folder/a.txt",
        "absolute.txt": str(tmp_path / "secret.txt"),
        "above.txt": "../secret.txt",
        "loop.txt": "loop.txt",
        "lost.txt": "secret.txt",
    }
    release_1.write_tar(tmp_path / "a.tar", members)
    for _ in range(2):  # The second time, from the index.
        with pytest.raises(LoaderError, match=r"4 links.*: a.tar:absolute.txt, .*above.*loop.*lost.txt.*skip_links"):
            jl.read_webdataset(tmp_path / "a.tar")
    assert "".join(record["txt"] for record in jl.read_webdataset(tmp_path / "a.tar", skip_links=True)) == "AABBBA"
