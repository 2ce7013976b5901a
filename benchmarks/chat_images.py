"""Conversations with images to packed batches, and comparisons with the processors of `transformers`."""

from __future__ import annotations

import importlib.util
import io
import json
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jax_loader as jl
from benchmarks.harness import NotRun, Setting, alone
from benchmarks.results import Figure, Result, ratio
from benchmarks.work import THREADS, listing
from tests import chats, image_chats
from tests.image_chats import QWEN, SIGLIP

_BUDGETS = {"tokens": 2048, "patches": 4096, "grid": 16}
_BATCH, _CONVERSATIONS = 2, 4096
_QWEN_TOKENS = "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"


def _shared(at: Setting) -> Path:
    if not ((folder := at.photos.parents[1]) / "chat").is_dir():
        raise NotRun("it needs the sample data")
    return folder


def _template(name: str) -> str:
    """One of those that `trl` ships."""
    if (spec := importlib.util.find_spec("trl")) is None:
        raise NotRun("trl is not installed")
    return (Path(str(spec.origin)).parent / f"chat_templates/{name}.jinja").read_text(encoding="utf-8")


def _qwen_folder(folder: Path) -> Path:
    """Qwen2.5-VL's template and special tokens, on SmolVLM's vocabulary, which anyone may download."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(chats.model_folder(image_chats.MODEL))
    tokenizer.add_tokens(list(_QWEN_TOKENS), special_tokens=True)
    tokenizer.chat_template = _template("qwen2_5_vl")
    shutil.rmtree(folder, ignore_errors=True)
    tokenizer.save_pretrained(folder)
    return folder


def _processor(model: Path | str, template: str) -> Any:
    from transformers import AutoTokenizer, Qwen2VLImageProcessor, Qwen2VLProcessor, Qwen2VLVideoProcessor

    pixels = {"shortest_edge": QWEN["min_patches"] * 14**2, "longest_edge": QWEN["max_patches"] * 14**2}
    token = "<image>" if template == "smolvlm" else "<|image_pad|>"
    images, tokenizer = Qwen2VLImageProcessor(size=pixels), AutoTokenizer.from_pretrained(model, image_token=token)
    return Qwen2VLProcessor(images, tokenizer, Qwen2VLVideoProcessor(), chat_template=_template(f"{template}_training"))


def _opened(image: bytes | str) -> Any:
    from PIL import Image
    from transformers.image_utils import load_image

    return load_image(Image.open(io.BytesIO(image) if isinstance(image, bytes) else image))


def _theirs(processor: Any, record: dict[str, Any]) -> dict[str, np.ndarray]:
    images = map(_opened, record["images"])
    messages = [
        it
        | {"content": [part | {"image": next(images)} if part["type"] == "image" else part for part in it["content"]]}
        for it in record["messages"]
    ]
    found = processor.apply_chat_template(
        messages, tokenize=True, return_dict=True, return_assistant_tokens_mask=True, return_tensors="pt"
    )
    return {
        "tokens": found["input_ids"][0].numpy().astype(np.int32),
        "loss_mask": found["assistant_masks"][0].numpy().astype(bool),
        "patches": found["pixel_values"].numpy() if record["images"] else np.zeros((0, 1176), np.float32),
        "grid": (found["image_grid_thw"][:, 1:].numpy() if record["images"] else np.zeros((0, 2))).astype(np.int32),
    }


def _compared(what: str, ours: list[Any], theirs: list[Any], settings: dict[str, Any]) -> list[Figure]:
    print(what, "has the digests", image_chats.digests(theirs, settings))
    pairs, names = list(zip(ours, theirs, strict=True)), sorted(theirs[0].keys() - {"patches"})
    others = sum(not all(np.array_equal(a[name], b[name]) for name in names) for a, b in pairs)
    levels = ([image_chats.levels(it["patches"], settings) for it in pair] for pair in pairs)
    largest = max(float(abs(a - b).max(initial=0)) for a, b in levels)
    return [
        Figure(f"{what}: records with other {', '.join(f'`{it}`' for it in names)}", others, at_most=0, unit=""),
        Figure(f"{what}: largest difference of a pixel, in levels of 255", round(largest, 3), at_most=1, unit=""),
    ]


def _differences(shared: Path, scratch: Path) -> list[Figure]:
    from transformers import Siglip2ImageProcessor

    figures, records = [], image_chats.sample_conversations(shared)
    models = {"qwen2_5_vl": _qwen_folder(scratch / "qwen"), "smolvlm": chats.model_folder(image_chats.MODEL)}
    for template, model in models.items():
        processor = _processor(model, template)
        theirs = [_theirs(processor, record) for record in records]
        for own in theirs:  # The marked template also covers the line break after a stop token, which is given.
            (breaks,) = (own["tokens"] == processor.tokenizer.encode("\n", add_special_tokens=False)[0]).nonzero()
            own["loss_mask"][breaks] &= np.append(own["loss_mask"], False)[breaks + 1]
        ours = list(jl.from_sequence(records).chat(model, patches=jl.vision.patches(**QWEN)))
        figures += _compared(f"`Qwen2VLProcessor`, {template} template", ours, theirs, QWEN)

    images, theirs = image_chats.sample_images(shared), []
    for found in (Siglip2ImageProcessor()(_opened(image), return_tensors="pt") for image in images):
        patches = found["pixel_values"][found["pixel_attention_mask"] > 0]
        theirs.append({"patches": patches.numpy(), "grid": found["spatial_shapes"].numpy()})
    ours = list(jl.from_sequence([{"image": image} for image in images]).map(jl.vision.patches(**SIGLIP)))
    return figures + _compared("`Siglip2ImageProcessor`", ours, theirs, SIGLIP)


def chat_images_reference(at: Setting) -> Result:
    return Result(alone(partial(_differences, _shared(at), at.scratch)))


def _counted(batches: Any) -> Iterator[int]:
    for batch in batches:
        yield int(np.count_nonzero(jax.block_until_ready(jax.device_put(batch))["grid"][..., 0]))


def ours(path: Path, model: Path) -> Iterator[int]:
    conversations = jl.read_manifest(path, files="images").shuffle().chat(model, patches=jl.vision.patches(**QWEN))
    loader = conversations.pack(_BUDGETS, overlong="drop").compiled(_BATCH)
    return _counted(batch for batch, _ in loader.iterate(loader.init()))


def _from_line(processor: Any, line: str) -> dict[str, np.ndarray]:
    import torch

    torch.set_num_threads(1)  # The loader's threads or processes use the cores.
    return _theirs(processor, json.loads(line))


def _fits(record: dict[str, np.ndarray]) -> bool:
    return all(len(record[name]) <= size for name, size in _BUDGETS.items())


def in_grain(path: Path, model: Path, threads: int, processes: int) -> Iterator[int]:
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    lines = grain.MapDataset.source(path.read_text().splitlines()).shuffle(0).repeat()
    records = lines.map(partial(_from_line, _processor(model, "qwen2_5_vl")))
    read = records.to_iter_dataset(grain.ReadOptions(threads, 8 * threads)).filter(_fits)
    lengths = _BUDGETS | {"loss_mask": _BUDGETS["tokens"]}
    batches = grain.experimental.FirstFitPackIterDataset(read, length_struct=lengths, num_packing_bins=4).batch(_BATCH)
    return _counted(batches.mp_prefetch(grain.MultiprocessingOptions(processes, 2)) if processes else batches)


def _rows(path: Path, model: Path, worker: int) -> Iterator[dict[str, np.ndarray]]:
    """A row is closed when the next conversation does not fit."""
    processor, lines, row = _processor(model, "qwen2_5_vl"), path.read_text().splitlines(), list[Any]()
    widths = _BUDGETS | {"loss_mask": _BUDGETS["tokens"]}
    for at in np.random.default_rng(worker).integers(len(lines), size=10**6):
        if not _fits(record := _from_line(processor, lines[at])):
            continue
        if any(sum(len(it[name]) for it in (*row, record)) > size for name, size in _BUDGETS.items()):
            packed = {
                name: np.zeros((size, *record[name].shape[1:]), record[name].dtype) for name, size in widths.items()
            }
            for name, out in packed.items():
                np.concatenate([it[name] for it in row], out=out[: sum(len(it[name]) for it in row)])
            yield packed
            row = []
        row.append(record)


def in_pytorch(path: Path, model: Path, workers: int) -> Iterator[int]:
    from torch.utils import data

    class Rows(data.IterableDataset):  # type: ignore[misc]
        def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
            return _rows(path, model, data.get_worker_info().id)

    loader = data.DataLoader(Rows(), _BATCH, num_workers=workers, multiprocessing_context="fork")
    return _counted({name: it.numpy() for name, it in batch.items()} for batch in loader)


def chat_images(at: Setting) -> Result:
    photos, texts = listing(at.photos)[0], json.loads((_shared(at) / "chat/alpaca_en_demo.json").read_text("utf-8"))
    lines = []
    for number in range(_CONVERSATIONS):
        own = [
            str(Path(photos[(3 * number + n) % len(photos)]).resolve()) for n in range((0, 1, 1, 1, 2, 3)[number % 6])
        ]
        text = texts[number % len(texts)]
        lines.append(json.dumps(image_chats.conversation(own, number, text["instruction"], text["output"])))
    (path := at.scratch / "image_chats.jsonl").write_text("\n".join(lines))
    model = alone(partial(_qwen_folder, at.scratch / "qwen"))
    peers = {
        "With the processor: Grain, threads": partial(in_grain, path, model, THREADS, 0),
        "With the processor: Grain, processes": partial(in_grain, path, model, 0, THREADS),
        "With the processor: PyTorch, workers": partial(in_pytorch, path, model, THREADS),
    }
    # A round is long enough to include the planning of a window.
    rates = at.interleaved({"jax_loader": partial(ours, path, model), **peers}, 4)
    return Result([ratio(rates, "jax_loader", "With the processor", 2)], rates, "images")
