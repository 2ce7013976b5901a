import io
import json

import numpy as np
import pytest
import soundfile

import jax_loader as jl
from jax_loader._sounds.decoding import decoded
from jax_loader._storage.remote import RemoteStore
from tests.sounds import compressed
from tests.support import first_batch

RATE = 16000
CHIRP = 0.5 * np.sin(np.arange(6 * RATE) ** 2 / 9e5)
PARTS = [(0, 1.5), (0.25, 0.5), (2.345, 1.0), (5.0, None), (5.5, 0.7)]


def manifest(folder, name, parts=PARTS):
    rows = [{"audio": name, "offset": offset, "duration": duration} for offset, duration in parts]
    lines = [json.dumps({key: it for key, it in row.items() if it is not None}) for row in rows]
    (folder / "a.jsonl").write_text("\n".join(lines))
    return folder / "a.jsonl"


def samples(data):
    return soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True)[0]


def assert_are_parts(source, whole, tolerance=0.0):
    for record, (offset, duration) in zip(source, PARTS, strict=True):
        expected = whole[round(offset * RATE) :][: round((duration or 9) * RATE)]
        np.testing.assert_allclose(samples(record["audio"]), expected, atol=tolerance, rtol=0, strict=True)


@pytest.mark.parametrize(
    ("name", "subtype"), [("a.wav", None), ("é.wav", "FLOAT"), ("a.flac", "PCM_24"), ("a.ogg", None)]
)
def test_each_record_is_its_part_of_the_recording(tmp_path, name, subtype):
    soundfile.write(tmp_path / name, np.c_[CHIRP, -CHIRP], RATE, subtype)
    assert_are_parts(
        jl.read_manifest(manifest(tmp_path, name), files=["audio"]), samples((tmp_path / name).read_bytes())
    )


@pytest.mark.parametrize(
    ("name", "kind", "end"),
    [
        ("a.mp3", ("mp3", "mp3"), b""),
        ("a.mp3", ("mp3", "mp3"), bytes(999)),
        ("a.m4a", ("aac", "ipod"), b""),
        ("a.aac", ("aac", "adts"), b""),
    ],
    ids=["mp3", "padded mp3", "m4a", "aac"],
)
def test_compressed_parts_equal_those_of_a_whole_decode(tmp_path, monkeypatch, name, kind, end):
    (tmp_path / name).write_bytes(data := compressed(CHIRP, *kind, RATE) + end)
    if not end:
        monkeypatch.delattr("jax_loader._sounds.segments.decoded")
    assert_are_parts(jl.read_manifest(manifest(tmp_path, name), files=["audio"]), decoded(data)[0], 0.01)


def test_only_the_part_is_fetched(bucket, monkeypatch):
    soundfile.write(bucket.folder / "a.wav", np.tile(CHIRP, 50), RATE)
    manifest(bucket.folder, "a.wav", [(201, 1)])
    source, fetched, read = (
        jl.read_manifest(f"{bucket.url}/a.jsonl", files=["audio"], storage_options=bucket.options),
        [],
        RemoteStore.read_spans,
    )
    monkeypatch.setattr(RemoteStore, "read_spans", lambda self, spans: fetched.extend(spans) or read(self, spans))
    np.testing.assert_allclose(samples(source[0]["audio"])[:, 0], CHIRP[3 * RATE : 4 * RATE], atol=1e-4)
    assert sum(stop - start for _, start, stop in fetched) < 500_000  # Of 9.6 MB.


def test_a_duration_alone_cuts_only_a_file_that_is_clearly_longer(tmp_path):
    soundfile.write(tmp_path / "a.wav", CHIRP[: int(5.7 * RATE)], RATE)
    source = jl.read_manifest(manifest(tmp_path, "a.wav", [(None, it) for it in (5.65, 5, 5700, 2.5)]), files=["audio"])
    assert [record["audio"] == (tmp_path / "a.wav").read_bytes() for record in source] == [True, True, True, False]
    assert jl.audio.duration(source[3]["audio"]) == 2.5


def test_what_is_no_segment_is_named_or_left_whole(tmp_path):
    soundfile.write(tmp_path / "a.wav", CHIRP, RATE)
    path = manifest(tmp_path, "a.wav", [(16000, 8000), (5, 2), (-1, 1)])
    for index, message in enumerate(["lasts 6.000 seconds", "lasts 6.000 seconds", "offset is -1"]):
        with pytest.raises(jl.RecordError, match=f"line {index + 1}.*{message}.*segments=False"):
            jl.read_manifest(path, files=["audio"])[index]
    assert jl.audio.duration(jl.read_manifest(path, files=["audio"], segments=False)[0]["audio"]) == 6
    (tmp_path / "a.png").write_bytes(b"picture"), (tmp_path / "a.mp4").write_bytes(b"video")
    assert jl.read_manifest(manifest(tmp_path, "a.png"), files=["audio"])[1]["audio"] == b"picture"
    with pytest.raises(ValueError, match="offset into video files"):
        jl.read_manifest(manifest(tmp_path, "a.mp4"), files=["audio"])


def test_segments_from_a_csv_conform(tmp_path):
    soundfile.write(tmp_path / "a.flac", CHIRP, RATE)
    (tmp_path / "a.csv").write_text("Audio,Offset,Duration\n" + "".join(f"a.flac,{at},0.{at + 1}\n" for at in range(5)))
    source, preset = jl.read_manifest(tmp_path / "a.csv", files=["audio"]), jl.audio.log_mel(60, mels=8)
    assert first_batch(source, preset)["audio_length"].tolist() == [11, 21, 31, 41, 51]
    jl.testing.check_source(source.shuffle(), transform=preset, steps=2)
