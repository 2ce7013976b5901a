import json
import re

import av
import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jax_loader as jl
from examples import diffusion, robots
from tests.formats.hub_files import DATA
from tests.processes import job
from tests.support import write_photos

# One job runs both, since starting its processes takes longer than the examples do.
BOTH = """
import json, sys
from examples import diffusion, robots
first, second = json.loads(sys.argv[1])
diffusion.main(diffusion.parser.parse_args(first + sys.argv[2:]))
print("And then")
robots.main(robots.parser.parse_args(second))
"""


def write_lerobot(root, lengths=(5, 7)):
    """Two cameras, whose brightness tells the action."""
    features = {camera: {"dtype": "video"} for camera in ("front", "hand")}
    info = {"codebase_version": "v2.1", "fps": 10, "chunks_size": 1000, "features": features}
    for folder in "meta", "data", "videos":
        (root / folder).mkdir(parents=True)
    (root / "meta/info.json").write_text(json.dumps(info | {"video_path": "videos/{video_key}{episode_index}.mp4"}))
    (root / "meta/episodes.jsonl").write_text("".join(f'{{"episode_index": {at}}}\n' for at in range(len(lengths))))
    (root / "meta/tasks.jsonl").write_text('{"task_index": 0, "task": "lift the cup"}')
    for episode, length in enumerate(lengths):
        shared = {"episode_index": episode, "task_index": 0}
        rows = [shared | {"timestamp": at / 10, "action": [50.0 + at, -3.0 * at, 7.0]} for at in range(length)]
        pq.write_table(pa.Table.from_pylist(rows), root / f"data/{episode}.parquet")
        for camera in features:
            with av.open(root / f"videos/{camera}{episode}.mp4", "w") as file:
                stream = file.add_stream("libx264", rate=10, width=32, height=32)
                for at in range(length):
                    file.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((32, 32, 3), 30 * at, np.uint8))))
                file.mux(stream.encode())
    return root


@pytest.fixture(scope="module")
def begun(tmp_path_factory):
    """By example: its arguments, and the output of its first three steps on two processes."""
    root = tmp_path_factory.mktemp("examples")
    for name, size in {"wide": (64, 40), "tall": (30, 52)}.items():
        write_photos(root / "photos", 10, [name], size)
    arguments = {
        diffusion: [root / "photos", "--cache", root / "latents"],
        robots: [
            *(DATA / "tfds/tfrecord/robot", write_lerobot(root / "lerobot")),
            *("--rlds-fields", "top=steps/observation/image", "action=steps/action", "text=steps/instruction"),
            *("--lerobot-fields", "top=front", "wrist=hand", "action=action", "text=task"),
        ],
    }
    commands = [
        list(map(str, [*own, "--batch-size", 8, "--steps", 3, "--checkpoints", root / example.__name__]))
        for example, own in arguments.items()
    ]
    with job(2, "-c", BOTH, json.dumps(commands)) as processes:
        outputs = [process.finish() for process in processes]
    return dict(zip(arguments, zip(commands, outputs[0].split("And then"), strict=True), strict=True))


def losses_in(output):
    return [float(it) for it in re.findall(r"loss (\S+)", output)]


def finished(example, begun, steps, tmp_path, capsys):
    """The output of a run that never stopped. One process must get the same losses from the checkpoint of two."""
    (command, first), outputs = begun[example], []
    for more in [], ["--checkpoints", str(tmp_path)]:
        example.main(example.parser.parse_args([*command, "--steps", str(steps), *more]))
        outputs.append(capsys.readouterr().out)
    assert outputs[0].startswith("Resumed at step 3 on 1 processes")
    np.testing.assert_allclose(losses_in(first + outputs[0]), losses_in(outputs[1]), rtol=1e-3)
    return outputs[1]


def test_diffusion_trains_from_cached_latents_and_resumes_on_another_number_of_processes(begun, tmp_path, capsys):
    losses = losses_in(output := finished(diffusion, begun, 40, tmp_path, capsys))
    assert set(re.findall(r"\(.*\)", output)) == {"(6, 10, 4)", "(10, 6, 4)"}
    assert np.mean(losses[-6:]) < 0.8 * np.mean(losses[:2])
    assert len(latents := jl.read_cache(begun[diffusion][0][2])) == 20 and latents[0]["latent"].dtype == "bfloat16"


def test_robots_learn_and_resume_on_another_number_of_processes(begun, tmp_path, capsys):
    losses = losses_in(finished(robots, begun, 20, tmp_path, capsys))
    assert np.mean(losses[-5:]) < 0.9 * np.mean(losses[:5])


def test_bridge_mixes_with_droid(shared):
    bridge, droid = shared / "rlds/bridge_dataset", shared / "lerobot/droid"
    args = robots.parser.parse_args([str(bridge), str(droid), "--checkpoints", "unused", "--batch-size", "4"])
    with robots.make_loader(args, str.encode, jax.sharding.SingleDeviceSharding(jax.devices()[0])) as loader:
        batch, _ = loader.step(state := loader.init())
        from_bridge = np.array([origin.source == "rlds" for origin in loader.origins(state)])
    assert batch["wrist"].shape == (4, 2, 32, 32, 3) and batch["action/rlds"].shape == (4, 2, 4, 7)
    assert from_bridge.sum() == 3 and (batch["wrist_valid"][:, 1] == from_bridge).all()
    assert (batch["action/lerobot_valid"][:, 1, 0] == ~from_bridge).all() and batch["tokens_length"].min() > 0

    actions = np.concatenate([episode["steps/action"] for episode in jl.read_tfds(bridge, "train")], dtype=float)
    found = jl.read_tfds(bridge, "train").statistics("steps/action", quantiles=[0.01, 0.99])["steps/action"]
    assert found["std"] == pytest.approx(actions.std(0))
    np.testing.assert_array_equal(found["quantiles"], np.quantile(actions, [0.01, 0.99], axis=0))
