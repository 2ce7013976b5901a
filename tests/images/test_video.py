import io

import av
import numpy as np
import pytest

from jax_loader._base.errors import BadRecord
from jax_loader._images import video as decoding
from jax_loader._images import video_index
from jax_loader._images.containers import VideoFile
from jax_loader._storage.files import FileSet
from jax_loader._storage.listing import find_files
from tests.videos import all_frames, from_second_keyframe, video

B_FRAMES = "bframes=3:b-adapt=0:scenecut=0"
OPEN_GOP = {"x264_params": B_FRAMES + ":open-gop=1", "g": "10"}
KINDS = {
    "H.264": {"x264_params": B_FRAMES},
    "H.264, 16 B-frames": {"x264_params": "bframes=16:b-adapt=0:scenecut=0", "g": "20"},
    "H.264, open GOP": OPEN_GOP,
    "H.264, intra refresh": {"x264_params": "intra-refresh=1"},
    "H.264, variable rate": {"x264_params": B_FRAMES, "steps": (1, 7, 2, 30)},
    "H.264, trimmed by an edit list": {"x264_params": B_FRAMES, "first": -15},
    "H.264, late start": {"x264_params": B_FRAMES, "first": 500},
    "H.264, negative offsets": {"x264_params": B_FRAMES, "mux": {"movflags": "negative_cts_offsets"}},
    "H.264, fragments": {"x264_params": B_FRAMES, "mux": {"movflags": "frag_keyframe"}},
    "H.264, DASH": {"x264_params": B_FRAMES, "mux": {"movflags": "dash+frag_keyframe"}},
    "H.264, Matroska": {**OPEN_GOP, "container": "matroska", "steps": (1, 3)},
    "H.264, MPEG-TS": {"x264_params": B_FRAMES, "container": "mpegts"},
    "H.264, FLV": {"x264_params": B_FRAMES, "container": "flv"},
    "H.264, AVI": {"x264_params": B_FRAMES, "container": "avi"},
    "H.265, open GOP": {"codec": "libx265", "x265_params": B_FRAMES, "g": "10"},
    "H.265, temporal layers": {"codec": "libx265", "x265_params": B_FRAMES + ":temporal-layers=3"},
    "AV1": {"codec": "libsvtav1", "size": (66, 64), "preset": "12"},
    "VP9": {"codec": "libvpx-vp9", "container": "webm"},
    "VP8": {"codec": "libvpx", "container": "ivf"},
    "MPEG-4": {"codec": "mpeg4", "bf": "2"},
    "MPEG-4, AVI": {"codec": "mpeg4", "container": "avi"},
}


def assert_exact(data, expected, clips):
    index, to_rgb = video_index.index_of(data), decoding.RgbConverter()
    assert index.frames == len(expected)
    for numbers in clips:
        found = {number: to_rgb(frame) for number, frame in decoding.decoded_frames(data, index, numbers)}
        assert sorted(found) == list(numbers)
        assert not [number for number in numbers if not np.array_equal(found[number], expected[number])]


@pytest.mark.parametrize("kind", KINDS)
def test_every_frame_equals_that_of_a_sequential_decode(kind):
    count = len(expected := all_frames(data := video(45, **KINDS[kind])))
    assert len(np.unique(expected, axis=0)) == count >= 30
    assert_exact(data, expected, [*([number] for number in range(count)), range(count), range(3, count, 5)])


@pytest.mark.parametrize("kind", ["H.264, open GOP", "H.265, open GOP", "MPEG-4"])
def test_a_cut_video_has_no_frames_before_its_first_keyframe(kind):
    count = len(expected := all_frames(data := from_second_keyframe(video(45, **{**KINDS[kind], "g": "11"}))))
    with av.open(io.BytesIO(data)) as container:
        assert 30 < count < container.streams.video[0].frames
    assert_exact(data, expected, [[0], [count - 1], range(count)])


@pytest.mark.parametrize("name", ["3.mp4", "4.mp4", "2.avi"])
def test_real_videos(shared, name):
    count = len(expected := all_frames((shared / "media" / name).read_bytes()))
    assert_exact(VideoFile(find_files(shared / "media" / name), 0), expected, [range(70, 102, 2), [count - 1]])


@pytest.fixture
def bytes_read(monkeypatch):
    sizes, read = [], FileSet.read
    monkeypatch.setattr(FileSet, "read", lambda *arguments: (data := read(*arguments), sizes.append(len(data)))[0])
    return sizes


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_a_clip_reads_little_of_a_long_file(tmp_path, monkeypatch, bytes_read, container):
    monkeypatch.setattr(video_index, "_WORTH_STORING", 0)
    monkeypatch.setattr(decoding, "_LONG", 100)  # So the open video is used again.
    (tmp_path / "long").write_bytes(
        data := video(900, container=container, size=(96, 128), qp="0", g="2", preset="ultrafast")
    )
    if container == "matroska":  # It is scanned once, and later sources find the result.
        video_index.index_of(VideoFile(find_files(tmp_path), 0))
        bytes_read.clear()
    assert_exact(VideoFile(find_files(tmp_path), 0), all_frames(data), [range(600, 616), [0, 1], [899]])
    assert 0 < sum(bytes_read) < len(data) / 2


def test_frames_that_nothing_needs_are_not_decoded(monkeypatch):
    decoded, data = [], video(45, x264_params=B_FRAMES, g="20")
    monkeypatch.setattr(decoding, "_check", decoded.append)
    list(decoding.decoded_frames(data, video_index.index_of(data), [32]))
    assert len(decoded) <= 7  # Of the 13 from its keyframe on.


@pytest.mark.parametrize(
    "kind",
    ["H.264", "H.264, variable rate", "H.264, late start", "H.264, trimmed by an edit list", "H.264, Matroska"],
)
def test_the_frame_with_the_nearest_timestamp_is_found(kind):
    frames = all_frames(data := video(45, **KINDS[kind]))
    with av.open(io.BytesIO(data)) as container:
        times = np.array([frame.time for frame in container.decode(video=0)])
    seconds = np.r_[np.random.default_rng(0).uniform(times[0] - 1, times[-1] + 1, 40), times[::4]]
    nearest = abs(times - seconds[:, None]).argmin(1)
    found, found_times = decoding.frames_at(data, seconds, 10, decoding.RgbConverter())
    np.testing.assert_array_equal(found_times, times[nearest])
    np.testing.assert_array_equal(found, frames[nearest])


@pytest.mark.parametrize(
    ("pixels", "dtype", "top"),
    [("gray", "u1", 255), ("gray12le", "<u2", 4095), ("gray16be", ">u2", 65535), ("yuv420p12le", "<u2", 4095)],
)
def test_gray_codes_are_the_stored_values(pixels, dtype, top):
    plane = (frame := av.VideoFrame(10, 6, pixels)).planes[0]
    codes = np.random.default_rng(0).integers(0, top, (6, plane.line_size // np.dtype(dtype).itemsize), endpoint=True)
    plane.update(codes.astype(dtype).tobytes())
    np.testing.assert_array_equal(decoding.gray_codes(frame), codes[:, :10])
    with pytest.raises(BadRecord, match="rgb24, not gray"):
        decoding.gray_codes(av.VideoFrame(10, 6, "rgb24"))


def test_tags_need_not_be_utf8():
    data = video(3).replace(b"VideoHandler", b"Vid\xe9oHandler")
    assert b"\xe9oH" in data and video_index.index_of(data).frames == 3
