import json

import pytest

from jax_loader._storage.json_values import parse_json


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_encodings(encoding):
    assert parse_json(memoryview('{"é": [1]}'.encode(encoding))) == {"é": [1]}


def test_only_real_nesting_counts():
    value = [['\\"' + "[" * 500, "\\"], *[{}] * 500]
    assert parse_json(json.dumps(value)) == value
    assert parse_json("[" * 200 + "]" * 200)
    with pytest.raises(ValueError, match=r"is 201.*jl\.limits\.json_depth"):
        parse_json('["]]]\\\\",' + "[" * 200 + "]" * 201)
