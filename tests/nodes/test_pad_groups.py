"""`pad(group=)` and `pad(buckets=)` must read records in order to arrange them."""

import json

import numpy as np
import pytest

import jax_loader as jl
from jax_loader._plan import layout as _layout

pytestmark = pytest.mark.filterwarnings("ignore:(Masked|Replaced) a bad record")


class Letters:
    def __init__(self):
        self.texts = []

    def __call__(self, text):
        self.texts += [text] * text.isalnum()  # Others are the probes that fingerprint a tokenizer.
        return list(text.encode())


@pytest.fixture(scope="module")
def lines(tmp_path_factory):
    rows = [json.dumps({"text": "x" * (at * 7 % 23) + str(at)}) for at in range(20_000)]
    (folder := tmp_path_factory.mktemp("lines")).joinpath("good.jsonl").write_text("\n".join(rows))
    (folder / "bad.jsonl").write_text("\n".join([*rows[:2999], "{broken", *rows[3000:]]))
    return folder


def test_a_bad_line_fails_only_the_step_that_holds_it(lines):
    loader = jl.read_manifest(lines / "bad.jsonl").tokenize(Letters()).pad(32, group=64).compiled(32)
    *_, (_, state) = loader.iterate(loader.init(), 92)
    with pytest.raises(jl.RecordError, match="line 3000"):
        loader.step(state)
    loader.step(loader.seek(state, step=93))


@pytest.mark.parametrize("buckets", [None, [8, 16]])
def test_each_row_is_tokenised_once(lines, buckets):
    source = (
        jl.read_manifest(lines / "good.jsonl")
        .shuffle()
        .tokenize(tokenizer := Letters())
        .pad(32, group=64, buckets=buckets)
    )
    with source.compiled(32, prefetch=0, deterministic=False) as loader:
        state = loader.seek(loader.init(), step=100)
        for expected in 64, 64, 128:
            _, state = loader.step(state)
            assert len(tokenizer.texts) == expected
    tokenizer.texts.clear()
    with source.compiled(32) as loader:
        assert sum(1 for _ in loader.epoch(loader.init())) == 625
    assert 20_000 <= len(tokenizer.texts) <= 20_002 + 3 * 64  # Prefetch has begun the next epoch.


def test_fields_that_do_not_decide_the_order_are_read_for_the_batch_alone():
    source = jl.from_arrays({"x": np.arange(64), "ids": np.array([np.arange(at % 5) for at in range(64)], object)})
    loader = source.pad(4, fields=["ids"], group=64).compiled(8, prefetch=0)
    assert loader.step(loader.init())[0]["x"].tolist() == list(range(0, 40, 5))
    assert loader.stats()["from_arrays"].records == 64 + 8


def documents(bad):
    def fail(record):
        return {"ids": record["ids"] * (1 // (len(record["ids"]) != bad))}

    return jl.from_sequence([{"ids": [1] * length} for length in (1, 2, 3, 4, 8, 8, 8, 8)]).map(fail)


@pytest.mark.parametrize("options", [{"buckets": [3, 4]}, {"group": 4}, {"buckets": [3, 4], "group": 4}])
def test_on_error_applies(options):
    source = documents(bad=4).pad(8, **options)
    masked, replaced = (
        loader.step(loader.init())[0] for loader in (source.compiled(4, on_error=it) for it in ("mask", "replace"))
    )
    assert masked["ids_length"][masked["valid"]].tolist() == [1, 2, 3]
    assert masked["ids"].shape[1] == (3 if "buckets" in options else 8)
    assert 4 not in replaced["ids_length"].tolist()
    assert replaced["ids"].sum(1).tolist() == replaced["ids_length"].tolist()


@pytest.mark.parametrize("policy", ["mask", "replace"])
@pytest.mark.parametrize("seed", range(4))
def test_a_host_that_does_not_hold_the_bad_row_chooses_the_same_bucket(policy, seed, monkeypatch):
    def width():
        loader = documents(bad=4).pad(8, buckets=[2, 3, 4]).compiled(4, on_error=policy)
        return loader.step(loader.init(seed))[0]["ids"].shape[1]

    expected, first = width(), np.arange(2)
    monkeypatch.setattr(_layout.Placement, "share", lambda self, size: (first, [_layout.Lane(None, first)]))
    assert width() == expected
