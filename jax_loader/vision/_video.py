"""Clips from encoded video. DALI draws each clip. PyAV decodes it on a CPU, and DALI on a GPU."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_loader._base.checks import whole_number
from jax_loader._base.columns import Column
from jax_loader._base.conversion import check_present
from jax_loader._base.errors import FieldError, SetupError, suspecting
from jax_loader._base.processes import usable_cores
from jax_loader._base.threads import run_all, run_io
from jax_loader._images.containers import VideoFile, av, is_file
from jax_loader._images.video import Display, Orientation, RgbConverter, displayed_frames
from jax_loader._images.video_index import VideoIndex, index_of
from jax_loader._images.video_times import frames_at_rate
from jax_loader._transform.dali import dali, fn
from jax_loader._transform.graph import Transform
from jax_loader._transform.presets import field_of, number_in
from jax_loader._transform.recording import decoder_device, drawing_like, or_on_host, prepared
from jax_loader.vision._geometry import IN_DALI, IN_NUMPY, Arithmetic, corners_in_pixels
from jax_loader.vision._host import host_field, runs_on_host
from jax_loader.vision._input import RandomCrop, checked_crop
from jax_loader.vision._output import MEAN, STD, Channels, Output, Size, checked_output
from jax_loader.vision._painting import Painter
from jax_loader.vision._preset import ImagePreset
from jax_loader.vision._rendering import Empty, Renderer
from jax_loader.vision._resample import jobs_of_pixels, resample, within

_DALI_CODECS = {"cpu": ("vp8", "vp9", "mjpeg"), "mixed": ("h264", "hevc", "vp9", "mpeg4", "vp8", "av1")}
_LARGE = 1 << 19  # A frame with more pixels is reduced before it becomes RGB,
_MARGIN = 1.5  # until its window is this many times the output's size.
_HEADERS_AT_ONCE = 8


def video(
    frames: int,
    size: Size,
    *,
    stride: int = 1,
    fps: float | None = None,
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

    With `fps`, frames are `1 / fps` seconds apart whatever each video's own rate: the nearest frame is taken for each
    time, so some are skipped or repeated.

    The field becomes `(batch, frames, height, width, 3)`. A short video repeats its last frame, and `video_length`
    counts the real ones. With `train=False` the clip and the crop are central, as in `eval`. The other arguments are
    those of `train`. A CPU decodes H.264, HEVC, AV1, VP9 and whatever else FFmpeg does, from the nearest keyframe. A
    GPU decodes H.264, HEVC, VP9 and MPEG-4, and some models VP8 and AV1. Needs the `video` extra.
    """
    av.load()
    if fps is not None and stride != 1:
        raise ValueError("stride and fps both set the step between frames. Pass only one")
    fps = None if fps is None else number_in("fps", fps, 1e-3, 1e4)
    output, crop = checked_output(size, dtype, mean, std), checked_crop(scale, ratio, flip) if train else None
    return Video(field, whole_number("frames", frames, 1), whole_number("stride", stride, 1), fps, output, crop)


@dataclass(frozen=True)
class Video(ImagePreset):
    field: str
    frames: int
    stride: int
    fps: float | None
    output: Output
    crop: RandomCrop | None

    def made(self, fields: Mapping[str, Any], painter: Painter) -> dict[str, Any]:
        encoded = field_of(fields, self.field)
        shape = prepared(encoded, _shapes, "number")
        if self.fps is None:
            total = fn.cast(shape[0], dtype=dali.types.INT32)
        else:
            resampled = prepared(encoded, functools.partial(_resampled, self.fps, self.frames), "number")
            total = resampled.shape(dtype=dali.types.INT32)[0] - self.frames
        spare = dali.math.max(total - (self.frames - 1) * self.stride - 1, 0)
        place = 0.5 if self.crop is None else fn.random.uniform(range=(0.0, 1.0))
        start = dali.math.min(fn.cast(dali.math.floor(place * (spare + 1)), dtype=dali.types.INT32), spare)
        if self.fps is None:
            numbers = dali.math.min(start + np.arange(self.frames, dtype=np.int32) * self.stride, total - 1)
        else:
            numbers = fn.slice(resampled, start=start, shape=self.frames, axes=0)
        windows: tuple[Any, ...] = ()
        flip = None
        if self.crop is not None:
            # Only a decoded frame tells whether a video is on its side, so the window is drawn for both cases.
            windows = self.crop.window(shape[1:]), self.crop.window(fn.stack(shape[2], shape[1], shape[3]))
            drawing_like(windows[1][0], windows[0][0])
            flip = self.crop.flips()
        clip = self._in_dali(encoded, start, numbers, windows, flip)
        if decoder_device() == "cpu" and runs_on_host(()):
            clip = or_on_host(clip, host_field(self.output, self._clips, encoded, numbers, windows, flip))
        real = dali.math.min((total - 1) // self.stride + 1, self.frames)
        return {self.field: clip, self.field + "_length": real}

    def _in_dali(self, encoded: Any, start: Any, numbers: Any, windows: Any, flip: Any) -> Any:
        steady = {"start_frame": start, "sequence_length": self.frames, "stride": self.stride}
        clip = fn.decoders.video(
            prepared(encoded, functools.partial(_for_dali, decoder_device()), "bytes"),
            device=decoder_device(),
            pad_mode="edge",
            **(steady if self.fps is None else {"frames": numbers}),
        )
        display = prepared(encoded, _displays, "number")
        sides, pixel, turned = display[0:2], display[2:4], display[4]
        mirrored = fn.cast(display[5:7], dtype=dali.types.INT32)
        clip = fn.rotate(clip, angle=90 * turned, interp_type=dali.types.INTERP_NN)
        clip = fn.flip(clip, vertical=mirrored[0], horizontal=mirrored[1])
        if self.crop is None:
            shown = fn.cast(sides * pixel, dtype=dali.types.INT64)
            first, last = (corner * (sides / shown) for corner in self._centre(IN_DALI, shown))
        else:
            corner, extent = (windows[0][at] * (1 - turned) + windows[1][at] * turned for at in (0, 1))
            first, last = _reshaped(corner, extent, sides, pixel, dali.math.min)
        return self.output.finished(self.output.resized(clip, roi_start=first, roi_end=last), flip, layout="FHWC")

    def _centre(self, xp: Arithmetic, sides: Any) -> tuple[Any, Any]:
        """The corners of `eval`'s crop, in pixels."""
        return corners_in_pixels(
            xp, sides, None, self.output.centre_cropped().fit.layout(xp, self.output.size, sides, None)
        )

    def _clips(self, renderer: Renderer, empty: Empty, videos: Column, *draws: Any) -> np.ndarray:
        draws = jax.tree.map(lambda output: output.as_array(), draws)
        batch = empty((len(videos), self.frames, *self.output.size, 3), jnp.dtype(self.output.dtype))

        def work(row: int) -> None:
            with suspecting(row):
                self._fill(batch[row], videos[row], *jax.tree.map(lambda drawn: drawn[row], draws))

        renderer.workers.map(work, range(len(videos)))
        return batch

    def _fill(self, clip: np.ndarray, data: Any, numbers: np.ndarray, windows: Any, flip: Any) -> None:
        index, resizer = index_of(data), None
        for number, frame, display in displayed_frames(data, index, numbers.tolist()):
            if resizer is None:
                window = self._window(index, display, windows)
                to_rgb = RgbConverter(like_dali=index.codec in _DALI_CODECS["cpu"])  # So both paths agree.
                resizer = _Resizer(self.output, to_rgb, display.orientation, window, bool(flip))
            first, stop = numbers.searchsorted([number, number + 1])
            resizer.store(frame, clip[first])
            clip[first + 1 : stop] = clip[first]

    def _window(self, index: VideoIndex, display: Display, windows: Any) -> np.ndarray:
        """Its two corners in the upright frame, as shares of the sides."""
        sides = display.sides(index)
        if self.crop is None:
            shown = np.rint(sides * display.pixel()).astype(np.int64)
            return np.array(self._centre(IN_NUMPY, shown)) / shown
        corner, extent = windows[display.orientation.transposed]
        return np.array(_reshaped(corner, extent, sides, display.pixel(), min)) / sides


def _reshaped(corner: Any, extent: Any, sides: Any, pixel: Any, least: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """The corners of a window that was drawn for square pixels, given its area and shape among pixels of this shape.

    It takes NumPy's arrays or DALI's nodes. The window keeps its share of the margins, and shrinks if it must.
    """
    wanted = extent * ((pixel[0] * pixel[1]) ** 0.5 / pixel)
    fitted = wanted * least(least(sides[0] / wanted[0], sides[1] / wanted[1]), 1.0)
    first = corner + (extent - fitted) * (corner + 1e-3) / (sides - extent + 2e-3)
    return first, first + fitted


class _Resizer:
    """Takes each frame of a clip to the output's size as soon as it is decoded, and turns it upright only then."""

    def __init__(
        self, output: Output, to_rgb: RgbConverter, orientation: Orientation, window: np.ndarray, mirror: bool
    ) -> None:
        self._output = dataclasses.replace(output, size=output.size[::-1]) if orientation.transposed else output
        self._orientation, self._window, self._mirror = orientation, orientation.stored_window(window), mirror
        self._to_rgb, self._upright = to_rgb, orientation == Orientation()
        self._jobs: dict[tuple[int, ...], np.ndarray] = {}  # By shape, so that a clip makes one.

    def store(self, frame: Any, out: np.ndarray) -> None:
        pixels = self._to_rgb(frame, self._reduction(frame))
        if (job := self._jobs.get(pixels.shape)) is None:
            job = self._jobs[pixels.shape] = self._job_for(pixels)
        job["address"], job["stride"] = pixels.ctypes.data, pixels.strides[0]
        if self._upright:
            resample(job, self._output, out[None, None])
        else:
            resample(job, self._output, stored := np.empty((1, 1, *self._output.size, 3), out.dtype))
            out[:] = self._orientation.upright(stored[0, 0])[:, :: -1 if self._mirror else 1]

    def _reduction(self, frame: Any) -> int:
        if frame.height * frame.width <= _LARGE:
            return 1
        spare = (self._window[1] - self._window[0]) * (frame.height, frame.width) / self._output.size
        return int(spare.min() / _MARGIN)

    def _job_for(self, pixels: np.ndarray) -> np.ndarray:
        job = within(jobs_of_pixels([pixels]), (self._window * pixels.shape[:2]).ravel())
        job["mirror"] = self._mirror and self._upright
        return job


def _indexes(name: str, column: Column) -> list[VideoIndex]:
    check_present(name, videos := list(column))
    if not all(map(is_file, videos)):
        raise FieldError(f"jl.vision.video needs the bytes of a video file in the field {name!r}")

    def index(row: int) -> VideoIndex:
        with suspecting(row):
            return index_of(videos[row])

    # PyAV hands the GIL over at each packet, so threads that have no network to wait for mostly hinder each other.
    remote = any(isinstance(it, VideoFile) and not it.files.local for it in videos)
    return run_all(index, range(len(videos)), min(_HEADERS_AT_ONCE, len(videos) if remote else usable_cores() // 4))


def _shapes(name: str, column: Column) -> Column:
    return np.array([(index.frames, *index.sides, 3) for index in _indexes(name, column)], np.int64)


def _resampled(fps: float, padding: int, name: str, column: Column) -> Column:
    """The numbers of each video's frames at this rate, and then `padding` repeats of the last."""
    _indexes(name, videos := list(column))

    def numbers(row: int) -> np.ndarray:
        with suspecting(row):
            return np.pad(frames_at_rate(videos[row], fps), (0, padding), "edge").astype(np.int32)

    return run_io(numbers, range(len(videos)))


def _displays(name: str, column: Column) -> Column:
    """DALI ignores how a video is to be displayed, so PyAV decodes one frame of each to find out.

    A row has the upright sides, a pixel's sides, whether to turn left, and whether to flip the rows and columns then.
    """
    indexes = _indexes(name, videos := list(column))

    def display_of(row: int) -> list[float]:
        with suspecting(row):
            ((_, _, display),) = displayed_frames(videos[row], indexes[row], [0])
        turned, (rows, columns) = display.orientation
        return [*display.sides(indexes[row]), *display.pixel(), turned, rows != turned, columns]

    return np.array(run_all(display_of, range(len(videos)), usable_cores()), np.float32)


def _for_dali(device: str, name: str, column: Column) -> Column:
    """A file with another codec is sound, and masking would drop every one like it."""
    for index in _indexes(name, column):
        if index.codec not in _DALI_CODECS[device]:
            fix = (
                "Return the preset's clips as they are, and PyAV decodes them. Or convert"
                if device == "cpu"
                else "Convert"
            )
            raise SetupError(
                f"its codec is {index.codec}, and on a {'CPU' if device == 'cpu' else 'GPU'} DALI decodes at most "
                f"{', '.join(_DALI_CODECS[device])}. {fix} it: ffmpeg -i INPUT -c:v libvpx-vp9 OUTPUT.webm"
            )
    return [bytes(data) if isinstance(data, VideoFile) else data for data in column]
