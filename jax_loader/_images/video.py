"""Decodes chosen frames of a video on the CPU. Frame `n` is the `n`th that decoding the whole file would give."""

import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jax_loader._base.errors import BadRecord, damaged
from jax_loader._images.containers import av, naming_damage
from jax_loader._images.video_index import REORDERING, VideoIndex, index_of, is_shown
from jax_loader._images.video_stream import OpenVideo
from jax_loader._storage.arrays import locate

# Opening a video parses an entry for each frame, so long ones stay open, unless their decoders hold much memory.
_LONG, _MOST_PIXELS = 2048, 1 << 20
_SAME_TIME = 1e-4  # Seconds. No other frame can be nearer than one that is this close.


def decoded_frames(data: Any, index: VideoIndex, numbers: Iterable[int]) -> Iterator[tuple[int, Any]]:
    """Each of these frames once, with its number, in any order."""
    return ((number, frame) for number, frame, _ in displayed_frames(data, index, numbers))


def displayed_frames(data: Any, index: VideoIndex, numbers: Iterable[int]) -> Iterator[tuple[int, Any, "Display"]]:
    """As `decoded_frames`, and with how they are to be displayed, which only a decoded frame tells."""
    if not (pending := set(numbers)):
        return
    with naming_damage("video"):
        decoder, display = _Decoder(OpenVideo.kept_or_new(data), index), None
        for number, frame in decoder.frames(pending):
            display = display or Display(Orientation.of(frame), decoder.video.pixel_aspect())
            yield number, frame, display
    if len(index.firsts) and index.frames >= _LONG and index.sides[0] * index.sides[1] <= _MOST_PIXELS:
        decoder.video.keep()


def frames_at(
    data: Any, seconds: np.ndarray, rate: float, convert: Callable[[Any], np.ndarray]
) -> tuple[list[np.ndarray], np.ndarray]:
    """For each of `seconds`, the converted frame whose timestamp is nearest, and that timestamp in seconds.

    Frames are first looked for where a steady `rate` would put them, which spares most videos a search.
    """
    index, found = index_of(data), dict[int, Any]()

    def decode(numbers: np.ndarray) -> np.ndarray:
        for number, frame in decoded_frames(data, index, set(numbers.tolist()) - found.keys()):
            timed = len(index.firsts) and frame.time is not None
            found[number] = convert(frame), frame.time if timed else number / rate
        return np.array([found[number][1] for number in numbers.tolist()])

    numbers = np.nan_to_num(np.rint(seconds * rate)).clip(0, index.frames - 1).astype(np.int64)
    if (missed := abs(decode(numbers) - seconds) > _SAME_TIME).any() and len(index.firsts):
        with naming_damage("video"):
            numbers[missed] = _Decoder(OpenVideo.kept_or_new(data), index).nearest(seconds[missed].tolist())
    times = decode(numbers)
    return [found[number][0] for number in numbers.tolist()], times


class _Decoder:
    def __init__(self, video: OpenVideo, index: VideoIndex) -> None:
        self.video, self._index = video, index

    def frames(self, pending: set[int]) -> Iterator[tuple[int, Any]]:
        """The last keyframe comes first, since a frame that it cannot give may come from the one before."""
        firsts = self._index.firsts
        key = len(firsts)
        if not key:
            yield from self._from_start(pending)
        while pending:
            nearest = int(locate(firsts, np.array(max(pending))))
            if (key := min(key - 1, nearest)) < max(nearest - 2, 0):
                raise damaged("video", f"frame {max(pending)} is missing")
            for number, frame in self._from_keyframe(key, {it for it in pending if it >= firsts[key]}):
                pending.discard(number)
                yield number, frame

    def nearest(self, seconds: list[float]) -> list[int]:
        """The number of the frame that is displayed nearest to each time. Packets are read, but not decoded."""
        index, time_base = self._index, float(self.video.stream.time_base)
        ends = [*index.firsts[1:].tolist(), index.frames]

        @functools.cache
        def times_in(key: int) -> dict[int, float]:
            own = range(int(index.firsts[key]), ends[key])
            times = self._packets_for(key, {own[-1]})[1] if own else {}
            return {number: times[number] * time_base for number in own if times.get(number) is not None}

        def number_at(second: float) -> int:
            # The index has only approximate times for keyframes, so the search widens until it encloses the time.
            low = high = max(int(np.searchsorted(index.times * time_base, second, "right")) - 1, 0)
            times = dict(times_in(low))
            while low > 0 and min(times.values(), default=np.inf) > second:
                times |= times_in(low := low - 1)
            while high < len(ends) - 1 and max(times.values(), default=-np.inf) < second:
                times |= times_in(high := high + 1)
            if not times:
                raise damaged("video", "its frames have no timestamps")
            return min(sorted(times), key=lambda number: abs(times[number] - second))

        return list(map(number_at, seconds))

    def _from_start(self, pending: set[int]) -> Iterator[tuple[int, Any]]:
        frames = self.video.container.decode(self.video.stream)
        for number, frame in zip(range(max(pending) + 1), frames, strict=False):
            _check(frame)
            if number in pending:
                pending.remove(number)
                yield number, frame

    def _from_keyframe(self, key: int, wanted: set[int]) -> Iterator[tuple[int, Any]]:
        numbered, times = self._packets_for(key, wanted)
        decoder, time_base = self.video.decoder, self.video.stream.time_base
        skippable = "NONREF" if _can_skip(decoder) else "DEFAULT"
        for needed, packets in itertools.groupby((*numbered, None), lambda it: it is None or it.pts in wanted):
            decoder.skip_frame = "DEFAULT" if needed else skippable
            for frame in itertools.chain.from_iterable(map(decoder.decode, packets)):
                _check(frame)
                if (number := frame.pts) in wanted:
                    frame.pts, frame.time_base = times[number], time_base
                    yield number, frame

    def _packets_for(self, key: int, wanted: set[int]) -> tuple[list[Any], dict[int, int]]:
        """The packets to decode, each with its frame's number in place of its timestamp, and those timestamps."""
        index, first = self._index, int(self._index.firsts[key])
        begin, enough = int(index.times[0]), max(wanted) + REORDERING - first
        packets, shown = [], []
        for packet in self._seek(key):
            packets.append(packet)
            if is_shown(packet, index.codec, begin):
                shown.append(packet)
                if len(shown) > enough:
                    break
        shown.sort(key=lambda packet: packet.pts or 0)
        times = {number: packet.pts for number, packet in enumerate(shown, first)}
        # In an open GOP, the frames that are displayed before their keyframe need the keyframe before it.
        usable = [packet for packet in packets if packet.pts is None or packet.pts >= (packets[0].pts or 0)]
        for packet in packets:
            packet.pts = packet.dts = None
        for number, packet in enumerate(shown, first):
            packet.pts = number
        while usable and usable[-1].pts not in wanted:
            usable.pop()
        return usable, times

    def _seek(self, key: int) -> Iterator[Any]:
        """The packets from this keyframe on. Containers differ in where a seek lands, so that is checked."""
        offset = int(self._index.offsets[key])
        for time in self._index.times[max(key - 2, 0) : key + 1][::-1].tolist():
            try:
                self.video.container.seek(time, stream=self.video.stream)
            except av.FFmpegError:
                break
            landed = list(itertools.islice(packets := self.video.packets(), 1))
            if landed and (landed[0].pos or 0) <= offset:
                return _from_offset(itertools.chain(landed, packets), offset)
        self.video = OpenVideo(self.video.data)
        return _from_offset(self.video.packets(), offset)


def _from_offset(packets: Iterator[Any], offset: int) -> Iterator[Any]:
    return itertools.dropwhile(lambda packet: (packet.pos or 0) != offset, packets)


def _can_skip(context: Any) -> bool:
    """Whether no frame needs those marked as non-reference. In HEVC, one of a higher temporal layer may."""
    header = context.extradata or b""
    one_layer = len(header) > 21 and header[0] == 1 and header[21] >> 3 & 7 == 1
    return context.name == "h264" or (context.name == "hevc" and one_layer)


def _check(frame: Any) -> None:
    if frame.is_corrupt:
        raise damaged("video", "a frame has errors")


class Orientation(NamedTuple):
    """How a stored frame becomes upright: it is transposed, and then flipped."""

    transposed: bool = False
    flips: tuple[bool, bool] = (False, False)  # Of the rows, and of the columns.

    @classmethod
    def of(cls, frame: Any) -> "Orientation":
        if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
            return cls()
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        return cls(True, (b < 0, c < 0)) if abs(b) > abs(a) else cls(False, (d < 0, a < 0))

    def upright(self, pixels: np.ndarray) -> np.ndarray:
        return np.flip(pixels.swapaxes(0, 1) if self.transposed else pixels, tuple(np.flatnonzero(self.flips)))

    def stored_window(self, window: np.ndarray) -> np.ndarray:
        """From an upright window: its top and left, and its bottom and right, as shares of the sides."""
        window = np.where(self.flips, 1 - window[::-1], window)
        return window[:, ::-1] if self.transposed else window


class Display(NamedTuple):
    orientation: Orientation
    pixel_aspect: float  # A stored pixel's width over its height.

    def sides(self, index: VideoIndex) -> np.ndarray:
        """The upright frame's height and width, in pixels."""
        return np.array(index.sides[::-1] if self.orientation.transposed else index.sides)

    def pixel(self) -> np.ndarray:
        """The height and width of an upright pixel, of which the smaller is 1."""
        sides = np.maximum([1 / self.pixel_aspect, self.pixel_aspect], 1)
        return sides[::-1] if self.orientation.transposed else sides


class RgbConverter:
    """For the frames of one video, on one thread. It converts as PyAV does by default, or else as DALI does."""

    def __init__(self, *, like_dali: bool = False) -> None:
        flags = av.video.reformatter.Interpolation
        self._flags = flags.BILINEAR | flags.ACCURATE_RND | flags.FULL_CHR_H_INT if like_dali else None
        self._scaler, self._converter = av.video.reformatter.VideoReformatter(), av.video.reformatter.VideoReformatter()

    def __call__(self, frame: Any, reduction: int = 1) -> np.ndarray:
        """A frame is reduced while it is still YUV. Doing both in one step takes twice as long.

        The result's rows may have gaps between them.
        """
        if reduction > 1:
            width, height = (2 * max(side // reduction // 2, 1) for side in (frame.width, frame.height))
            frame = self._scaler.reformat(frame, width, height, interpolation="AREA", threads=1)
        frame = self._converter.reformat(frame, format="rgb24", interpolation=self._flags, threads=1)
        return frame.to_ndarray()


def gray_codes(frame: Any) -> np.ndarray:
    """The stored values of a gray frame, or of a YUV frame's first plane, as a depth video needs them."""
    form = frame.format
    if not re.match(r"gray(\d|$)|yuv[aj]?\d+p", form.name) or (bits := form.components[0].bits) > 16:
        raise BadRecord(f"its pixel format is {form.name}, not gray or planar YUV, so it holds no depth values")
    dtype = np.dtype("u1" if bits <= 8 else ">u2" if form.is_big_endian else "<u2")
    plane = frame.planes[0]
    stored = np.ndarray((frame.height, frame.width), dtype, plane, strides=(plane.line_size, dtype.itemsize))
    return stored.astype(dtype.newbyteorder("="), order="C")
