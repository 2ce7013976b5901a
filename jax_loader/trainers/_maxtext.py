"""`maxtext_iterators`: loaders in the shape of MaxText's input pipeline."""

import functools
from collections.abc import Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_loader._loader.jax_transform import Batch
from jax_loader._loader.loader import Loader
from jax_loader._source import Source
from jax_loader.trainers._token_rows import PaddingCheck, token_rows

# Each of these settings needs fields, or a part in checkpoints, that these iterators do not give.
_UNSUPPORTED = (
    "use_multimodal",
    "use_audio",
    "use_dpo",
    "enable_rampup_batch_size",
    "enable_emergency_checkpoint",
    "enable_multi_tier_checkpointing",
)


def maxtext_iterators(
    config: Any,
    mesh: Mesh,
    train: Source,
    evaluation: Source | None = None,
    *,
    allow_changed: Collection[str] | bool = (),
    **options: Any,
) -> tuple[Iterator[Batch], Iterator[Batch] | None]:
    """The training and evaluation iterators that MaxText's `create_data_iterator(config, mesh)` returns.

    They give MaxText's six fields, and have its `reset` and `local_iterator`. The state goes into MaxText's
    checkpoints, and restores on any number of hosts.

    Args:
        config: MaxText's configuration. It gives the batch sizes, `data_shuffle_seed` and `num_epoch`.
        mesh: MaxText's mesh.
        train: Rows of `max_target_length` `tokens`: packed, padded or from `read_tokens`, with or without `loss_mask`.
        evaluation: The same, for `eval_interval`. Every evaluation starts at its first row.
        allow_changed: As for `Loader.restore`.
        options: For `Source.compiled`, such as `workers`.
    """
    for name, given in ("train", train), ("evaluation", train if evaluation is None else evaluation):
        if not isinstance(given, Source):
            raise TypeError(f"{name} must be a Source, not a {type(given).__name__}. MaxText sets the batch size")
    if config.enable_checkpointing and config.dataset_type != "grain":
        raise ValueError(
            "MaxText saves its input's place only with dataset_type=grain, so a resumed run would start the data "
            "again. Set dataset_type=grain grain_train_files=unused grain_eval_files=unused"
        )
    for name in _UNSUPPORTED:
        if getattr(config, name, False):
            raise ValueError(f"maxtext_iterators does not support MaxText's {name}. Turn it off")
    if config.eval_interval > 0 and evaluation is None:
        raise ValueError("MaxText's eval_interval is set, so maxtext_iterators needs an evaluation source")

    def iterator(source: Source, rows: int, loaded: int, epochs: int | None) -> MaxTextIterator:
        endless = source._node.endless
        sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        # MaxText uses only the first rows of a batch that it has had to enlarge to fit its devices.
        own = sharding if rows % mesh.size == 0 else NamedSharding(mesh, PartitionSpec())
        loader = source.compiled(rows, sharding=own, **{"last_batch": "fill" if endless else "pad", **options})
        fields = jax.jit(functools.partial(_six_fields, rows=loaded), out_shardings=sharding)
        _check_rows(config, loader.spec)
        return MaxTextIterator(loader, config.data_shuffle_seed, None if endless else epochs, fields, allow_changed)

    training = iterator(train, config.global_batch_size_to_train_on, config.global_batch_size_to_load, config.num_epoch)
    if evaluation is None or config.eval_interval <= 0:
        return training, None
    if evaluation._node.endless and config.eval_steps <= 0:
        raise ValueError("The evaluation source is endless, so an evaluation would be too. Set eval_steps, or .take(n)")
    return training, iterator(evaluation, config.global_batch_size_to_eval_on, config.global_batch_size_to_load_eval, 1)


def _check_rows(config: Any, spec: Batch) -> None:
    length = config.max_target_length
    if "tokens" not in spec:
        raise ValueError(f"MaxText's fields are made from 'tokens', and these rows have {list(spec)}. Use .rename")
    if (shape := spec["tokens"].shape[1:]) != (length,):
        raise ValueError(
            f"MaxText's max_target_length is {length}, and a row of tokens has the shape {shape}. "
            f"Use .pack({length}) or .pad({length})"
        )
    if "patches" in spec:
        raise ValueError("MaxText's six fields are text alone, so it would ignore the images in 'patches'")
    if "segment_ids" in spec and not config.packing:
        raise ValueError("These rows are packed. Set MaxText's packing=true, or some attention kernels ignore that")


def _six_fields(batch: Batch, rows: int) -> Batch:
    own = token_rows(batch)
    fields = {
        "inputs": own.tokens,
        "inputs_position": own.positions,
        "inputs_segmentation": own.segment_ids,
        "targets": own.targets,
        "targets_position": own.positions,
        "targets_segmentation": own.segment_ids * own.scored,
    }
    return {name: jnp.pad(it.astype(jnp.int32), ((0, rows - len(it)), (0, 0))) for name, it in fields.items()}


class MaxTextIterator(Iterator[Batch]):
    """In place of MaxText's `MultiHostDataLoadIterator`."""

    def __init__(
        self, loader: Loader, seed: int, epochs: int | None, fields: Any, allow_changed: Collection[str] | bool
    ) -> None:
        self.loader, self._fields, self._allow_changed = loader, fields, allow_changed
        self._first, self._check = loader.init(seed), PaddingCheck({"tokens": "right"})
        self._batches = loader.iterator(self._first, epochs=epochs)
        self.local_iterator = _elastic_iterator_class()(self)

    def reset(self) -> None:
        """Goes back to the first batch."""
        self._batches.state = self._first

    def __iter__(self) -> Iterator[Batch]:
        self.reset()  # As in MaxText, every `for` loop starts afresh. Training only calls `next`.
        return self

    def __next__(self) -> Batch:
        self._check(batch := next(self._batches))
        return self._fields(batch)

    def get_state(self) -> dict[str, Any]:
        return self._batches.state_dict()

    def set_state(self, state: dict[str, Any]) -> None:
        self._batches.state = self.loader.restore(state, allow_changed=self._allow_changed)

    def close(self) -> None:
        self.loader.close()


@functools.cache
def _elastic_iterator_class() -> type:
    """MaxText saves one state for all hosts only for this class of Grain's. For others it fixes the number of hosts."""
    from grain.experimental import ElasticIterator

    class LocalIterator(ElasticIterator):
        def __init__(self, outer: MaxTextIterator) -> None:
            self._outer = outer

        def __next__(self) -> Batch:
            return next(self._outer)

        def get_state(self) -> dict[str, Any]:
            return self._outer.get_state()

        def set_state(self, state: dict[str, Any]) -> None:
            self._outer.set_state(state)

        def close(self) -> None:
            """Grain calls this when the object is collected. The loader closes itself then."""

    return LocalIterator
