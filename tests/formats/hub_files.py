"""Hugging Face repositories in each layout, and digests of records for comparing them with their libraries'."""

import hashlib
import json
from pathlib import Path

import numpy as np

from tests.formats.shard_files import write_tar

DATA = Path(__file__).parent / "data"
DIGESTS = DATA / "datasets.json"  # What `tensorflow_datasets` and `datasets` read, by benchmarks/hub_references.py.
TFDS_CASES = [
    *((f"{kind}/zoo", None, None, "train") for kind in ("tfrecord", "array_record", "parquet")),
    *(
        ("tfrecord/zoo", None, None, split)
        for split in ("all", "train[:50%]", "train[-25%:]+test[1:]", "train[1shard]")
    ),
    *(("tfrecord/zoo", None, None, split) for split in ("train[12.5%:-10%]", "train[-2shard:]", "train[3:-2]")),
    ("tfrecord/zoo", "small", None, "train"),
    ("tfrecord/zoo", "large", "1.9.0", "train"),
    ("tfrecord/robot", None, None, "train"),
]
HUB_CASES = [
    *(("pushed", None, split) for split in ("train", "test", "train[:50%]", "train[-3:]+test[:99]", "all")),
    *(("saved", None, split) for split in ("train", "test")),
    *(("card", config, "train") for config in (None, "sheet", "lines", "folder")),
    ("card", None, "hard"),
    *(
        (name, None, split)
        for name in ("by_folder", "by_file", "photos", "captions")
        for split in ("train", "validation")
    ),
    *((name, None, "train") for name in ("plain", "tars", "clips")),
]
SHARED_HUB_CASES = [
    ("parquet/hf_audio", "test"),
    ("parquet/c4", "validation"),
    ("arrow/hf_pusht_image", "train"),
    ("arrow/hf_text", "train"),
    ("imagefolder/cifar10", "test"),
]
CARD = """---
license: mit
configs:
- config_name: rows
  default: true
  data_files:
  - split: train
    path: [rows/b.jsonl, rows/a*.jsonl]
  - split: hard
    path: rows/hard/*
- config_name: sheet
  data_files: sheet/*.jsonl
- config_name: lines
  data_files: "**/lines-*.jsonl"
- config_name: folder
  data_dir: more
dataset_info:
- config_name: sheet
  features:
  - name: id
    dtype: int64
  - name: label
    dtype:
      class_label:
        names:
          '0': pos
          '1': neg
---
# A card
"""


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def rows(start, stop):
    return lines(*({"id": at, "text": f"é {at}", "meta": {"scores": [at / 2, 1.5]}} for at in range(start, stop)))


def picture(shade):
    """Bytes that no library's version changes."""
    return b"P6 2 2 255 " + bytes([shade] * 12)


def write_files(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return root


def write_repositories(root):
    """All but `pushed` and `saved`, which `datasets` wrote."""
    sheet = 'Id,Review Text,score\n{0},"good, really",1.5\n{0}1,bad,2\n'
    header = "file_name,Caption,mask_file_name"
    photos = "train/dog/1", "train/cat/2", "train/cat/10", "val/dog/3"
    repositories = {
        "card": {
            "README.md": CARD,
            "rows/a1.jsonl": rows(0, 3),
            "rows/a2.jsonl": rows(3, 5),
            "rows/b.jsonl": rows(5, 7),
            "rows/hard/x.jsonl": rows(7, 9),
            "rows/hard/deeper/y.jsonl": rows(9, 11),
            "sheet/all.jsonl": lines({"id": 1, "label": "neg"}, {"id": 2, "label": "pos"}),
            "deep/er/lines-1.jsonl": rows(20, 22),
            "more/train.jsonl": rows(30, 32),
            "more/test.jsonl": rows(32, 34),
        },
        "by_folder": {"x/training/a.jsonl": rows(0, 2), "x/train/test.jsonl": rows(2, 4), "dev-1/b.jsonl": rows(4, 6)},
        "by_file": {"my_train.csv": sheet.format(1), "valid.csv": sheet.format(2), "constraint.csv": sheet.format(3)},
        "plain": {"README.md": "No YAML.", "b.txt": "three\n\nfour\n", "a.txt": "one\ntwo\n"},
        "photos": {f"{name}.ppm": picture(at) for at, name in enumerate(photos)},
        "captions": {
            **{f"{name}.ppm": picture(at) for at, name in enumerate(photos)},
            "train/metadata.csv": f"{header}\ndog/1.ppm,a dog,cat/2.ppm\ncat/10.ppm,a cat,cat/2.ppm\n",
            "val/metadata.csv": f"{header}\n./dog/3.ppm,another,dog/3.ppm\n",
        },
        "clips": {
            **{f"{name}.wav": name.encode() for name in "abc"},
            "metadata.jsonl": lines({"file_name": "c.wav", "words": [1]}, {"file_name": "a.wav", "words": [2, 3]}),
        },
    }
    for name, files in repositories.items():
        write_files(root / name, files)
    (root / "tars").mkdir()
    members = {f"{at}.{part}": data for at in range(3) for part, data in (("ppm", picture(at)), ("cls", b"%d" % at))}
    write_tar(root / "tars/train-0.tar", members)
    return root


def hub_folder(name, written):
    return DATA / "hub" / name if name in ("pushed", "saved") else written / name


def expected(case):
    return json.loads(DIGESTS.read_text())[str(case)]


def _plain(value):
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, str | bytes | memoryview):  # TensorFlow does not tell text from bytes.
        return (value.encode() if isinstance(value, str) else bytes(value)).hex()
    return value


def digests(records, classes):
    """By field, a digest of every record's value, which covers its shape and whether it is whole, real or boolean."""
    records = list(records)
    columns = {name: [_plain(record[name]) for record in records] for name in sorted(records[0])}
    hashed = {name: hashlib.sha256(json.dumps(values).encode()).hexdigest()[:8] for name, values in columns.items()}
    return {"records": len(records), "classes": classes, "fields": hashed}
