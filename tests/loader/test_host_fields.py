import jax
import numpy as np
import pytest

import jax_loader as jl
from tests.support import encoded, first_batch, numbers

pytestmark = pytest.mark.filterwarnings("ignore:(Masked|Replaced) a bad record")
KEPT = ("id", "raw", "wide", "day", "ragged", "exact")


def record(at):
    kept = f"é{at}", b"a\0" * at, 2**40 + at, np.datetime64(f"2020-01-0{at + 1}"), np.arange(at), 1e9 + at / 8
    return {"x": at, "image": encoded(np.full((4, 4, 3), at, np.uint8)), **dict(zip(KEPT, kept, strict=True))}


def failing_on_two(r):
    return {"x": r["x"], "id": f"n{r['x']}", "y": 1 // (int(r["x"]) - 2)}


@pytest.mark.parametrize("transform", [None, jl.vision.eval(4), lambda s: {"x": s["x"] + 0}])
def test_fields_arrive_unchanged_and_padding_is_marked(transform):
    source = jl.from_sequence([record(at) for at in range(3)])
    source = source if transform else source.select("x", *KEPT)
    loader = source.compiled(4, host=KEPT, last_batch="pad", transform=transform, jax_transform=lambda b, _: b)
    batch, _ = loader.step(loader.init())
    assert isinstance(batch["x"], jax.Array)
    assert batch["valid"].tolist() == [True, True, True, False]
    assert [str(batch[name].dtype) for name in KEPT] == [
        "object",
        "object",
        "int64",
        "datetime64[D]",
        "object",
        "float64",
    ]
    for name in KEPT:
        np.testing.assert_equal(list(batch[name][:3]), [record(at)[name] for at in range(3)])
    assert (batch["id"][3], batch["wide"][3]) == (None, 0)
    assert not set(KEPT) & set(loader.spec)
    assert "id=é1" in repr(loader.show(loader.init()))


def test_a_name_stands_for_all_under_it_and_everything_may_stay():
    items = [{"meta": {"id": "a", "n": 2**63}}, {"meta": {"id": "b", "n": -1, "extra": 1}}]
    loader = jl.from_sequence(items).compiled(2, host="meta", nested=True)
    found = {name: column.tolist() for name, column in loader.step(loader.init())[0]["meta"].items()}
    assert found == {"id": ["a", "b"], "n": [2**63, -1], "extra": [None, 1]}


def test_a_batch_does_not_share_memory_with_the_data():
    items = [{"ragged": np.arange(3)}]
    first_batch(jl.from_sequence(items), host="ragged")["ragged"][0][:] = 0
    assert items[0]["ragged"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("policy", ["mask", "replace"])
def test_origins_are_those_of_the_delivered_rows(policy):
    batch = first_batch(numbers(6).map(failing_on_two), host=("id", "origin"), on_error=policy)
    delivered = [origin and origin.index for origin in batch["origin"]]
    assert delivered[2] not in (2, None) if policy == "replace" else delivered[2] is None
    assert batch["id"].tolist() == [None if at is None else f"n{at}" for at in delivered]


@pytest.mark.parametrize("name", KEPT[:5])
def test_the_error_for_such_a_field_points_to_host(name):
    with pytest.raises(ValueError, match=rf"compiled\(host=\['{name}'\]\)"):
        first_batch(jl.from_sequence([record(1), record(2)]).select(name))


def test_refusals():
    with pytest.raises(ValueError, match="host: there is no field 'y'"):
        numbers(4).compiled(2, host="y")
    with pytest.raises(ValueError, match="host: there is no field 'y'"):
        numbers(4).compiled(2, host="y", transform=lambda s: s).init()
    with pytest.raises(jl.RecordError, match="lacks the field 'y'"):
        first_batch(numbers(4).map(dict), host="y")
    with pytest.raises(ValueError, match="have a field of that name"):
        first_batch(jl.from_sequence([{"origin": "LHR"}]), host="origin")
    loader = numbers(4).compiled(2, host="x")
    with pytest.raises(ValueError, match="cannot hold the fields in host"):
        loader.scan(lambda carry, batch: (carry, 0), 0, loader.init(), 1)
    with pytest.raises(jl.LoaderError, match="host= are not JAX arrays"):
        jax.jit(loader.step)(loader.init())
