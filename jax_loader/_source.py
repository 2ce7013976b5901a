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

    Where it has an index, `len(source)`, `source[i]`, `source[a:b]` and `source[indices or mask]` work. Calling it
    inside a `transform` gives a dict of that step's rows from it: a co-source, which cycles by itself.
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
        """A new permutation of all records in each epoch, in O(1) memory.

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
        """Random parts by name, such as `{"train": 0.9, "val": 0.1}`, each in the order in which it is stored.

        A record's side is a hash of its own name, such as its file's, or else of its content. So it never changes as
        the data grows, equal records share a side, and the shares are approximate. Rows that come from one record,
        episode or sequence share a side too.

        Args:
            shares: They add up to 1.
            seed: Chooses the members.
            stable: `False` gives exact shares by position, without reading anything. One more or one fewer record then
                changes every side. `"origin"` hashes each record's file name and row number, and reads no content.
            by: A record's side is a hash of this field's value, so a group stays together too.
            stratify: The records with each value of this field are divided in exactly the given shares. A new record
                can then move one other across each boundary.
            allow_overlap: Splits single rows even where they share data, as windows do. The parts then overlap.
            version: As for `filter`.
        """
        request = SplitRequest(shares, seed_number(seed), stable, by, stratify, allow_overlap, checked_version(version))
        parts = split(self._indexed, request)
        return {name: Source(node) for name, node in parts.items()}

    def exclude(self, indices: Any) -> Source:
        """After `shuffle`: passes over these records. The set may change between runs, and the place is kept.

        Args:
            indices: The records' numbers before the shuffle, a boolean mask over those, or their `Origin`s.
        """
        return Source(Exclude(self._indexed, indices))

    def sample(self, weights: Any = None, *, balance: str | None = None, version: Version = None) -> Source:
        """Endless draws with replacement. Each depends only on the seed and its place.

        Args:
            weights: One for each record. They need not add up to 1.
            balance: In place of weights: every value of this field is equally likely.
            version: As for `filter`.
        """
        return Source(sampled(self._indexed, weights, balance, checked_version(version)))

    def explode(self, *fields: str, version: Version = None) -> Source:
        """One row for each element along these fields' first axis. Others repeat, and `parent` is the record's number.

        After a `map` that returns lists, this is one-to-many. `version` is as for `filter`.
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
        """A patch of each record's arrays, along their leading axes. `patch_start` says where it lies.

        An image and its mask get the same patch. From Zarr, HDF5 and xarray, only the chunks that it touches are read.

        Args:
            shape: The patch's size along each leading axis. Further axes, such as channels, stay whole.
            stride: Gives all the patches of a grid with this spacing, the last ones moved back to end with the array.
                Without it, each row has one patch, drawn by the seed and the row's place.
            fields: The arrays to cut. By default, all that have enough axes. Other fields stay whole.
            version: As for `filter`. A grid counts its patches in a stored pass.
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
        """Each row gathers its neighbours, along a new first axis.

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
            cross_boundaries: Treats all the rows as one sequence, but for `by`.
            version: As for `filter`.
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
        """After `shuffle`: each run of `size` rows shares its value of `field`.

        Args:
            field: Such as an aspect bucket, a task or an identity.
            size: Rows in a run.
            remainder: A value's records that do not fill a run, which are others in each epoch, are left out by
                `"drop"`. `"repeat"` fills their run with some of the rest. The default drops them, but refuses if
                some records would then never come.
            keep_runs: `mix` keeps the runs whole, and steps that cannot are refused. `False` lets them break runs up.
            version: As for `filter`.
        """
        return Source(Group(self._indexed, field, size, remainder, keep_runs, checked_version(version)))

    def bucket(
        self, by: str | Callable[[Record], Any], edges: Iterable[float] | None = None, *, version: Version = None
    ) -> Source:
        """After `shuffle` or `mix`: every batch comes from one bucket, which may have its own size and transform.

        Buckets come in proportion and in random order. One pass finds every record's value, and is stored.

        ```python
        clips = jl.from_arrays({"seconds": [1.5, 7.0, 3.2, 2.4, 6.1, 3.9]}).shuffle().bucket("seconds", [4, 8])
        assert [spec["seconds"].shape for spec in clips.compiled({4: 4, 8: 2}).specs] == [(4,), (2,)]
        ```

        Args:
            by: A field, or a pure function of the record. For a field, the pass reads no other.
            edges: A record's bucket is the least edge that its value does not pass. Without edges it is the value
                itself: a number, text or a tuple. There may be up to 1,024 buckets.
            version: As for `filter`.
        """
        return Source(bucketed(self._node, Rule(by, edges, checked_version(version))))

    def repeat_each(self, n: int, *, keep_runs: bool = True) -> Source:
        """Each row `n` times running. Random steps after it, and the transform, draw anew for each copy.

        ```python
        prompts = jl.from_arrays({"prompt": [7, 8]}).repeat_each(3)
        assert [record["prompt"] for record in prompts] == [7, 7, 7, 8, 8, 8]
        ```

        Args:
            n: Copies of each row.
            keep_runs: As for `group`.
        """
        return Source(repeated(self._node, n, keep_runs))

    def map(self, fn: Callable[[Record], Mapping[str, Any]] | Patcher) -> Source:
        """`fn(record)` in Python, on a thread pool, for this host's rows only. It must be pure.

        `fn` may also be `jl.vision.patches(...)`.
        """
        return Source(fn.as_step(self._node) if isinstance(fn, Patcher) else Map(self._node, fn))

    def random_map(self, fn: Callable[[Record, np.random.Generator], Mapping[str, Any]]) -> Source:
        """`fn(record, rng)`, where `rng` depends only on the seed and the record's place in the stream."""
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

        ```python
        squares = jl.from_arrays({"x": [1, 2, 3]}).map_batches(lambda batch: {"y": batch["x"] ** 2}, 2)
        assert [record["y"] for record in squares] == [1, 4, 9]
        ```

        Args:
            fn: From a dict of NumPy arrays to a dict of arrays, such as a jitted model. Each process calls it alone, so
                it may use only this host's devices. A row's result must not depend on the other rows.
            batch_size: The rows in every call. A short batch is filled with copies, so a jitted `fn` compiles once.
            transform: Makes the batch, as in `compiled`, on the CPU. After `bucket`, it and `batch_size` may be dicts
                by bucket.
            keep: Fields that bypass `fn`, and stay in the record unchanged: text, bytes, 64-bit ids, ragged rows.
            deterministic: `fn` is tried at first use, and refused if a record's result depends on its batch. `False`
                allows that.
        """
        kept = field_names("keep", keep)
        return Source(mapped_batches(self._node, fn, batch_size, transform, kept, bool(deterministic)))

    def filter(self, fn: Callable[[Record], Any], *, version: Version = None) -> Source:
        """The records for which `fn` is true. On an indexed source, one pass at first use builds a new index.

        Args:
            fn: It must be pure.
            version: Stores the pass even if `fn` uses something that cannot be fingerprinted, such as a file. Change it
                when that changes.
        """
        return Source(filtered(self._node, fn, checked_version(version)))

    def select(self, *names: str) -> Source:
        """Keeps these fields. The others are not read."""
        return Source(Select(self._node, names))

    def rename(self, names: Mapping[str, str]) -> Source:
        """Renames fields, given as `{"old": "new"}`."""
        return Source(Rename(self._node, names))

    def take(self, n: int) -> Source:
        """Epochs of `n` rows: the next `n` of a stream of unknown length, or else the first `n` of each epoch."""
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
            truncate: Cuts longer rows. Otherwise they are bad records.
            buckets: Shorter lengths. Each global batch gets the shortest that holds it; `loader.specs` lists them.
            group: Sorts every `group` rows by length first, so that more batches fit a short bucket.
            side: Where the padding goes, and where `truncate` cuts. `"left"` suits generation.
            keep_ends: A row that is cut keeps the `eos` or `bos` that `tokenize` added.
            targets: As for `pack`.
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
        """Documents into rows of `length` tokens, with `segment_ids` (from 1; 0 is padding) and `positions`.

        Rows packed from an unshuffled indexed source have an index, so they can be counted and shuffled.

        Args:
            length: Tokens in a row. Every field is laid out alike; a single number is repeated for each token. Or a
                budget for each field, which then gets `<field>_segment_ids` and `<field>_positions`.
            strategy: `"concat"` fills every row and carries a document over. `"best_fit"` keeps documents whole, and
                is implied by budgets, by images and by `max_segments`.
            overlong: What `"best_fit"` does with a document longer than a row.
            window: Documents planned at once. A resume rereads at most this many.
            max_segments: The most records in a row. A record's single numbers then arrive with this shape.
            value: As for `pad`.
            bos: An id to put before the rest of a document that an earlier row began.
            keep_ends: As for `pad`.
            targets: Adds `targets`, the next token of the same document, even where that lies in the next row.
                `loss_mask` then says which targets carry loss, and is added if the records have none.
            version: In one process, measures every document once and stores the lengths, so that planning reads none.
                On several hosts, lets them share lengths whatever your functions use. Change it when you change what
                those do.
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
        """By field, the `count`, `mean`, `std`, `min`, `max` and `quantiles` of each place along its last axis.

        One pass reads the first epoch under seed 0, and is stored. Every host gets the same numbers.

        ```python
        found = jl.from_arrays({"action": np.array([[0, 10], [2, 30]])}).statistics("action", quantiles=[0.5])
        assert found["action"]["mean"].tolist() == found["action"]["quantiles"][0].tolist() == [1, 20]
        ```

        Args:
            fields: By default, all that hold numbers.
            quantiles: From 0 to 1. They are NumPy's for up to 16,383 values, and within 0.1% in rank beyond that.
            on_error: `"skip"` leaves out bad records, with a warning.
            version: As for `filter`.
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
        """Writes the records once as fast shards, and reads those. It is new data, with an identity of its own.

        Args:
            folder: New, empty, or the cache of an earlier call, which is checked against the source and finished.
            min_side: Shrinks encoded images until their shorter side is this long. It suits crops best.
            max_side: Shrinks them until their longer side is this long.
            images: The fields to shrink or decode, where a record has several images.
            version: Stands for what a function reads from outside, such as a file. Without it, such a cache is compared
                with its source on every call.
            memory: In place of a folder: keeps records in this many bytes of memory, with their images decoded.
            on_error: `"skip"` leaves out records that cannot be read or mapped, with a warning.
            rebuild: Replaces a stale cache, which is otherwise an error.
            shard: `(i, n)` writes only every `n`-th shard from number `i`, and returns this source unchanged.
            shard_records: Records in a shard. By default, as many as make up to 512 MiB.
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
        """A loader of this source.

        Args:
            batch_size: Rows in a batch, over all hosts. After `bucket`, it and `transform` may be dicts by bucket.
            transform: Plain DALI code from a dict of nodes to a dict of nodes. Its random operators are keyed for you.
            transform_on: `"host"` runs the transform on the CPU or in `workers`, though the batch goes to a GPU.
            jax_transform: `(batch, key) -> batch` in JAX, jitted. It may mix rows, and so depend on the batch size.
            sharding: For every field, or a dict by field. By default the active mesh, or else JAX's default device.
            last_batch: At an epoch's end: `"fill"` runs on into the next; `"pad"` adds rows of padding, and `valid`
                to every batch; `"drop"` skips the tail; `"partial"` gives a smaller batch. By default `step` and
                `iterate` fill, and `epoch` and `iterator` end on a smaller batch.
            on_error: For a bad record: `"raise"` a `RecordError`; `"mask"` its row with padding, and add `valid` to
                every batch; or `"replace"` it with a substitute chosen by its place.
            max_bad_share: The run stops when more than this share of a host's last 1,000 rows were bad.
            threads: For decoding and for `map`. By default, the cores that this process may use, shared by `workers`.
            workers: This many processes, or `jl.ray_workers(n)`, read, `map` and transform. Batches stay the same.
            prefetch: Batches made ahead of the newest state.
            hardware_decoding: Lets a GPU's JPEG hardware decode a share of each batch. It is faster, but a row's pixels
                then depend on its place in the batch, by rounding. `"exact"` gives it every file, once a check on this
                machine has shown that to be exact.
            host: Fields that arrive unchanged, as NumPy arrays of this host's rows: text, bytes, 64-bit integers,
                dates, ragged rows. `"origin"` adds each row's `Origin`.
            nested: Makes nested dicts of batches, `spec` and `jax_transform`'s input: `batch["obs"]["image"]`.
            deterministic: Your functions are tried at first use, and refused if one record gives two results. `False`
                allows that, and a state then no longer always gives the same batch.
            round_floats: Rounds float64 to float32 even where a value moves by a whole unit, as timestamps do.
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
