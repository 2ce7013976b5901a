import errno
import io
import json
import shutil
import threading
import zipfile

import numpy as np
import pytest
from PIL import Image

import jax_loader as jl
from jax_loader._cache import shard
from tests.formats.tables import records
from tests.storage.fixtures import bucket  # noqa: F401
from tests.support import Counting, assert_same, encoded, first_batch, numbers, write_photos


def origins(source):
    loader = source.compiled(len(source))
    return loader.origins(loader.init())


def test_every_kind_of_value_survives(tmp_path):
    items = [
        {
            "n": 1,
            "text": "é",
            "data": b"\0a\0",
            "ragged": np.arange(3, dtype="u2"),
            "grid": np.eye(2),
            "a/b": {"k": [1, "x"]},
        },
        {"n": 2.5, "text": "", "data": b"", "ragged": np.arange(0, dtype="u2"), "grid": np.ones((2, 2)), "a/b": None},
        {"n": 2**40, "text": None, "ragged": [[1], [2, 3]], "grid": np.zeros((2, 2)), "only here": True},
    ]
    source = jl.from_sequence(items)
    assert records(source.cache(tmp_path, shard_records=2)) == records(source)
    with np.load(tmp_path / "shard-00000.npz", allow_pickle=False) as stored:
        assert stored["grid.values"].tolist() == [1, 0, 0, 1, 1, 1, 1, 1]


def test_images_shrink_and_keep_their_order_labels_and_origins(tmp_path):
    source = jl.read_images(write_photos(tmp_path / "photos", 9, size=(200, 100)))
    cached = source.cache(tmp_path / "cache", max_side=64, shard_records=4)
    assert {max(Image.open(io.BytesIO(record["image"])).size) for record in cached} == {64}
    assert (cached.classes, origins(cached)) == (source.classes, origins(source))
    small, large = (first_batch(one, jl.vision.eval(24, dtype="uint8")) for one in (cached, source))
    assert small["label"].tolist() == large["label"].tolist()
    assert np.abs(small["image"].astype(int) - large["image"]).mean() < 6
    with pytest.raises(jl.StateMismatchError):
        cached.compiled(2).step(source.compiled(2).init())
    jl.testing.check_source(cached.shuffle(), transform=jl.vision.train(48), steps=3)


def test_shrinking_turns_photos_upright_and_leaves_small_and_bad_ones_alone(shared, tmp_path):
    files = [(shared / "exif/Portrait_6.jpg").read_bytes(), encoded(np.zeros((9, 9), np.uint8)), b"<html>"]
    with pytest.warns(UserWarning, match="record 2.*HTML"):
        cached = jl.from_sequence([{"image": data} for data in files]).cache(tmp_path, max_side=90)
    assert Image.open(io.BytesIO(cached[0]["image"])).size == (60, 90)
    assert [record["image"] for record in cached[1:]] == files[1:]


def test_a_mask_is_not_smoothed_unasked(tmp_path):
    picture = encoded(np.zeros((40, 40), np.uint8))
    source = jl.from_sequence([{"image": picture, "mask": picture}])
    with pytest.raises(ValueError, match="images="):
        source.cache(tmp_path, max_side=10)
    record = source.cache(tmp_path, max_side=10, images="image")[0]
    assert (record["mask"], Image.open(io.BytesIO(record["image"])).size) == (picture, (10, 10))


@pytest.mark.parametrize("stream", [False, True])
def test_an_interrupted_cache_resumes_and_a_finished_one_does_no_work(stream, tmp_path, monkeypatch):
    seen, finish = [], shard.ShardWriter.finish

    def interrupted(writer, header):
        if header["number"] == 2:
            raise KeyboardInterrupt
        finish(writer, header)

    def work(record):
        seen.append(int(record["x"]))
        return record

    source = (jl.from_iterable(lambda seed: ({"x": at} for at in range(100))) if stream else numbers(100)).map(work)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shard.ShardWriter, "finish", interrupted)
        source.cache(tmp_path, shard_records=25)
    with pytest.raises(jl.LoaderError, match=r"unfinished.*shard-00002"):
        jl.read_cache(tmp_path)
    assert not list(tmp_path.glob("*.partial"))
    for most in (58, 8):  # Eight records are always sampled, to see that the source is the same.
        seen.clear()
        assert first_batch(source.cache(tmp_path, shard_records=25))["x"].tolist() == list(range(100))
        assert len(seen) == most


def test_machines_with_their_own_disks_write_a_share_each(tmp_path):
    for machine in range(3):
        numbers(50).cache(tmp_path / str(machine), shard=(machine, 3), shard_records=8)
        shutil.copytree(tmp_path / str(machine), tmp_path / "all", dirs_exist_ok=True)
    assert sorted(file.name for file in (tmp_path / "1").glob("*.npz")) == ["shard-00001.npz", "shard-00004.npz"]
    assert_same(first_batch(jl.read_cache(tmp_path / "all")), first_batch(numbers(50)))


def test_writers_that_share_a_folder_share_the_work(tmp_path):
    items, sizes = Counting(400), []
    threads = [
        threading.Thread(target=lambda: sizes.append(len(jl.from_sequence(items).cache(tmp_path, shard_records=20))))
        for _ in range(3)
    ]
    for action in threading.Thread.start, threading.Thread.join:
        list(map(action, threads))
    assert (sizes, len(items.reads)) == ([400] * 3, 400 + 3 * 8)


@pytest.mark.parametrize(
    ("other", "options", "message"),
    [
        (numbers(21).map(dict), {}, "record counts"),
        (numbers(20), {}, "the steps were"),
        (numbers(20).map(lambda record: {"x": record["x"] + 1}), {}, "other values in the field 'x'"),
        (numbers(20).map(dict), {"version": 2}, "version was None"),
    ],
)
def test_a_stale_cache_is_refused_until_it_is_rebuilt(other, options, message, tmp_path):
    state = numbers(20).map(dict).cache(tmp_path).compiled(2).init()
    with pytest.raises(jl.LoaderError, match=f"stale.*{message}.*rebuild=True"):
        other.cache(tmp_path, **options)
    rebuilt = other.cache(tmp_path, rebuild=True, **options)
    assert_same(first_batch(rebuilt), first_batch(other))
    with pytest.raises(jl.StateMismatchError):
        rebuilt.compiled(2).step(state)


def test_a_file_that_was_rewritten_at_the_same_size_is_noticed(tmp_path):
    lines = tmp_path / "lines.txt"
    lines.write_text("".join(f"{at:03d}\n" for at in range(100)))
    jl.read_text(lines).cache(tmp_path / "cache")
    lines.write_text(lines.read_text().replace("001", "xxx"))
    with pytest.raises(jl.LoaderError, match="stale: the content"):
        jl.read_text(lines).cache(tmp_path / "cache")
    assert jl.read_text(lines).cache(tmp_path / "cache", rebuild=True)[1] == {"text": "xxx"}


def test_bad_records_are_left_out_on_request(tmp_path):
    source = numbers(10).map(lambda record: {"x": 6 // int(record["x"] - 4)})
    with pytest.warns(UserWarning, match="record 4"):
        cached = source.cache(tmp_path, on_error="skip")
    assert [origin.index for origin in origins(cached)] == [0, 1, 2, 3, 5, 6, 7, 8, 9]


def test_a_full_disk_leaves_nothing_half_written(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(jl.LoaderError, match=r"No space left.*Free some"):
        patch.setattr(shard.shutil, "copyfileobj", full)
        numbers(10).cache(tmp_path)
    assert {file.suffix for file in tmp_path.iterdir()} <= {".json", ".lock"}
    assert len(numbers(10).cache(tmp_path)) == 10


def test_damage_and_newer_formats_are_named(tmp_path):
    numbers(10).cache(tmp_path, shard_records=5)
    (victim := tmp_path / "shard-00001.npz").write_bytes(victim.read_bytes()[:100])
    with pytest.raises(jl.LoaderError, match=r"shard-00001.npz is damaged"):
        jl.read_cache(tmp_path)
    manifest = tmp_path / "jax_loader_cache.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 3}))
    with pytest.raises(jl.LoaderError, match="Upgrade"):
        jl.read_cache(tmp_path)


def test_a_cache_reads_alike_from_s3(bucket):  # noqa: F811
    local = numbers(10).map(lambda record: {"x": [record["x"]] * 3}).cache(bucket.folder / "cache", shard_records=4)
    remote = jl.read_cache(bucket.url + "/cache", storage_options=bucket.options)
    assert_same(remote.compiled(10).step(local.compiled(10).init())[0], first_batch(local))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (numbers(5).shuffle(), "Cache first"),
        (numbers(5).random_map(lambda record, rng: record), "Cache first"),
        (jl.mix({"a": numbers(5)}), r"\.take"),
        (jl.from_sequence([{"x": object()}]), "cannot store the object"),
    ],
)
def test_refusals(source, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        source.cache(tmp_path)


def test_a_folder_with_other_files_is_left_alone(tmp_path):
    (tmp_path / "thesis.tex").write_text("precious")
    with pytest.raises(FileExistsError, match=r"thesis\.tex"):
        numbers(5).cache(tmp_path, rebuild=True)
    assert [file.name for file in tmp_path.iterdir()] == ["thesis.tex"]


def test_a_damaged_value_or_header_is_an_error_of_ours(tmp_path):
    jl.from_sequence([{"text": "intact"}, {"text": "spoilt"}]).cache(tmp_path)
    (file := tmp_path / "shard-00000.npz").write_bytes(file.read_bytes().replace(b"spoilt", b"\xff" * 6))
    with pytest.raises(jl.RecordError, match=r"record 1.*--verify"):
        list(jl.read_cache(tmp_path))
    with zipfile.ZipFile(file, "a") as archive, pytest.warns(UserWarning, match="Duplicate"):
        archive.writestr("header.json", "[]")
    with pytest.raises(jl.LoaderError, match="damaged header"):
        jl.read_cache(tmp_path)


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_min_side_bounds_the_shorter_side_and_enlarges_nothing(tmp_path, kind):
    shapes = [(400, 1000), (901, 300), (30, 500), (40, 40)]
    source = jl.from_sequence([{"image": encoded(np.full((*shape, 3), 99, np.uint8), kind)} for shape in shapes])
    expected = [(40, 100), (120, 40), (30, 500), (40, 40)]
    stored = source.cache(tmp_path / "cache", min_side=40)
    assert [Image.open(io.BytesIO(record["image"])).size[::-1] for record in stored] == expected
    assert stored[2]["image"] == source[2]["image"]
    assert [record["image"].shape[:2] for record in source.cache(memory=2**20, min_side=40)] == expected
    for other in {"min_side": 41}, {"max_side": 40}, {}:
        with pytest.raises(jl.LoaderError, match="stale"):
            source.cache(tmp_path / "cache", **other)
    with pytest.raises(TypeError, match="not both"):
        source.cache(tmp_path / "both", min_side=4, max_side=8)


@pytest.mark.parametrize("dtype", ["int32", "bfloat16", "datetime64[s]", "bytes", "text"])
@pytest.mark.parametrize("ragged", [False, True])
def test_a_flipped_bit_is_a_bad_record(dtype, ragged, tmp_path):
    def value(at):
        text = f"record {at:03}" + "." * at * ragged
        return {"bytes": text.encode(), "text": text}.get(dtype) or np.arange(at, 2 * at if ragged else at + 9).astype(
            dtype
        )

    source = jl.from_sequence([{"x": value(at)} for at in range(20, 40)])
    assert len(list(source.cache(tmp_path, shard_records=15))) == 20
    data, sought = bytearray((file := tmp_path / "shard-00001.npz").read_bytes()), value(37)
    data[data.index(sought.encode() if dtype == "text" else sought if dtype == "bytes" else sought.tobytes())] ^= 1
    file.write_bytes(data)
    assert np.array_equal(jl.read_cache(tmp_path)[16]["x"], value(36))
    with pytest.raises(jl.RecordError, match=r"record 17.*shard-00001.npz is damaged"):
        list(source.cache(tmp_path))
