"""ImageNet-style training of a ResNet in Flax NNX, on one process or many.

    python examples/resnet.py DATA --checkpoints DIR

DATA holds train/ and val/, each with a folder for every class. docs/hosts.md shows how to launch several processes.
A run that is stopped, on SIGTERM or otherwise, carries on with the same batches on any number of hosts.
"""

from __future__ import annotations

import argparse
import os
import signal
import threading
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
from flax import nnx
from jax.experimental import multihost_utils
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jax_loader as jl

Batch = dict[str, jax.Array]


class ConvNorm(nnx.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int, rngs: nnx.Rngs) -> None:
        self.conv = nnx.Conv(inputs, outputs, (kernel, kernel), stride, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(outputs, momentum=0.9, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.norm(self.conv(x))


class Block(nnx.Module):
    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs) -> None:
        stride = 1 if inputs == outputs else 2
        self.first, self.second = ConvNorm(inputs, outputs, 3, stride, rngs), ConvNorm(outputs, outputs, 3, 1, rngs)
        self.shortcut = ConvNorm(inputs, outputs, 1, stride, rngs) if stride > 1 else None

    def __call__(self, x: jax.Array) -> jax.Array:
        return nnx.relu(self.second(nnx.relu(self.first(x))) + (self.shortcut(x) if self.shortcut else x))


class ResNet(nnx.Module):
    def __init__(self, classes: int, width: int, stages: list[int], rngs: nnx.Rngs) -> None:
        widths = [width << stage for stage, blocks in enumerate(stages) for _ in range(blocks)]
        self.stem = ConvNorm(3, width, 7, 2, rngs)
        self.blocks = nnx.Sequential(*(Block(a, b, rngs) for a, b in zip([width, *widths], widths, strict=False)))
        self.head = nnx.Linear(widths[-1], classes, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = nnx.max_pool(nnx.relu(self.stem(images)), (3, 3), (2, 2), "SAME")
        return self.head(self.blocks(x).mean((1, 2)))


@nnx.jit
def train_step(model: ResNet, optimizer: nnx.Optimizer, batch: Batch) -> jax.Array:
    def loss_of(model: ResNet) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(batch["image"]), batch["label"]).mean()

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


@nnx.jit
def count_correct(model: ResNet, batch: Batch) -> jax.Array:
    right = model(batch["image"]).argmax(-1) == batch["label"]
    return jnp.stack([jnp.sum(right & batch["valid"]), jnp.sum(batch["valid"])])


def evaluate(model: ResNet, loader: jl.Loader) -> str:
    model.eval()
    correct, seen = sum(jax.device_get(count_correct(model, batch)) for batch, _ in loader.epoch(loader.init()))
    model.train()
    return f"{correct} of {seen} right"


def preemption_check() -> Callable[[int], bool]:
    """Whether SIGTERM has come. Every process gets its first yes at the same step, as a save needs."""
    if jax.process_count() > 1:
        return multihost_utils.reached_preemption_sync_point  # jax.distributed catches the signal.
    signalled = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: signalled.set())
    return lambda step: signalled.is_set()


def say(message: str) -> None:
    if jax.process_index() == 0:
        print(message, flush=True)


def main(args: argparse.Namespace) -> None:
    if args.coordinator:
        jax.distributed.initialize(args.coordinator, args.processes, args.process_id)
    elif int(os.environ.get("SLURM_NTASKS", "1")) > 1 or args.distributed:
        jax.distributed.initialize()
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (AxisType.Auto,))
    by_rows = NamedSharding(mesh, PartitionSpec("data"))

    photos = jl.read_images(args.data / "train")
    held_out = jl.read_images(args.data / "val", classes=photos.classes)
    loader = photos.shuffle().compiled(args.batch_size, transform=jl.vision.train(args.size), sharding=by_rows)
    judge = held_out.compiled(args.batch_size, transform=jl.vision.eval(args.size), sharding=by_rows, last_batch="pad")
    state, steps = loader.init(args.seed), args.epochs * loader.steps_per_epoch

    @nnx.jit
    def create() -> tuple[ResNet, nnx.Optimizer]:
        model = ResNet(len(photos.classes), args.width, args.stages, nnx.Rngs(args.seed))
        rate = optax.warmup_cosine_decay_schedule(0, 0.1 * args.batch_size / 256, steps // 20, steps)
        rule = optax.chain(optax.add_decayed_weights(1e-4), optax.sgd(rate, momentum=0.9))
        return model, nnx.Optimizer(model, rule, wrt=nnx.Param)

    with jax.set_mesh(mesh):
        model, optimizer = create()

    options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
    with ocp.CheckpointManager(args.checkpoints.resolve(), options=options) as manager:

        def items(action: type) -> ocp.args.Composite:
            return ocp.args.Composite(
                model=action(nnx.state(model)), optimizer=action(nnx.state(optimizer)), data=action(state)
            )

        if manager.latest_step() is not None:
            restored = manager.restore(None, args=items(ocp.args.StandardRestore))
            nnx.update(model, restored.model)
            nnx.update(optimizer, restored.optimizer)
            state = loader.restore(restored.data)
            say(f"Resumed at step {state.step} on {jax.process_count()} processes")
        loader.check_hosts(state)
        judge.check_hosts(judge.init())

        is_preempted = preemption_check()
        while state.step < steps:
            epoch = state.epoch
            batch, state = loader.step(state)
            loss = train_step(model, optimizer, batch)
            if state.epoch > epoch or state.step == steps:
                say(f"Step {state.step}, epoch {epoch}: loss {loss:.4f}, {evaluate(model, judge)}")
            stopping = is_preempted(state.step)
            if stopping or state.step % args.save_every == 0 or state.step == steps:
                manager.save(state.step, args=items(ocp.args.StandardSave))  # It finishes in the background.
            if stopping:
                break
    say(f"Saved step {state.step} of {steps}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--checkpoints", type=Path, required=True)
    for name, default in {
        "epochs": 90,
        "batch-size": 256,
        "size": 224,
        "width": 64,
        "save-every": 1000,
        "seed": 0,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    parser.add_argument(
        "--stages", type=int, nargs="+", default=[2, 2, 2, 2], help="blocks in each (default: ResNet-18)"
    )
    parser.add_argument("--distributed", action="store_true", help="let JAX find the cluster, as on Cloud TPU")
    parser.add_argument("--coordinator", metavar="HOST:PORT", help="with --processes and --process-id")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--process-id", type=int)
    main(parser.parse_args())
