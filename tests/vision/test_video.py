import io

import av
import numpy as np
import pytest
from nvidia.dali import fn

import jax_loader as jl
from tests.storage.fixtures import bucket  # noqa: F401
from tests.support import assert_same, first_batch, run
from tests.videos import all_frames, video, with_damaged_packet


def movie(frames, codec="libvpx-vp9", container="webm", pattern=0):
    """Frame `i` is grey at level `8 * i + 16`, plus the pattern."""
    with av.open(file := io.BytesIO(), "w", format=container) as output:
        stream = output.add_stream(codec, rate=10, width=64, height=48, bit_rate=10**6)
        stream.codec_context.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        stream.codec_context.gop_size = 7
        for at in range(frames):
            output.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((48, 64, 3), 8 * at + 16, np.uint8) + pattern)))
        output.mux(stream.encode())
    return {"video": file.getvalue()}


def frame_numbers(clips):
    return np.round((clips.mean((2, 3, 4)) - 16) / 8).astype(int)


def in_dali(preset):
    return lambda fields: {"video": fn.copy(preset(fields)["video"])}


def whole(frames, size, **options):
    """The preset, with a crop that is the whole frame."""
    ratio = size[1] / size[0]
    return jl.vision.video(frames, size, scale=(1, 1), ratio=(ratio, ratio), flip=0, dtype="uint8", **options)


def of(*videos):
    return jl.from_sequence([{"video": data} for data in videos])


@pytest.mark.parametrize("kind", [("libvpx-vp9", "webm"), ("libvpx-vp9", "mp4"), ("mjpeg", "avi"), ("libx264", "mp4")])
def test_clips_are_evenly_spaced_frames_from_every_start(kind):
    loader = jl.from_sequence([movie(12, *kind)]).compiled(
        30, transform=jl.vision.video(4, 16, stride=2, dtype="uint8")
    )
    rows, _ = run(loader, loader.init(), 2)
    numbers = frame_numbers(rows["video"])
    assert rows["video"].shape == (60, 4, 16, 16, 3)
    assert (np.diff(numbers) == 2).all()
    assert set(numbers[:, 0]) == set(range(6))


def test_evaluation_takes_the_middle_and_a_short_video_repeats_its_end():
    batch = first_batch(jl.from_sequence([movie(20), movie(3)]), jl.vision.video(4, 16, train=False, dtype="uint8"))
    assert frame_numbers(batch["video"]).tolist() == [[8, 9, 10, 11], [0, 1, 2, 2]]
    assert batch["video_length"].tolist() == [4, 3]


@pytest.mark.parametrize("train", [True, False])
def test_the_host_gives_what_the_graph_gives(train):
    blocks = np.random.default_rng(0).integers(0, 120, (6, 8, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    source, preset = (
        jl.from_sequence([movie(9, pattern=blocks)] * 8),
        jl.vision.video(3, (20, 28), train=train, dtype="uint8"),
    )
    found, expected = (first_batch(source, transform)["video"] for transform in (preset, in_dali(preset)))
    assert found.shape == expected.shape == (8, 3, 20, 28, 3)
    assert np.abs(found.astype(int) - expected).mean((2, 3, 4)).max() < 1


def test_clips_are_frames_of_a_sequential_decode():
    frames = all_frames(data := video(40, steps=(1, 4, 2)))
    clips = first_batch(of(*[data] * 12), whole(5, (48, 64), stride=3))["video"]
    starts = [np.flatnonzero((frames == clip[0]).all((1, 2, 3)))[0] for clip in clips]
    np.testing.assert_array_equal(clips, [frames[start : start + 15 : 3] for start in starts])
    assert len(set(starts)) > 5


def test_a_stride_past_the_end_repeats_the_last_frame():
    frames = all_frames(data := video(4))
    np.testing.assert_array_equal(first_batch(of(data), whole(4, (48, 64), stride=2))["video"][0], frames[[0, 2, 3, 3]])


@pytest.mark.parametrize("train", [True, False])
def test_a_rotated_video_equals_one_that_was_stored_upright(train):
    turns = [(90,), (180,), (-90,), (0, True), (90, True)]
    upright = []
    for angle, *mirrored in turns:
        frames = np.rot90(all_frames(video(3)), angle // 90, (1, 2))[:, :, :: -1 if mirrored else 1]
        with av.open(file := io.BytesIO(), "w", "mov") as output:
            stream = output.add_stream("png", 10, height=frames.shape[1], width=frames.shape[2], pix_fmt="rgb24")
            for frame in (*map(av.VideoFrame.from_ndarray, frames.copy()), None):
                output.mux(stream.encode(frame))
        upright.append(file.getvalue())
    preset, turned = jl.vision.video(2, (20, 28), train=train, dtype="uint8"), [video(3, turn=turn) for turn in turns]
    found, expected = (first_batch(of(*videos * 2), preset)["video"] for videos in (turned, upright))
    assert np.abs(found.astype(int) - expected).max() <= 2


@pytest.mark.parametrize("train", [True, False])
def test_dali_turns_and_reshapes_as_the_host_does(train):
    turns = [None, (90,), (180,), (-90,), (0, True), (90, True)]
    source = of(*(video(3, "libvpx-vp9", turn=turn, aspect=aspect) for turn in turns for aspect in ("1", "3/2")))
    preset = jl.vision.video(2, (20, 28), train=train, dtype="uint8")
    found, expected = (first_batch(source, transform)["video"] for transform in (preset, in_dali(preset)))
    assert np.abs(found.astype(int) - expected).mean((2, 3, 4)).max() < 1


@pytest.mark.parametrize("train", [True, False])
@pytest.mark.parametrize(
    ("aspect", "options", "turn"),
    [
        (2, {"aspect": "2"}, 0),
        (2, {"x264-params": "sar=2/1"}, 0),
        (0.75, {"aspect": "3/4"}, 0),
        (2, {"aspect": "2"}, 90),
    ],
    ids=["wide", "stated only in the bitstream", "tall", "on its side"],
)
def test_a_diagonal_keeps_its_angle_where_pixels_are_not_square(train, aspect, options, turn):
    rows, columns = np.mgrid[:96, :96]
    ramp = np.uint8((rows + columns * aspect) * 0.8)  # On a screen, it rises as fast to the right as downwards.
    with av.open(file := io.BytesIO(), "w", "mp4") as output:
        stream = output.add_stream("libx264", 10, options, width=96, height=96)
        stream.set_display_rotation(turn)
        output.mux([*stream.encode(av.VideoFrame.from_ndarray(ramp, "gray")), *stream.encode()])
    preset = jl.vision.video(1, 96, train=train, dtype="uint8", scale=(0.8, 1), ratio=(1, 1))
    frames = first_batch(of(*[file.getvalue()] * 4), preset)["video"][:, 0].astype(int)
    down, across = abs(frames[:, 85] - frames[:, 10]), abs(frames[:, :, 85] - frames[:, :, 10])
    np.testing.assert_allclose(down.mean((1, 2)), across.mean((1, 2)), rtol=0.05)


def test_a_large_frame_is_reduced_early_to_much_the_same_pixels(monkeypatch):
    source, preset = of(video(2, size=(720, 960), preset="ultrafast")), jl.vision.video(2, 64, dtype="uint8")
    found = first_batch(source, preset)["video"]
    monkeypatch.setattr("jax_loader.vision._video._LARGE", 2**30)
    assert 0 < np.abs(found.astype(int) - first_batch(source, preset)["video"]).mean() < 2


def test_inside_a_transform_pyav_decodes_unless_dali_needs_the_frames():
    source, preset = of(video(9)), jl.vision.video(2, 8)
    assert_same(first_batch(source, lambda fields: preset(fields)), first_batch(source, preset))
    with pytest.raises(jl.LoaderError, match="its codec is h264, and on a CPU DALI"):
        first_batch(source, in_dali(preset), on_error="mask")


def test_a_folders_videos_survive_a_map_and_a_cache(tmp_path):
    (folder := tmp_path / "videos/walk").mkdir(parents=True)
    (folder / "1.MP4").write_bytes(data := video(9))
    source, preset = jl.read_videos(folder.parent), jl.vision.video(2, 8)
    assert (source.classes, bytes(source[0]["video"]), source[0]["video"].open().read()) == (["walk"], data, data)
    for other in source.map(dict), source.cache(tmp_path / "cache"):
        assert_same(first_batch(other, preset), first_batch(source, preset))
    (folder / "1.MP4").write_bytes(data[:-1])
    with pytest.raises(jl.LoaderError, match="has changed"):
        first_batch(source, preset, on_error="mask")


def test_it_conforms_locally_and_on_s3(bucket):  # noqa: F811
    (bucket.folder / "1.mp4").write_bytes(video(20))
    (bucket.folder / "2.webm").write_bytes(movie(5)["video"])
    sources = jl.read_videos(bucket.folder), jl.read_videos(bucket.url, storage_options=bucket.options)
    jl.testing.check_source(jl.concat(sources).shuffle(), transform=jl.vision.video(3, 8), steps=2)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (lambda: {"video": with_damaged_packet(video(3), 0)}, "video is damaged"),
        (lambda: {"video": with_damaged_packet(video(3, "libx265"), 0)}, "video is damaged"),
        (lambda: {"video": video(3)[:-600]}, "not a whole MP4"),
        (lambda: {"video": b"<html>"}, "HTML"),
        (lambda: {"video": b"ffconcat version 1.0\nfile other.webm\n"}, "not a whole MP4"),
    ],
)
def test_what_cannot_be_decoded_is_named(record, message):
    with pytest.raises(jl.RecordError, match=f"record 1.*{message}"):
        first_batch(jl.from_sequence([movie(3), record()]), jl.vision.video(2, 8))


@pytest.mark.parametrize("container", ["mp4", "webm"])
@pytest.mark.parametrize(
    ("fps", "expected", "length"), [(4, [2, 5, 7, 10], 4), (20, [6, 6, 7, 7], 4), (1, [0, 10, 10, 10], 2)]
)
def test_fps_spaces_frames_in_time(container, fps, expected, length):
    source = jl.from_sequence([movie(14, container=container)])
    preset = jl.vision.video(4, 16, fps=fps, train=False, dtype="uint8")
    batch = first_batch(source, preset)
    assert (frame_numbers(batch["video"]).tolist(), batch["video_length"].tolist()) == ([expected], [length])
    assert frame_numbers(first_batch(source, in_dali(preset))["video"]).tolist() == [expected]


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_fps_follows_timestamps_where_the_rate_varies(tmp_path, container):
    (tmp_path / "a.mp4").write_bytes(data := video(9, container=container, first=5, steps=(1, 1, 1, 1, 4)))
    preset = whole(6, (48, 64), fps=5, train=False)
    clip = first_batch(jl.read_videos(tmp_path), preset)["video"][0].astype(int)
    nearest = np.abs(clip[:, None] - all_frames(data)).mean((2, 3, 4)).argmin(1)
    assert nearest.tolist() == [0, 2, 4, 4, 5, 7]  # The frames are at 0, 1, 2, 3, 4, 8, 9, 10 and 11 tenths.
    with pytest.raises(ValueError, match="only one"):
        jl.vision.video(4, 16, stride=2, fps=5)


def test_clips_at_a_rate_conform():
    jl.testing.check_source(jl.from_sequence([movie(12), movie(5)]), transform=jl.vision.video(3, 8, fps=4), steps=2)
