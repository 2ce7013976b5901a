"""What Tunix 0.1.8 does with data and checkpoints, with no model. `benchmarks/trainers.py` runs the real trainers."""

import itertools
from types import SimpleNamespace

import numpy as np
from orbax.checkpoint import v1 as ocp


class Killed(Exception):
    pass


class Manager:
    def __init__(self, root, every):
        self._root, self._every = root, every

    def latest_step(self):
        return max((int(path.name) for path in self._root.glob("[0-9]*")), default=None)

    def save(self, step, model, force=False, custom_metadata=None):
        if force or step % self._every == 0:
            ocp.save_checkpointables(self._root / str(step), {"model": {"step": step}}, custom_metadata=custom_metadata)

    def metadata(self, step):
        return ocp.checkpointables_metadata(self._root / str(step)).custom_metadata or {}


def _loss(model, input_tokens, input_mask, positions, attention_mask, images=None): ...


class Trainer:
    """`seen` has the loss's arguments for each batch, and `evaluations` a list of them for each evaluation."""

    def __init__(self, root, max_steps=None, *, accumulate=1, every=100, kill_at=None):
        self.config = SimpleNamespace(max_steps=max_steps, checkpoint_root_directory=root, checkpointing_options=None)
        self.checkpoint_manager, self.data_hooks, self.model = Manager(root, every), None, None
        self.gen_model_input_fn, self.loss_fn = (lambda batch: batch), _loss
        self.train_steps = self.checkpoint_manager.latest_step() or 0
        self.iter_steps, self._accumulate, self._kill_at = self.train_steps * accumulate, accumulate, kill_at
        self.seen, self.evaluations = [], []

    def with_data_hooks(self, hooks):
        self.data_hooks = hooks

    def with_gen_model_input_fn(self, fn):
        self.gen_model_input_fn = fn

    def train(self, train_ds, eval_ds=None):
        while (batch := self.data_hooks.load_next_train_batch(self)) is not None:
            self.update(batch)
            if eval_ds:
                batches = iter(lambda: self.data_hooks.load_next_eval_batch(self), None)
                self.evaluations.append(list(map(self.gen_model_input_fn, batches)))
        self.close()

    def update(self, batch, **metadata):
        if self.train_steps == self._kill_at:
            raise Killed
        self.seen.append(self.gen_model_input_fn(batch))
        self.iter_steps += 1
        if self.iter_steps % self._accumulate == 0:
            self.train_steps += 1
            self.checkpoint_manager.save(self.train_steps, self.model, custom_metadata=metadata)

    def close(self):
        if (self.checkpoint_manager.latest_step() or 0) < self.train_steps:
            self.checkpoint_manager.save(self.train_steps, self.model, force=True)


class PreferenceTrainer(Trainer):
    dpo_config = None

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.loss_fn = lambda model, train_example: None


class Learner:
    """It measures its first batch, cuts all into micro-batches, and discards as many of those as it has trained on."""

    def __init__(self, root, max_steps=None, *, mini=None, micro=None, iterations=1, **options):
        self.actor = Trainer(root, max_steps, accumulate=mini // micro if micro else 1, **options)
        self._config = config = SimpleNamespace(max_steps=max_steps, sequence_packing_enabled=False)
        config.mini_batch_size, config.train_micro_batch_size = mini, micro
        self.algo_config = SimpleNamespace(num_iterations=iterations)
        self.rl_engine = SimpleNamespace(
            actor_trainer=self.actor,
            cluster_config=SimpleNamespace(training_config=config),
            close=self.actor.close,
            tokenizer=SimpleNamespace(decode=lambda ids: bytes(ids).decode(), encode=lambda text: list(text.encode())),
        )

    def discards(self):
        return self.actor.iter_steps

    def train(self, train_ds, eval_ds=None):
        batches = iter(train_ds)
        first = next(batches)
        size = len(first["prompts"])
        mini = self._config.mini_batch_size or size
        micro = self._config.train_micro_batch_size or mini
        rows = (
            dict(zip(batch, values, strict=True))
            for batch in itertools.chain([first], batches)
            for values in zip(*(np.asarray(field).flatten() for field in batch.values()), strict=True)
        )
        rows = itertools.islice(rows, self.discards() * micro, None)
        for count in itertools.count(1):
            if len(taken := list(itertools.islice(rows, mini))) < mini:
                break
            for _, at in itertools.product(range(self.algo_config.num_iterations), range(0, mini, micro)):
                self.actor.update(taken[at : at + micro], global_step=count)
            self.actor.evaluations.append(list(eval_ds or ()))
            if count % (size // mini) == 0 and self.actor.train_steps >= (self._config.max_steps or np.inf):
                break
        self.rl_engine.close()


class AgenticLearner(Learner):
    """It discards whole batches, and reads one ahead."""

    agent_class = None

    def __init__(self, root, *arguments, **options):
        super().__init__(root, *arguments, **options)
        self.rl_engine.global_steps = self.actor.train_steps

    def train(self, train_ds, eval_ds=None):
        super().train((batch for batch, _ in itertools.pairwise(train_ds)), eval_ds)
