"""The loader's position, in the custom metadata of a Tunix trainer's checkpoints."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jax_loader._base.errors import StateMismatchError

_KEY = "jax_loader"


class Position(NamedTuple):
    state: dict[str, Any]  # As `state_dict` gives it.
    rows: int = 0  # Rows of the batch at that state which an RL learner has already trained on.


class StateSaver:
    """Wraps a trainer's `checkpoint_manager`, which Tunix offers a save after every update and once more on closing.

    Overriding `custom_checkpoint_metadata` would not do: the closing save leaves that out.
    """

    def __init__(self, manager: Any, position_at: Callable[[int], Position], step: int) -> None:
        self.manager, self._position_at = manager, position_at
        self._step, self.position = step, position_at(step)
        self._metadata: Mapping[str, Any] = {}

    @classmethod
    def install(cls, trainer: Any, position_at: Callable[[int], Position]) -> None:
        manager = trainer.checkpoint_manager
        manager = manager.manager if isinstance(manager, cls) else manager
        trainer.checkpoint_manager = cls(manager, position_at, trainer.train_steps)

    def save(self, step: int, *arguments: Any, custom_metadata: Mapping[str, Any] | None = None, **options: Any) -> Any:
        if step != self._step:  # The closing save repeats a step, and batches since that update were not learnt.
            self._step, self.position = step, self._position_at(step)
        self._metadata = custom_metadata or self._metadata
        metadata = {**self._metadata, _KEY: self.position._asdict()}
        return self.manager.save(step, *arguments, custom_metadata=metadata, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.manager, name)


def saved_position(trainer: Any, *, required: bool) -> Position | None:
    """The position that goes with the trainer's weights, unless it is at its start."""
    from orbax.checkpoint import v1 as ocp

    if isinstance(trainer.checkpoint_manager, StateSaver):
        return trainer.checkpoint_manager.position
    if (step := trainer.checkpoint_manager.latest_step()) is None:
        return None
    config = trainer.config
    names = getattr(config.checkpointing_options, "step_name_format", None) or ocp.path.step.standard_name_format()
    folder = names.find_step(config.checkpoint_root_directory, step).path
    if (saved := (ocp.checkpointables_metadata(folder).custom_metadata or {}).get(_KEY)) is not None:
        return Position(**saved)
    if required and step:
        raise StateMismatchError(
            f"The checkpoint {folder} holds no loader state, since train_tunix did not write it. Say where the data "
            "goes on with state=, such as loader.seek(loader.init(seed), step=batches_trained_on)"
        )
    return None
