import functools
import json
import shutil

import av
import jax
import numpy as np
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jax_loader as jl
from jax_loader._formats import lerobot
from tests.support import assert_same, encoded, first_batch, run
from tests.videos import all_frames, picture, video, with_damaged_packet

CAMERA, DROID_CAMERA = "observation.images.top", "observation.image.exterior_image_2_left"
LENGTHS, TASKS = [7, 5, 9], ["pick", "place"]
FILES = {2: [[0], [1], [2]], 3: [[0, 1], [2]]}  # The episodes in each.
PATHS = {
    2: "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    3: "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
}


@functools.cache
def movie(count, version):
    return video(count, "libsvtav1", size=(66, 64), g="2", preset="12") if version == 3 else video(count, g="4")


def write(root, version):
    """In LeRobot's layout. Returns each frame of the camera."""

    def path(name):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        return root / name

    frames, episodes = [], []
    for number, own in enumerate(FILES[version]):
        rows = []
        for episode in own:
            place = {"chunk_index": 0, "file_index": number, "from_timestamp": len(rows) / 10}
            episodes.append({"episode_index": episode, **{f"videos/{CAMERA}/{key}": it for key, it in place.items()}})
            rows += [
                {
                    "action": [episode, frame / 2],
                    "timestamp": np.float32(frame / 10),
                    "frame_index": frame,
                    "episode_index": episode,
                    "task_index": episode % 2,
                    "wrist": {"bytes": encoded(picture(frame)), "path": None},
                }
                for frame in range(LENGTHS[episode])
            ]
        pq.write_table(pa.Table.from_pylist(rows), path(f"data/chunk-000/file-{number:03d}.parquet"))
        names = {"episode_chunk": number // 2, "episode_index": number, "chunk_index": 0, "file_index": number}
        path(PATHS[version].format(video_key=CAMERA, **names)).write_bytes(data := movie(len(rows), version))
        frames += list(all_frames(data))
    features = {CAMERA: {"dtype": "video"}, "wrist": {"dtype": "image"}, "action": {"dtype": "float32"}}
    info = {"codebase_version": f"v{version}.0", "fps": 10, "chunks_size": 2, "video_path": PATHS[version]}
    path("meta/info.json").write_text(json.dumps(info | {"features": features}))
    if version == 2:
        path("meta/episodes.jsonl").write_text("".join(f'{{"episode_index": {at}}}\n' for at in range(3)))
        tasks = [json.dumps({"task_index": at, "task": task}) for at, task in enumerate(TASKS)]
        path("meta/tasks.jsonl").write_text("\n".join(tasks))
    else:
        pq.write_table(pa.Table.from_pylist(episodes), path("meta/episodes/chunk-000/file-000.parquet"))
        pandas.DataFrame({"task_index": [0, 1]}, index=TASKS).to_parquet(path("meta/tasks.parquet"))
    return np.stack(frames)


@pytest.fixture
def droid(shared):
    with pytest.warns(UserWarning, match="Left out the cameras.*wrist_image_left"):
        return jl.read_lerobot(shared / "lerobot/droid")


@pytest.mark.parametrize("version", [2, 3])
def test_each_frame_has_its_own_picture_and_task(tmp_path, version):
    frames, source = write(tmp_path, version), jl.read_lerobot(tmp_path, task=True)
    batch = first_batch(source.select(CAMERA, "episode_index", "frame_index").shuffle())
    rows = np.array([0, 7, 12])[batch["episode_index"]] + batch["frame_index"]
    assert sorted(rows) == list(range(21))
    np.testing.assert_array_equal(batch[CAMERA], frames[rows], strict=True)
    record = source[9]
    assert (record["task"], record["action"].tolist(), record["wrist"]) == ("place", [1, 1], encoded(picture(2)))


def test_droid_equals_pyarrow_and_a_sequential_decode(shared, droid):
    table = pq.read_table(shared / "lerobot/droid/data/chunk-000/file-000.parquet")
    assert len(droid) == len(table) == 722
    with av.open(next((shared / "lerobot/droid/videos").rglob("*.mp4"))) as container:
        for row, frame in zip(range(256), container.decode(video=0), strict=False):
            if row in (0, 13, 255):
                record = droid[row]
                np.testing.assert_array_equal(record.pop(DROID_CAMERA), frame.to_ndarray(format="rgb24"))
                assert {name: value.tolist() for name, value in record.items()} == table[row : row + 1].to_pylist()[0]


def test_droid_gives_shuffled_windows_and_resumes(droid):
    offsets = {DROID_CAMERA: [-1, 0], "action.joint_position": range(16), "index": range(16)}
    windows = droid.window(offsets, by="episode_index").shuffle()
    first, second = (windows.compiled(2, transform=jl.vision.train(32, field=DROID_CAMERA), prefetch=0) for _ in "12")
    _, state = first.step(first.init())
    batch, _ = run(first, state, 1)
    assert batch[DROID_CAMERA].shape == (2, 2, 32, 32, 3) and batch["action.joint_position"].shape == (2, 16)
    assert (np.diff(batch["index"]) == 1).all() and np.ptp(batch["index"][:, 0]) > 1
    assert_same(run(second, second.restore(jax.tree.map(np.array, state)), 1)[0], batch)


def test_windows_hold_their_own_episodes_frames(tmp_path):
    frames = write(tmp_path, 3)
    windows = jl.read_lerobot(tmp_path).window({CAMERA: [-2, 0]}, by="episode_index").select(CAMERA)
    rows = np.r_[2:7, 9:12, 14:21]
    np.testing.assert_array_equal(first_batch(windows)[CAMERA], frames[rows[:, None] + [-2, 0]])


def test_a_camera_is_decoded_only_if_it_is_in_use(tmp_path, monkeypatch):
    write(tmp_path, 2)
    monkeypatch.delattr(lerobot, "decoded_frames")
    assert first_batch(jl.read_lerobot(tmp_path).select("action"))["action"].shape == (21, 2)


@pytest.mark.parametrize(
    ("replacement", "message"),
    [
        (lambda data: None, "does not exist"),
        (lambda data: with_damaged_packet(data, 0), "is damaged"),
        (lambda data: video(3), "has 3 frames, and none at 0.300 s"),
        (lambda data: video(5, steps=(2,)), "does not have 10 frames a second"),
    ],
)
def test_a_bad_video_is_named(tmp_path, replacement, message):
    write(tmp_path, 2)
    (file,) = tmp_path.rglob("episode_000001.mp4")
    file.write_bytes(data) if (data := replacement(file.read_bytes())) else file.unlink()
    with pytest.raises(jl.RecordError, match=rf"file-001.parquet, row .*episode_000001.mp4: .*{message}"):
        first_batch(jl.read_lerobot(tmp_path).select(CAMERA))


def test_bad_metadata_is_named(tmp_path):
    write(tmp_path, 3)
    info = tmp_path / "meta/info.json"
    for text, message in [
        (info.read_text().replace('"fps"', '"rate"'), "incomplete.*fps"),
        ('{"codebase_version": "v1.6"}', "only versions 2 and 3"),
        ("{", "info.json.*not valid JSON"),
    ]:
        info.write_text(text)
        with pytest.raises(jl.LoaderError, match=message):
            jl.read_lerobot(tmp_path)
    shutil.rmtree(tmp_path / "meta")
    with pytest.raises(FileNotFoundError, match=r"no meta/info\.json"):
        jl.read_lerobot(tmp_path)


def test_it_conforms_locally_and_on_s3(bucket):
    frames = write(bucket.folder, 3)
    local, remote = jl.read_lerobot(bucket.folder), jl.read_lerobot(bucket.url, storage_options=bucket.options)
    assert local._node.identity() == remote._node.identity()
    np.testing.assert_array_equal(first_batch(remote.select(CAMERA))[CAMERA], frames)
    jl.testing.check_source(jl.concat([local[:9], remote[10:13]]).select(CAMERA, "action").shuffle(), steps=2)
