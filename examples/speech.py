"""Classifies segments of long recordings, in batches of about equally many seconds. Run it again to carry on.

python examples/speech.py FOLDER --checkpoints DIR

FOLDER has `noises/`, and `speech.jsonl` with `audio`, `offset`, `duration` and `label` in each line. If it does not
exist, this writes one, with four hummed notes as the classes.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import soundfile
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jax_loader as jl

RATE, MELS, OPTIMIZER = 16000, 80, optax.adam(1e-2)


def make_loader(folder: Path, seconds: float, buckets: int, **options: Any) -> jl.Loader:
    speech = jl.read_manifest(folder / "speech.jsonl", files=["audio"], label="label")
    durations = [record["duration"] for record in speech.select("duration")]
    edges = np.unique(np.quantile(durations, np.linspace(0, 1, buckets + 1)[1:])).tolist()
    noise = jl.audio.Noise(jl.read_audio(folder / "noises", classes=[]).shuffle(), snr=(10, 20), probability=0.5)
    augment: list[Any] = [noise, jl.audio.SpecAugment()]
    sizes = {edge: max(1, int(seconds / edge) // 8) * 8 for edge in edges}  # So that 8 devices can share a batch.
    features = {edge: jl.audio.log_mel(int(edge * 100) + 1, mels=MELS, fft=512, augment=augment) for edge in edges}
    rows = speech.shuffle().bucket("duration", edges).select("audio", "label")
    return rows.compiled(sizes, transform=features, **options)


def write_notes(folder: Path) -> None:
    rng, lines = np.random.default_rng(0), []
    (folder / "noises").mkdir(parents=True)
    for number in range(4):
        soundfile.write(folder / f"noises/{number}.wav", rng.uniform(-0.5, 0.5, RATE), RATE)
        notes: list[np.ndarray] = []
        for label, duration in zip(rng.integers(0, 4, 32).tolist(), rng.uniform(0.5, 2, 32).round(2), strict=True):
            offset = sum(map(len, notes)) / RATE
            lines.append({"audio": f"{number}.flac", "offset": offset, "duration": duration, "label": label})
            phases = 2 * np.pi * 200 * 1.3**label * np.arange(round(duration * RATE)) / RATE
            notes.append(0.1 * np.sin(np.outer(range(1, 9), phases)).sum(0))
        soundfile.write(folder / f"{number}.flac", np.concatenate(notes), RATE)
    (folder / "speech.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))


@jax.jit
def train_step(train: dict, batch: dict[str, jax.Array]) -> tuple[dict, jax.Array]:
    """It is compiled once for each bucket."""
    real = jnp.arange(batch["audio"].shape[1]) < batch["audio_length"][:, None]
    spectra = jax.nn.standardize(batch["audio"].mean(1, where=real[..., None]))

    def loss_of(weights: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(spectra @ weights, batch["label"]).mean()

    loss, gradients = jax.value_and_grad(loss_of)(train["weights"])
    updates, moments = OPTIMIZER.update(gradients, train["moments"])
    return {"weights": train["weights"] + updates, "moments": moments}, loss


def main(args: argparse.Namespace) -> None:
    if args.coordinator:
        jax.distributed.initialize(args.coordinator, args.processes, args.process_id)
    elif not args.data.exists():
        write_notes(args.data)
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (AxisType.Auto,))
    loader = make_loader(args.data, args.seconds, args.buckets, sharding=NamedSharding(mesh, PartitionSpec("data")))
    state, losses = loader.init(seed=0), []

    def create() -> dict:
        weights = jnp.zeros((MELS, args.classes))
        return {"weights": weights, "moments": OPTIMIZER.init(weights)}

    train = jax.jit(create, out_shardings=NamedSharding(mesh, PartitionSpec()))()
    with ocp.CheckpointManager(args.checkpoints.resolve()) as manager:

        def items(action: type) -> ocp.args.Composite:
            return ocp.args.Composite(train=action(train), data=action(state))

        if manager.latest_step() is not None:
            restored = manager.restore(None, args=items(ocp.args.StandardRestore))
            train, state = restored.train, loader.restore(restored.data)
            print(f"Resumed at step {state.step} on {jax.process_count()} processes")
        while state.step < args.steps:
            batch, state = loader.step(state)
            train, loss = train_step(train, batch)
            losses.append(float(loss))
            if state.step % 500 == 0 or state.step == args.steps:
                manager.save(state.step, args=items(ocp.args.StandardSave))
                print(f"Step {state.step}: loss {np.mean(losses[-5:]):.5f}")


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("data", type=Path)
parser.add_argument("--checkpoints", type=Path, required=True)
for name, default in {"steps": 200, "seconds": 32, "buckets": 8, "classes": 4}.items():
    parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
parser.add_argument("--coordinator", metavar="HOST:PORT", help="with --processes and --process-id")
parser.add_argument("--processes", type=int)
parser.add_argument("--process-id", type=int)

if __name__ == "__main__":
    main(parser.parse_args())
