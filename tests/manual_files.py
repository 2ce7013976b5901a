"""The small datasets that the manual's code reads, by their paths in it."""

import json
import shutil

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile
import xarray

from tests import chats
from tests.processes import ROOT
from tests.support import write_photos


def write_lines(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))


def write_coco(root):
    (root / "annotations").mkdir(parents=True)
    for split, count in ("train2017", 12), ("val2017", 5):
        paths = sorted(write_photos(root, count, [split]).glob(f"{split}/*.jpg"))
        images = [
            {"id": at, "file_name": path.name, "width": 64 + at % 5, "height": 48 + at % 3}
            for at, path in enumerate(paths)
        ]
        objects = [
            {"image_id": at, "category_id": [17, 90][nth], "bbox": [5 + 20 * nth, 10, 25, 30]}
            for at in range(count)
            for nth in range(at % 3)
        ]
        categories = [{"id": 17, "name": "cat"}, {"id": 90, "name": "toothbrush"}]
        annotations = {"categories": categories, "images": images, "annotations": objects}
        (root / f"annotations/instances_{split}.json").write_text(json.dumps(annotations))


def write_captions(path):
    lines = []
    for name, size in {"wide": (96, 60), "square": (70, 70), "tall": (60, 96)}.items():
        for photo in sorted(write_photos(path.parent, 5, [name], size).glob(f"{name}/*")):
            lines.append({"image": f"{name}/{photo.name}", "caption": f"A {name} photo"})
    write_lines(path, lines)


def write_speech(root):
    rng, lines = np.random.default_rng(0), []
    (root / "noises").mkdir(parents=True)
    soundfile.write(root / "noises/hiss.wav", rng.uniform(-0.5, 0.5, 8000), 16000)
    for speaker in range(12):
        soundfile.write(root / f"{speaker}.wav", np.sin(np.arange(16000 * 10) / (5 + speaker)) / 4, 16000)
        for offset, duration in (0.0, 1.5), (1.5, 3.0), (0.5, 6.0), (0.5, 9.0):
            where = {"audio_filepath": f"{speaker}.wav", "offset": offset, "duration": duration}
            lines.append({**where, "text": "la " * int(duration), "speaker": f"speaker {speaker}"})
    write_lines(root / "manifest.jsonl", lines)


def write_corpus(root):
    for shard in range(4):
        documents = ({"text": f"{root.name} {shard} {at}: " + "some words " * (at % 60)} for at in range(200))
        write_lines(root / f"part-{shard}.jsonl", documents)


def write_model(root):
    root.parent.mkdir(exist_ok=True)
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    chats.write_byte_model(root, template, ["<|endoftext|>", "<|im_start|>", "<|im_end|>"])


def write_sums(path, fields_of):
    """Sums with a right and a wrong answer, in the layout that `fields_of` gives them."""
    write_lines(path, (fields_of(f"What is {at} + 2?", str(at + 2), str(at + 3)) for at in range(100)))


def write_lerobot(root):
    cameras, episodes, frames = ["observation.images.top", "observation.images.wrist"], 20, 18
    write_lines(root / "meta/episodes.jsonl", ({"episode_index": at} for at in range(episodes)))
    write_lines(root / "meta/tasks.jsonl", [{"task_index": 0, "task": "Pick up the cube"}])
    info = {"codebase_version": "v2.1", "fps": 10, "chunks_size": 1000}
    info |= {"features": {name: {"dtype": "video"} for name in cameras}}
    (root / "meta/info.json").write_text(json.dumps({**info, "video_path": "videos/{video_key}_{episode_index}.mp4"}))
    (root / "data").mkdir(), (root / "videos").mkdir()
    with av.open(first := root / "first.mp4", "w") as file:
        stream = file.add_stream("libx264", rate=10, width=64, height=48, options={"g": "2"})
        for frame in range(frames):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((48, 64, 3), 10 * frame, np.uint8))))
        file.mux(stream.encode())
    for episode in range(episodes):
        joints = np.random.default_rng(episode).normal(3, 2, (frames + 1, 6)).tolist()
        rows = [
            {"episode_index": episode, "task_index": 0, "timestamp": frame / 10}
            | {"observation.state": joints[frame], "action": joints[frame + 1]}
            for frame in range(frames)
        ]
        pq.write_table(pa.Table.from_pylist(rows), root / f"data/episode_{episode:06d}.parquet")
        for name in cameras:
            shutil.copy(first, root / f"videos/{name}_{episode}.mp4")
    first.unlink()


def write_weather(path):
    times = np.datetime64("2019-12-20", "ns") + np.arange(64) * np.timedelta64(6, "h")
    values = np.float32(np.random.default_rng(0).normal(0, 1, (64, 3, 8, 16)))
    dims = "time", "level", "latitude", "longitude"
    variables = {"temperature": (dims, 250 + 20 * values), "geopotential": (dims, 5e4 + 3e3 * values)}
    chunks = {name: {"chunks": (8, 3, 8, 16)} for name in variables}
    xarray.Dataset(variables, {"time": times}).to_zarr(path, zarr_format=2, encoding=chunks)


def write_scans(path):
    with h5py.File(path, "w") as file:
        for case in range(10):
            for name, dtype in ("image", "f4"), ("mask", "u1"):
                file.create_dataset(f"case {case}/{name}", (70 + case, 80, 64), dtype, chunks=(32, 32, 32))


WRITERS = {
    "data/robot": lambda path: shutil.copytree(ROOT / "tests/formats/data/tfds/tfrecord/robot", path),
    "data/coco": write_coco,
    "data/photos/captions.jsonl": write_captions,
    "data/speech": write_speech,
    "data/web": write_corpus,
    "data/code": write_corpus,
    "models/base": write_model,
    "data/conversations.jsonl": lambda path: write_sums(
        path, lambda question, right, _: {"messages": [chats.user(question), chats.says(right)]}
    ),
    "data/pairs.jsonl": lambda path: write_sums(
        path, lambda question, right, wrong: {"prompt": [chats.user(question)], "chosen": right, "rejected": wrong}
    ),
    "data/problems.jsonl": lambda path: write_sums(
        path, lambda question, right, _: {"question": question, "answer": right}
    ),
    "data/lerobot": write_lerobot,
    "data/era5.zarr": write_weather,
    "data/scans.h5": write_scans,
}


def write_named(folder, code):
    """Writes each dataset whose path stands in `code`."""
    for name, write in WRITERS.items():
        if name in code:
            write(folder / name)
