"""What a few records tell about a source: which of its fields hold images, sound or video."""

import re

from jax_loader._base.columns import Record, kind_of
from jax_loader._cache.caching import image_fields
from jax_loader._cache.manifest import sample
from jax_loader._formats.folders import AUDIO, IMAGES, VIDEOS
from jax_loader._plan.scope import Runtime, Scope
from jax_loader._source import Source

_BY_NAME = {name: media.field for media in (IMAGES, AUDIO, VIDEOS) for name in (media.field, *media.suffixes.split())}
_SOUND = re.compile(rb"RIFF....WAVE|fLaC|OggS|ID3", re.DOTALL)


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
        several = any(isinstance(record.get(name), list) for record in samples)
        if kind == "bytes" and not several and (medium := _BY_NAME.get(name.rpartition(".")[2])):
            found.setdefault(name, medium)
    return found
