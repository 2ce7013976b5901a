"""How long a sound lasts, without decoding it."""

import io
from collections.abc import Mapping
from typing import Any

from jax_loader._base.errors import BadRecord, damaged
from jax_loader._images.containers import av, is_file, naming_damage
from jax_loader._sounds.decoding import containers_in, dali_decodes, stream_of
from jax_loader._sounds.wav import finished_wav


def duration(data: Any) -> float:
    """The seconds of sound in a file, from its header. An MP3 or AAC file that does not say has its frames counted.

    Args:
        data: The bytes of a file that `log_mel` can decode, or Hugging Face's dict with `bytes`, or with `array` and
            `sampling_rate`.

    Raises:
        ValueError: It is no sound file, or a damaged one.
    """
    if isinstance(data, Mapping) and data.get("array") is not None and data.get("sampling_rate"):
        return len(data["array"]) / float(data["sampling_rate"])
    if not is_file(data := data.get("bytes") if isinstance(data, Mapping) else data):
        raise TypeError(f"jl.audio.duration takes the bytes of a sound file, not a {type(data).__name__}")
    try:
        return seconds_in(data)
    except BadRecord as error:
        raise ValueError(f"Cannot tell the duration: {error}") from None


def seconds_in(data: Any) -> float:
    import soundfile

    if not dali_decodes(data):
        with naming_damage("sound"):
            return sum(map(_seconds, containers_in(data)))
    try:
        with soundfile.SoundFile(io.BytesIO(finished_wav(bytes(data)))) as sound:
            return float(sound.frames / sound.samplerate)
    except soundfile.LibsndfileError as error:
        raise damaged("sound", error.error_string.rstrip(".")) from None


def _seconds(container: Any) -> float:
    """For a bare stream with no summary, FFmpeg only estimates from the bit rate."""
    stream, name = stream_of(container), container.format.name
    if name != "aac" and (name != "mp3" or stream.start_time):
        if stream.duration:
            return float(stream.duration * stream.time_base)
        if container.duration and len(container.streams) == 1:
            return float(container.duration / av.time_base)
    return float(sum(packet.duration or 0 for packet in container.demux(stream)) * stream.time_base)
