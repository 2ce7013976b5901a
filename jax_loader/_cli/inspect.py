"""Say what a dataset or a checkpoint holds.

For data: the format, the count of records, the fields, the classes, and code that loads it.
For an Orbax checkpoint, or a CheckpointManager's folder: the loader states in it.
"""

import argparse
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jax_loader._base.columns import kind_of
from jax_loader._base.conversion import to_array
from jax_loader._base.errors import FieldError
from jax_loader._base.markup import printable
from jax_loader._cli.printing import print_facts, print_json
from jax_loader._cli.reading import Reading
from jax_loader._cli.recognition import add_source_arguments, recognise
from jax_loader._cli.samples import media_of, samples_of
from jax_loader._state.state import describe
from jax_loader._state.table import Leaves

_CLASSES_NAMED, _TFDS_SAMPLED = 10, 16
_PRESETS = {"image": "jl.vision.train(224", "audio": "jl.audio.log_mel(300", "video": "jl.vision.video(8, 224"}
_TREE = "_METADATA"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if trees := saved_trees(Path(args.path)):
        _refuse_reading_flags(args)
        if not (states := [state for tree in trees for state in states_in(tree)]):
            raise ValueError(f"{args.path} is an Orbax checkpoint, but it holds no loader state")
        report, show = {"format": "checkpoint", "states": states}, _print_states
    else:
        report, show = _dataset(recognise(args)), _print_dataset
    (print_json if args.json else show)(report)
    return 0


def _refuse_reading_flags(args: argparse.Namespace) -> None:
    add_source_arguments(parser := argparse.ArgumentParser())
    defaults = vars(parser.parse_args(["--", args.path]))
    if given := [name for name, default in defaults.items() if getattr(args, name) != default]:
        raise ValueError(f"--{given[0].replace('_', '-')} is for data, but {args.path} is a checkpoint. Leave it out")


def _dataset(reading: Reading) -> dict[str, Any]:
    parts = reading.each_split(Reading.open)
    splits = {name: len(source) for name, (_, source) in parts.items() if name}
    reading, records = max(parts.values(), key=lambda part: len(part[1]))
    # Samples from all over a TFDS dataset would have their shards scanned.
    head = records[:_TFDS_SAMPLED] if reading.format == "tfds" else records
    source = reading.steps_of(head)
    samples, media = samples_of(source), media_of(source)
    names = dict.fromkeys([*(source._node.fields() or ()), *(name for record in samples for name in record)])
    values = {name: [record[name] for record in samples if record.get(name) is not None] for name in names}
    fields = {name: f"encoded {media[name]}" if name in media else _form(own) for name, own in values.items()}
    present = [name for name in names if name not in media and len(values[name]) == len(samples)]
    regular = [name for name in present if _is_regular(values[name])]
    wide = [name for name in regular if any(map(_needs_64_bits, values[name]))]
    return {
        "format": reading.format,
        "records": len(records),
        "splits": splits,
        "fields": fields,
        "classes": source.classes,
        "code": _code(reading, source is not head, media, fields, regular, wide),
    }


def _is_regular(values: list[Any]) -> bool:
    shapes = {None if (array := _as_array(value)) is None else array.shape for value in values}
    return len(shapes) == 1 and None not in shapes


def _needs_64_bits(value: Any) -> bool:
    try:
        to_array("", np.asarray([value]))
    except FieldError:
        return True
    return False


def _as_array(value: Any) -> np.ndarray | None:
    return np.asarray(value) if kind_of(value) == "number" and not isinstance(value, list | tuple) else None


def _form(values: list[Any]) -> str:
    if not values:
        return "null in the records sampled"
    if (array := _as_array(values[0])) is None:
        return {"bytes": "bytes", "text": "text"}.get(kind_of(values[0]), type(values[0]).__name__)
    shape = array.shape if _is_regular(values) else ("n", *array.shape[1:])
    return f"{array.dtype}[{', '.join(map(str, shape))}]" if shape else str(array.dtype)


def _code(
    reading: Reading, exploded: bool, media: dict[str, str], fields: dict[str, str], regular: list[str], wide: list[str]
) -> str:
    steps, transform, kept = "", "", regular
    texts = [name for name, form in fields.items() if form in ("text", "bytes")]
    ragged = [name for name, form in fields.items() if "[n]" in form]
    if reading.format == "coco":
        kept, transform = list(fields), ", transform=jl.vision.detection(512)"
    elif media:
        field, medium = next(iter(media.items()))
        kept = [field, *regular]
        transform = f", transform={_PRESETS[medium]}{'' if field == medium else f', field={field!r}'})"
    elif "text" in texts or (texts and not regular and not ragged):
        kept = ["text" if "text" in texts else texts[0]]
        steps = f".tokenize(lambda text: list(text.encode()), field={kept[0]!r}).pack(1024)"
    elif ragged and not regular:
        kept, steps = ragged[:1], ".pack(1024)"
    selection = "" if set(kept) == set(fields) or not kept else f".select({', '.join(map(repr, kept))})"
    selection = ".explode('steps')" * exploded + selection
    host = f", host={own}" if (own := [name for name in wide if name in kept]) else ""
    lines = [
        "import jax_loader as jl",
        *["import xarray"] * (reading.format == "netcdf"),
        "",
        f"source = {reading.code()}{selection}",
        f"loader = source.shuffle(){steps}.compiled(32{transform}{host})",
        "batch, state = loader.step(loader.init(seed=0))",
    ]
    return "\n".join(lines)


def _print_dataset(report: dict[str, Any]) -> None:
    facts = {"format": report["format"], "records": report["records"]}
    if report["splits"]:
        facts["records"] = ", ".join(f"{count:,} in {name}" for name, count in report["splits"].items())
    if classes := report["classes"]:
        named = classes[:_CLASSES_NAMED] + ["..."] * (len(classes) > _CLASSES_NAMED)
        facts["classes"] = f"{len(classes):,}: {', '.join(named)}"
    print_facts(facts)
    print("fields")
    print_facts(report["fields"], "  ")
    print("", *map(printable, report["code"].splitlines()), sep="\n")


def _print_states(report: dict[str, Any]) -> None:
    for state in report["states"]:
        print(printable(state["path"]))
        facts = {name: state[name] for name in ("step", "epoch", "offset")} | {"seed": str(state["seed"])}
        for node in state["nodes"]:
            size = f"{node['records']:,} records" if node["records"] else "a stream"
            place = f"; epoch {node['epoch']:,}, offset {node['offset']:,}" * bool(node["epoch"] or node["offset"])
            place += f" ({node['epochs']:,.3f} epochs)" if node["epochs"] else ""
            place += f"; {node['tokens']:,} tokens packed" if node["tokens"] else ""
            facts[f"source {node['name']}"] = size + place
        print_facts(facts, "  ")


def saved_trees(path: Path) -> list[Path]:
    """The folders of the pytrees in a checkpoint, or in the newest of a manager's. None if it is something else."""
    if not path.is_dir():
        return []
    if (path / _TREE).exists():
        return [path]
    if (path / "_CHECKPOINT_METADATA").exists():
        return sorted(file.parent for file in path.glob(f"*/{_TREE}"))
    finished = [file.parent for file in path.glob("*/_CHECKPOINT_METADATA") if "-tmp" not in file.parent.suffix]
    return saved_trees(max(finished, key=lambda step: (len(step.name), step.name))) if finished else []


def states_in(folder: Path) -> Iterator[dict[str, Any]]:
    import orbax.checkpoint as ocp

    logging.getLogger("absl").setLevel(logging.ERROR)  # It warns that one item is not a whole checkpoint.
    with ocp.PyTreeCheckpointer() as checkpointer:
        stored, skipped = checkpointer.metadata(folder.resolve()).item_metadata.tree, ocp.PLACEHOLDER

        def only_states(node: Any) -> Any:
            return {name: np.zeros(it.shape, np.uint32) for name, it in node.items()} if _is_state(node) else skipped

        wanted = jax.tree.map(only_states, stored, is_leaf=_is_state)
        if not any(map(_is_state, jax.tree.leaves(wanted, is_leaf=_is_state))):
            return
        as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), wanted)
        tree = checkpointer.restore(folder.resolve(), args=ocp.args.PyTreeRestore(wanted, restore_args=as_numpy))
    for keys, node in jax.tree.leaves_with_path(tree, is_leaf=_is_state):
        if _is_state(node):
            yield {"path": str(folder) + jax.tree_util.keystr(keys), **describe(Leaves(**node))}


def _is_state(node: Any) -> bool:
    return isinstance(node, Mapping) and set(node) == set(Leaves._fields)
