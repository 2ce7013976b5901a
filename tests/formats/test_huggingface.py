import gzip
import hashlib
import json
import re
import shutil
import sys

import numpy as np
import pytest

import jax_loader as jl
from tests.formats.hub_files import (
    DATA,
    HUB_CASES,
    SHARED_HUB_CASES,
    digests,
    expected,
    hub_folder,
    lines,
    picture,
    rows,
    write_files,
    write_repositories,
)
from tests.storage.test_services import server  # noqa: F401
from tests.support import first_batch
from tests.videos import video


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return write_repositories(tmp_path_factory.mktemp("repositories"))


def card(yaml):
    return f"---\n{yaml}\n---\n"


@pytest.mark.parametrize("case", HUB_CASES, ids=str)
def test_values_equal_those_of_datasets(written, case):
    name, config, split = case
    source = jl.read_huggingface(hub_folder(name, written), split, config=config)
    assert digests(source, source.classes) == expected(case)


@pytest.mark.parametrize(("path", "split"), SHARED_HUB_CASES)
def test_real_datasets_equal_those_of_datasets(shared, path, split):
    source = jl.read_huggingface(shared / path, split, check_files=path != "parquet/c4")  # It has 1 shard of 1,637.
    assert digests(source, source.classes) == expected(path)


@pytest.mark.parametrize(
    ("name", "split", "config", "message"),
    [
        ("pushed", "dev", None, "no split 'dev'. Its splits are 'train', 'test'"),
        ("saved", "dev", None, "no split 'dev'. Its splits are 'train', 'test'"),
        ("card", "test", None, "no split 'test'. Its splits are 'train', 'hard'"),
        ("card", "train", "row", "no config 'row'. Its configs are 'rows', 'sheet', 'lines', 'folder'"),
        ("saved", "train", "en", "no configs, so leave config= out"),
        ("pushed", "train[:1shard]", None, "Only TFDS splits are sliced by shard"),
    ],
)
def test_a_wrong_choice_lists_the_right_ones(written, name, split, config, message):
    with pytest.raises(ValueError, match=message):
        jl.read_huggingface(hub_folder(name, written), split, config=config)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"README.md": card("configs: [{config_name: en}, {config_name: fr}]")}, "Choose one with config=: 'en', 'fr'"),
        ({"README.md": card("configs: [a")}, r"YAML at the top of .*README.md is invalid"),
        ({"README.md": card("a: !!python/object/apply:os.getpid []")}, "is invalid"),
        ({"README.md": card("configs: [{data_files: a.csv}]")}, "Each needs a config_name"),
        ({"README.md": card("configs: [{config_name: a, data_files: ../a.csv}]")}, "outside the dataset's folder"),
        ({"README.md": card("configs: [{config_name: a, data_files: a.csv}]")}, "lists a.csv, which is missing"),
        ({"set.py": "raise SystemExit"}, "never run.*refs/convert/parquet"),
        ({"train.zip": "PK"}, "Unzip them"),
        ({"train.parquet": "version https://git-lfs.github.com/spec/v1\n"}, "git lfs pull"),
        ({"dataset_dict.json": "{"}, "dataset_dict.json is damaged"),
        ({"a.ppm": picture(0), "metadata.csv": "path,label\na.ppm,1\n"}, "no column 'file_name'"),
    ],
)
def test_a_bad_repository_is_named(tmp_path, files, message):
    with pytest.raises((jl.LoaderError, ValueError, FileNotFoundError), match=message):
        jl.read_huggingface(write_files(tmp_path, files), "train")


def test_a_name_on_the_hub_is_not_taken_for_a_url():
    with pytest.raises(FileNotFoundError, match="pass 'hf://datasets/me/set'"):
        jl.read_huggingface("me/set", "train")


def test_a_card_needs_the_extra(written, monkeypatch):
    monkeypatch.setitem(sys.modules, "yaml", None)
    with pytest.raises(ImportError, match=r"pip install.*\[hub\]"):
        jl.read_huggingface(written / "card", "train")


def test_compressed_json_and_arrays(tmp_path):
    write_files(tmp_path, {"train.json.gz": gzip.compress(rows(0, 3).encode()), "test.json": json.dumps([{"id": 7}])})
    assert [record["id"] for record in jl.read_huggingface(tmp_path, "test+train[1:]")] == [7, 1, 2]


def test_metadata_names_only_files_of_the_repository(tmp_path):
    names = "a.ppm", "../outside.ppm", str(tmp_path / "outside.ppm"), "gone.ppm"
    files = {"set/a.ppm": picture(1), "set/metadata.jsonl": lines(*({"file_name": name} for name in names))}
    source = jl.read_huggingface(write_files(tmp_path, files | {"outside.ppm": picture(2)}) / "set", "train")
    assert source[0]["image"] == picture(1)
    for row in 1, 2, 3:
        with pytest.raises(jl.RecordError, match=rf"metadata.jsonl, line {row + 1}.*{re.escape(names[row])}"):
            source[row]


def test_video_folders_give_clips(tmp_path):
    write_files(tmp_path, {"train/run/a.mp4": video(4), "train/walk/b.mp4": video(5)})
    batch = first_batch(jl.read_huggingface(tmp_path, "train"), jl.vision.video(2, 8))
    assert batch["video"].shape == (2, 2, 8, 8, 3) and batch["label"].tolist() == [0, 1]


@pytest.mark.parametrize("name", ["pushed", "saved", "card", "photos", "captions", "tars"])
def test_it_conforms_locally_and_on_s3(written, bucket, name):
    shutil.copytree(hub_folder(name, written), bucket.folder / "set")
    local = jl.read_huggingface(hub_folder(name, written), "train")
    remote = jl.read_huggingface(f"{bucket.url}/set", "train", storage_options=bucket.options)
    assert digests(remote, remote.classes) == expected((name, None, "train"))
    with local.map(len_of).compiled(2) as here, remote.map(len_of).compiled(2) as there:
        there.step(here.init())  # The same data at another path.
    jl.testing.check_source(jl.concat([local, remote]).shuffle(), batch_size=2, steps=2)


def len_of(record):
    return {"fields": np.int32(len(record))}


def test_a_repository_on_the_hub(server):  # noqa: F811
    root = DATA / "hub/pushed"
    yaml = "configs: [{config_name: default, data_files: [{split: train, path: data/train-*}]}]"
    files = {f"data/{file.name}": file.read_bytes() for file in root.glob("data/*")} | {
        "README.md": card(yaml).encode()
    }
    entries = [{"type": "directory", "path": "data", "oid": "0"}]
    for name, data in files.items():
        entries.append({"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()})

    def answer(path, query):
        named = re.search(r"/(tree|resolve)/[^/]+/?(.*)", path)
        if not named:
            return 200, {"id": "me/set", "sha": "1" * 40}, {}
        if named[1] == "resolve":
            return 200, files[named[2]], {}
        return 200, [entry for entry in entries if entry["path"].rpartition("/")[0] == named[2]], {}

    server.answer, options = answer, {"endpoint": server.url, "token": False}
    source = jl.read_huggingface("hf://datasets/me/set", "train", storage_options=options)
    assert digests(source, source.classes) == expected(("pushed", None, "train"))
    assert not [path for path in server.requests if "test-" in path]
