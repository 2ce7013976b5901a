"""Random graphs, batch sizes, policies, seeks and Orbax round trips, compared with the plain-Python model."""

import itertools
import random

import numpy as np
import orbax.checkpoint as ocp
import pytest

from tests import model

pytestmark = pytest.mark.filterwarnings("ignore:from_iterable.* has one live iterator")
STEPS = 9
RECORD_STEPS = (lambda inner, _: model.exploded(inner)), (lambda inner, rng: model.grouped(inner, rng.randint(1, 3)))


def random_graph(rng, depth):
    if not depth or rng.random() < 0.1:
        kind, start = (
            rng.choice(["arrays", "arrays", "sequence", "step", "chunked", "iterable", None]),
            rng.randrange(50) * 100,
        )
        return model.leaf(kind, rng.choice([1, 2, 5, 8, 13]), start) if kind else model.uneven(start)
    inner = random_graph(rng, depth - 1)
    step = rng.choice(["shuffle", "shuffle", "map", "random_map", "filter", "slice", "take", "concat", "zip", "mix"])
    if inner.indexed and not inner.shuffled and not inner.random and rng.random() < 0.6:
        return rng.choice([model.at_indices, model.windowed, model.windowed, model.sampled, *RECORD_STEPS])(inner, rng)
    if step == "shuffle" and inner.indexed:
        return model.shuffle(inner)
    if step == "slice" and inner.indexed and not inner.shuffled:
        return model.sliced(inner)
    # A filter moves ahead of a trailing shuffle, which tests/nodes/test_filter.py covers.
    if (
        step == "filter"
        and not inner.random
        and not (inner.indexed and {"shuffle", "group"} & set(inner.chain))
        and never_empties(inner)
    ):
        return model.filtered(inner)
    if step in ("map", "random_map"):
        return (model.mapped if step == "map" else model.random_mapped)(inner)
    if step == "take":
        return model.taken(inner, rng.randint(1, 14))
    others = [rng.choice([inner, random_graph(rng, depth - 1)]) for _ in range(rng.randint(1, 3))]
    if step == "concat":
        return model.concatenated([model.taken(m, 6) if m.endless else m for m in (inner, *others)])
    if step == "zip":
        count = min(inner.length or 7, others[0].length or 7)
        return (
            model.zipped(inner, inner)
            if inner.endless
            else model.zipped(model.taken(inner, count), model.taken(others[0], count))
        )
    if step == "mix":
        rows = [0, *rng.sample(range(1, 30), rng.choice([0, 0, 2]))]
        schedule = {row: rng.sample([1, *(rng.choice([0, 1, 2, 7]) for _ in others)], len(others) + 1) for row in rows}
        return model.mixed([inner, *others], schedule)
    return inner


def never_empties(inner):
    first_rows = (list(itertools.islice(inner.epoch(seed, "", 0), 40)) for seed in range(1 if inner.endless else 8))
    fixed = not inner.shuffled and "take" not in inner.text and "mix" not in inner.text
    return (fixed or inner.endless) and all(any(x % 4 != 3 for x in rows) for rows in first_rows)


def assert_batch(loader, policy, state, expected):
    batch, after = loader.step(state)
    values, epoch, offset = expected
    padding = loader.batch_size - len(values) if policy == "pad" else 0
    assert np.asarray(batch["x"]).tolist() == values + [0] * padding
    if policy == "pad":
        assert np.asarray(batch["valid"]).tolist() == [True] * len(values) + [False] * padding
    assert (after.step, after.epoch, after.offset) == (state.step + 1, epoch, offset)
    return after


@pytest.mark.parametrize("group", range(8))
def test_random_graphs_equal_the_model(group, tmp_path):
    cases, saved = {}, {}
    for case in range(40 * group, 40 * group + 40):
        rng = random.Random(case)
        graph, size, seed = random_graph(rng, rng.randint(1, 4)), rng.randint(1, 7), rng.randrange(2**64)
        policies = ["fill", "pad", "partial", *["drop"] * ((graph.length or 1 + 7 * (graph.text == "uneven")) >= size)]
        policy = "fill" if graph.endless else rng.choice(policies)
        print(case, graph, size, policy)
        expected = list(itertools.islice(model.batches(graph, seed, size, policy), STEPS))
        with graph.source.compiled(size, last_batch=policy, prefetch=rng.choice([0, 2])) as loader:
            states = [loader.init(seed)]
            for batch in expected:
                states.append(assert_batch(loader, policy, states[-1], batch))
            for _ in range(4):
                start, goal = rng.randrange(STEPS + 1), rng.randrange(STEPS)
                moved = loader.seek(states[start], step=goal)
                assert moved == states[goal], (start, goal)
                assert_batch(loader, policy, moved, expected[goal])
        at = rng.randrange(STEPS)
        saved[str(case)], cases[str(case)] = states[at], (graph, size, policy, seed, expected, at)

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "states", saved)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "states")
    for case, (graph, size, policy, seed, expected, at) in cases.items():
        print(case, graph, size, policy)
        with graph.source.compiled(size, last_batch=policy) as loader:
            state = loader.restore(restored[case])
            for batch in expected[at:]:
                state = assert_batch(loader, policy, state, batch)
        # Another batch size carries on from the same place.
        _, *place = expected[at - 1] if at else (None, 0, 0)
        rows = model.batches(graph, seed, 1, "fill")
        while at and list(next(rows)[1:]) != place:
            pass
        with graph.source.compiled(size + 2) as loader:
            batch, _ = loader.step(loader.restore(restored[case]))
        assert np.asarray(batch["x"]).tolist() == [next(rows)[0][0] for _ in range(size + 2)]
