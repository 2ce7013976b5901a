import io
import json
import tarfile

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jax_loader as jl
from tests.support import assert_same, encoded, first_batch

FLAT = {"obs/pose": np.arange(16, dtype=np.int32).reshape(8, 2), "obs/arm/grip": np.arange(8, dtype=np.int32) * 3}
FLAT["action"] = np.arange(8, dtype=np.int32)
TREE = {"obs": {"pose": FLAT["obs/pose"], "arm": {"grip": FLAT["obs/arm/grip"]}}, "action": FLAT["action"]}


def record(at, tree=TREE):
    return jax.tree.map(lambda array: array[at], tree)


WAYS_IN = {
    "from_arrays": lambda: jl.from_arrays(TREE),
    "from_sequence": lambda: jl.from_sequence([record(at) for at in range(8)]),
    "map": lambda: jl.from_arrays({"at": np.arange(8)}).map(lambda r: record(r["at"])),
    "flat map": lambda: jl.from_arrays(TREE).map(dict),
    "from_step": lambda: jl.from_step(lambda key: 0, lambda at: (record(at), at + 1), length=8),
    "chunks": lambda: jl.from_step(lambda key: 0, lambda at: (record(slice(at, at + 4)), at + 4), length=8, chunk=4),
    "jitted": lambda: jl.from_step(
        lambda key: 0, lambda at: (record(at, jax.tree.map(jax.numpy.asarray, TREE)), at + 1), length=8, jit=True
    ),
    "from_iterable": lambda: jl.from_iterable(lambda seed: map(record, range(8))).take(8),
}


def flat(*names):
    return {name: FLAT[name] for name in names}


@pytest.mark.parametrize("way", WAYS_IN)
def test_every_way_in_takes_nested_dicts(way):
    source = WAYS_IN[way]()
    assert_same(first_batch(source), FLAT)
    assert_same(first_batch(source.select("obs")), flat("obs/pose", "obs/arm/grip"))
    assert_same(first_batch(source.select("obs/arm", "action").select("obs")), flat("obs/arm/grip"))
    assert_same(first_batch(source.rename({"obs": "o"}).select("o/arm")), {"o/arm/grip": FLAT["obs/arm/grip"]})
    assert_same(first_batch(source.rename({"obs/pose": "p"}).select("p")), {"p": FLAT["obs/pose"]})
    assert_same(first_batch(jl.zip({"a": source, "b": source}).select("b")), {f"b/{n}": a for n, a in FLAT.items()})
    both = source.map(lambda r: {"x": r["obs/arm/grip"] + r["obs"]["arm"]["grip"] + r.get("obs/absent", 0)})
    assert_same(first_batch(both), {"x": 2 * FLAT["obs/arm/grip"]})
    assert first_batch(source.pad(3, fields="obs/pose", value={"obs": -1}))["obs/pose"][1].tolist() == [2, 3, -1]


@pytest.mark.parametrize("way", ["from_arrays", "from_sequence"])
def test_a_map_may_change_a_record_by_either_name(way):
    def change(r):
        r["obs"]["pose"] += 1
        r["obs/arm/grip"] = np.int32(0)
        return r

    source = WAYS_IN[way]()
    changed = {"obs/pose": FLAT["obs/pose"] + 1, "obs/arm/grip": np.zeros(8, np.int32)}
    assert_same(first_batch(source.map(change)), FLAT | changed)
    assert_same(first_batch(source), FLAT)


def test_records_are_still_as_they_were_given():
    source = jl.from_sequence([{"meta": {"id": "a", "sizes": [1, 2, 3]}, "x": [1]}])
    assert source[0] == {"meta": {"id": "a", "sizes": [1, 2, 3]}, "x": [1]}
    assert jax.tree.leaves(source[0]) == ["a", 1, 2, 3, 1]
    assert first_batch(source.pad(2).select("x"))["x"].tolist() == [[1, 0]]


def test_nested_batches_in_every_form():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("data",))
    rows, whole = NamedSharding(mesh, PartitionSpec("data")), NamedSharding(mesh, PartitionSpec())

    def doubled(batch, key):
        return {**batch, "more": {"pose": 2 * batch["obs"]["pose"]}}

    sharding = {"obs": {"arm": whole}, "action": rows}
    loader = jl.from_arrays(TREE).compiled(4, nested=True, sharding=sharding, jax_transform=doubled)
    state, expected = loader.init(), record(slice(4), {**TREE, "more": {"pose": 2 * FLAT["obs/pose"]}})
    scanned = loader.scan(lambda carry, batch: (carry, batch), 0, state, 2)[2]
    for batch in loader.step(state)[0], jax.jit(loader.step)(state)[0], record(0, scanned):
        jax.tree.map(np.testing.assert_array_equal, batch, expected)
    for tree in loader.step(state)[0], loader.spec:
        assert (tree["obs"]["arm"]["grip"].sharding, tree["obs"]["pose"].sharding) == (whole, rows)
    assert loader.scan(lambda carry, batch: (carry, batch), 0, state, 0)[2]["obs"]["pose"].shape == (0, 4, 2)
    assert "obs/arm/grip=3" in repr(loader.show(state))
    assert "obs/pose" in loader._repr_html_()


def test_a_nested_result_of_jax_transform_is_flattened():
    batch = first_batch(jl.from_arrays(TREE), jax_transform=lambda batch, key: {"a": {"b": batch["action"]}})
    assert_same(batch, {"a/b": FLAT["action"]})


def test_a_field_that_is_also_a_parent_cannot_be_nested():
    loader = jl.from_arrays({"a": [1], "a/b": [2]}).compiled(1, nested=True)
    with pytest.raises(ValueError, match="'a' and 'a/b' cannot both"):
        loader.step(loader.init())


@pytest.mark.parametrize("way", ["from_arrays", "from_sequence"])
def test_a_transform_takes_and_gives_nested_dicts(way):
    def transform(s):
        s["obs"]["pose"] = s["obs"]["pose"] + 1
        return {**s, "more": {"grip": s["obs/arm/grip"] * 1}}

    source, more = WAYS_IN[way](), {"obs/pose": FLAT["obs/pose"] + 1, "more/grip": FLAT["obs/arm/grip"]}
    assert_same(first_batch(source, transform), FLAT | more)
    assert_same(first_batch(source, lambda s: s), FLAT)


def test_a_webdatasets_json_has_fields_and_stays_whole(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for at in range(3):
            meta = json.dumps({"id": at, "url": f"u{at}", "size": {"tags": [1] * at}}).encode()
            for name, data in ("json", meta), ("png", encoded(np.zeros((4, 4, 3), np.uint8))):
                (member := tarfile.TarInfo(f"{at}.{name}")).size = len(data)
                tar.addfile(member, io.BytesIO(data))
    source, preset = jl.read_webdataset(tmp_path), jl.vision.eval(4, field="png")
    assert source[1]["json"] == {"id": 1, "url": "u1", "size": {"tags": [1]}}
    assert source[2]["json/id"] == 2
    assert list(first_batch(source, preset)) == ["png"]
    batch = first_batch(source.select("png", "json/id", "json/url"), preset, host="json/url")
    assert (batch["json/id"].tolist(), batch["json/url"].tolist()) == ([0, 1, 2], ["u0", "u1", "u2"])
    assert first_batch(source, lambda s: {"id": s["json/id"] + 1})["id"].tolist() == [1, 2, 3]
