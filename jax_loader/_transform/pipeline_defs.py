"""Takes a function that was written for `@pipeline_def` as a transform, or says how to rewrite it."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from jax_loader._base.checks import name_of
from jax_loader._transform import keying

REWRITE = (
    "A transform takes one argument, a dict of the source's fields. To move a pipeline over, make that its first "
    'parameter, s; replace its reader with `images, labels = s["image"], s["label"]`; bind other parameters with '
    "functools.partial; and use jl.read_images(folder).shuffle().compiled(batch_size, transform=...)"
)
_SEED = (
    "would have no effect, since draws are keyed by the loader's seed. Delete it, which changes no draw, and choose "
    "the seed with loader.init(seed)"
)
# By DALI's reader, the source that replaces it and the fields that take the place of its outputs.
_SOURCES = {
    "file": ("jl.read_images(file_root)", 's["image"], s["label"]'),
    "coco": ("jl.read_coco(annotations_file, file_root)", 's["image"], s["boxes"], s["labels"]'),
    "tfrecord": ("jl.read_tfrecord(path)", "s, which has a field for each feature"),
    "webdataset": ("jl.read_webdataset(paths)", 's["jpg"], s["cls"], a field for each extension'),
    "numpy": ("jl.read_numpy(files)", 's["value"]'),
    "video": ("jl.read_videos(file_root)", 's["video"], s["label"]'),
}
_ANY_SOURCE = "jl.from_sequence(dataset) or jl.from_reader(reader)", "the fields of s"


class Definition(NamedTuple):
    """A transform without DALI's decorators, whose batch size, threads and devices are the loader's to choose."""

    fn: Callable[..., Any]
    takes_fields: bool  # If not, its inputs are external sources that are named after fields.
    decorated: bool
    output_map: Sequence[str]

    def named(self, outputs: Any) -> Any:
        """A pipeline's outputs are named by its iterator's `output_map`, or else "0", "1", ... as a tuple's are."""
        if isinstance(outputs, Mapping) or outputs is None or (self.takes_fields and not self.decorated):
            return outputs
        outputs = outputs if isinstance(outputs, tuple | list) else [outputs]
        if self.output_map and len(self.output_map) != len(outputs):
            raise ValueError(f"output_map is {list(self.output_map)}, but the pipeline has {len(outputs)} outputs")
        return dict(zip(self.output_map or map(str, range(len(outputs))), outputs, strict=True))


def definition_of(transform: Callable[..., Any]) -> Definition:
    partial = transform if isinstance(transform, functools.partial) else None
    inner = partial.func if partial else transform
    decorated = inspect.isfunction(inner) and inner.__globals__["__name__"].startswith("nvidia.dali.")
    decorated = decorated and hasattr(inner, "__wrapped__")
    options = inspect.getclosurevars(inner).nonlocals if decorated else {}
    if (seed := options.get("pipeline_kwargs", {}).get("seed")) not in (None, -1):
        raise ValueError(f"seed={seed} in the decorator of {name_of(inner)} {_SEED}")
    if decorated:
        transform = inspect.unwrap(inner, stop=lambda fn: fn is not inner)
        transform = functools.partial(transform, *partial.args, **partial.keywords) if partial else transform
    signature = inspect.signature(transform, follow_wrapped=False)
    # A pipeline's parameters that have defaults are its settings.
    counts = [count for count in ((0, 1) if decorated else (1, 0)) if _accepts(signature, count)]
    if not counts:
        raise TypeError(
            f"The transform {name_of(inner)}{signature} cannot be called with the fields alone. {REWRITE}. "
            "A function of (batch, rng) in dynamic mode goes in jl.dynamic"
        )
    return Definition(transform, counts[0] == 1, decorated, options.get("output_map", ()))


def _accepts(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*[None] * count)
    except TypeError:
        return False
    return True


def reader_rewrite(name: str) -> str:
    """`name` is as users write it, such as `fn.readers.file`."""
    source, fields = _SOURCES.get(name.rpartition(".")[2].lower(), _ANY_SOURCE)
    return (
        f"Delete it, give the function a first parameter s, and in place of its outputs use {fields}. Then: "
        f"{source}.shuffle().compiled(batch_size, transform=...)"
    )


def field_fed_to(operator: Any, fields: Collection[str]) -> str:
    """The field that the user's own `fn.external_source` stands for."""
    name, has_callback = keying.external_source_of(operator)
    if has_callback:
        raise ValueError(
            "The transform cannot use fn.external_source(source=...): it keeps a position of its own, which no state "
            "could restore. Give the data to jl.from_sequence if it has an index, or else to jl.from_iterable, a "
            'record at a time. Then write fn.external_source(name="FIELD"), or s["FIELD"]'
        )
    if name not in fields:
        raise ValueError(
            f"The transform's fn.external_source is fed the field that it is named after, but it has name={name!r}, "
            f"and the source has only {list(fields)}. Change that name, or use .rename"
        )
    return name


def sharing_seeds(random: Sequence[Any]) -> dict[int, Any]:
    """By an operator's id, an earlier one with the same `seed=`: in DALI, that gives a mask its image's crop."""
    by_seed: dict[str, list[Any]] = {}
    for operator in random:
        if (seed := keying.argument(operator, "seed")) not in (None, "-1"):
            by_seed.setdefault(str(seed), []).append(operator)
    for seed, (first, *others) in by_seed.items():
        if not others:
            raise ValueError(f"seed={seed} in {keying.display_name(first)} {_SEED}")
    return {id(other): first for first, *others in by_seed.values() for other in others}
