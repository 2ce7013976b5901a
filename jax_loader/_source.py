"""`Source`, the value that users chain on. Each method hands over to a node."""

from __future__ import annotations

import datetime
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, overload

import jax
import numpy as np

from jax_loader._base.checks import field_names
from jax_loader._base.columns import Record
from jax_loader._base.pool.backend import Backend
from jax_loader._cache.caching import Request, cached
from jax_loader._cache.models.node import mapped_batches
from jax_loader._images.recoding import Sides
from jax_loader._loader import pickling
from jax_loader._loader.loader import Loader
from jax_loader._loader.settings import Settings
from jax_loader._nodes.buckets.build import bucketed
from jax_loader._nodes.buckets.table import Rule
from jax_loader._nodes.chat.images import Patcher
from jax_loader._nodes.chat.node import Chat
from jax_loader._nodes.chat.preferences import Preferences
from jax_loader._nodes.exclude import Exclude
from jax_loader._nodes.explode import Explode
from jax_loader._nodes.filter import filtered
from jax_loader._nodes.group import Group
from jax_loader._nodes.leaves.leaf import Leaf
from jax_loader._nodes.leaves.reader import Reader
from jax_loader._nodes.map import Map, RandomMap
from jax_loader._nodes.pack.settings import Packing
from jax_loader._nodes.pad import Pad
from jax_loader._nodes.passes import Version, checked_version
from jax_loader._nodes.patches.nodes import patches
from jax_loader._nodes.runs.repeat import repeated
from jax_loader._nodes.sample import sampled
from jax_loader._nodes.select import Rename, Select
from jax_loader._nodes.shuffle import Shuffle
from jax_loader._nodes.split.node import split
from jax_loader._nodes.split.sides import Request as SplitRequest
from jax_loader._nodes.statistics.scan import statistics
from jax_loader._nodes.stripes.steps import packed
from jax_loader._nodes.subset import subset
from jax_loader._nodes.take import taken
from jax_loader._nodes.tokenize import Tokenize
from jax_loader._nodes.window.goals import windows
from jax_loader._plan import graph as drawing
from jax_loader._plan.graph import classes_of
from jax_loader._plan.layout import checked_sharding
from jax_loader._plan.node import Node
from jax_loader._plan.probe import fields_of, known_length, record_at, records_of
from jax_loader._state.keys import seed_number
from jax_loader._transform.graph import Transform
from jax_loader._transform.recording import co_source
from jax_loader._views.summaries import source_html


class Source:
    """An immutable description of a stream of records. A record is a dict of arrays, numbers, `bytes` and `str`.

    In a field's name, `/` separates the levels of nested dicts, and `"obs"` stands for every field under it.

    An indexed source has random access: `len(source)`, `source[i]`, `source[a:b]` and `source[indices or mask]` work.
    A stream, such as that of `from_iterable`, is read in order. A `for` loop over either gives records.

    A `transform` may call a second source, as in `backgrounds()`, to get a dict with one of its rows for each row of
    the batch. That co-source goes through its own epochs.
    """

    autograph_info__ = None  # Keeps DALI from rewriting `__call__`, and all the code that it reaches.

    def __init__(self, node: Node) -> None:
        self._node = node

    @property
    def _indexed(self) -> Node:
        """For a step that needs an index. Packed rows can get one."""
        return self._node.as_index() or self._node

    @property
    def classes(self) -> list[str] | None:
        """The names that the labels stand for, if the data has any."""
        return None if (names := classes_of(self._node)) is None else list(names)

    def shuffle(
        self,
        *,
        seed: int | jax.Array | None = None,
        block: int | Literal["auto"] | None = None,
        stripes: int | None = None,
        batch_size: int | None = None,
    ) -> Source:
        """Shuffles all the records, in a new order for each epoch. It needs no buffer, and O(1) memory.

        Args:
            seed: Used instead of the loader's seed. Sources of one length with the same `seed` get the same order.
            block: Shuffles runs of this many records, then the rows of every 8 runs, so that reads stay local. For
                chunked arrays it defaults to the rows in a chunk, and `False` gives a global shuffle. `"auto"` takes
                the data's own blocks: compressed shards, row groups, chunks, or some megabytes of records.
            stripes: With `block` and `batch_size`: cuts each batch into this many runs of rows, each fed by blocks of
                its own, so that a host fetches only its share. Use a multiple of the most hosts that the job may have.
                With `"auto"` it is chosen from `batch_size`, and `mix` and `pack` keep the stripes.
            batch_size: The global batch size that `stripes` are laid out for. Any other gives the same stream, but
                more is fetched.

        Example:
            >>> order = [int(record["x"]) for record in jl.from_arrays({"x": np.arange(8)}).shuffle()]
            >>> order == sorted(order), sorted(order)
            (False, [0, 1, 2, 3, 4, 5, 6, 7])
        """
        return Source(Shuffle(self._indexed, seed, block, stripes, batch_size))

    def split(
        self,
        shares: Mapping[str, float],
        *,
        seed: int | jax.Array = 0,
        stable: bool | Literal["origin"] | None = None,
        by: str | None = None,
        stratify: str | None = None,
        allow_overlap: bool = False,
        version: Version = None,
    ) -> dict[str, Source]:
        """Divides the records at random into a dict of sources, each in the order in which it is stored.

        A hash of each record's name, such as its file's, or else of its content, chooses its part. So a record stays in
        its part as the data grows, equal records share a part, and the shares are approximate. Rows that come from one
        record, episode or sequence share a part too.

        Args:
            shares: Each part's share of the records, by name. They add up to 1.
            seed: Chooses the members.
            stable: `False` gives exact shares by position, without reading anything. Adding or removing one record then
                draws all the parts anew. `"origin"` hashes each record's file name and row number, and reads no
                content.
            by: Records with the same value of this field, such as a patient or a speaker, go to the same part.
            stratify: The records with each value of this field are divided in exactly the given shares. A new record
                can then move one other across each boundary.
            allow_overlap: Splits single rows even where they share data, as windows do. The parts then overlap.
            version: A cache key for the stored pass, as in `filter`.

        Example:
            >>> parts = jl.from_arrays({"x": np.arange(1000)}).split({"train": 0.9, "val": 0.1})
            >>> len(parts["train"]) + len(parts["val"]), round(len(parts["val"]), -2)
            (1000, 100)
        """
        request = SplitRequest(shares, seed_number(seed), stable, by, stratify, allow_overlap, checked_version(version))
        parts = split(self._indexed, request)
        return {name: Source(node) for name, node in parts.items()}

    def exclude(self, indices: Any) -> Source:
        """Skips these records. It follows `shuffle`, and a state still resumes if the set changes between runs.

        Args:
            indices: The records' numbers before the shuffle, a boolean mask over those, or their `Origin`s.

        Example:
            >>> source = jl.from_arrays({"x": [10, 11, 12, 13]}).shuffle().exclude([1, 2])
            >>> sorted(int(record["x"]) for record in source)
            [10, 13]
        """
        return Source(Exclude(self._indexed, indices))

    def sample(self, weights: Any = None, *, balance: str | None = None, version: Version = None) -> Source:
        """Draws records with replacement, without end. A draw depends only on the seed and its place in the stream.

        Args:
            weights: One for each record. They need not add up to 1.
            balance: In place of weights: every value of this field is equally likely.
            version: A cache key for the stored pass, as in `filter`.
        """
        return Source(sampled(self._indexed, weights, balance, checked_version(version)))

    def explode(self, *fields: str, version: Version = None) -> Source:
        """Turns each record into one row for each element along these fields' first axis.

        The other fields are repeated, and the new field `parent` is the record's number.

        After a `map` that returns lists, this is one-to-many. `version` is as for `filter`.

        Example:
            >>> rows = jl.from_sequence([{"x": [1, 2]}, {"x": [3]}]).explode("x")
            >>> [(int(row["parent"]), int(row["x"])) for row in rows]
            [(0, 1), (0, 2), (1, 3)]
        """
        return Source(Explode(self._indexed, fields, checked_version(version)))

    def patches(
        self,
        shape: int | Sequence[int],
        *,
        stride: int | Sequence[int] | None = None,
        fields: Sequence[str] | None = None,
        version: Version = None,
    ) -> Source:
        """Crops a patch from each record's arrays, along their leading axes. `patch_start` says where it lies.

        An image and its mask get the same patch. From Zarr, HDF5 and xarray, only the chunks that it touches are read.

        To cut images into a vision transformer's patches, use `jl.vision.patches` instead.

        Args:
            shape: The patch's size along each leading axis. Further axes, such as channels, stay whole.
            stride: Gives all the patches of a grid with this spacing, the last ones moved back to end with the array.
                Without it, each row has one patch, drawn by the seed and the row's place.
            fields: The arrays to cut. By default, all that have enough axes. Other fields stay whole.
            version: A cache key, as in `filter`, for the stored pass that counts the patches of a grid.

        Example:
            >>> tiles = jl.from_arrays({"scan": np.zeros((1, 8, 8))}).patches((4, 4), stride=4)
            >>> len(tiles), tiles[3]["scan"].shape, tiles[3]["patch_start"].tolist()
            (4, (4, 4), [4, 4])
        """
        return Source(patches(self._node, shape, stride, fields, checked_version(version)))

    def window(
        self,
        offsets: int | Iterable[Any] | Mapping[str, Any],
        *,
        stride: int = 1,
        by: str | None = None,
        edge: Literal["drop", "repeat"] = "drop",
        cross_boundaries: bool = False,
        version: Version = None,
    ) -> Source:
        """Makes sliding windows: each row holds neighbouring records, stacked along a new first axis.

        No window crosses the end of an episode, of an exploded record or of a source in a `concat`, nor a gap in a time
        coordinate or one that `filter` or `split` left.

        Args:
            offsets: A length or offsets for all fields, or a dict such as `{"image": [-1, 0], "action": range(16)}`.
                Fields that a dict leaves out come from the row itself. A table of offsets gives two new axes, and
                `{"goal": jl.future("image")}` adds a field from a later row.
            stride: Records from one row to the next.
            by: No window crosses a change in this field either.
            edge: `"drop"` leaves out rows that lack a neighbour. `"repeat"` repeats the end record for them, and adds
                `<field>_valid`.
            cross_boundaries: Lets windows cross those ends and gaps. They still stop where `by` changes.
            version: A cache key for the stored pass, as in `filter`.

        Example:
            >>> windows = jl.from_arrays({"x": np.arange(4)}).window(3)
            >>> [row["x"].tolist() for row in windows]
            [[0, 1, 2], [1, 2, 3]]
        """
        return Source(windows(self._indexed, offsets, stride, by, edge, cross_boundaries, checked_version(version)))

    def group(
        self,
        field: str,
        size: int,
        *,
        remainder: Literal["drop", "repeat"] | None = None,
        keep_runs: bool = True,
        version: Version = None,
    ) -> Source:
        """Orders shuffled records in runs of `size` consecutive rows that have the same value of `field`.

        To have whole batches share a value, use `bucket`. To sort rows by length, use `pad(group=)`.

        Args:
            field: Such as an aspect bucket, a task or an identity.
            size: Rows in a run.
            remainder: What to do with the records of a value that are too few to fill a last run. `"drop"` leaves them
                out, and they are different ones in each epoch. `"repeat"` fills their run with other records of that
                value. The default drops them, but raises an error if some records would then never come.
            keep_runs: Later steps must keep the runs whole: `mix` does, and steps that cannot are refused. `False` lets
                them break runs up.
            version: A cache key for the stored pass, as in `filter`.

        Example:
            >>> source = jl.from_arrays({"task": [0, 1, 0, 1, 0, 1, 0, 1]}).shuffle().group("task", 2)
            >>> tasks = [int(record["task"]) for record in source]
            >>> tasks[0::2] == tasks[1::2]
            True
        """
        return Source(Group(self._indexed, field, size, remainder, keep_runs, checked_version(version)))

    def bucket(
        self, by: str | Callable[[Record], Any], edges: Iterable[float] | None = None, *, version: Version = None
    ) -> Source:
        """Sorts records into buckets, so that every batch comes from one. It follows `shuffle` or `mix`.

        Each bucket may have its own batch size and transform in `compiled`.

        Buckets come in proportion and in random order. One pass finds every record's value, and is stored.

        Args:
            by: A field, or a pure function of the record. For a field, the pass reads no other.
            edges: The buckets' upper limits. A record goes to the smallest edge that is at least its value. Without
                edges, each value is a bucket: a number, text or a tuple. There may be up to 1,024 buckets.
            version: A cache key for the stored pass, as in `filter`.

        Example:
            >>> clips = jl.from_arrays({"seconds": [1.5, 7.0, 3.2, 2.4, 6.1, 3.9]}).shuffle().bucket("seconds", [4, 8])
            >>> [spec["seconds"].shape for spec in clips.compiled({4: 4, 8: 2}).specs]
            [(4,), (2,)]
        """
        return Source(bucketed(self._node, Rule(by, edges, checked_version(version))))

    def repeat_each(self, n: int, *, keep_runs: bool = True) -> Source:
        """Repeats each row `n` times in a row. Later random steps, and the transform, draw anew for each copy.

        Args:
            n: Copies of each row.
            keep_runs: As for `group`.

        Example:
            >>> [int(record["prompt"]) for record in jl.from_arrays({"prompt": [7, 8]}).repeat_each(3)]
            [7, 7, 7, 8, 8, 8]
        """
        return Source(repeated(self._node, n, keep_runs))

    def map(self, fn: Callable[[Record], Mapping[str, Any]] | Patcher) -> Source:
        """Replaces each record with `fn(record)`, a dict. `fn` must be pure; for randomness, use `random_map`.

        It runs in Python, on a thread pool, and only for this host's rows.

        `fn` may also be `jl.vision.patches(...)`.

        Example:
            >>> source = jl.from_sequence([{"text": "Hello"}]).map(lambda record: {"text": record["text"].lower()})
            >>> source[0]
            {'text': 'hello'}
        """
        return Source(fn.as_step(self._node) if isinstance(fn, Patcher) else Map(self._node, fn))

    def random_map(self, fn: Callable[[Record, np.random.Generator], Mapping[str, Any]]) -> Source:
        """Replaces each record with `fn(record, rng)`, where `rng` is a `numpy.random.Generator`.

        Its draws depend only on the seed and the record's place in the stream, so a resumed run repeats them.

        Example:
            >>> noisy = jl.from_arrays({"x": [0.0]}).random_map(lambda record, rng: {"x": record["x"] + rng.normal()})
            >>> float(noisy[0]["x"]) == float(noisy[0]["x"]) != 0
            True
        """
        return Source(RandomMap(self._node, fn))

    def map_batches(
        self,
        fn: Callable[[dict[str, Any]], Mapping[str, Any]],
        batch_size: int | Mapping[Any, int],
        *,
        transform: Transform | Mapping[Any, Transform] | None = None,
        keep: str | Sequence[str] = (),
        deterministic: bool = True,
    ) -> Source:
        """Replaces each record with its row of `fn(batch)`. Follow it with `.cache`, so that a model runs only once.

        Args:
            fn: From a dict of NumPy arrays to a dict of arrays, such as a jitted model. Each process calls it alone, so
                it may use only this host's devices. A row's result must not depend on the other rows.
            batch_size: The rows in every call. A short batch is filled with copies, so a jitted `fn` compiles once.
            transform: Makes the batch, as in `compiled`, on the CPU. After `bucket`, it and `batch_size` may be dicts
                by bucket.
            keep: Fields that bypass `fn`, and stay in the record unchanged: text, bytes, 64-bit ids, ragged rows.
            deterministic: `fn` is tried at first use, and refused if a record's result depends on its batch. `False`
                allows that.

        Example:
            >>> squares = jl.from_arrays({"x": [1, 2, 3]}).map_batches(lambda batch: {"y": batch["x"] ** 2}, 2)
            >>> [int(record["y"]) for record in squares]
            [1, 4, 9]
        """
        kept = field_names("keep", keep)
        return Source(mapped_batches(self._node, fn, batch_size, transform, kept, bool(deterministic)))

    def filter(self, fn: Callable[[Record], Any], *, version: Version = None) -> Source:
        """Keeps the records for which `fn(record)` is true.

        On an indexed source, one pass over the records at first use builds a new index. That pass is stored in the
        cache folder under a fingerprint of the data and of `fn`, so later runs skip it.

        Args:
            fn: It must be pure.
            version: A cache key of your own for the stored pass. It is needed only if `fn` uses something that cannot
                be fingerprinted, such as a file. Change it when that changes.

        Example:
            >>> even = jl.from_arrays({"x": np.arange(6)}).filter(lambda record: record["x"] % 2 == 0)
            >>> [int(record["x"]) for record in even]
            [0, 2, 4]
        """
        return Source(filtered(self._node, fn, checked_version(version)))

    def select(self, *names: str) -> Source:
        """Keeps these fields. The others are not read."""
        return Source(Select(self._node, names))

    def rename(self, names: Mapping[str, str]) -> Source:
        """Renames fields, given as `{"old": "new"}`."""
        return Source(Rename(self._node, names))

    def take(self, n: int) -> Source:
        """Makes each epoch `n` rows long.

        A source of known length gives the first `n` rows of each of its epochs. A stream of unknown length or an
        endless one, such as a `mix`, gives its next `n` rows.
        """
        return Source(taken(self._node, n))

    def tokenize(
        self,
        tokenizer: Any,
        *,
        field: str = "text",
        bos: int | None = None,
        eos: int | None = None,
        stored_truncation: bool = False,
    ) -> Source:
        """Replaces the text in `field` with `tokens`.

        Args:
            tokenizer: A Hugging Face tokenizer, or a function from one text to its ids. The tokenizer adds no special
                tokens, and its stored padding and truncation are ignored.
            field: Text, or UTF-8 bytes.
            bos: An id to put before each document.
            eos: An id to put after each document.
            stored_truncation: Cuts each document to the length that the tokenizer stores. `stats` counts those cut.

        Example:
            >>> source = jl.from_sequence([{"text": "hi"}]).tokenize(lambda text: list(text.encode()), eos=0)
            >>> source[0]["tokens"].tolist()
            [104, 105, 0]
        """
        return Source(Tokenize(self._node, tokenizer, field, bos, eos, stored_truncation))

    def chat(
        self,
        tokenizer: Any,
        *,
        field: str | Sequence[str] = "messages",
        template: str | None = None,
        train_on: Literal["assistant", "last", "all"] = "assistant",
        into: str | None = None,
        variables: Mapping[str, Any] | None = None,
        date: datetime.date | None = None,
        allow_dropped: str | Sequence[str] = (),
        prompt_only: bool = False,
        verbatim: bool = False,
        images: str | None = None,
        patches: Patcher | None = None,
        image_token: str | None = None,
    ) -> Source:
        """Replaces a conversation with `tokens` and `loss_mask`, by the model's own chat template.

        Args:
            tokenizer: A Hugging Face tokenizer, or a model's folder, which gives the tokens of its `AutoTokenizer`.
                The path of the folder's `tokenizer.json` uses that file exactly as it is.
            field: The messages. Records without `messages` may have ShareGPT's `conversations` or Alpaca's columns.
                Several fields are joined, such as `("prompt", "chosen")`.
            template: Jinja text, or the name of one of the model's templates.
            train_on: The mask covers what the model generates, through the token on which it stops, in every turn or
                the last. `"all"` covers every token.
            into: `"chosen"` gives `chosen/tokens` and `chosen/loss_mask`.
            variables: For the template, such as `{"enable_thinking": False}`. A record's `chat_template_kwargs`
                override them.
            date: The date to write, for a template that writes today's. Such a template is refused without it.
            allow_dropped: The parts of a conversation that the template may leave out: `"system"`, `"tools"`,
                `"tool_calls"`, `"tool_results"`, `"reasoning"` or `"content"`. Any other loss is an error. `stats`
                counts these conversations as truncated.
            prompt_only: Gives only `tokens`: the conversation before its last answer, then the generation prompt.
            verbatim: Gives the template the messages as they are stored. Arguments in JSON text are not parsed, a
                repeated prompt stays, and `function_call`, `train` and `chat_template_kwargs` are ignored.
            images: The field with a record's image, or a list of them. By default `images` or `image`.
            patches: `jl.vision.patches(...)`. Each image part or `<image>` mark then becomes a placeholder token for
                each of its image's patches, and the record gets `patches` and `grid`.
            image_token: The placeholder, such as `"<image>"`. By default, the one that the template writes.
        """
        fields = field_names("field", field)
        options = template, train_on, into, variables, date, allow_dropped, prompt_only, verbatim
        return Source(Chat(self._node, tokenizer, fields, *options, images, patches, image_token))

    def preferences(
        self,
        tokenizer: Any,
        *,
        max_prompt: int | None = None,
        max_completion: int | None = None,
        template: str | None = None,
        variables: Mapping[str, Any] | None = None,
        date: datetime.date | None = None,
        allow_dropped: str | Sequence[str] = (),
    ) -> Source:
        """Replaces a preference pair with the tokens `prompt`, `chosen` and `rejected`, as TRL's `DPOTrainer` does.

        The two completions share the one prompt, and do not repeat it.

        Args:
            tokenizer: As for `chat`.
            max_prompt: Keeps only the last so many tokens of the prompt. `stats` counts the pairs that are cut.
            max_completion: Keeps only the first so many tokens of each completion.
            template: As for `chat`. Pairs of plain text go through a template only if one is named here.
            variables: As for `chat`.
            date: As for `chat`.
            allow_dropped: As for `chat`.
        """
        return Source(
            Preferences(self._node, tokenizer, max_prompt, max_completion, template, variables, date, allow_dropped)
        )

    def pad(
        self,
        length: int | Mapping[str, Any],
        *,
        value: float | Mapping[str, float] = 0,
        fields: Sequence[str] | None = None,
        truncate: bool = False,
        buckets: Sequence[int] | None = None,
        group: int | None = None,
        side: Literal["right", "left"] = "right",
        keep_ends: bool = True,
        targets: bool = False,
    ) -> Source:
        """Pads the first axis of ragged fields to `length`, and adds `<field>_length` for each.

        Args:
            length: The length of every row, or a dict of lengths by field.
            value: The padding, or a dict of it by field. Integer `labels` get -100 unless the dict names them.
            fields: The fields to pad. By default, all that hold arrays or lists of numbers.
            truncate: `True` cuts longer rows. By default they are bad records. In `pack`, `overlong=` decides this.
            buckets: Shorter lengths to pad to. Each global batch gets the shortest that holds its rows, and
                `loader.specs` lists the shapes. The batch size stays the same; `Source.bucket` can vary it.
            group: A number of rows. Each run of so many is sorted by length first, so that more batches fit a short
                bucket. It is unrelated to `Source.group`.
            side: Where the padding goes, and where `truncate` cuts. `"left"` suits generation.
            keep_ends: A row that is cut keeps the `eos` or `bos` that `tokenize` added.
            targets: As for `pack`.

        Example:
            >>> row = jl.from_sequence([{"tokens": [5, 6]}]).pad(4)[0]
            >>> row["tokens"].tolist(), int(row["tokens_length"])
            ([5, 6, 0, 0], 2)
        """
        return Source(Pad(self._node, length, value, fields, truncate, buckets, group, side, keep_ends, targets))

    def pack(
        self,
        length: int | Mapping[str, Any],
        *,
        strategy: Literal["concat", "best_fit"] = "concat",
        overlong: Literal["error", "truncate", "split", "drop"] = "error",
        window: int = 1024,
        max_segments: int | None = None,
        value: float | Mapping[str, Any] = 0,
        bos: int | None = None,
        keep_ends: bool = True,
        targets: bool = False,
        version: Version = None,
    ) -> Source:
        """Packs documents into rows of `length` tokens, and adds `segment_ids` and `positions`.

        `segment_ids` numbers the documents of a row from 1, and is 0 on padding.

        Rows packed from an unshuffled indexed source have an index, so they can be counted and shuffled.

        Args:
            length: Tokens in a row. All fields are packed in the same way, and a field with one number for each
                document has it repeated for each token. A dict such as `{"inputs": 512, "targets": 128}` gives each
                field its own budget, and its own `<field>_segment_ids` and `<field>_positions`.
            strategy: `"concat"` fills every row, and continues a document in the next. `"best_fit"` keeps documents
                whole, and is implied by budgets, by images and by `max_segments`.
            overlong: What `"best_fit"` does with a document longer than a row: `"error"`, `"truncate"`, `"split"` or
                `"drop"`. In `pad`, `truncate=` decides this.
            window: Documents planned at once. A resume rereads at most this many.
            max_segments: The most records in a row. A field with one number for each record then has this length, and
                is not repeated for each token.
            value: As for `pad`.
            bos: An id to put before the rest of a document that an earlier row began.
            keep_ends: As for `pad`.
            targets: Adds `targets`, the next token of the same document, even where that lies in the next row.
                `loss_mask` then says which targets carry loss, and is added if the records have none.
            version: A cache key for the documents' lengths. Change it when you change what your functions do. With it,
                a single process measures every document once and stores the lengths, so that planning reads none.
                Several hosts share the lengths that they measure, even if your functions cannot be fingerprinted.

        Example:
            >>> row = jl.from_sequence([{"tokens": [1, 2, 3]}, {"tokens": [4, 5, 6]}]).pack(5)[0]
            >>> row["tokens"].tolist(), row["segment_ids"].tolist(), row["positions"].tolist()
            ([1, 2, 3, 4, 5], [1, 1, 1, 2, 2], [0, 1, 2, 0, 1])
        """
        packing = Packing(
            self._node,
            length,
            strategy,
            overlong,
            window,
            max_segments,
            value,
            bos,
            keep_ends,
            targets,
            checked_version(version),
        )
        return Source(packed(self._node, packing))

    def statistics(
        self,
        *fields: str,
        quantiles: Iterable[float] = (),
        on_error: Literal["raise", "skip"] = "raise",
        version: Version = None,
    ) -> dict[str, dict[str, Any]]:
        """Computes each field's `count`, `mean`, `std`, `min`, `max` and `quantiles`, as for normalising it.

        They are taken over all records, separately for each element of the field's last axis.

        One pass reads the first epoch under seed 0, and is stored. Every host gets the same numbers.

        Args:
            fields: By default, all that hold numbers.
            quantiles: From 0 to 1. They are NumPy's for up to 16,383 values, and within 0.1% in rank beyond that.
            on_error: `"raise"` stops at a bad record, and `"skip"` leaves it out with a warning, as in `cache`.
            version: A cache key for the stored pass, as in `filter`.

        Example:
            >>> found = jl.from_arrays({"action": np.array([[0, 10], [2, 30]])}).statistics("action")
            >>> found["action"]["mean"].tolist()
            [1.0, 20.0]
        """
        return statistics(self._node, fields, quantiles, on_error, checked_version(version))

    def cache(
        self,
        folder: str | os.PathLike[str] | None = None,
        *,
        min_side: int | None = None,
        max_side: int | None = None,
        images: str | Sequence[str] | None = None,
        version: str | int | None = None,
        memory: int | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        rebuild: bool = False,
        shard: tuple[int, int] | None = None,
        shard_records: int | None = None,
    ) -> Source:
        """Writes the records to a folder once, and returns a source that reads them from there.

        The result counts as other data, so a state of the uncached source does not restore into it.

        Args:
            folder: New, empty, or the cache of an earlier call, which is checked against the source and finished.
            min_side: Shrinks encoded images until their shorter side is this long. It suits crops best.
            max_side: Shrinks them until their longer side is this long.
            images: The fields to shrink or decode, where a record has several images.
            version: A cache key of your own, for whatever a function reads from outside, such as a file. Change it when
                that changes. Without it, the cache of such a function is compared with its source on every call.
            memory: In place of a folder: keeps records in this many bytes of memory, with their images decoded.
            on_error: `"raise"` stops at a record that cannot be read or mapped, and `"skip"` leaves it out with a
                warning. `"mask"` and `"replace"` belong to `compiled`.
            rebuild: Replaces a stale cache, which is otherwise an error.
            shard: `(i, n)` writes only every `n`-th shard from number `i`, and returns this source unchanged.
            shard_records: Records in a shard. By default, as many as make up to 512 MiB.

        Example:
            >>> cached = jl.read_images("data/train").cache("cache/train", min_side=32)
            >>> len(cached), len(jl.read_cache("cache/train"))
            (12, 12)
        """
        sides = Sides.checked(min_side, max_side)
        request = Request(folder, sides, images, version, memory, on_error, rebuild, shard, shard_records)
        return Source(cached(self._node, request))

    def compiled(
        self,
        batch_size: int | Mapping[Any, int],
        *,
        transform: Transform | Mapping[Any, Transform] | None = None,
        transform_on: Literal["device", "host"] = "device",
        jax_transform: Callable[[dict[str, Any], jax.Array], Mapping[str, Any]] | None = None,
        sharding: jax.sharding.Sharding | Mapping[str, Any] | None = None,
        last_batch: Literal["fill", "pad", "drop", "partial"] | None = None,
        on_error: Literal["raise", "mask", "replace"] = "raise",
        max_bad_share: float = 0.5,
        threads: int | None = None,
        workers: int | Backend = 0,
        prefetch: int = 2,
        hardware_decoding: bool | Literal["exact"] = False,
        host: str | Sequence[str] = (),
        nested: bool = False,
        deterministic: bool = True,
        round_floats: bool = False,
    ) -> Loader:
        """Makes a `Loader`, which gives batches of this source as JAX arrays.

        Args:
            batch_size: Rows in a batch, over all hosts. After `bucket`, it and `transform` may be dicts by bucket.
            transform: A function in DALI's operators, from a dict of fields to a dict of fields, or a preset such as
                `jl.vision.train(224)`. Its random operators are seeded by the state and each row's place.
            transform_on: `"device"` runs the transform on the GPU if the batch goes to one, and otherwise on the CPU.
                `"host"` always runs it on the CPU, or in `workers`.
            jax_transform: `(batch, key) -> batch` in JAX, jitted. It may mix rows, and so depend on the batch size.
            sharding: For every field, or a dict by field. By default the active mesh, or else JAX's default device.
            last_batch: At an epoch's end: `"fill"` runs on into the next; `"pad"` adds rows of padding, and `valid`
                to every batch; `"drop"` skips the tail; `"partial"` gives a smaller batch. By default `step` and
                `iterate` fill, and `epoch` and `iterator` end on a smaller batch.
            on_error: For a bad record: `"raise"` a `RecordError`; `"mask"` its row with padding, and add `valid` to
                every batch; or `"replace"` it with a substitute chosen by its place. There is no `"skip"` as in
                `cache`, since that would shift every later row.
            max_bad_share: The run stops when more than this share of a host's last 1,000 rows were bad.
            threads: For decoding and for `map`. By default, the cores that this process may use, shared by `workers`.
            workers: This many processes, or `jl.ray_workers(n)`, read, `map` and transform. Batches stay the same.
            prefetch: Batches made ahead of the newest state.
            hardware_decoding: `True` lets a GPU's hardware JPEG decoder take a share of each batch. That is faster, but
                a row's pixels then depend on its place in the batch, by rounding. `"exact"` checks the decoder at first
                use. If its pixels do not depend on the place, it gets every file; if they do, it gets none, with a
                warning.
            host: Fields that arrive unchanged, as NumPy arrays of this host's rows: text, bytes, 64-bit integers,
                dates, ragged rows. `"origin"` adds each row's `Origin`.
            nested: Makes nested dicts of batches, `spec` and `jax_transform`'s input: `batch["obs"]["image"]`.
            deterministic: Your functions are tried at first use, and refused if one record gives two results. `False`
                allows that, and a state then no longer always gives the same batch.
            round_floats: Rounds float64 to float32 even where a value moves by a whole unit, as timestamps do.

        Example:
            >>> loader = jl.from_arrays({"x": np.arange(10)}).compiled(4)
            >>> batch, state = loader.step(loader.init(seed=0))
            >>> batch["x"].tolist(), int(state.step)
            ([0, 1, 2, 3], 1)
        """
        settings = Settings(
            self._node,
            batch_size,
            transform,
            jax_transform,
            checked_sharding(sharding),
            "fill" if last_batch is None else last_batch,
            on_error,
            max_bad_share,
            threads,
            prefetch,
            hardware_decoding,
            field_names("host", host),
            bool(nested),
            workers,
            deterministic=bool(deterministic),
            transform_on=transform_on,
            round_floats=bool(round_floats),
            ends_epochs=last_batch is None,
        )
        return Loader(settings)

    def __call__(self) -> dict[str, Any]:
        return co_source(self._node, lambda: fields_of(self._node))

    def __len__(self) -> int:
        return known_length(self._node)

    def __bool__(self) -> bool:
        return self._node.length() != 0

    @overload
    def __getitem__(self, index: int) -> Record: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int] | np.ndarray | jax.Array) -> Source: ...
    def __getitem__(self, index: Any) -> Record | Source:
        if isinstance(index, slice) or (not isinstance(index, tuple) and np.ndim(index) > 0):
            return Source(subset(self._indexed, index))
        return record_at(self._indexed, operator.index(index))

    def __iter__(self) -> Iterator[Record]:
        """The records of the first epoch under seed 0, for a look at them."""
        return records_of(self._node)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.reduced(Source, self._node)

    def _repr_html_(self) -> str:
        return source_html(self._node)

    def __repr__(self) -> str:
        return drawing.draw(self._node)


def source_of(reader: Reader) -> Source:
    return Source(Leaf(reader))
