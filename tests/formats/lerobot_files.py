"""A LeRobot dataset of one episode, whose camera stores 12-bit codes without loss."""

import fractions
import json

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq


def write_camera(root, codes, info, frame_times=None, row_times=None):
    """Each frame is filled with its code. Times are in hundredths of a second, and the dataset's `fps` is 10."""
    frame_times = frame_times or [10 * at for at in range(len(codes))]
    for folder in "meta", "data", "videos":
        (root / folder).mkdir(parents=True)
    described = {"codebase_version": "v2.1", "fps": 10, "chunks_size": 1000, "video_path": "videos/{episode_index}.mp4"}
    (root / "meta/info.json").write_text(
        json.dumps(described | {"features": {"camera": {"dtype": "video", "info": info}}})
    )
    (root / "meta/episodes.jsonl").write_text('{"episode_index": 0}')
    (root / "meta/tasks.jsonl").write_text('{"task_index": 0, "task": "look"}')
    rows = [{"episode_index": 0, "task_index": 0, "timestamp": time / 100} for time in row_times or frame_times]
    pq.write_table(pa.Table.from_pylist(rows), root / "data/0.parquet")
    with av.open(root / "videos/0.mp4", "w") as file:
        options = {"x265-params": "lossless=1:log-level=none:bframes=0:info=0"}
        stream = file.add_stream("libx265", rate=100, width=64, height=64, pix_fmt="gray12le", options=options)
        for time, code in zip(frame_times, codes, strict=True):
            frame = av.VideoFrame(64, 64, "gray12le")
            frame.planes[0].update(np.full(frame.planes[0].buffer_size // 2, code, np.uint16).tobytes())
            frame.pts, frame.time_base = time, fractions.Fraction(1, 100)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return root
