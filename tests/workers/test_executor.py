"""Whatever the graph, workers give the batches, errors, warnings and statistics that threads give."""

import linecache
import os
import threading
import traceback
import warnings

import jax
import loky
import numpy as np
import pytest
from jax.sharding import AxisType

import jax_loader as jl
from jax_loader._base.processes import CPU_ONLY
from tests.chats import write_conversations
from tests.deliver.shardings import KINDS
from tests.deliver.test_lanes import noisy, stand_in
from tests.support import assert_same, numbers, run, write_photos
from tests.workers.support import Reused, assert_same_batches, batches, with_pid

pytestmark = pytest.mark.xdist_group("reused worker")


@pytest.fixture(scope="module")
def pool():
    with loky.ProcessPoolExecutor(1, env=CPU_ONLY) as pool:
        yield pool


@pytest.fixture
def workers(pool):
    return Reused(pool)


def jitter(record, rng):
    return {**record, "noise": rng.random(3)}


def document(record):
    return {"tokens": np.arange(1 + record["x"] * 7 % 11) + record["x"]}


def picky(record):
    return record | {"y": 1 // int(record["x"] % 7 != 3)}


def sparse(record):
    return record | {"meta": {"a": 1, "b": 2} if record["x"] % 8 < 2 else {"a": 1}}


def counted():
    return jl.from_iterable(lambda seed: ({"x": x} for x in range(29)))


def jittered():
    return numbers(29).shuffle().random_map(jitter)


GRAPHS = {
    "indexed": (jittered, {"last_batch": "pad"}),
    "partial": (jittered, {"last_batch": "partial", "prefetch": 0}),
    "mix": (lambda: jl.mix({"a": jittered(), "b": counted().random_map(jitter)}, {"a": 2, "b": 1}), {}),
    "zip": (lambda: jl.zip({"a": jittered(), "b": counted()}), {}),
    "iterable": (counted, {"last_batch": "drop"}),
    "take": (lambda: counted().random_map(jitter).select("x", "noise").take(20).map(dict), {}),
    "filtered stream": (lambda: counted().map(dict).filter(lambda record: record["x"] % 3).random_map(jitter), {}),
    "pack": (lambda: numbers(99).shuffle().map(document).pack(16, window=20), {"last_batch": "drop"}),
    "after pack": (lambda: numbers(99).map(document).pack(16, strategy="best_fit").random_map(jitter), {}),
    "buckets": (lambda: numbers(29).map(document).pad(16, buckets=[4, 8], group=16), {}),
    "window": (lambda: numbers(29).random_map(jitter).window(3).shuffle(), {}),
    "explode": (lambda: numbers(9).map(document).explode("tokens").shuffle(), {}),
    "in memory": (lambda: numbers(29).map(dict).cache(memory=10**6).shuffle().random_map(jitter), {}),
    "mask": (lambda: jittered().map(picky), {"on_error": "mask"}),
    "mask a stream": (lambda: counted().map(picky), {"on_error": "mask"}),
    "replace": (lambda: jittered().map(picky), {"on_error": "replace", "host": "origin"}),
    "group": (lambda: numbers(29).map(lambda r: {**r, "k": r["x"] % 3}).shuffle().group("k", 2), {}),
    "sample": (lambda: numbers(5).random_map(jitter).sample([1, 0, 3, 2, 1]), {}),
    "shuffled pack": (lambda: numbers(99).map(document).pack(16, bos=1, window=20).shuffle(), {}),
    "tokenize": (lambda: jl.from_sequence([{"text": "a" * n} for n in range(9)]).tokenize(str.encode).pad(8), {}),
    "sparse host": (lambda: numbers(29).map(sparse), {"host": "meta"}),
    "host": (lambda: jittered().map(lambda record: record | {"id": f"#{record['x']}"}), {"host": "id"}),
}


@pytest.mark.filterwarnings("ignore:(Masked|Replaced) a bad record")
@pytest.mark.parametrize("name", GRAPHS)
def test_batches_are_those_of_threads(name, workers):
    source, options = GRAPHS[name]
    assert_same_batches(batches(source(), 8, 6, workers=workers, **options), batches(source(), 8, 6, **options))


@pytest.mark.filterwarnings("ignore:Truncation left")
@pytest.mark.parametrize(
    "finish", [lambda s: s.pack(12, strategy="best_fit", overlong="truncate"), lambda s: s.pad(12, truncate=True)]
)
def test_conversations_and_their_statistics_are_those_of_threads(finish, workers, tmp_path):
    source, runs = finish(jl.read_manifest(write_conversations(tmp_path, 30)).shuffle().chat(tmp_path)), []
    for choice in workers, 0:
        with source.compiled(8, workers=choice, prefetch=0) as loader:
            rows, stats = run(loader, loader.init(), 3)[0], loader.stats()
            runs.append((rows, (stats.fill, stats.loss_share, stats.lost_targets, stats["chat"].records)))
    assert_same(runs[0][0], runs[1][0])
    assert runs[0][1] == runs[1][1] and all(runs[0][1])


def test_blocks_of_remote_files_are_fetched_once_and_here(workers, bucket, proxy):
    np.save(bucket.folder / "x.npy", np.arange(4000))
    source = jl.read_numpy(f"{bucket.url}/x.npy", storage_options=proxy.options).shuffle(block=1000).map(with_pid)
    expected, _ = batches(source, 8, 3), proxy.requests.clear()
    found = batches(source, 8, 3, workers=workers)
    assert not proxy.requests and os.getpid() not in found[0]["pid"].tolist()
    assert_same_batches(found, expected)


def test_states_pass_between_threads_and_workers(workers):
    source = GRAPHS["after pack"][0]()
    with source.compiled(4) as plain, source.compiled(4, workers=workers) as pooled:
        state = plain.seek(plain.init(), step=3)
        assert_same_batches([pooled.step(state)[0]], [plain.step(state)[0]])
        assert_same_batches([plain.step(pooled.seek(pooled.init(), step=3))[0]], [plain.step(state)[0]])
        assert (pooled.spec, pooled.origins(state)) == (plain.spec, plain.origins(state))


def test_chosen_records_and_64_bit_mode_reach_the_workers(workers):
    with jax.enable_x64(), numbers(9, 2**40).map(with_pid).compiled(3, workers=workers) as loader:
        batch, _ = loader.step(loader.init(), indices=[8, 0, 8])
        assert batch["x"].tolist() == [2**40 + 8, 2**40, 2**40 + 8]


def test_a_stream_runs_once_and_here_while_the_steps_around_it_run_in_workers(workers):
    def records(seed):
        return ({"x": x, "source": os.getpid()} for x in range(99))

    def before(record):
        return {**document(record), "source": record["source"], "before": os.getpid()}

    (batch,) = batches(jl.from_iterable(records).map(before).pack(8).map(with_pid), 4, 1, workers=workers)
    assert np.all(batch["source"] == os.getpid())
    assert os.getpid() not in {*batch["before"].ravel().tolist(), *batch["pid"].tolist()}


def test_the_source_goes_over_once(workers):
    source = jl.from_arrays({"x": np.zeros((1000, 100), np.float32)}).shuffle().map(dict)
    batches(source, 8, 3, workers=workers)
    assert sum(map(len, workers.source)) > 400_000 > 3000 > max(workers.sent)


@pytest.mark.parametrize(("mode", "by_name"), [("r", True), ("c", False)])
def test_a_mapped_array_goes_over_as_its_files_name(mode, by_name, workers, tmp_path):
    np.save(tmp_path / "x.npy", np.arange(10**5, dtype=np.float32).reshape(-1, 10))
    source = jl.from_arrays({"x": np.load(tmp_path / "x.npy", mode)[::-1, 3:7][5:]}).shuffle()
    assert_same_batches(batches(source, 8, 2, workers=workers), batches(source, 8, 2))
    assert (sum(map(len, workers.source)) < 10_000) == by_name


CELL = """
from nvidia.dali import fn

def transform(s):
    x = s["x"]
    if fn.random.coin_flip():
        x = -x
    return {"x": x}
"""


def test_a_notebooks_transform_may_branch_on_a_stream_that_workers_never_start(workers, monkeypatch):
    monkeypatch.setitem(linecache.cache, "/cell/1.py", (0, None, CELL.splitlines(keepends=True), "/cell/1.py"))
    exec(compile(CELL, "/cell/1.py", "exec"), cell := {"__name__": "__main__"})
    here = os.getpid()
    source = jl.from_iterable(lambda seed: ({"x": x // (os.getpid() == here)} for x in range(1, 29)))
    found = batches(source, 8, 2, transform=cell["transform"], workers=workers)
    assert_same_batches(found, batches(source, 8, 2, transform=cell["transform"]))
    assert found[0]["x"].min() < 0 < found[0]["x"].max()


def test_co_sources_and_damaged_photos_under_a_cpu_transform(workers, tmp_path):
    (write_photos(tmp_path, 12) / "dog" / "0004.jpg").write_bytes(b"\xff\xd8 no more")
    preset, extra = jl.vision.train(16), numbers(5).shuffle()
    options = {"transform": lambda s: {**preset(s), "extra": extra()["x"]}, "on_error": "mask"}
    with pytest.warns(UserWarning, match="0004.jpg"):
        found = batches(jl.read_images(tmp_path).shuffle(), 9, 3, workers=workers, **options)
    with pytest.warns(UserWarning, match="0004.jpg"):
        assert_same_batches(found, batches(jl.read_images(tmp_path).shuffle(), 9, 3, **options))


def test_a_gpu_transform_stays_with_its_devices_while_workers_read(workers, monkeypatch):
    source = jl.from_arrays({"image": np.zeros((21, 8, 2), np.float32), "x": np.arange(21)}).shuffle()
    options = {"transform": noisy, "sharding": KINDS["some devices"](AxisType.Auto)}
    source = source.map(lambda record: {"image": record["image"] + record["x"], "label": os.getpid()})
    expected = batches(source, 16, 2, **options)
    pipelines = stand_in(monkeypatch)
    for batch, plain in zip(batches(source, 16, 2, workers=workers, **options), expected, strict=True):
        np.testing.assert_array_equal(batch["image"], plain["image"])
        assert os.getpid() not in batch["label"].tolist()
    assert len(pipelines) == 2


class Unpicklable(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


@pytest.mark.parametrize(("error", "cause"), [(KeyError, KeyError), (Unpicklable, jl.LoaderError)])
def test_an_error_names_its_record_and_has_the_workers_traceback(error, cause, workers):
    def fussy(record):
        if record["x"] == 5:
            raise error("no", "five")
        return record

    with pytest.raises(jl.RecordError, match=rf"record 5 of .*map\(fussy\) raised {error.__name__}") as caught:
        batches(numbers(9).map(fussy), 8, 1, workers=workers)
    assert (caught.value.origin.index, type(caught.value.__cause__)) == (5, cause)
    assert 'raise error("no", "five")' in "".join(traceback.format_exception(caught.value))


def test_warnings_are_given_here_and_once(workers):
    def loud(record):
        warnings.warn("Mind the gap", FutureWarning, stacklevel=1)
        return record

    with warnings.catch_warnings(record=True, action="default") as given:
        batches(numbers(99).map(loud), 8, 4, workers=workers)
    assert [str(warning.message) for warning in given] == ["Mind the gap"]
    assert {warning.filename for warning in given if warning.category is FutureWarning} == {__file__}


def test_limits_follow_the_training_process(workers, monkeypatch):
    source = numbers(9).map(lambda record: {"depth": jl.limits.json_depth})
    with source.compiled(2, workers=workers, prefetch=0) as loader:
        for depth in 7, 8:
            monkeypatch.setattr(jl.limits, "json_depth", depth)
            assert loader.step(loader.init())[0]["depth"].tolist() == [depth, depth]


def test_statistics_include_the_workers(workers):
    with jittered().compiled(8, workers=workers, prefetch=0) as loader:
        loader.step(loader.step(loader.init())[1])
        stats = loader.stats()
    assert list(stats) == ["plan", "from_arrays", "random_map", "deliver"]
    assert {node.records for node in stats.values()} == {16}
    assert stats["random_map"].seconds > 0


def test_a_source_that_cannot_go_over_is_explained(workers):
    lock = threading.Lock()
    with pytest.raises(TypeError, match=r"workers= .* cannot pickle '_thread.lock'"):
        batches(numbers(9).map(lambda record: lock and record), 2, 1, workers=workers)

    class OnlyHere:
        def __reduce__(self):
            return __import__, ("a_module_that_workers_lack",)

    here = OnlyHere()
    with pytest.raises(jl.LoaderError, match=r"worker cannot load the source: .* 'a_module_that_workers_lack'"):
        batches(numbers(9).map(lambda record: here and record), 2, 1, workers=workers)


@pytest.mark.parametrize("workers", [-1, 1.5, True, "2", None])
def test_bad_counts_are_refused(workers):
    with pytest.raises((TypeError, ValueError), match="workers must be"):
        numbers(9).compiled(2, workers=workers)
