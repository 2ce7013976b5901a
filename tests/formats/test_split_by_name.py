"""`split` keys the records of files by their own names, so a change to the data moves none of them."""

import io
import json
import tarfile
import unicodedata

import pytest

import jax_loader as jl

SHARES = {"train": 0.5, "val": 0.5}


def write_photos(folder, numbers, edition):
    for number in numbers:
        path = folder / "cat" / unicodedata.normalize(("NFC", "NFD")[edition], f"é{number}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{number} {edition}")
    return [f"cat/é{number}.jpg" for number in numbers]


def images(folder, numbers, edition):
    write_photos(folder, numbers, edition)
    return jl.read_images(folder)


def manifest(folder, numbers, edition):
    rows = [{"image": name, "label": edition} for name in write_photos(folder, numbers, edition)]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows + [{"label": 1}] * edition)))
    return jl.read_manifest(folder / "rows.jsonl", files=["image"])


def coco(folder, numbers, edition):
    names = write_photos(folder, numbers, edition)
    listed = [{"id": at, "file_name": name, "width": 1, "height": 1} for at, name in enumerate(names)]
    notes = {"categories": [{"id": 1, "name": "cat"}], "images": listed, "annotations": []}
    (folder / "notes.json").write_text(json.dumps(notes))
    return jl.read_coco(folder / "notes.json", folder)


def webdataset(folder, numbers, edition):
    folder.mkdir()
    for shard in range(1 + edition):
        with tarfile.open(folder / f"{shard}.tar", "w") as tar:
            for number in numbers[shard :: 1 + edition]:
                (member := tarfile.TarInfo(f"{number}.image")).size = len(data := f"{number} {edition}".encode())
                tar.addfile(member, io.BytesIO(data))
    return jl.read_webdataset(folder)


def held_out(source):
    return {int(record["image"].split()[0]) for record in source.split(SHARES)["val"] if record["image"]}


@pytest.mark.parametrize("write", [images, manifest, coco, webdataset])
def test_sides_outlast_new_removed_rewritten_and_resharded_records(write, tmp_path):
    before = held_out(write(tmp_path / "before", range(10, 60), 0))
    after = held_out(write(tmp_path / "after", range(50), 1))
    kept = set(range(10, 50))
    assert before & kept == after & kept
    assert 10 < len(before & kept) < 30
