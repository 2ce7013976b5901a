import json
import re
import shutil
import sys

import jax
import numpy as np
import pytest

import jax_loader as jl
from jax_loader._formats.tfds import episodes, shards
from tests.formats.hub_files import DATA, TFDS_CASES, digests, expected
from tests.formats.shard_files import array_record_library, flip_byte, write_array_record
from tests.support import assert_same, first_batch, run

TFDS = DATA / "tfds"
ZOO, ROBOT = TFDS / "tfrecord/zoo/large/1.10.0", TFDS / "tfrecord/robot/1.0.0"
IMAGE = "steps/observation/image"


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def copied(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


@pytest.mark.parametrize("case", TFDS_CASES, ids=str)
def test_values_equal_those_of_tfds(case):
    path, config, version, split = case
    if "array_record" in path:
        array_record_library()
    source = jl.read_tfds(TFDS / path, split, config=config, version=version)
    assert digests(source, source.classes) == expected(case)


def test_bridge_equals_that_of_tfds(shared):
    assert digests(jl.read_tfds(shared / "rlds/bridge_dataset", "train"), None) == expected("rlds/bridge_dataset")


def test_converted_shards_are_found_under_stale_metadata(shared):
    array_record_library()
    found = jl.read_tfds(shared / "arrayrecord/c4", "validation")
    stored = jl.read_array_record(shared / "arrayrecord/c4/*validation*").select("text")  # The features list no other.
    assert digests(found, None) == digests(stored, None)


def test_fields_have_the_types_of_the_features():
    record = jl.read_tfds(ZOO, "train")[0]
    dtypes = {"flag": "bool", "huge": "uint64", "matrix": "float64", "rows": "int16", "packed": "float16"}
    assert {name: record[name].dtype.name for name in dtypes} == dtypes
    assert type(record["text"]) is str and record["image"].startswith(b"\x89PNG") and record["blob"][0] == 255
    batch = first_batch(jl.read_tfds(ZOO, "train").select("image", "depth", "pair"), jl.vision.train(4))
    assert [batch[name].shape for name in ("image", "depth", "pair")] == [(10, 4, 4, 3), (10, 2, 3, 1), (10, 2)]


def test_features_in_the_form_of_old_releases(tmp_path):
    def feature(name, **content):
        return {"type": f"tensorflow_datasets.core.features.{name}", "content": content}

    step = {
        "action": feature("tensor_feature.Tensor", shape=[2], dtype="float32", encoding="none"),
        "instruction": feature("text_feature.Text", use_encoder=False),
    }
    steps = feature("dataset_feature.Dataset", feature=feature("features_dict.FeaturesDict", **step), length=None)
    old = copied(ROBOT, tmp_path)
    (old / "features.json").write_text(json.dumps(feature("features_dict.FeaturesDict", steps=steps)))
    new = jl.read_tfds(ROBOT, "train").select("steps/action", "steps/instruction")
    assert digests(jl.read_tfds(old, "train").explode("steps"), None) == digests(new.explode("steps"), None)


@pytest.mark.parametrize(
    ("split", "options", "message"),
    [
        ("dev", {}, "no split 'dev'. Its splits are 'train', 'test'"),
        ("train", {"config": "huge"}, "no config 'huge'. Its configs are 'large', 'small'"),
        ("train", {"version": "2.*.*"}, r"no version '2\.\*\.\*'. Its versions are '1.9.0', '1.10.0'"),
        ("train[:101%]", {}, "Cannot read the split"),
        ("train[1%:2shard]", {}, "Cannot read the split"),
        ("train[5:5]", {}, "holds no records"),
    ],
)
def test_a_wrong_choice_lists_the_right_ones(split, options, message):
    with pytest.raises(ValueError, match=message):
        jl.read_tfds(TFDS / "tfrecord/zoo", split, **options)


def test_several_configs_need_a_default_or_a_choice(tmp_path):
    shutil.rmtree((zoo := copied(TFDS / "tfrecord/zoo", tmp_path)) / ".config")
    with pytest.raises(ValueError, match="Choose one with config=: 'large', 'small'"):
        jl.read_tfds(zoo, "train")
    assert len(jl.read_tfds(zoo / "large", "train", version="1.*.*")) == 10


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("dataset_info.json", '"splits"', "splits", "dataset_info.json is not valid JSON"),
        ("dataset_info.json", '"splits"', '"parts"', "lists no TFDS splits"),
        ("dataset_info.json", '"tfrecord"', '"riegeli"', "stored as riegeli"),
        ("dataset_info.json", '"3"', '"2"', r"00000-of-00003 holds 3 records, but dataset_info.json says 2"),
        ("features.json", '"boundingBox"', '"mesh"', "'objects/box' is a BBoxFeature.*read_tfrecord"),
        ("features.json", '"length": "2"', '"length": "3"', r"00000-of-00003:0.*'pair' does not match features.json"),
        ("features.json", '"flag"', '"banner"', "no feature 'banner'"),
    ],
)
def test_bad_metadata_is_named(tmp_path, file, old, new, message):
    edit((zoo := copied(ZOO, tmp_path)) / file, old, new)
    with pytest.raises((jl.LoaderError, jl.RecordError), match=message):
        jl.read_tfds(zoo, "train")[0]


def test_a_partial_download_gives_the_shards_that_it_has(tmp_path):
    next((zoo := copied(ZOO, tmp_path)).glob("*train*00002-of*")).unlink()
    with pytest.raises(FileNotFoundError, match=r"00002-of-00003 does not exist.*'train\[:2shard\]'"):
        jl.read_tfds(zoo, "train")
    assert digests(jl.read_tfds(zoo, "train[:2shard]"), None) == digests(jl.read_tfds(ZOO, "train[:7]"), None)
    (zoo / "features.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"has no features\.json"):
        jl.read_tfds(zoo, "test")


@pytest.mark.parametrize(
    ("kind", "module", "extra"),
    [
        ("tfrecord", "google_crc32c", "tfrecord"),
        ("array_record", "array_record.python.array_record_module", "array-record"),
    ],
)
def test_a_missing_extra_is_named_on_opening(monkeypatch, kind, module, extra):
    for cached in (shards.crc32c, shards.library):
        getattr(cached, "cache_clear", tuple)()
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"pip install.*\[{extra}\]"):
        jl.read_tfds(TFDS / kind / "zoo", "train")


def fetched(proxy):
    """The shards that were read since the last call."""
    found = [int(match[1]) for line in proxy.requests if (match := re.match(r"GET \S*-(\d{5})-of-", line))]
    proxy.requests.clear()
    return found


@pytest.mark.parametrize("kind", ["tfrecord", "array_record", "parquet"])
def test_it_reads_only_the_shards_in_use_and_conforms_locally_and_on_s3(bucket, proxy, kind):
    array_record_library()
    shutil.copytree(TFDS / kind / "zoo", bucket.folder / "zoo")
    remote = jl.read_tfds(f"{bucket.url}/zoo", "train", storage_options=proxy.options)
    assert len(remote) > 2 and fetched(proxy) == []
    with remote.select("label", "matrix").compiled(2, prefetch=0) as loader:
        state = loader.init()
        proxy.requests.clear()  # A state holds a sample of the bytes.
        loader.step(state)
    assert set(fetched(proxy)) == {0}
    assert digests(remote, remote.classes) == expected((f"{kind}/zoo", None, None, "train"))
    local = jl.read_tfds(TFDS / kind / "zoo", "train")
    assert local._node.identity() == remote._node.identity()
    both = jl.concat([local, remote]).select("image", "matrix", "ragged")
    jl.testing.check_source(both.shuffle(block=2), steps=2)


def robot_windows(source):
    return source.explode("steps").window({IMAGE: [-1, 0], "steps/action": range(3)}, by="parent", edge="repeat")


def test_windows_hold_their_own_episodes_steps_locally_and_on_s3(bucket, proxy):
    shutil.copytree(ROBOT, bucket.folder / "robot")
    local = robot_windows(jl.read_tfds(ROBOT, "train"))
    remote = robot_windows(jl.read_tfds(f"{bucket.url}/robot", "train", storage_options=proxy.options))
    assert len(remote) == 36 and sorted(fetched(proxy)) == [0, 1, 2, 3]  # One read counts a shard's steps.
    preset = jl.vision.train(4, field=IMAGE, dtype="uint8")
    batch = first_batch(remote.shuffle(), preset, prefetch=0)
    # One read for the state's sample, and one for the episodes, whatever the fields and offsets.
    assert sorted(fetched(proxy)) == [0, 0, 1, 1, 2, 2, 3, 3]
    episode, step = batch["episode_id"][:, None], batch["steps/action"][:, :1, 1]
    np.testing.assert_array_equal(batch["steps/action"][..., 0], episode.repeat(3, 1))
    np.testing.assert_array_equal(batch["steps/action"][..., 1], np.minimum(step + range(3), 2 + episode % 4))
    np.testing.assert_array_equal(batch[IMAGE][:, :, 0, 0, 0], 20 * np.maximum(step + np.array([-1, 0]), 0))
    assert_same(first_batch(local.shuffle(), preset), batch)
    jl.testing.check_source(jl.concat([local, remote]).shuffle(), steps=2)


def test_an_episode_is_parsed_once_and_a_map_cannot_change_it(monkeypatch):
    def spoil(record):
        assert {type(frame) for frame in record[IMAGE]} == {bytes}
        record["steps/instruction"].clear(), record[IMAGE].clear(), record["steps/action"].fill(0)
        return {"steps": [1]}

    before = digests(source := jl.read_tfds(ROBOT, "train"), None)
    monkeypatch.delattr(episodes, "ExampleView")
    assert len(source.map(spoil).explode("steps")) == 8
    assert digests(source, None) == before


def test_a_step_copies_no_other_steps_images(monkeypatch):
    source = jl.read_tfds(ROBOT, "train[:2]+train[2:]").filter(lambda episode: episode["episode_id"] % 2)
    frames = [frame for episode in source for frame in episode[IMAGE]]
    monkeypatch.delattr(episodes, "_copies")
    assert [step[IMAGE] for step in source.select("steps").explode("steps")] == frames


def as_array_record(folder, spoilt):
    """One record of the first shard is replaced."""
    for file in sorted(folder.glob("*.tfrecord-*")):
        records = [bytes(record["record"]) for record in jl.read_tfrecord(file, raw=True)]
        records[0] = spoilt if "00000-of" in file.name else records[0]
        write_array_record(folder / file.name.replace("tfrecord", "array_record"), records)
        file.unlink()


@pytest.mark.parametrize("kind", ["tfrecord", "array_record"])
def test_a_damaged_episode_is_one_bad_step(tmp_path, kind):
    robot, good = copied(ROBOT, tmp_path), jl.read_tfds(ROBOT, "train[1:]").explode("steps").select("steps/action")
    flip_byte(next(robot.glob("*00000-of*")), 100) if kind == "tfrecord" else as_array_record(robot, b"junk")
    steps = jl.read_tfds(robot, "train").explode("steps").select("steps/action")
    assert len(steps) == len(good) + 1
    with pytest.raises(jl.RecordError, match=rf"robot-train.{kind}-00000-of-00004:0.*(checksum|not a valid)"):
        steps[0]
    assert_same(first_batch(steps[1:]), first_batch(good))


def test_bridge_gives_shuffled_windows_and_resumes(shared):
    camera = "steps/observation/image_0"

    def loader():
        steps = jl.read_tfds(shared / "rlds/bridge_dataset", "train").explode("steps")
        windows = steps.window({camera: [-1, 0], "steps/action": range(4)}, by="parent").shuffle()
        assert len(windows) == 25 * 6
        return windows.compiled(16, transform=jl.vision.train(32, field=camera))

    with loader() as first, loader() as second:
        _, state = run(first, first.init(), 8)
        batch, _ = run(first, state, 2)  # Into the next epoch.
        assert_same(run(second, second.restore(jax.tree.map(np.array, state)), 2)[0], batch)
    assert batch[camera].shape == (32, 2, 32, 32, 3) and len(set(batch["parent"][:16])) > 8
    actions = [record["steps/action"] for record in jl.read_tfds(shared / "rlds/bridge_dataset", "train")]
    for parent, chunk in zip(batch["parent"], batch["steps/action"], strict=True):
        assert any(np.array_equal(actions[parent][at : at + 4], chunk) for at in range(1, 7))


def test_optional_and_empty_features_and_every_fields_classes():
    source = jl.read_tfds(TFDS / "tfrecord/rare", "train")
    assert {(record["note"], record["score"]) for record in source} == {("é", 0.5), (None, None)}
    assert set(source[0]) == {"note", "score", "mask", "image", "objects/bbox", "objects/label", "corners"}
    assert source._node.facts().field("objects/label").classes == ("square", "disc")


def test_boxes_keep_their_values_and_detection_finds_their_object():
    source = jl.read_tfds(TFDS / "tfrecord/rare", "train")
    assert source[0]["objects/bbox"].tolist() == [[0, 0.5, 0.25, 1]] and not source[0]["corners"].dtype.metadata
    preset = jl.vision.detection(16, train=False, dtype="uint8", boxes="objects/bbox", labels="objects/label")
    batch = first_batch(source.select("image", "objects"), preset)
    left, top, right, bottom = np.rint(batch["objects/bbox"][0, 0] * 16).astype(int)
    assert batch["image"][0, top:bottom, left:right].min() == 255
