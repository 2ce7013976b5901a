"""Which fields of a source hold images, sound or video."""

from __future__ import annotations

import re

from jax_loader._base.columns import Record, kind_of
from jax_loader._cache.freshness import sample
from jax_loader._cache.images import image_fields
from jax_loader._formats.folder import AUDIO, IMAGES
from jax_loader._plan.scope import Runtime, Scope
from jax_loader._source import Source

_BY_NAME = {
    **dict.fromkeys(["image", *IMAGES.suffixes.split()], "image"),
    **dict.fromkeys(["audio", *AUDIO.suffixes.split()], "audio"),
    **dict.fromkeys(["video", "mp4", "webm", "mkv", "avi", "mov"], "video"),
}
_SOUND = re.compile(rb"RIFF....WAVE|fLaC|OggS", re.DOTALL)


def samples_of(source: Source) -> list[Record]:
    """A few readable records, spread over the source."""
    with Runtime(1) as runtime:
        return list(filter(None, sample(source._node, Scope(runtime))))


def media_of(source: Source) -> dict[str, str]:
    """By field: "image", "audio" or "video". Contents decide, or else the name, since the samples may be bad."""
    samples = samples_of(source)
    found = dict.fromkeys(image_fields(samples), "image")
    for record in samples:
        found |= {name: "audio" for name, value in record.items() if kind_of(value) == "bytes" and _SOUND.match(value)}
    for name, kind in (source._node.fields() or {}).items():
        if kind == "bytes" and (medium := _BY_NAME.get(name.rpartition(".")[2])):
            found.setdefault(name, medium)
    return found
