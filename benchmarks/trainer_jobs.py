"""One run of a real Tunix or MaxText trainer on a tiny model, which notes the batches that it makes and trains on.

python -m benchmarks.trainer_jobs KIND FOLDER LOG [--kill-at BATCH]
"""

from __future__ import annotations

import argparse
import hashlib
import json
import os
import signal
import zlib
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jax_loader as jl
from jax_loader._loader.compiled import Compiled
from jax_loader._loader.delivery import Delivery
from tests import chats

BATCH, EVALUATION_BATCH, LENGTH, STEPS = 4, 8, 64, 12
_TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<turn>a:{% endif %}"
)


class Log:
    """Lines of JSON, each written at once so that a kill loses none."""

    def __init__(self, path: Path, kill_at: int | None) -> None:
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        make, batch_at, delivered = Delivery.make, Compiled.batch_at, []

        def noting_make(delivery: Delivery, part: Any) -> Any:
            if delivery.work.settings.batch_size == BATCH:
                self.note("made", repr(part.plan.after.cursors))
            return make(delivery, part)

        def noting_batch_at(compiled: Compiled, place: Any) -> Any:
            made, training = batch_at(compiled, place), compiled.settings.batch_size == BATCH
            if training:
                delivered.append(None)
            if len(delivered) == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)
            self.note("trained" if training else "evaluated", repr(made.after.cursors))
            return made

        Delivery.make, Compiled.batch_at = noting_make, noting_batch_at

    def note(self, what: str, value: Any) -> None:
        os.write(self._file, (json.dumps([what, value]) + "\n").encode())

    def parameters(self, what: str, tree: Any) -> None:
        replicated = jax.jit(lambda it: it, out_shardings=jax.NamedSharding(_mesh(), jax.P()))
        leaves = [np.asarray(leaf if leaf.is_fully_addressable else replicated(leaf)) for leaf in jax.tree.leaves(tree)]
        if not all(np.isfinite(leaf).all() for leaf in leaves):
            raise FloatingPointError("Training diverged, and parameters that are all NaN would compare equal")
        self.note(what, hashlib.sha256(b"".join(leaf.tobytes() for leaf in leaves)).hexdigest())


def _mesh() -> jax.sharding.Mesh:
    return jax.sharding.Mesh(np.array(jax.devices()).reshape(-1, 1), ("fsdp", "tp"))


def _records(folder: Path, count: int, seed: int) -> tuple[jl.Source, Path, list[str]]:
    """Questions with a good and a bad answer, and a model's folder with its vocabulary."""
    model = folder / f"model-{jax.process_index()}"
    vocabulary, rng = chats.write_tokenizer(model, _TEMPLATE), np.random.default_rng(seed)

    def said(role: str) -> list[dict[str, str]]:
        return [{"role": role, "content": "".join(rng.choice(list("abcdefgh"), rng.integers(2, 10)))}]

    records = [
        {"prompt": said("user"), "chosen": said("assistant"), "rejected": said("assistant")} for _ in range(count)
    ]
    return jl.from_sequence([{**it, "answer": f"#{at}"} for at, it in enumerate(records)]), model, vocabulary


def _packed(folder: Path, count: int, seed: int) -> jl.Source:
    records, model, _ = _records(folder, count, seed)
    conversations = records.chat(model, field=("prompt", "chosen")).select("tokens", "loss_mask")
    return conversations.shuffle().pack(LENGTH, strategy="best_fit")


def _model() -> Any:
    from flax import nnx
    from tunix.models.qwen3 import model

    config = model.ModelConfig(1, 128, 16, 32, num_heads=2, head_dim=8, num_kv_heads=2, rope_theta=100, norm_eps=1e-6)
    made = model.Qwen3(config, rngs=nnx.Rngs(0))
    # Weights that start unsharded give a run's first step another program than its later ones, which rounds otherwise.
    weights = nnx.state(made)
    nnx.update(made, jax.device_put(weights, nnx.get_named_sharding(weights, _mesh())))
    return made


def _settings(folder: Path, *, asynchronous: bool = True) -> dict[str, Any]:
    from orbax.checkpoint import v1 as ocp
    from tunix.sft.checkpoint_options import TunixCheckpointingOptions

    policy = ocp.training.save_decision_policies.FixedIntervalPolicy(3)
    saving = TunixCheckpointingOptions(save_decision_policy=policy, enable_async_checkpointing=asynchronous)
    return {
        "eval_every_n_steps": 4,
        "max_steps": STEPS,
        "checkpoint_root_directory": str(folder / "checkpoints"),
        "checkpointing_options": saving,
    }


def _train(log: Log, trainer: Any, updater: Any, loader: jl.Loader, evaluation: jl.Loader) -> None:
    from flax import nnx

    log.note("start", updater.train_steps)
    log.parameters("first", nnx.state(updater.model, nnx.Param))
    jl.trainers.train_tunix(trainer, loader, evaluation, state=loader.init(7))
    log.parameters("last", nnx.state(updater.model, nnx.Param))


def sft(folder: Path, log: Log) -> None:
    import optax
    from tunix.sft import peft_trainer

    sharding = jax.NamedSharding(_mesh(), jax.P("fsdp"))
    loader = _packed(folder, 150, 0).compiled(BATCH, sharding=sharding)
    evaluation = _packed(folder, 30, 1).compiled(EVALUATION_BATCH, sharding=sharding, last_batch="pad")
    with _mesh():
        config = peft_trainer.TrainingConfig(gradient_accumulation_steps=2, **_settings(folder))
        trainer = peft_trainer.PeftTrainer(_model(), optax.adam(1e-2), config)
        _train(log, trainer, trainer, loader, evaluation)


def dpo(folder: Path, log: Log) -> None:
    import optax
    from tunix.sft.dpo import dpo_trainer

    def pairs(count: int, seed: int) -> jl.Source:
        records, model, _ = _records(folder, count, seed)
        tokens = records.preferences(model).select("prompt", "chosen", "rejected").shuffle()
        return tokens.pad(20, fields=["prompt"], side="left").pad(12, fields=["chosen", "rejected"])

    with _mesh():
        loader, evaluation = pairs(30, 0).compiled(BATCH), pairs(12, 1).compiled(EVALUATION_BATCH, last_batch="pad")
        config = dpo_trainer.DPOTrainingConfig(**_settings(folder))
        trainer = dpo_trainer.DPOTrainer(_model(), _model(), optax.adam(1e-2), config)
        _train(log, trainer, trainer, loader, evaluation)


class _Tokenizer:
    """The methods that Tunix asks of a tokenizer, for that of `chats.write_tokenizer`."""

    def __init__(self, model: Path, vocabulary: list[str]) -> None:
        from tokenizers import Tokenizer

        self._tokenizer, self._vocabulary = Tokenizer.from_file(str(model / "tokenizer.json")), vocabulary
        self._tokenizer.no_truncation()

    def encode(self, text: str, **_: Any) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def decode(self, ids: list[int], **_: Any) -> str:
        return "".join(self._vocabulary[at % len(self._vocabulary)] for at in ids)

    def bos_id(self) -> int:
        return self._vocabulary.index("<s>")

    def eos_id(self) -> int:
        return self._vocabulary.index("<end>")

    def pad_id(self) -> int:
        return 0


class _ChatParser:
    def parse(self, messages: list[dict[str, str]], add_generation_prompt: bool = False, **_: Any) -> str:
        turns = "".join(f"<turn>{it['role'][0]}:{it['content']}<end>" for it in messages)
        return turns + "<turn>a:" * add_generation_prompt

    def update_assistant_end_tokens(self, tokens: Any) -> tuple[Any, int]:
        return tokens, 0


def grpo(folder: Path, log: Log, *, iterations: int = 1, agentic: bool = False, **batches: int) -> None:
    import optax
    from tunix.rl import rl_cluster
    from tunix.rl.agentic import agentic_grpo_learner
    from tunix.rl.grpo import grpo_learner
    from tunix.rl.rollout import base_rollout

    def prompts(count: int, seed: int, rows: int) -> jl.Loader:
        records, model, _ = _records(folder, count, seed)
        if agentic:  # It applies the chat template itself.
            texts = records.map(lambda it: {"prompts": it["prompt"][0]["content"], "answer": it["answer"]})
            return texts.shuffle().compiled(rows, host=["prompts", "answer"])
        tokens = records.chat(model, field="prompt", prompt_only=True).select("tokens", "answer")
        return tokens.shuffle().compiled(rows, host=["tokens", "answer"])

    def reward(prompts: Any, completions: list[str], answer: Any, **_: Any) -> list[float]:
        return [
            zlib.crc32("".join(map(str, texts)).encode()) % 10
            for texts in zip(prompts, completions, answer, strict=True)
        ]

    # With mini-batches, the run must resume from the one checkpoint that falls within a batch, just before the kill.
    settings = _settings(folder, asynchronous=not batches)
    rollout = base_rollout.RolloutConfig(
        max_tokens_to_generate=4, max_prompt_length=40, kv_cache_size=64, temperature=1.0, return_logprobs=True
    )
    config = rl_cluster.ClusterConfig(
        role_to_mesh=dict.fromkeys(
            [rl_cluster.Role.ACTOR, rl_cluster.Role.REFERENCE, rl_cluster.Role.ROLLOUT], _mesh()
        ),
        training_config=rl_cluster.RLTrainingConfig(actor_optimizer=optax.adam(1e-2), **batches, **settings),
        rollout_config=rollout,
    )
    with _mesh():
        models = {"actor": _model(), "reference": _model()}
    engine = rl_cluster.RLEngine(**models, tokenizer=_Tokenizer(*_records(folder, 1, 0)[1:]), cluster_config=config)
    if agentic:
        algorithm = agentic_grpo_learner.GRPOConfig(num_generations=2, max_response_length=4, max_concurrency=1)
        learner = agentic_grpo_learner.GRPOLearner(engine, algorithm, reward, _ChatParser())
    else:
        algorithm = grpo_learner.GRPOConfig(num_generations=2, num_iterations=iterations)
        learner = grpo_learner.GRPOLearner(engine, algorithm, reward)
    _train(log, learner, engine.actor_trainer, prompts(18, 0, BATCH), prompts(8, 1, EVALUATION_BATCH))


def maxtext(folder: Path, log: Log) -> None:
    os.environ["DECOUPLE_GCLOUD"] = "TRUE"  # With the configuration below, this keeps MaxText off Google Cloud.
    import maxtext
    from flax import nnx
    from maxtext.input_pipeline import input_pipeline_interface
    from maxtext.trainers.pre_train import train

    def iterators(config: Any, mesh: Any) -> Any:
        return jl.trainers.maxtext_iterators(config, mesh, _packed(folder, 70, 0), _packed(folder, 30, 1))

    input_pipeline_interface.create_data_iterator = iterators
    settings = f"""
        base_output_directory={folder} run_name=run steps={STEPS} learning_rate_schedule_steps={STEPS} num_epoch=3
        dataset_type=grain grain_train_files=unused grain_eval_files=unused eval_interval=4
        per_device_batch_size={BATCH / jax.device_count()} max_target_length={LENGTH}
        eval_per_device_batch_size={EVALUATION_BATCH / jax.device_count()}
        enable_checkpointing=true checkpoint_period=3 enable_tensorboard=false skip_jax_distributed_system=true
        hardware=cpu dtype=float32 learning_rate=0.01 vocab_size=128 base_emb_dim=16 base_mlp_dim=32 head_dim=8
        base_num_decoder_layers=1 base_num_query_heads=2 base_num_kv_heads=2 sharding_tolerance=1.0
    """
    base = Path(maxtext.__file__).parent / "configs/decoupled_base_test.yml"
    config, recorder = train.initialize(["train", str(base), *settings.split()])
    saved = [int(path.name) + 1 for path in folder.glob("run/checkpoints/*") if path.name.isdigit()]
    log.note("start", max(saved, default=0))
    log.parameters("last", nnx.State.filter(train.train_loop(config, recorder), nnx.Param))


JOBS = {
    "sft": sft,
    "dpo": dpo,
    "grpo": grpo,
    "grpo_mini_batches": partial(grpo, mini_batch_size=2, train_micro_batch_size=1),
    "grpo_iterations": partial(grpo, iterations=3),
    "grpo_agentic": partial(grpo, agentic=True),
    "maxtext": maxtext,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=JOBS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("log", type=Path)
    parser.add_argument("--kill-at", type=int)
    parser.add_argument("--coordinator")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--process-id", type=int, default=0)
    args = parser.parse_args()
    if args.coordinator:
        address = args.coordinator
        jax.distributed.initialize(address, args.processes, args.process_id, coordinator_bind_address=address)
    jax.config.update("jax_compilation_cache_dir", str(args.folder.parent / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    args.folder.mkdir(parents=True, exist_ok=True)
    JOBS[args.kind](args.folder, Log(Path(os.devnull) if args.process_id else args.log, args.kill_at))
