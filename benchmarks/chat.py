"""Conversations to packed batches, packing under two budgets, and comparisons with `transformers` and TRL."""

from __future__ import annotations

import json
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np

import jax_loader as jl
from benchmarks.chat_images import chat_images, chat_images_reference
from benchmarks.harness import NotRun, Setting, alone
from benchmarks.results import Figure, Result, ratio
from benchmarks.work import THREADS
from tests import chats

_LENGTH, _BATCH, _COPIES = 2048, 8, 4
_FIELDS = "tokens", "loss_mask"
_BUDGETS = {"inputs": 512, "targets": 128}
_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
_MODEL = chats.MODELS[1]  # It marks the assistant's turns, so `transformers` gives a mask too.


def _folder(at: Setting) -> Path:
    if not (folder := at.photos.parents[1] / "chat").is_dir():
        raise NotRun("it needs the sample conversations")
    return folder


def conversations(folder: Path) -> Iterator[dict[str, Any]]:
    """The sample data as `transformers` takes it, converted without jax_loader."""
    for name, field in chats.FILES:
        text = (folder / name).read_text(encoding="utf-8")
        for record in map(json.loads, text.splitlines()) if name.endswith("l") else json.loads(text):
            if "instruction" in record:
                prompt = "\n".join(filter(None, [record["instruction"], record["input"]]))
                turns = [("user", prompt), ("assistant", record["output"])]
            elif "conversations" in record:
                turns = [(_ROLES[turn["from"]], turn["value"]) for turn in record["conversations"]]
            else:
                turns = [(turn["role"], "".join(part["value"] for part in turn["content"])) for turn in record[field]]
            messages = [{"role": role, "content": content} for role, content in turns]
            yield {"messages": messages, "tools": json.loads(record.get("tools", "[]")) or None}


def _theirs(tokenizer: Any, record: dict[str, Any]) -> dict[str, np.ndarray]:
    masks = "endgeneration" in tokenizer.chat_template
    found = tokenizer.apply_chat_template(record["messages"], tools=record["tools"], return_assistant_tokens_mask=masks)
    mask = {"loss_mask": np.array(found["assistant_masks"], np.int32)} if masks else {}
    return {"tokens": np.array(found["input_ids"], np.int32), **mask}


def _differences(folder: Path, model: str) -> list[Figure]:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    mock.patch("transformers.utils.chat_template_utils.datetime", now=lambda: chats.DATE).start()
    automatic = AutoTokenizer.from_pretrained(files := chats.model_folder(model))
    counts: Counter[str] = Counter()
    exact = f"{files}/tokenizer.json", PreTrainedTokenizerFast.from_pretrained(files)
    for given, reference in exact, (automatic, automatic), (files, automatic):
        theirs, ours = [_theirs(reference, record) for record in conversations(folder)], chats.rendered(folder, given)
        for name in theirs[0]:
            counts[name] += sum(not np.array_equal(a[name], b[name]) for a, b in zip(ours, theirs, strict=True))
    print(model, "has the digests", [chats.digest_of(record[name] for record in theirs) for name in counts])
    figures = [Figure(f"{model}: conversations with other `{it}`", counts[it], at_most=0, unit="") for it in counts]
    return [*figures, _pair_differences(folder, model, automatic)]


def _pair_differences(folder: Path, model: str, tokenizer: Any) -> Figure:
    """Against the step in which `DPOTrainer` tokenizes its dataset, which needs no model."""
    import datasets
    from accelerate import PartialState
    from trl import DPOTrainer

    PartialState()
    trainer, options = mock.Mock(_tokenizer=tokenizer), mock.Mock(dataset_num_proc=None, max_length=None)
    theirs = [
        row[f"{name}_ids"]
        for layout in chats.pairs(folder)
        for row in DPOTrainer._prepare_dataset(trainer, datasets.Dataset.from_list(layout), tokenizer, options, "train")
        for name in ("prompt", "chosen", "rejected")
    ]
    print(model, "has the digest of pairs", chats.digest_of(theirs))
    ours = chats.preferred(folder, chats.model_folder(model))
    count = sum(not np.array_equal(a, b) for a, b in zip(ours, theirs, strict=True))
    return Figure(f"{model}: prompts and completions that differ from TRL's", count, at_most=0, unit="")


def chat_reference(at: Setting) -> Result:
    return Result([figure for model in chats.MODELS for figure in alone(partial(_differences, _folder(at), model))])


def _packed(source: jl.Source) -> jl.Loader:
    return source.shuffle().pack(_LENGTH, strategy="best_fit", overlong="truncate").compiled(_BATCH)


def _tokens(batches: Any, segment_ids: str) -> Iterator[int]:
    for batch in batches:
        yield int(np.count_nonzero(jax.block_until_ready(jax.device_put(batch))[segment_ids]))


def _chatted(path: Path) -> jl.Source:
    return jl.read_manifest(path).chat(chats.model_folder(_MODEL), date=chats.DATE)


def first_use(path: Path) -> Iterator[int]:
    """Nothing is kept from one epoch to the next, so every epoch costs what the first does."""
    loader = _packed(_chatted(path))
    return _tokens((batch for batch, _ in loader.iterate(loader.init())), "segment_ids")


def cached(path: Path) -> Iterator[int]:
    loader = _packed(_chatted(path).cache(path.with_suffix(".cache")))
    return _tokens((batch for batch, _ in loader.iterate(loader.init())), "segment_ids")


def _truncated(tokenizer: Any, line: str) -> dict[str, np.ndarray]:
    record = json.loads(line)
    found = _theirs(tokenizer, {**record, "tools": json.loads(record["tools"]) or None})
    return {name: values[:_LENGTH] for name, values in found.items()}


def in_grain(path: Path, threads: int, processes: int) -> Iterator[int]:
    import grain
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(chats.model_folder(_MODEL))
    records = (
        grain.MapDataset.source(path.read_text().splitlines()).shuffle(0).repeat().map(partial(_truncated, tokenizer))
    )
    return _grain_batches(records, threads, processes)


def _grain_batches(records: Any, threads: int, processes: int) -> Iterator[int]:
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    lengths = dict.fromkeys(_FIELDS, _LENGTH)
    read = records.to_iter_dataset(grain.ReadOptions(threads, 32 * threads))
    batches = grain.experimental.FirstFitPackIterDataset(read, length_struct=lengths, num_packing_bins=32).batch(_BATCH)
    batches = batches.mp_prefetch(grain.MultiprocessingOptions(processes, 4)) if processes else batches
    return _tokens(batches, "tokens_segment_ids")


class _Tokenized:
    """Conversations that were tokenised beforehand, as slices of one memory-mapped file for each field."""

    def __init__(self, folder: Path) -> None:
        self._fields = {name: np.asarray(np.load(folder / f"{name}.npy", "r")) for name in _FIELDS}
        self._bounds = np.load(folder / "bounds.npy").tolist()

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        return {name: values[self._bounds[index] : self._bounds[index + 1]] for name, values in self._fields.items()}


def _write_tokenized(path: Path) -> None:
    """The tokens of our cache, already truncated, in files beside it."""
    records = list(_chatted(path).cache(path.with_suffix(".cache")))
    for name in _FIELDS:
        np.save(path.with_name(name), np.concatenate([record[name][:_LENGTH] for record in records]))
    np.save(path.with_name("bounds"), np.cumsum([0, *(len(record["tokens"][:_LENGTH]) for record in records)]))


def cached_in_grain(folder: Path, processes: int) -> Iterator[int]:
    import grain

    return _grain_batches(grain.MapDataset.source(_Tokenized(folder)).shuffle(0).repeat(), 0, processes)


def _pairs() -> list[dict[str, np.ndarray]]:
    rng = np.random.default_rng(0)
    sizes = {name: rng.lognormal(np.log(size / 6), 0.7, 20_000).clip(1, size) for name, size in _BUDGETS.items()}
    return [{name: np.ones(int(sizes[name][at]), np.int32) for name in _BUDGETS} for at in range(20_000)]


def _fills() -> list[float]:
    import grain

    read = grain.MapDataset.source(_pairs()).shuffle(0).to_iter_dataset(grain.ReadOptions(0, 0))
    theirs = [
        grain.experimental.FirstFitPackIterDataset(read, length_struct=_BUDGETS, num_packing_bins=it)
        for it in (32, 180)
    ]
    packed = [jl.from_sequence(_pairs()).shuffle().pack(_BUDGETS), *theirs]
    return [
        100 * np.mean([np.mean(row[f"{name}_segment_ids"] > 0) for row in it for name in _BUDGETS]) for it in packed
    ]


def _restores(path: Path, rounds: int) -> list[float]:
    """From a new loader to its first batch, at step 10**6 over step 0."""
    source = _chatted(path).cache(path.with_suffix(".cache")).shuffle().pack(_LENGTH)

    def seconds(tree: Any) -> float:
        began = time.perf_counter()
        with source.compiled(_BATCH) as loader:
            jax.block_until_ready(loader.step(loader.restore(tree)))
            return time.perf_counter() - began

    loader = source.compiled(_BATCH)
    early, late = (jax.tree.map(np.array, loader.seek(loader.init(), step=step)) for step in (0, 10**6))
    return [seconds(late) / seconds(early) for _ in range(5 * rounds)]


def _write_conversations(at: Setting) -> Path:
    lines = [json.dumps({**it, "tools": json.dumps(it["tools"] or [])}) for it in conversations(_folder(at))]
    path = at.scratch / "chat.jsonl"
    if not path.exists():  # Writing it again would make its cache stale.
        path.write_text("\n".join(lines * _COPIES))
    return path


def chat(at: Setting) -> Result:
    path, fresh = _write_conversations(at), "jax_loader, first use"
    settings = {"no threads": (0, 0), "threads": (THREADS, 0), "processes": (0, THREADS)}
    peers = {f"Grain, {name}": partial(in_grain, path, *counts) for name, counts in settings.items()}
    rates = at.race({fresh: partial(first_use, path), **peers})
    ours, few, many = alone(_fills)
    figures = [
        ratio(rates, fresh, "Grain", 2),
        Figure("Fill under two budgets, Grain's first fit with 32 bins", few, unit="%"),
        Figure("The same with 180 bins, which hold as many records as our window", many, unit="%"),
        Figure("Our fill", ours, at_least=round(max(few, many), 1), unit="%"),
        Figure.of(
            "First batch after a restore at step 10⁶ / at step 0",
            alone(partial(_restores, path, at.rounds)),
            at_most=1.5,
        ),
    ]
    return Result(figures, rates, "tokens")


def cached_chat(at: Setting) -> Result:
    path, ours = _write_conversations(at), "jax_loader, from `.cache`"
    alone(partial(_write_tokenized, path))
    settings = {"no threads": 0, "processes": THREADS}
    peers = {f"Grain, {name}": partial(cached_in_grain, path.parent, count) for name, count in settings.items()}
    rates = at.race({ours: partial(cached, path), **peers})
    return Result([ratio(rates, ours, "Grain", 1)], rates, "tokens")


SUITES = {suite.__name__: suite for suite in (chat, cached_chat, chat_reference, chat_images, chat_images_reference)}
