import re
import shutil

import numpy as np
import orbax.checkpoint as ocp
import pytest

import jax_loader as jl
from jax_loader._cli.main import COMMANDS, main
from jax_loader._transform import keying
from tests.formats.shard_files import flip_byte, write_tar
from tests.processes import Process, output_of
from tests.support import encoded, numbers, write_photos


@pytest.mark.parametrize("command", COMMANDS)
def test_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert ("--json" in capsys.readouterr().out) == (command != "demo")


@pytest.mark.parametrize("command", ["inspect", "check", "bench", "demo"])
def test_an_error_is_one_line(cli, command, tmp_path):
    (line,) = cli(command, tmp_path / "nowhere", status=2).splitlines()
    assert "nowhere" in line


SHARED = {
    "imagefolder/cifar10": ("images", 3000),
    "webdataset/clip_retrieval": ("webdataset", 11),
    "webdataset/webdataset/sample.tgz": ("webdataset", 90),
    "tfrecord/raccoon": ("tfrecord", 40),
    "tfrecord/mnist": ("tfrecord", 1000),
    "tfrecord/c4": ("tfrecord", 200),
    "arrayrecord/c4": ("tfds", 1000),
    "arrayrecord/c4/*validation*": ("array_record", 200),
    "rlds/bridge_dataset": ("tfds", 25),
    "arrow/hf_pusht_image": ("arrow", 161),
    "parquet/hf_audio": ("parquet", 300),
    "parquet/c4": ("parquet", 200),
    "text/tinyshakespeare": ("text", 40_000),
    "coco": ("coco", 50),
    "audio/fsdd": ("audio", 300),
}


@pytest.mark.parametrize("path", SHARED)
def test_inspect_recognises_real_data_and_its_code_runs(cli, shared, path):
    report = cli("inspect", shared / path, "--json")
    assert (report["format"], report["records"]) == SHARED[path]
    exec(report["code"], names := {})
    assert {len(array) for array in names["batch"].values()} == {32}


def test_inspect_prints_splits_classes_and_harmless_names(cli, tmp_path):
    write_photos(tmp_path / "it's/train", 6, ("cat", "\x1b[31mred")), write_photos(tmp_path / "it's/val", 2)
    output = cli("inspect", tmp_path / "it's")
    assert "6 in train, 2 in val" in output
    assert r"2: \x1b[31mred, cat" in output
    assert re.search(r"image +encoded image\n +label +int32", output)
    exec(output[output.index("import") :], names := {})
    assert names["batch"]["image"].shape == (32, 224, 224, 3)


def test_inspect_looks_inside_a_lone_split_and_knows_a_class_from_one(cli, tmp_path):
    write_photos(tmp_path / "one/train", 4), write_photos(tmp_path / "things", 4, ("toy train", "test tube"))
    assert cli("inspect", tmp_path / "one", "--json")["splits"] == {"train": 4}
    assert cli("inspect", tmp_path / "things", "--json")["classes"] == ["test tube", "toy train"]


def test_inspect_keeps_wide_ids_and_times_on_the_host(cli, tmp_path):
    np.savez(tmp_path / "a.npz", x=np.arange(40) / 3, id=2**40 + np.arange(40), time=1.7e9 + np.arange(40))
    exec(code := cli("inspect", tmp_path, "--json")["code"], names := {})
    assert "host=['id', 'time']" in code
    assert (names["batch"]["time"] - 1.7e9 == names["batch"]["id"] - 2**40).all()


def test_inspect_asks_for_what_it_cannot_know(cli, tmp_path):
    np.arange(5000, dtype=np.uint16).tofile(tmp_path / "train.bin")
    assert "dtype" in cli("inspect", tmp_path, status=2)
    assert cli("inspect", tmp_path, "--dtype", "uint16", "--json")["fields"] == {"tokens": "int32[1024]"}


def test_inspect_finds_states_anywhere_in_a_checkpoint(cli, tmp_path):
    loader = jl.mix({"web": numbers(10), "books": numbers(3)}).compiled(4)
    with ocp.CheckpointManager(tmp_path) as manager:
        for step in (9, 10):
            tree = {"weights": np.ones(3), "loaders": [loader.seek(loader.init(5), step=step)]}
            manager.save(step, args=ocp.args.Composite(train=ocp.args.StandardSave(tree)))
    (state,) = cli("inspect", tmp_path, "--json")["states"]
    assert (state["step"], state["offset"], state["seed"]) == (10, 40, 5)
    assert re.search(r"source books +3 records; epoch 6, offset 0", cli("inspect", tmp_path / "9"))


def test_check_lists_every_bad_file(cli, tmp_path):
    write_photos(tmp_path, 150)
    assert cli("check", tmp_path) == "All 150 records are good.\n"
    whole = (tmp_path / "cat/0000.jpg").read_bytes()
    spoilt = {"cat/0000.jpg": b"", "dog/0001.jpg": whole[:900], "emu/0149.jpg": encoded(np.eye(50, dtype="u1"))[:60]}
    for name, data in spoilt.items():
        (tmp_path / name).write_bytes(data)
    report = cli("check", tmp_path, "--json", status=1)
    assert [bad["key"] for bad in report["bad"]] == list(spoilt)
    assert re.search(
        r"cat/0000.jpg .*empty(.|\n)*truncated(.|\n)*3 of 150 records are bad", cli("check", tmp_path, status=1)
    )


def test_check_reads_shards_with_mixed_members(cli, tmp_path):
    pixels = np.zeros((8, 8), np.uint8)
    members = {"a.jpg": encoded(pixels, "JPEG"), "b.png": encoded(pixels), "c.png": b"junk", "d.cls": b"1"}
    write_tar(tmp_path / "shard.tar", members | {"e.png": encoded(pixels), "e.cls": b"one"})
    assert [bad["key"][-1] for bad in cli("check", tmp_path, "--json", status=1)["bad"]] == ["c", "d", "e"]


def test_cache_in_shares_then_bench(cli, tmp_path):
    photos, cache = write_photos(tmp_path / "photos", 9), tmp_path / "cache"
    options = ["--max-side", 32, "--shard-records", 2, "--json"]
    assert cli("cache", photos, cache, "--shard", "1/2", *options)["shards"] == 2
    assert cli("cache", photos, cache, "--verify", *options)["records"] == 9
    report = cli("bench", cache, "--seconds", 0.1, "--size", 64, "--json")
    assert report["records_per_second"] > 0
    assert report["bottleneck"] in report["nodes"]
    flip_byte(cache / "shard-00001.npz", 500)
    assert "shard-00001.npz is damaged" in cli("cache", photos, cache, "--verify", *options, status=2)


def test_bench_reads_what_cannot_become_a_batch(cli, tmp_path):
    (tmp_path / "lines.txt").write_text("a\nb\n")
    output = cli("bench", tmp_path, "--seconds", 0.1)
    assert re.search(r"records a second +[\d,]+\n(.|\n)*read_text", output) and "<- bottleneck" in output


def test_doctor_passes_and_fails_when_draws_ignore_the_place(cli, monkeypatch):
    checks = cli("doctor", "--json")["checks"]
    assert {check["status"] for check in checks if not re.search("GPU|Decoding|build", check["check"])} == {"ok"}
    real = keying.RandomStates.tensors
    monkeypatch.setattr(keying.RandomStates, "tensors", lambda states, seed, _: real(states, seed, 0))
    assert re.search("FAILED +Batch size changes nothing", cli("doctor", status=1))


def test_the_demo_reaches_the_same_weights_after_sigkill(tmp_path):
    command = ["-m", "jax_loader", "demo", "--steps", 100, "--save-every", 30, "--checkpoints"]
    with Process([*command, tmp_path / "killed"]) as process:
        process.wait_until((tmp_path / "killed/30").exists)
    resumed, whole = (output_of(*command, tmp_path / name) for name in ("killed", "whole"))
    assert re.search("Resumed at step [369]0", resumed)
    assert resumed.splitlines()[-2:] == whole.splitlines()[-2:]
    assert float(re.search(r"accuracy: (.*)%\nWeights digest: \w+", whole)[1]) > 80


def test_the_demo_learns_cifar_and_refuses_another_runs_checkpoints(cli, shared, tmp_path):
    output = cli("demo", shared / "imagefolder/cifar10", "--steps", 250, "--checkpoints", tmp_path / "saved")
    assert "3,000 images to train on, 500 held out" in output
    assert float(re.search(r"accuracy: (.*)%", output)[1]) > 40
    photos = write_photos(tmp_path / "photos")
    assert "another --checkpoints" in cli("demo", photos, "--checkpoints", tmp_path / "saved", status=2)
    shutil.rmtree(photos / "cat"), shutil.rmtree(photos / "dog")
    assert "two classes or more" in cli("demo", photos, status=2)


def test_doctor_names_the_build_of_dali_that_matches_jax(monkeypatch, tmp_path):
    from jax_loader._cli import doctor as doctor_checks

    (tmp_path / "jax_cuda13_plugin.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(AssertionError, match=r'DALI for CUDA 12. Run: pip uninstall .* install "nvidia-dali-cuda130>='):
        doctor_checks.CHECKS["DALI's build matches JAX's"]()


def test_commands_take_the_splits_of_plain_files_one_by_one(cli, tmp_path):
    for name, count in {"a-train-0": 30, "a-train-1": 10, "a-test-0": 3}.items():
        (tmp_path / f"{name}.txt").write_text("line\n" * count)
    report = cli("inspect", tmp_path, "--json")
    assert report["splits"] == {"test": 3, "train": 40}
    exec(report["code"], names := {})
    assert len(names["source"]) == 40
    assert cli("check", tmp_path, "--json") == {"records": 43, "bad": []}
    assert cli("index", tmp_path, "--workers", 0, "--json")["records"] == 43
