import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_loader as jl
from jax_loader._cache.reader import CacheReader
from tests.support import assert_same, run


def documents(lengths):
    """Token `t` of document `d` is `1000 * d + t + 1`."""
    return jl.from_sequence([{"tokens": 1000 * at + 1 + np.arange(length)} for at, length in enumerate(lengths)])


def epoch_of(source, size=3):
    loader = source.compiled(size, last_batch="partial", prefetch=0)
    batches = [batch for batch, _ in loader.epoch(loader.init())]
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.integers(0, 20), min_size=1, max_size=30).filter(any),
    st.sampled_from(["concat", "best_fit"]),
    st.integers(1, 12),
    st.integers(1, 9),
)
def test_each_token_appears_once_with_its_segment_and_position(lengths, strategy, width, window):
    source = documents(lengths).shuffle().pack(width, strategy=strategy, overlong="split", window=window)
    rows = epoch_of(source)
    assert_same(epoch_of(source, 1), rows)
    real = rows["segment_ids"] > 0
    assert sorted(rows["tokens"][real]) == [
        1000 * at + 1 + t for at, length in enumerate(lengths) for t in range(length)
    ]
    assert not rows["tokens"][~real].any()
    assert not rows["positions"][~real].any()
    assert strategy == "best_fit" or real[:-1].all()
    for tokens, ids, positions in zip(rows["tokens"], rows["segment_ids"], rows["positions"], strict=True):
        assert (np.diff(ids[ids > 0], prepend=0) == (positions[ids > 0] == 0)).all()
        for number in range(1, ids.max() + 1):
            own, document = tokens[ids == number], lengths[tokens[ids == number][0] // 1000]
            assert (own - own[0]).tolist() == positions[ids == number].tolist() == list(range(len(own)))
            assert strategy == "concat" or document > width or len(own) == document


def resumed(source, rows, folder):
    loader = source.compiled(1)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "state", run(loader, loader.init(), rows)[1])
        checkpointer.wait_until_finished()
        fresh = source.compiled(1)
        return fresh.step(fresh.restore(checkpointer.restore(folder / "state")))[0]["tokens"][0].tolist()


def test_a_document_that_straddles_a_save_loses_nothing(tmp_path):
    assert resumed(documents([5, 5, 3]).pack(8), 1, tmp_path) == [1004, 1005, 2001, 2002, 2003, 0, 0, 0]


@pytest.mark.parametrize("strategy", ["concat", "best_fit"])
def test_a_resume_skips_no_buffered_document(strategy, tmp_path):
    assert resumed(documents([2] * 40).pack(8, strategy=strategy), 3, tmp_path)[0] == 12_001


@pytest.mark.parametrize(
    ("overlong", "tokens"),
    [("truncate", [1, 2, 1001, 1002, 1003, 1004]), ("drop", [1, 2]), ("split", [1, 2, *range(1001, 1007)])],
)
def test_long_documents_under_best_fit(overlong, tokens):
    rows = epoch_of(documents([2, 6]).pack(4, strategy="best_fit", overlong=overlong))
    assert sorted(rows["tokens"][rows["segment_ids"] > 0]) == tokens


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        (documents([2, 6]).pack(4, strategy="best_fit"), jl.RecordError, "record 1.*6 tokens.*overlong="),
        (documents([5, 6]).pack(4, strategy="best_fit", overlong="drop"), ValueError, 'dropped by overlong="drop"'),
        (documents([0, 0]).pack(4), ValueError, "all empty"),
        (documents([3]).map(lambda r: r | {"mask": [1]}).pack(4), jl.RecordError, "3 tokens, but its 'mask'"),
        (documents([3]).map(lambda r: r | {"url": "a"}).pack(4), ValueError, r"'url'.*\.select"),
    ],
)
def test_refusals(source, error, message):
    with pytest.raises(error, match=message):
        epoch_of(source)


def test_parallel_fields_follow_their_tokens():
    def labelled(record):
        tokens = record["tokens"]
        wide = np.stack([tokens, tokens], 1).astype("float32")
        return {
            "tokens": tokens,
            "labels": (-tokens).tolist(),
            "pairs": np.asfortranarray(wide),
            "document": len(tokens),
        }

    rows = epoch_of(documents([3, 0, 6]).map(labelled).pack(4, value={"labels": 0}))
    np.testing.assert_array_equal(rows["labels"], -rows["tokens"])
    np.testing.assert_array_equal(rows["pairs"][..., 1], rows["tokens"])
    assert rows["document"].ravel().tolist() == [3] * 3 + [6] * 6 + [0] * 3


def test_a_mixture_of_packed_sources_shares_out_tokens_and_has_a_small_state():
    short, long = documents([2] * 50), documents([30] * 5).map(lambda record: {"tokens": -record["tokens"]})
    loader = jl.mix({"short": short.pack(10), "long": long.pack(10)}, {"short": 0.7, "long": 0.3}).compiled(10)
    rows, state = run(loader, loader.init(), 10)
    assert (rows["tokens"] > 0).mean() == 0.7
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(state)) < 1000


@pytest.mark.parametrize("strategy", ["concat", "best_fit"])
def test_with_stored_lengths_only_the_wanted_rows_tokens_are_read(strategy, tmp_path, monkeypatch):
    source = documents(np.arange(3000) % 17).cache(tmp_path).shuffle().pack(16, strategy=strategy)
    read, real = [], CacheReader.read
    monkeypatch.setattr(CacheReader, "read", lambda self, rows, wanted: read.extend(rows) or real(self, rows, wanted))
    loader = source.compiled(8, prefetch=0)
    state = loader.restore(jax.tree.map(np.array, loader.seek(loader.init(), step=150)))
    origins = loader.origins(state)
    assert not read
    loader.step(state)
    assert sorted(read) == sorted({origin.index for row in origins for origin in row})
    read.clear()
    plan = loader._compiled.opened().delivery.work.plan(loader._compiled.place_of(state)[0])
    plan.spans[0].at(np.array([2, 3]), 0).read(None)  # As the second of four hosts does.
    assert sorted(read) == sorted({origin.index for row in origins[2:4] for origin in row})


def test_a_state_past_the_end_of_shortened_documents_is_refused():
    source = jl.from_arrays({"n": np.arange(3)})
    long, short = (source.map(lambda _, n=n: {"tokens": [1] * n}).pack(4).compiled(1) for n in (9, 2))
    with pytest.raises(jl.StateMismatchError, match="past the end of its window"):
        short.step(run(long, long.init(), 4)[1])
