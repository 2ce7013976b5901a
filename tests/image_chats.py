"""Conversations with images, which the tests and the benchmarks share."""

import itertools

import numpy as np

from jax_loader._state.cursor import digest
from tests import chats
from tests.support import encoded

MODEL = chats.MODELS[2]
CLIP = {"mean": (0.48145466, 0.4578275, 0.40821073), "std": (0.26862954, 0.26130258, 0.27577711)}
# The arguments of `jl.vision.patches` that match two image processors of `transformers`.
QWEN = {"size": 14, "merge": 2, "frames": 2, "channels_first": True, "min_patches": 16, "max_patches": 1024, **CLIP}
SIGLIP = {"size": 16, "max_patches": 256, "upscale": True, "interpolation": "bilinear", "mean": 0.5, "std": 0.5}

SPECIAL = ["<go>", "<open>", "<pic>", "<close>", "<eos>"]
OPEN, PIC, CLOSE = 257, 258, 259
TEMPLATE = (
    "{% for m in messages %}<go>{{ m.role[0] }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ '<open><pic><close>' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}<eos>{% endfor %}{% if add_generation_prompt %}<go>a:{% endif %}"
)


def write_model(folder, template=TEMPLATE, **config):
    return chats.write_byte_model(folder, template, SPECIAL, **config)


def picture(height, width, seed=0):
    return np.random.default_rng([seed, height, width]).integers(0, 256, (height, width, 3), np.uint8)


def conversation(images, number=0, question="What is it?", answer="A picture."):
    """The first image opens it, a second follows the question, and any others come in a second turn."""
    parts = [{"type": "image"}] * len(images)
    turns = [("user", [*parts[:1], {"type": "text", "text": question}, *parts[1:2]]), ("assistant", answer)]
    if images[2:]:
        turns += [("user", [{"type": "text", "text": "And now?"}, *parts[2:]]), ("assistant", f"Number {number}.")]
    typed = [(role, [{"type": "text", "text": it}] if isinstance(it, str) else it) for role, it in turns]
    return {"messages": [{"role": role, "content": content} for role, content in typed], "images": list(images)}


def small_conversations(count):
    """With 0 to 3 PNGs each, of 1 to 9 patches of 4 pixels."""
    return [
        conversation(
            [encoded(picture(4 + 4 * ((at + n) % 3), 4 + 4 * (at // 2 % 3), at)) for n in range(at % 4)],
            at,
            "q" * (1 + at % 5),
            "xy" * (1 + at % 3),
        )
        | {"name": f"n{at}"}
        for at in range(count)
    ]


def sample_images(shared):
    """Photos, some of them grey or turned by EXIF; and PNGs of noise, from one pixel to more than any limit."""
    paths = sorted(shared.glob("imagenet/photos/*/*"))[::10] + sorted(shared.glob("exif/**/*.jpg"))[::4]
    sizes = (1, 1), (30, 20), (28, 500), (224, 224), (700, 900)
    return [path.read_bytes() for path in paths] + [encoded(picture(*size)) for size in sizes]


def sample_conversations(shared):
    images = iter(sample_images(shared))
    groups = (list(itertools.islice(images, at % 4)) for at in itertools.count())
    return [conversation(own, at) for at, own in enumerate(itertools.islice(groups, 24))]


def levels(patches, settings):
    """Normalised patches as the levels from 0 to 255 that they came from."""
    mean, std = (np.broadcast_to(settings[name], 3) for name in ("mean", "std"))
    if settings.get("channels_first"):
        mean, std = (it.repeat(patches.shape[1] // 3) for it in (mean, std))
    return 255 * (patches * np.resize(std, patches.shape[1]) + np.resize(mean, patches.shape[1]))


def digests(records, settings):
    """By field. A patch counts by its levels, so that the rounding of floats does not."""
    found = {name: chats.digest_of(it[name] for it in records) for name in records[0] if name != "patches"}
    return found | {"patches": digest(*(levels(it["patches"], settings).round().astype(np.uint8) for it in records))}
