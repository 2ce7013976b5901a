"""Opens the video stream of a file, and keeps some open for the next clip."""

from collections.abc import Iterator
from typing import Any

from jax_loader._base.errors import BadRecord, damaged, not_a
from jax_loader._base.limits import beyond_limit, limits
from jax_loader._images.containers import VideoFile, open_container

_EXPECTED = "a whole MP4, MOV, WebM, Matroska or AVI video"
_KEPT_OPEN = 64
_WIDEST_PIXEL = 100  # Past this, the stated shape is junk, and pixels are taken to be square.
_idle: dict[VideoFile, "OpenVideo"] = {}


class OpenVideo:
    """For one thread at a time. It closes when it is dropped."""

    container: Any = None

    def __init__(self, data: Any) -> None:
        self.data = data
        if not (pixels := self._open(header_only=True) or self._open(header_only=False)):
            raise damaged("video", "its frames have no size")
        if pixels > limits.image_pixels:
            raise BadRecord(beyond_limit("image_pixels", "the number of pixels in a frame", pixels))
        self.codec: str = self.decoder.codec.canonical_name
        self.decoder.thread_count = 1  # The loader's threads each have a video of their own.
        self.decoder.options = {"max_pixels": str(min(limits.image_pixels, 2**31 - 1))}
        if self.codec != "h264":  # It marks damaged frames anyway, and would take a seek in an open GOP for damage.
            self.decoder.options["err_detect"] = "explode"
        for other in self.container.streams:
            if other.index != self.stream.index:
                other.discard = type(other.discard).all

    def __del__(self) -> None:
        # PyAV's container and streams form a cycle, which would hold the decoder's frames until a full collection.
        if self.container is not None:
            self.container.close()

    @classmethod
    def kept_or_new(cls, data: Any) -> "OpenVideo":
        """One that was kept may stand anywhere in the file."""
        return (_idle.pop(data, None) if isinstance(data, VideoFile) else None) or cls(data)

    def keep(self) -> None:
        """Leaves a file open for whichever thread next asks for it."""
        if isinstance(self.data, VideoFile):
            _idle[self.data] = self
            for oldest in list(_idle)[:-_KEPT_OPEN]:
                _idle.pop(oldest, None)

    def packets(self) -> Iterator[Any]:
        return (packet for packet in self.container.demux(self.stream) if packet.size)

    def pixel_aspect(self) -> float:
        """A pixel's width over its height. If the container does not say, it is known once a frame is decoded."""
        aspect = float(self.stream.sample_aspect_ratio or self.decoder.sample_aspect_ratio or 1)
        return aspect if 1 / _WIDEST_PIXEL <= aspect <= _WIDEST_PIXEL else 1.0

    def _open(self, *, header_only: bool) -> int:
        """The pixels in a frame, or 0 if that is not known."""
        self.container = open_container(self.data, _EXPECTED, header_only=header_only)
        streams = [it for it in self.container.streams.video if not it.disposition & it.disposition.attached_pic]
        if not streams:
            raise not_a(self.data, _EXPECTED)
        self.stream, self.decoder = streams[0], streams[0].codec_context
        if self.decoder is None:
            raise BadRecord("FFmpeg has no decoder for its codec. Convert it to H.264")
        return self.decoder.width * self.decoder.height
