import contextlib
import warnings

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jax_loader as jl
from jax_loader._loader import stats as bad_records
from tests.robustness.support import cropped, failing_on, labelled, signals
from tests.support import assert_same, run

pytestmark = pytest.mark.filterwarnings("ignore:(Masked|Replaced) a bad record")
BAD = {1, 7, 8, 24}
policies = pytest.mark.parametrize("policy", ["mask", "replace"])


def noisy(record, rng):
    return {**record, "noise": np.float32(1 + rng.random())}


def in_map(bad):
    return labelled().shuffle().map(failing_on(bad)).random_map(noisy), None


def in_dali(bad):
    return signals(bad).shuffle(), cropped


def in_mix(bad):
    good = jl.from_arrays({"x": np.arange(101, 106), "label": np.arange(101, 106) * 10})
    return jl.mix({"a": labelled().map(failing_on(bad)).shuffle(), "b": good}, {"a": 3, "b": 1}), None


def in_co_source(bad):
    other = labelled().map(failing_on(bad)).shuffle()

    def transform(s):
        extra = other()
        return {"own": s["x"] + 0, "x": extra["x"] + 0, "label": extra["label"]}

    return labelled(10), transform


GRAPHS = {make.__name__: make for make in (in_map, in_dali, in_mix, in_co_source)}
graphs = pytest.mark.parametrize("graph", GRAPHS)


def compiled(graph, bad, size, policy, **options):
    source, transform = GRAPHS[graph](bad)
    return source.compiled(size, transform=transform, on_error=policy, **options)


def rows(graph, bad, size, policy, **options):
    with compiled(graph, bad, size, policy, **options) as loader:
        return run(loader, loader.init(3), 48 // size)[0]


@policies
@graphs
def test_only_the_bad_rows_change_and_labels_stay_aligned(graph, policy):
    clean, found = rows(graph, (), 8, "raise"), rows(graph, BAD, 8, policy)
    bad = np.isin(clean["x"], list(BAD))
    assert 4 <= bad.sum() <= 8
    assert_same({name: found[name][~bad] for name in clean}, {name: clean[name][~bad] for name in clean})
    assert (found["label"] == 10 * found["x"]).all()
    if policy == "mask":
        assert (found["valid"] == ~bad).all()
        assert not any(column[bad].any() for column in found.values())
    else:
        assert "valid" not in found
        assert found["x"].all()
        assert not np.isin(found["x"], list(BAD)).any()


@policies
@graphs
def test_the_result_is_the_same_at_any_batch_size_and_sharding(graph, policy):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]), ("data",))
    spread = jax.NamedSharding(mesh, jax.P("data"))
    expected = rows(graph, BAD, 8, policy)
    for size, options in ((1, {"threads": 1, "prefetch": 0}), (3, {}), (48, {"sharding": spread, "threads": 4})):
        assert_same(rows(graph, BAD, size, policy, **options), expected)


@policies
def test_a_run_resumes_exactly(policy, tmp_path):
    states, expected = {}, {}
    for graph in GRAPHS:
        with compiled(graph, BAD, 8, policy) as loader:
            _, states[graph] = run(loader, loader.init(3), 2)
            expected[graph] = run(loader, states[graph], 3)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "states", states)
        checkpointer.wait_until_finished()
        saved = checkpointer.restore(tmp_path / "states", states)
    for graph in GRAPHS:
        with compiled(graph, BAD, 8, policy) as loader:
            batches, after = run(loader, loader.restore(saved[graph]), 3)
        assert_same(batches, expected[graph][0])
        assert after == expected[graph][1]


@policies
@graphs
def test_the_next_state_does_not_depend_on_bad_records(graph, policy):
    with compiled(graph, (), 8, "raise") as clean, compiled(graph, BAD, 8, policy) as loader:
        found, expected = (run(own, own.init(), 4)[1] for own in (loader, clean))
        assert (found.step, found.epoch, found.offset) == (expected.step, expected.epoch, expected.offset)


@policies
@pytest.mark.parametrize("graph", ["in_map", "in_dali"])
def test_each_record_warns_once_and_each_delivered_row_counts(graph, policy):
    with compiled(graph, BAD, 8, policy) as loader, pytest.warns(UserWarning, match="a bad record") as caught:
        run(loader, loader.init(), 6)
    assert loader.stats().bad_records == 2 * len(BAD)  # Not those in batches that were only prefetched.
    assert len(caught) == len(BAD)
    assert all(any(f"record {x - 1} of" in str(warning.message) for warning in caught) for x in BAD)
    assert {warning.filename for warning in caught} == {run.__code__.co_filename}


def test_a_warning_points_at_the_users_loop():
    with compiled("in_map", BAD, 8, "mask") as loader, pytest.warns(UserWarning, match="a bad record") as caught:
        list(loader.iterate(loader.init(), 3))
    assert {warning.filename for warning in caught} == {__file__}


def test_warnings_end_and_say_so(monkeypatch):
    monkeypatch.setattr(bad_records, "_MOST_WARNINGS", 2)
    with compiled("in_map", BAD, 24, "mask") as loader, pytest.warns(UserWarning, match="a bad record") as caught:
        loader.step(loader.init())
    assert ["only counted" in str(warning.message) for warning in caught] == [False, True]
    assert loader.stats().bad_records == len(BAD)


@pytest.mark.parametrize("graph", ["in_map", "in_dali"])
def test_a_batch_of_nothing_but_bad_rows_keeps_its_shapes(graph):
    with compiled(graph, (), 4, "mask") as clean:
        expected, _ = clean.step(clean.init())
    with compiled(graph, set(expected["x"].tolist()), 4, "mask") as loader:
        assert_same(run(loader, loader.init(), 1)[0], jax.tree.map(np.zeros_like, expected))


def test_masked_rows_and_padding_share_one_mark():
    with labelled(6).map(failing_on({5})).compiled(4, on_error="mask", last_batch="pad") as loader:
        assert run(loader, loader.init(), 2)[0]["valid"].tolist() == [True] * 4 + [False, True, False, False]


def test_replace_is_refused_on_a_stream():
    with pytest.raises(ValueError, match='Use "mask"'):
        jl.from_iterable(lambda seed: range(9)).compiled(4, on_error="replace")


@policies
def test_a_source_with_no_good_record_raises_at_once(policy):
    with compiled("in_map", range(99), 4, policy) as loader, pytest.raises(jl.RecordError, match="cannot parse"):
        loader.step(loader.init())


def steps_before_the_limit(bad, size=50, count=3000, **options):
    """The steps that an epoch gets through, and the error that ends it."""
    with labelled(count).map(failing_on(bad)).compiled(size, on_error="mask", **options) as loader:
        steps = loader.epoch(loader.init())
        with contextlib.suppress(jl.LoaderError):
            return len(list(steps)), None
        counted, messages = loader.stats().bad_records, set()
        for _ in range(2):
            with pytest.raises(jl.LoaderError) as caught:
                loader.step(steps.state)
            messages.add(str(caught.value))
        assert loader.stats().bad_records == counted
        (message,) = messages
        return steps.state.step, message


def test_a_run_that_is_mostly_garbage_stops():
    steps, message = steps_before_the_limit({x for x in range(3000) if x % 5 > 1})
    assert steps == 1
    assert "60 of the last 100 rows were bad, past max_bad_share=0.5" in message
    assert "cannot parse 99" in message


def test_the_limit_is_adjustable():
    tenth = set(range(10, 301, 10))
    assert steps_before_the_limit(tenth, count=300, max_bad_share=0.1) == (6, None)
    assert steps_before_the_limit(tenth, count=300, max_bad_share=0.09)[0] == 1
    assert steps_before_the_limit({3}, size=2, max_bad_share=0)[0] == 1
    assert steps_before_the_limit(range(2, 999), count=150, max_bad_share=1) == (3, None)


def test_a_long_good_past_does_not_hide_a_bad_present():
    steps, message = steps_before_the_limit(range(2001, 3001), max_bad_share=0.1)
    assert steps == 42
    assert "150 of the last 1000 rows" in message


def test_a_batch_larger_than_the_window_is_judged_whole():
    assert steps_before_the_limit(range(2901, 3001), size=3000, max_bad_share=0.05) == (1, None)


def test_a_warning_that_is_an_error_leaves_the_loader_usable():
    with compiled("in_map", {7}, 24, "mask") as loader, warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(UserWarning, match="record 6"):
            loader.step(loader.init())
        assert loader.step(loader.init())[0]["valid"].sum() == 23
