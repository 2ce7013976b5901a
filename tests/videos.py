"""Videos written by real encoders, and what a full sequential decode of them gives."""

import io
import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import av
import numpy as np

os.environ.setdefault("SVT_LOG", "1")
# With its macroblock tree, x264 does not always write the same bytes for the same small frames.
_ALWAYS = {"libx264": "mbtree=0", "libx265": "log-level=none:pools=none:frame-threads=1"}


def picture(number, size=(48, 64)):
    """Blocks that drift, so that encoders use their references and every frame differs."""
    blocks = np.random.default_rng(0).integers(0, 200, (6, 8, 3), np.uint8)
    scene = blocks.repeat(size[0] // 6, 0).repeat(size[1] // 8, 1)
    return np.roll(scene, number, 1) + np.uint8(number // size[1] % 50)


def _on_its_own_thread(encode):
    """Run as root, SVT-AV1 gives its caller's thread real-time priority, which every later process would inherit."""

    def encoded(*arguments, **options):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(encode, *arguments, **options).result()

    return encoded


@_on_its_own_thread
def video(
    count, codec="libx264", container="mp4", *, size=(48, 64), first=0, steps=(1,), turn=None, mux=None, **options
):
    """At 10 ticks a second, from the tick `first`, with `steps` ticks between frames. `options` are the encoder's."""
    options = {"g": "12", **{name.replace("_params", "-params"): value for name, value in options.items()}}
    if codec in _ALWAYS:
        name = f"{codec.removeprefix('lib')}-params"
        options[name] = ":".join(filter(None, [_ALWAYS[codec], options.get(name)]))
    with av.open(file := io.BytesIO(), "w", container, container_options=mux) as output:
        pixels = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        stream = output.add_stream(codec, 10, options, height=size[0], width=size[1], pix_fmt=pixels, thread_count=1)
        if turn:
            stream.set_display_rotation(*turn)
        for number, tick in zip(
            range(count), itertools.accumulate(itertools.cycle(steps), initial=first), strict=False
        ):
            frame = av.VideoFrame.from_ndarray(picture(number, size))
            frame.pts, frame.time_base = tick, Fraction(1, 10)
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


def all_frames(data):
    with av.open(io.BytesIO(data)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def from_second_keyframe(data):
    """Cut without encoding again, and with no edit list to hide the frames that have lost their references."""
    options = {"use_editlist": "0"}
    with av.open(io.BytesIO(data)) as whole, av.open(file := io.BytesIO(), "w", "mp4", options=options) as output:
        stream = output.add_stream_from_template(whole.streams.video[0])
        packets = [packet for packet in whole.demux(video=0) if packet.size]
        for packet in itertools.dropwhile(lambda packet: not packet.is_keyframe, packets[1:]):
            packet.stream = stream
            output.mux(packet)
    return file.getvalue()


def with_damaged_packet(data, number):
    with av.open(io.BytesIO(data)) as container:
        entry = container.streams.video[0].index_entries[number]
        return data[: entry.pos] + b"\xff" * entry.size + data[entry.pos + entry.size :]
