"""Clips from encoded video."""

import functools
import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jax_loader._base.checks import require, whole_number
from jax_loader._base.columns import Column
from jax_loader._base.conversion import check_present
from jax_loader._base.errors import BadRecord, FieldError, SetupError, not_a
from jax_loader._base.limits import beyond_limit, limits
from jax_loader._transform.dali import dali, fn
from jax_loader._transform.presets import field_of, with_others
from jax_loader._transform.tracing import Transform, decoder_device, field_kind, prepared
from jax_loader.vision._classification import centre_corners, centre_window, checked_cover
from jax_loader.vision._host import Renderer, View, from_start, runs_on_host
from jax_loader.vision._input import RandomCrop, checked_crop
from jax_loader.vision._output import MEAN, STD, Channels, ImagePreset, Output, Size, checked_output

_CODECS = {"cpu": ("vp8", "vp9", "mjpeg"), "mixed": ("h264", "hevc", "vp9", "mpeg4", "vp8", "av1")}
# FFmpeg also opens playlists, which would make it fetch whatever files or URLs a record names.
_CONTAINERS = "mov,mp4,matroska,webm,avi,ivf,mpegts,flv"


def video(
    frames: int,
    size: Size,
    *,
    stride: int = 1,
    train: bool = True,
    dtype: Any = "float32",
    field: str = "video",
    scale: tuple[float, float] = (0.3, 1.0),
    ratio: tuple[float, float] = (3 / 4, 4 / 3),
    flip: float = 0.5,
    mean: Channels = MEAN,
    std: Channels = STD,
) -> Transform:
    """A clip of `frames` frames, `stride` apart, from a random start, with one crop and flip for all of them.

    The field becomes `(batch, frames, height, width, 3)`. A short video repeats its last frame, and `video_length`
    counts the real ones. With `train=False` the clip and the crop are central, as in `eval`. The other arguments are
    those of `train`. A CPU decodes VP8, VP9 and MJPEG. A GPU decodes H.264, HEVC, VP9 and MPEG-4, and some models VP8
    and AV1. Needs the `video` extra.
    """
    require("av", extra="video", purpose="jl.vision.video")
    output, crop = checked_output(size, dtype, mean, std), checked_crop(scale, ratio, flip) if train else None
    return Video(field, whole_number("frames", frames, 1), whole_number("stride", stride, 1), output, crop)


@dataclass(frozen=True)
class Video(ImagePreset):
    field: str
    frames: int
    stride: int
    output: Output
    crop: RandomCrop | None

    def __call__(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        return self._clips(self._framed, fields)

    def on_cpu(self) -> Transform | None:
        return functools.partial(self._clips, self._framed_on_host) if runs_on_host(()) else None

    def _clips(self, framed: Callable[[Any], Any], fields: Mapping[str, Any]) -> dict[str, Any]:
        encoded = field_of(fields, self.field)
        if field_kind(encoded) != "bytes":
            raise FieldError(f"jl.vision.video needs the bytes of a video file in the field {self.field!r}")
        total = prepared(encoded, functools.partial(_count_frames, decoder_device()), "number")
        spare = dali.math.max(total - (self.frames - 1) * self.stride - 1, 0)
        place = 0.5 if self.crop is None else fn.random.uniform(range=(0.0, 1.0))
        start = dali.math.min(fn.cast(dali.math.floor(place * (spare + 1)), dtype=dali.types.INT32), spare)
        clip = fn.decoders.video(
            encoded,
            device=decoder_device(),
            start_frame=start,
            sequence_length=self.frames,
            stride=self.stride,
            pad_mode="edge",
        )
        real = dali.math.min((total - 1) // self.stride + 1, self.frames)
        return with_others(fields, {self.field: framed(clip), self.field + "_length": real})

    def _framed(self, clip: Any) -> Any:
        if self.crop is None:
            window = centre_window(clip.shape()[1:3], checked_cover(None, self.output), self.output.size)
            start, end, flip = window[:2], window[2:], None
        else:
            start, extent = self.crop.window(clip.shape()[1:])
            start, end = (fn.cast(corner, dtype=dali.types.FLOAT) for corner in (start, start + extent))
            flip = self.crop.flips()
        return self.output.finished(self.output.resized(clip, roi_start=start, roi_end=end), flip, layout="FHWC")

    def _framed_on_host(self, clip: Any) -> Any:
        if self.crop is None:
            centre = functools.partial(centre_corners, checked_cover(None, self.output), self.output.size)
            return Renderer(self.output, centre).finish(clip, View())
        view = View(self.crop.window(clip.shape()[1:]), self.crop.flips())
        return Renderer(self.output, from_start).finish(clip, view)


def _count_frames(device: str, name: str, column: Column) -> Column:
    check_present(name, column)
    return np.array([_frames_in(data, device) for data in column], np.int32)


def _frames_in(data: Any, device: str) -> int:
    """From the container alone, which also tells whether DALI can decode what it holds."""
    av = require("av", extra="video", purpose="jl.vision.video")
    try:
        with av.open(io.BytesIO(data), container_options={"format_whitelist": _CONTAINERS}) as container:
            stream = container.streams.video[0]
            context = stream.codec_context
            codec, pixels = context.codec.canonical_name, context.width * context.height
            count = sum(packet.size > 0 and not packet.is_discard for packet in container.demux(stream))
    except (av.FFmpegError, IndexError, AttributeError, EOFError):
        raise not_a(data, "a whole MP4, MOV, WebM, Matroska or AVI video") from None
    if codec not in _CODECS[device]:
        known, fix = ", ".join(_CODECS[device]), "ffmpeg -i INPUT -c:v libvpx-vp9 OUTPUT.webm"
        if device == "cpu":
            raise BadRecord(f"its codec is {codec}, and on a CPU DALI decodes only {known}. Convert it: {fix}")
        # The file is sound, and masking would drop every one like it.
        raise SetupError(f"its codec is {codec}, and on a GPU DALI decodes at most {known}. Convert it: {fix}")
    if pixels > limits.image_pixels:
        raise BadRecord(beyond_limit("image_pixels", "the number of pixels in a frame", pixels))
    if not count:
        raise BadRecord("the video has no frames. Replace or remove it")
    return count
