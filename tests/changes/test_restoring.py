"""Each change that keeps the place, and what the error says of those that cannot."""

import jax
import numpy as np
import orbax.checkpoint as ocp
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jax_loader as jl
from tests.frozen.release_1 import in_format_1
from tests.support import numbers, run


def documents(first=0, count=2000):
    return jl.from_sequence([{"tokens": 1 + 100 * (first + at) + np.arange(5 + at % 30)} for at in range(count)])


def given(loader, state, steps, field="tokens"):
    rows, state = run(loader, state, steps)
    return [value for value in rows[field].ravel().tolist() if value or field == "x"], state


def rest_of_the_epoch(loader, state, field="x"):
    return [value for batch, _ in loader.epoch(state) for value in batch[field].ravel().tolist()]


def saved(state):
    return jax.tree.map(np.array, state)


def write_shards(folder, kind, count):
    folder.mkdir()
    for at in range(count):
        name, values = folder / f"data-{at:05}-of-{count:05}", range(100 * at, 100 * at + 100)
        if kind == "parquet":
            pq.write_table(pa.table({"x": list(values)}), f"{name}.parquet")
        elif kind == "jsonl":
            name.with_suffix(".jsonl").write_text("".join(f'{{"x": {x}}}\n' for x in values))
        else:
            np.array(values, "<u2").tofile(f"{name}.bin")
    if kind == "tokens":
        return jl.read_tokens(folder, 1, dtype="uint16").map(lambda row: {"x": row["tokens"][0]})
    return jl.read_parquet(folder) if kind == "parquet" else jl.read_manifest(folder)


@pytest.mark.parametrize("kind", ["parquet", "jsonl", "tokens"])
@pytest.mark.parametrize(
    "build",
    [
        lambda it: it.shuffle(),
        lambda it: it.filter(lambda row: row["x"] % 7).split({"a": 0.8, "b": 0.2})["a"].shuffle(block=10),
    ],
)
def test_added_shards_come_in_the_same_epoch_among_the_others(tmp_path, kind, build):
    old, new = (build(write_shards(tmp_path / str(count), kind, count)) for count in (3, 5))
    seen, state = given(loader := old.compiled(10), loader.init(3), 9, "x")
    with pytest.raises(jl.StateMismatchError, match=r"300 records.*allow_changed=True\)\. It repeats nothing"):
        new.compiled(10).restore(saved(state))
    state = (loader := new.compiled(7)).restore(saved(state), allow_changed=True)
    rest = rest_of_the_epoch(loader, state)
    assert sorted(seen + rest) == sorted(int(row["x"]) for row in new)
    assert 0.35 < np.mean(np.array(rest[: len(rest) // 2]) >= 300) < 0.75
    assert sorted(rest_of_the_epoch(loader, loader.reset(state))) == sorted(seen + rest)


def test_a_source_that_is_concatenated_at_the_end_comes_in_the_same_epoch():
    parts, seen, state = [numbers(40), numbers(9, 40), numbers(30, 49)], [], None
    for source in parts[0], jl.concat(parts[:2]), jl.concat(parts):
        loader = source.shuffle().compiled(4)
        more, state = given(
            loader, loader.restore(saved(state), allow_changed=True) if state else loader.init(), 3, "x"
        )
        seen += more
    assert sorted(seen + rest_of_the_epoch(loader, state)) == list(range(79))


def test_the_error_counts_what_a_fresh_epoch_would_repeat(tmp_path):
    old, new = (write_shards(tmp_path / str(count), "jsonl", count).shuffle().compiled(10) for count in (3, 2))
    state = run(old, old.init(), 9)[1]
    with pytest.raises(
        jl.StateMismatchError, match="would begin a fresh epoch, and so repeat the 90 rows of the source"
    ):
        new.restore(state)
    assert (new.restore(state, allow_changed=True).epoch, new.restore(state, allow_changed=True).offset) == (1, 0)


def test_a_changed_filter_is_pointed_to_exclude():
    old, new = (numbers(50).filter(lambda row, n=n: row["x"] % n).shuffle().compiled(4) for n in (5, 3))
    with pytest.raises(jl.StateMismatchError, match=r"use \.exclude\(indices\).*repeat the 12 rows"):
        new.restore(run(old, old.init(), 3)[1])


def test_other_steps_on_the_same_records_keep_the_place():
    old, new = (documents().shuffle().pad(length).compiled(4) for length in (40, 64))
    state = run(old, old.init(), 3)[1]
    assert new.origins(new.restore(state, allow_changed=True)) == old.origins(state)


def test_naming_the_new_source_is_enough_to_begin_a_mixture():
    web = documents().shuffle()
    seen, state = given(loader := web.pack(64).compiled(4), loader.init(), 9)
    expected = given(loader, state, 9)[0]
    loader = jl.mix({"web": web, "code": documents(5000)}).pack(64).compiled(4)
    later = given(loader, loader.restore(saved(state), allow_changed=["code"]), 9)[0]
    own = [token for token in later if token < 500_000]
    assert own == expected[: len(own)] and 0.4 < len(own) / len(later) < 0.6
    assert not set(seen) & set(later)


@pytest.mark.parametrize("strategy", ["concat", "best_fit"])
def test_a_source_may_grow_inside_a_window_that_outlasts_its_epoch(strategy):
    def loader_of(count):
        sources = {"small": documents(0, count).shuffle().exclude([3]), "large": documents(5000).shuffle()}
        return jl.mix(sources).pack(64, strategy=strategy, window=100).compiled(2)

    seen, state = given(loader := loader_of(20), loader.init(), 12)
    later, state = given(loader := loader_of(30), loader.restore(saved(state), allow_changed=["small"]), 60)
    assert len(set(large := [it for it in seen + later if it > 500_000])) == len(large)
    counts = np.bincount([it // 100 for it in seen + later if it < 500_000 and it % 100 == 1])
    assert counts[3] == 0 and np.ptp(np.delete(counts[:20], 3)) <= 3 and counts[20:].min() >= 1


def test_a_new_schedule_leaves_the_begun_window_alone():
    def loader_of(weights):
        return (
            jl.mix({"a": documents().shuffle(), "b": documents(5000).shuffle()}, weights)
            .pack(64, window=200)
            .compiled(4)
        )

    seen, state = given(loader := loader_of(None), loader.init(), 5)
    loader = loader_of({0: {"a": 1, "b": 1}, 20: {"a": 1, "b": 9}})
    later = given(loader, loader.restore(saved(state)), 30)[0]
    assert not set(seen) & set(later) and np.mean(np.array(later) > 500_000) > 0.8


def test_solved_prompts_can_be_excluded_and_let_back():
    def loader_of(solved):
        return numbers(40).shuffle().exclude(solved).repeat_each(2).compiled(4)

    seen, state = given(loader := loader_of([]), loader.init(), 5, "x")
    solved = sorted(set(range(0, 40, 3)))
    more, state = given(loader := loader_of(solved), saved(state), 5, "x")
    assert not set(more) & set(solved)
    rest = rest_of_the_epoch(loader_of([]), saved(state))
    counts = np.bincount(seen + more + rest, minlength=40)
    assert set(counts) == {0, 2} and set(np.flatnonzero(counts == 0)) <= set(solved)
    assert set(rest) & set(solved)


def test_exclude_is_the_same_stream_less_those_records():
    source, out = numbers(300).split({"a": 0.9, "b": 0.1})["a"].shuffle(), [0, 17, 100, 101]
    unshuffled = [int(row["x"]) for row in numbers(300).split({"a": 0.9, "b": 0.1})["a"]]
    origins = [jl.Origin("from_arrays", unshuffled[at]) for at in out]
    expected = [row["x"] for row in source if row["x"] not in {it.index for it in origins}]
    for named in out, set(out), np.isin(np.arange(len(source)), out), origins:
        assert [row["x"] for row in source.exclude(named)] == expected
    assert len(source.exclude(out)) == len(expected)
    jl.testing.check_source(source.exclude(out).random_map(lambda row, rng: {"x": row["x"] + rng.random()}))
    with pytest.raises(IndexError, match="is 300"):
        source.exclude([300])
    with pytest.raises(ValueError, match="leaves none"):
        numbers(2).exclude([0, 1])


@pytest.mark.filterwarnings("ignore:Replaced")
def test_no_excluded_record_stands_in_for_a_bad_one():
    source = numbers(30).shuffle().exclude(range(10, 30)).map(lambda row: {"x": row["x"] + 0 // int(row["x"] % 4)})
    loader = source.compiled(10, on_error="replace")
    assert set(given(loader, loader.init(), 9, "x")[0]) == {1, 2, 3, 5, 6, 7, 9}


def test_seek_does_not_go_back_past_a_change():
    old, new = (numbers(20).shuffle().exclude(out).compiled(2) for out in ([], [3, 4]))
    state = run(new, run(old, old.init(), 3)[1], 2)[1]
    assert new.step(new.seek(state, step=4))[1] == state
    with pytest.raises(ValueError, match="cannot seek back past step 3"):
        new.seek(state, step=2)


def test_a_changed_state_goes_through_orbax_with_the_usual_target(tmp_path):
    old, new = (
        documents(0, count).shuffle().pack(size, strategy="best_fit").compiled(4)
        for count, size in ((900, 64), (999, 99))
    )
    state = new.step(new.restore(run(old, old.init(), 3)[1], allow_changed=True))[1]
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        assert checkpointer.restore(tmp_path / "state", new.init()) == state
    ocp.v1.save_checkpointables(tmp_path / "v1", {"data": state})
    assert ocp.v1.load_checkpointables(tmp_path / "v1", {"data": new.init()})["data"] == state


@pytest.mark.parametrize("strategy", ["concat", "best_fit"])
def test_a_packed_state_of_format_1_takes_a_new_source_at_once_and_a_new_length_in_two_steps(strategy):
    def loader_of(length, **more):
        return jl.mix({"a": documents().shuffle(), **more}).pack(length, strategy=strategy).compiled(4)

    seen, state = given(old := loader_of(64), old.init(), 9)
    tree = dict(zip(("header", "nodes", "payload"), in_format_1(state), strict=True))
    joined, longer = loader_of(64, b=documents(5000)), loader_of(128)
    with pytest.raises(jl.StateMismatchError, match=r"new.restore\(old.restore\(state\)"):
        longer.restore(tree, allow_changed=True)
    for loader, start in (joined, tree), (longer, old.restore(tree)):
        later, state = given(loader, loader.restore(start, allow_changed=True), 30)
        assert not set(seen) & set(later)
        assert later == given(loader, loader.restore(run(old, old.init(), 9)[1], allow_changed=True), 30)[0]
        assert loader.progress(state)["a"].tokens is None


def test_behind_a_filter_a_lost_source_repeats_only_part_of_a_window():
    def loader_of(*names):
        sources = {name: documents(5000 * ord(name)).shuffle() for name in names}
        return jl.mix(sources).filter(lambda row: len(row["tokens"]) > 9).pack(64, window=50).compiled(4)

    seen, state = given(loader := loader_of("a", "b"), loader.init(), 20)
    with pytest.raises(jl.StateMismatchError, match=r"repeat the \d\d? rows"):
        loader_of("a").restore(state)
    later = given(loader := loader_of("a"), loader.restore(state, allow_changed=True), 20)[0]
    assert len({token // 100 for token in set(seen) & set(later)}) < 50
