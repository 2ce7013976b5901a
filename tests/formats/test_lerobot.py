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
from jax_loader._formats.lerobot import cameras
from tests.formats.lerobot_files import write_camera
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
    return jl.read_lerobot(shared / "lerobot/droid", partial=True)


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
    windows = jl.read_lerobot(tmp_path).window({CAMERA: [-2, 0]}).select(CAMERA)
    rows = np.r_[2:7, 9:12, 14:21]
    np.testing.assert_array_equal(first_batch(windows)[CAMERA], frames[rows[:, None] + [-2, 0]])


def test_a_camera_is_decoded_only_if_it_is_in_use(tmp_path, monkeypatch):
    write(tmp_path, 2)
    monkeypatch.delattr(cameras, "frames_at")
    assert first_batch(jl.read_lerobot(tmp_path).select("action"))["action"].shape == (21, 2)


@pytest.mark.parametrize(
    ("replacement", "message"),
    [
        (lambda data: None, "does not exist"),
        (lambda data: with_damaged_packet(data, 0), "is damaged"),
        (lambda data: video(3), "no frame at 0.300 s. The nearest is at 0.200 s"),
        (lambda data: video(5, steps=(2,)), "no frame at 0.100 s"),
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


def with_info(root, **changes):
    file = root / "meta/info.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return root


# The millimetres are those of LeRobot's own `dequantize_depth`.
@pytest.mark.parametrize(
    ("info", "millimetres"),
    [
        ({"video.is_depth_map": True}, [10, 1377, 1382, 10000]),
        (
            {"is_depth_map": True, "video.depth_min": 0.2, "video.depth_max": 3, "video.use_log": False},
            [200, 884, 886, 3000],
        ),
    ],
)
def test_depth_is_in_millimetres(tmp_path, info, millimetres):
    source = jl.read_lerobot(write_camera(tmp_path, [0, 1000, 1003, 4095], info))
    depth = first_batch(source)["camera"]
    assert (depth.shape, depth.dtype) == ((4, 64, 64, 1), np.float32)
    assert [np.unique(frame).item() for frame in depth] == millimetres


def test_depth_that_is_not_in_lerobots_format_is_refused(tmp_path):
    write(tmp_path, 2)
    with_info(tmp_path, features={CAMERA: {"dtype": "video", "video_info": {"video.is_depth_map": True}}})
    with pytest.raises(jl.RecordError, match=r"pixel format is yuv420p.*depth_as_rgb=True"):
        jl.read_lerobot(tmp_path)[0]


def test_a_frame_is_the_nearest_by_timestamp(tmp_path):
    """The camera dropped its second frame, and the table has no row for it."""
    source = jl.read_lerobot(
        write_camera(tmp_path, [0, 2000, 4000], {}, frame_times=[0, 20, 30], row_times=[0, 21, 30])
    )
    assert [record["camera"].max() // 100 for record in source] == [0, 1, 2]


def test_a_split_keeps_episodes_whole_and_on_their_side_when_others_go(tmp_path):
    def sides():
        parts = jl.read_lerobot(tmp_path).select("action").split({"a": 0.5, "b": 0.5})
        return [[int(record["action"][0]) for record in part] for part in parts.values()]

    def store(kept):
        frames = [(at, episode, frame) for at, episode in enumerate(kept) for frame in range(3)]
        rows = [{"episode_index": at, "action": [episode, frame]} for at, episode, frame in frames]
        pq.write_table(pa.Table.from_pylist(rows[:4]), tmp_path / "data/chunk-000/file-000.parquet")
        pq.write_table(pa.Table.from_pylist(rows[4:]), tmp_path / "data/chunk-000/file-001.parquet")

    write(tmp_path, 3)
    with_info(tmp_path, features={})
    store(range(20))
    assert not set((before := sides())[0]) & set(before[1])
    store(range(1, 20))
    assert sides() == [[episode for episode in side if episode] for side in before]


def test_its_own_splits_are_not_read_as_one(tmp_path):
    write(tmp_path, 3)
    with pytest.raises(ValueError, match=r"several splits.*split=: 'train', 'test', 'all'"):
        jl.read_lerobot(with_info(tmp_path, splits={"train": "0:1", "test": "1:3"}))
    assert [len(jl.read_lerobot(tmp_path, split=it)) for it in ("train", "test", "all")] == [7, 14, 21]
    assert jl.read_lerobot(tmp_path, split="test")[0]["episode_index"] == 1


def test_a_partial_download_is_read_only_on_request(tmp_path):
    write(tmp_path, 2)
    shutil.rmtree(tmp_path / "videos")
    source = jl.read_lerobot(tmp_path)
    assert len(first_batch(source.select("action"))["action"]) == 21
    with pytest.raises(jl.LoaderError, match=f"none of the videos.*{CAMERA}.*partial=True"):
        source[0]
    (tmp_path / "data/chunk-000/file-001.parquet").unlink()
    with pytest.raises(jl.LoaderError, match=r"has 16 frames.*counts 21.*partial=True"):
        jl.read_lerobot(with_info(tmp_path, total_frames=21))
    (tmp_path / "data/chunk-000/file-001.parquet").touch()
    partial = jl.read_lerobot(tmp_path, partial=True)
    assert len(partial) == 16 and CAMERA not in partial[0]


def test_videos_lie_in_the_folder_unless_it_is_trusted(tmp_path):
    frames = write(root := tmp_path / "robot", 3)
    (root / "videos").rename(tmp_path / "videos")
    for path in f"../{PATHS[3]}", f"{tmp_path}/{PATHS[3]}":
        with pytest.raises(jl.LoaderError, match=r"info.json names.*outside.*trust_paths=True"):
            jl.read_lerobot(with_info(root, video_path=path))
        np.testing.assert_array_equal(jl.read_lerobot(root, trust_paths=True)[1][CAMERA], frames[1])


@pytest.mark.parametrize("changed", ["video", "tasks", "scale"])
def test_a_cache_follows_the_videos_and_the_metadata(tmp_path, changed):
    def cached():
        return jl.read_lerobot(tmp_path / "robot", task=True).cache(tmp_path / "cache")

    root = write_camera(tmp_path / "robot", [1, 2], {"is_depth_map": True})
    assert len(cached()) == len(cached()) == 2
    if changed == "video":
        shutil.copy(write_camera(tmp_path / "other", [1, 3], {}) / "videos/0.mp4", root / "videos")
    elif changed == "tasks":
        (root / "meta/tasks.jsonl").write_text('{"task_index": 0, "task": "push"}')
    else:
        with_info(root, features={"camera": {"dtype": "video", "info": {"is_depth_map": True, "video.shift": 1}}})
    with pytest.raises((jl.LoaderError, ValueError), match="rebuild=True"):
        cached()
