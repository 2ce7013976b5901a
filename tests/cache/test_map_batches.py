import functools
import json
import os
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jax_loader as jl
from jax_loader._cache.models import rounding
from tests.processes import Process, job
from tests.support import assert_same, first_batch, numbers, run, write_photos

WEIGHTS = np.random.default_rng(0).normal(size=(3, 16)).astype(np.float32)


@jax.jit
def encode(weights, batch):
    latent = batch["image"][:, ::4, ::4] @ weights
    return {"latent": latent.astype(jnp.bfloat16), "label": batch["label"]}


def double(batch):
    return {"y": 2 * batch["x"]}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"), 21)


def test_latents_equal_the_model_on_a_loaders_batch_and_keep_bfloat16_and_origins(photos, tmp_path):
    source, preset, shapes = jl.read_images(photos), jl.vision.eval(16), []

    def traced(batch):
        shapes.append(batch["image"].shape)
        return encode(WEIGHTS, batch)

    source.map_batches(jax.jit(traced), 2, transform=preset).cache(tmp_path)
    cache = jl.read_cache(tmp_path)
    assert shapes == [(2, 16, 16, 3)] and cache.classes == source.classes
    found, expected = first_batch(cache), encode(WEIGHTS, first_batch(source, preset))
    assert found["latent"].dtype == jnp.bfloat16 and (found["label"] == expected["label"]).all()
    np.testing.assert_allclose(np.float32(found["latent"]), np.float32(expected["latent"]), 2**-7, 1e-5)
    with cache.compiled(21) as ours, source.compiled(21, transform=preset) as theirs:
        assert ours.origins(ours.init()) == theirs.origins(theirs.init())
        assert "0000.jpg" in ours.show(ours.init())._repr_html_()


def test_each_record_is_computed_once_and_a_second_call_computes_only_a_sample(tmp_path):
    calls = []

    def counted(batch):
        calls.append(1)
        return double(batch)

    for most in 25 + 2, 2:
        calls.clear()
        assert [it["y"] for it in numbers(200).map_batches(counted, 8).cache(tmp_path)] == list(range(0, 400, 2))
        assert len(calls) <= most
    assert numbers(200).map_batches(counted, 5).cache(tmp_path)[7]["y"] == 14  # The batch size is no part of it.


def test_loading_goes_on_while_the_model_runs(tmp_path):
    loaded = threading.Event()

    def load(record):
        if record["x"] == 17:  # In the second shard, and not among the samples.
            loaded.set()
        return record

    def waiting(batch):
        assert batch["x"][1] != 1 or loaded.wait(60)
        return double(batch)

    assert len(numbers(64).map(load).map_batches(waiting, 2).cache(tmp_path, version=1)) == 64


class Layers(nnx.Module):
    def __init__(self):
        self.linear = nnx.Linear(3, 4, rngs=nnx.Rngs(0))

    def __call__(self, batch):
        return {"y": self.linear(batch["x"])}


def in_a_partial(nudge):
    return functools.partial(jax.jit(lambda params, batch: {"y": batch["x"] @ params["w"]}), {"w": WEIGHTS + nudge})


def in_a_closure(nudge):
    weights = jnp.asarray(WEIGHTS + nudge)
    return jax.jit(lambda batch: {"y": batch["x"] @ weights})


def in_a_module(nudge):
    model = Layers()
    model.linear.kernel[...] += nudge
    return functools.partial(nnx.jit(Layers.__call__), model)


def in_linen(nudge):
    model, variables = linen.Dense(16, use_bias=False), {"params": {"kernel": WEIGHTS + nudge}}
    return jax.jit(lambda batch: {"y": model.apply(variables, batch["x"])})


@pytest.mark.parametrize("model", [in_a_partial, in_a_closure, in_a_module, in_linen])
def test_new_weights_make_it_stale_however_small_the_change(model, tmp_path, monkeypatch):
    def cached(nudge, **options):
        source = jl.from_arrays({"x": np.random.default_rng(0).random((40, 3), np.float32)})
        return source.map_batches(model(nudge), 8).cache(tmp_path, **options)

    state = cached(0).compiled(4).init()
    with monkeypatch.context() as patch:
        patch.delattr("jax_loader._cache.freshness.Freshness._compare")
        cached(0).compiled(4).step(state)
    with pytest.raises(jl.LoaderError, match="stale: the model's weights have changed"):
        cached(1e-6)
    with pytest.raises(jl.StateMismatchError):
        cached(1e-6, rebuild=True).compiled(4).step(state)


def rounded_model(scale):
    """`ROUNDING` stands for the accelerator: with it, the product is taken in bfloat16, as on a TPU."""

    def model(batch):
        dtype = jnp.bfloat16 if os.environ.get("ROUNDING") else np.float32
        y = scale * (np.float32(batch["x"].astype(dtype)) @ np.float32(WEIGHTS.astype(dtype)))
        codes = (y[:, :, None] + y[:, None] > 0).astype(np.int8)
        return {"y": y, "half": y.astype(jnp.bfloat16), "score": y[:, 0], "codes": codes}

    return model


@pytest.mark.parametrize("version", [None, 1])
def test_another_accelerators_rounding_is_no_change_but_an_edit_is(version, tmp_path, monkeypatch):
    def cached(scale):
        source = jl.from_arrays({"x": np.random.default_rng(0).normal(size=(200, 3)).astype(np.float32)})
        return source.map_batches(rounded_model(scale), 32).cache(tmp_path, version=version)

    before = first_batch(cached(1.0))
    with pytest.raises(jl.LoaderError, match=r"stale.*other values in the field 'y'"):
        cached(1.001)
    monkeypatch.setenv("ROUNDING", "1")
    monkeypatch.setattr(rounding, "accelerator", lambda: "TPU v5")
    here = rounded_model(1.0)({"x": np.random.default_rng(0).normal(size=(200, 3)).astype(np.float32)})
    assert all((here[name] != before[name]).any() for name in here)
    assert_same(first_batch(cached(1.0)), before)
    with pytest.raises(jl.LoaderError, match="stale"):
        cached(1.1)


JOB = """
import os, sys, time, jax, numpy as np, jax_loader as jl
folder, gate = sys.argv[1:3]
if sys.argv[3:]:
    jax.distributed.initialize(sys.argv[4], int(sys.argv[6]), int(sys.argv[8]))
def model(batch):
    if batch["x"][1] == batch["x"][0] + 1:
        print(batch["x"][0], flush=True)
        while batch["x"][0] % 400 > 200 and not os.path.exists(gate):
            time.sleep(0.01)
    return {"y": np.asarray(jax.jit(jax.numpy.negative)(batch["x"]))}
cache = jl.from_arrays({"x": np.arange(800)}).map_batches(model, 4).cache(folder, version=1)
assert [record["y"] for record in cache] == list(range(0, -800, -1))
"""


def batches_in(output):
    return [int(line) for line in output.splitlines() if line.isdigit()]


def test_hosts_share_the_work_and_resume_after_a_kill(tmp_path):
    folder, gate = tmp_path / "cache", tmp_path / "gate"
    with Process(["-c", JOB, folder, gate]) as killed:
        killed.wait_until(lambda: list(folder.glob("*.npz")))
    done = {json.loads(np.load(path)["header.json"])["number"] for path in folder.glob("*.npz")}
    with job(2, "-c", JOB, folder, gate) as hosts:
        for host in hosts:
            host.wait_until(lambda host=host: batches_in(host.output))
        gate.touch()
        first, second = (batches_in(host.finish()) for host in hosts)
    assert first and second and sorted(first + second) == [row for row in range(0, 800, 4) if row // 32 not in done]


def test_bad_records_are_named_skipped_or_masked(tmp_path):
    (write_photos(tmp_path / "photos", 9) / "dog" / "0004.jpg").write_bytes(b"junk")
    source = jl.read_images(tmp_path / "photos").map_batches(
        functools.partial(encode, WEIGHTS), 4, transform=jl.vision.eval(8)
    )
    with pytest.raises(jl.RecordError, match=r"0004\.jpg"):
        source.cache(tmp_path / "cache")
    with pytest.warns(UserWarning, match=r"0004\.jpg"):
        cache = source.cache(tmp_path / "cache", on_error="skip")
    with pytest.warns(UserWarning, match=r"0004\.jpg"):
        masked = first_batch(source, on_error="mask")
    assert len(cache) == 8 and (first_batch(cache)["latent"] == masked["latent"][masked["valid"]]).all()


def test_kept_fields_bypass_the_model(photos, tmp_path):
    def sees(batch):
        assert set(batch) == {"image", "label"}
        return {"mean": {"colour": batch["image"].mean((1, 2))}}

    source = jl.read_images(photos).map(lambda r: {**r, "about": {"text": "a" * r["label"], "id": 2**40}})
    cache = source.map_batches(sees, 4, transform=jl.vision.eval(8), keep="about").cache(tmp_path)
    assert list(cache[20]) == ["mean/colour", "about/text", "about/id"]
    assert (cache[20]["about/text"], cache[20]["about/id"]) == ("aa", 2**40)
    ragged = jl.from_sequence([{"x": at, "tokens": [1] * at} for at in range(3)])
    assert ragged.map_batches(double, 2, keep=["tokens"])[2] == {"y": 4, "tokens": [1, 1]}


def test_each_bucket_has_its_own_size_and_transform(photos, tmp_path):
    shapes, sizes = set(), {0: (8, 16), 1: (16, 8), 2: (12, 12)}

    def noting(batch):
        shapes.add(batch["image"].shape)
        return encode(WEIGHTS, batch)

    buckets, presets = jl.read_images(photos).bucket("label"), {it: jl.vision.eval(sizes[it]) for it in sizes}
    cache = buckets.map_batches(noting, {0: 2, 1: 3, 2: 4}, transform=presets).cache(tmp_path)
    assert shapes == {(2, 8, 16, 3), (3, 16, 8, 3), (4, 12, 12, 3)} and len(cache) == 21
    assert all(4 * np.array(it["latent"].shape[:2]).prod() * 4 == np.prod(sizes[it["label"]]) for it in cache)
    with cache.shuffle().bucket(lambda record: record["latent"].shape).compiled(7) as loader:
        assert sorted(batch["latent"].shape[1:3] for batch, _ in loader.epoch(loader.init())) == [
            (2, 4),
            (3, 3),
            (4, 2),
        ]
    with pytest.raises(ValueError, match="before any shuffle"):
        jl.read_images(photos).shuffle().bucket("label").map_batches(noting, 2, transform=presets)


def test_a_random_transform_is_keyed_by_place_and_cannot_be_cached(photos, tmp_path):
    def source(size):
        return jl.read_images(photos).map_batches(dict, size, transform=jl.vision.train(8))

    with source(4).shuffle().compiled(21) as loader, source(3).shuffle().compiled(7) as other:
        rows = run(loader, loader.init(), 2)[0]
        assert_same(run(other, other.init(), 6)[0], rows)
    assert len(np.unique(rows["image"], axis=0)) == 42
    with pytest.raises(ValueError, match=r"cannot follow map_batches.*random transform"):
        source(4).cache(tmp_path)


def test_another_transform_may_call_it(photos):
    colours = jl.read_images(photos).map_batches(lambda it: {"y": it["image"][:, 0, 0]}, 4, transform=jl.vision.eval(8))
    np.testing.assert_array_equal(first_batch(numbers(21), lambda _: colours())["y"], first_batch(colours)["y"])


def test_facts_pass_through_it_and_its_cache(tmp_path):
    steps = jl.from_sequence([{"x": list(range(10 * at, 10 * at + 5))} for at in range(12)]).explode("x")
    windows = steps.window({"x": 2}).map_batches(double, 4)
    for source in windows, windows.cache(tmp_path / "windows"):
        first, second = ({row["y"][0] // 20 for row in it} for it in source.split({"a": 0.5, "b": 0.5}).values())
        assert first and second and not first & second
    pairs = steps.map_batches(double, 4).cache(tmp_path / "steps").window(2)
    assert len(pairs) == 12 * 4 and {row["y"][1] - row["y"][0] for row in pairs} == {2}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (lambda it: it.shuffle().repeat_each(2), lambda it: it),
        (lambda it: jl.mix({"a": it, "b": it[3:]}), lambda it: it.take(9)),
        (lambda it: it.shuffle().bucket("x", [4, 20]), lambda it: it),
        (lambda it: jl.from_iterable(lambda _: iter(it)), lambda it: it.filter(lambda r: r["y"] % 4)),
        (lambda it: it, lambda it: it.filter(lambda r: r["y"] % 4).shuffle()),
        (lambda it: it, lambda it: it.cache(memory=10**4).window(2)),
        (lambda it: it, lambda it: jl.concat([it, it[:2]]).shuffle().bucket("y", [8, 40])),
        (lambda it: it.window(3).pack(4), lambda it: it.select("y").shuffle()),
    ],
)
def test_it_acts_as_a_map_among_other_steps(before, after):
    ours, plain = after(before(numbers(13)).map_batches(double, 3)), after(before(numbers(13)).map(double))
    with ours.compiled(4) as loader, plain.compiled(4) as other:
        assert_same(run(loader, loader.init(), 8)[0], run(other, other.init(), 8)[0])


def test_a_stream_is_cached_and_the_callers_jax_settings_hold(tmp_path):
    stream = jl.from_iterable(lambda _: ({"x": 2**40 + at} for at in range(70)))
    with jax.enable_x64(), jax.set_mesh(jax.make_mesh((2,), ("data",))):
        cache = stream.map_batches(jax.jit(double), 8).cache(tmp_path / "stream", version=1)
        indexed = numbers(70, 2**40).map_batches(jax.jit(double), 2).cache(tmp_path / "indexed")
    assert list(cache) == list(indexed) == [{"y": 2**41 + 2 * at} for at in range(70)]


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda batch: batch["x"], "must return a dict"),
        (lambda batch: {"y": batch["x"].sum()}, r"'y' with the shape \(\)"),
        (lambda batch: {"y": batch["x"] - batch["x"].mean()}, "mixes rows"),
        (lambda batch: {"y": jax.random.normal(jax.random.key(0), (4, 9))}, "draws random numbers"),
    ],
)
def test_a_function_that_cannot_be_right_is_refused(fn, message, tmp_path):
    with pytest.raises(jl.LoaderError, match=message):
        numbers(20).map_batches(fn, 4).cache(tmp_path)


def test_other_refusals():
    assert len(list(numbers(9).map_batches(lambda it: {"y": it["x"] - it["x"].mean()}, 4, deterministic=False))) == 9
    with pytest.raises(jl.LoaderError, match=r"holds text.*map_batches\(keep=\['name'\]\)"):
        jl.from_sequence([{"x": 1, "name": "a"}]).map_batches(double, 2)[0]
    with pytest.raises(ValueError, match="no field 'name'"):
        numbers(3).map_batches(double, 2, keep="name")
    with pytest.raises(jl.LoaderError, match="keep= names too"):
        numbers(3).map(lambda r: {**r, "y": 1}).map_batches(double, 2, keep="y")[0]
    with pytest.raises(ValueError, match="batch_size"):
        numbers(3).map_batches(double, 0)
    with pytest.raises(ValueError, match="another source"):
        numbers(3).map_batches(double, 2, transform=lambda fields, other=numbers(3): other())  # noqa: B008
