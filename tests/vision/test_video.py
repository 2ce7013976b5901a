import io

import av
import numpy as np
import pytest

import jax_loader as jl
from tests.support import first_batch, run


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


@pytest.mark.parametrize("kind", [("libvpx-vp9", "webm"), ("libvpx-vp9", "mp4"), ("mjpeg", "avi")])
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
    found, expected = (first_batch(source, transform)["video"] for transform in (preset, lambda fields: preset(fields)))
    assert found.shape == expected.shape == (8, 3, 20, 28, 3)
    assert np.abs(found.astype(int) - expected).mean((2, 3, 4)).max() < 1


def test_it_conforms():
    jl.testing.check_source(jl.from_sequence([movie(9), movie(5)]), transform=jl.vision.video(3, 8), steps=2)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (lambda: movie(3, "mpeg4", "mp4"), "codec is mpeg4, and on a CPU DALI decodes only vp8, vp9, mjpeg.*ffmpeg"),
        (lambda: {"video": b"<html>"}, "HTML"),
        (lambda: {"video": b"ffconcat version 1.0\nfile other.webm\n"}, "not a whole MP4"),
    ],
)
def test_what_cannot_be_decoded_is_named(record, message):
    with pytest.raises(jl.RecordError, match=f"record 1.*{message}"):
        first_batch(jl.from_sequence([movie(3), record()]), jl.vision.video(2, 8))
