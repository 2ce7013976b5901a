"""Datasets that the second release read otherwise than today's defaults do. It wrote the JSON beside this module.

Never write that again: `python -m tests.frozen.defaults_datasets` is kept only to show how it was made. Parquet files
and videos depend on their libraries' versions, so those are kept in the folder beside it.
"""

import decimal
import json
import shutil
import tempfile
import warnings
from pathlib import Path

import jax
import pyarrow as pa
import pyarrow.parquet as pq

import jax_loader as jl
from tests.formats.hub_cards import card, feature, label
from tests.formats.hub_files import DATA, lines, rows, write_files
from tests.formats.lerobot_files import write_camera
from tests.frozen.defaults_files import batches_from, loader_of

STORED, BINARY = Path(__file__).with_suffix(".json"), Path(__file__).with_name("stored_datasets")
LABELS = [feature("id", "int32"), feature("text", "string"), feature("label", label("pos", "neg"))]
REPOSITORIES = {
    "plain csv": {"a.csv": "id,text,score\n1,a b,1.5\n2,c,\n3,d,2\n"},
    "capitals": {"a.csv": "Id,Review Text\n1,a\n2,b\n3,c\n"},
    "csv labels": card(LABELS) | {"a.csv": "id,text,label\n1,007,neg\n2,8,pos\n3,9,neg\n"},
    "json labels": card(LABELS) | {"a.jsonl": lines(*({"id": n, "text": "a", "label": "neg"} for n in range(3)))},
    "indented": {"a.csv": "Code\n  a\n b\nc\n"},
    "skiprows": card(data_files="a.csv", skiprows=1) | {"a.csv": "title\nx\na\nb\nc\n"},
    "features": card([feature("id", "string")]) | {"a.jsonl": rows(0, 3)},
    "paragraphs": card(data_files="a.txt", sample_by="paragraph") | {"a.txt": "a\nb\n\nc\n"},
    "count": card(counts={"train": 9}) | {"a.jsonl": rows(0, 3)},
    "snapshots": {f"snapshots/{it * 40}/a.jsonl": rows(0, 2) for it in "ab"} | {"refs/main": "a" * 40},
    "words": {f"{name}.png": name for name in ("toy train", "old train", "train yard", "barn")},
    "captions": {"a.png": "a", "b.png": "b", "metadata.csv": "file_name,Text\na.png,x\nb.png,y\na.png,z\n"},
}
INFOS = {"splits": {"splits": {"train": "0:1", "test": "1:2"}}, "frames": {"total_frames": 9}, "no videos": {}}


def write_binary():
    write_camera(BINARY / "steady", [0, 2000, 4000], {})
    write_camera(BINARY / "depth", [0, 2000, 4000], {"is_depth_map": True})
    write_camera(BINARY / "unsteady", [0, 1000, 2000, 3000], {}, [0, 6, 16, 30], [0, 14, 30])
    ids = pa.array([decimal.Decimal(2**53 + n) for n in range(3)], pa.decimal128(38, 0))
    (BINARY / "ids").mkdir()
    pq.write_table(pa.table({"id": ids}), BINARY / "ids/a.parquet")


def calls(at):
    """By name: the reader, its path and its other arguments."""
    train = {"split": "train"}
    found = {name: (jl.read_huggingface, write_files(at / name, files), train) for name, files in REPOSITORIES.items()}
    for name, changes in INFOS.items():
        shutil.copytree(BINARY / "steady", at / name, ignore=shutil.ignore_patterns("*.mp4" * (not changes)))
        info = at / name / "meta/info.json"
        info.write_text(json.dumps(json.loads(info.read_text()) | changes))
    found |= {name: (jl.read_lerobot, at / name, {}) for name in INFOS}
    found |= {name: (jl.read_lerobot, BINARY / name, {}) for name in ("steady", "depth", "unsteady")}
    return found | {
        "pushed": (jl.read_huggingface, DATA / "hub/pushed", train),
        "saved": (jl.read_huggingface, DATA / "hub/saved", train),
        "hub decimals": (jl.read_huggingface, BINARY / "ids", train),
        "decimals": (jl.read_parquet, BINARY / "ids", {}),
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    write_binary()
    runs = {}
    for case, (read, path, arguments) in calls(Path(tempfile.mkdtemp())).items():
        with loader_of(read(path, **arguments)) as opened:
            start = opened.seek(opened.init(7), step=1)
            runs[case] = {
                "state": [it.tolist() for it in jax.tree.leaves(start)],
                "batches": batches_from(opened, start),
            }
    STORED.write_text(
        "{\n" + ",\n".join(f"{json.dumps(case)}: {json.dumps(run)}" for case, run in runs.items()) + "\n}\n"
    )
