"""`targets=True`, and what else passes through `pack`'s budgets and `pad`'s lengths."""

import numpy as np
import pytest

import jax_loader as jl
from tests.support import first_batch

LENGTHS = 5, 1, 19, 8, 2, 9, 16, 3
# Every token is unique, and is followed by the next integer within its document.
DOCUMENTS = [{"tokens": 100 * at + np.arange(length)} for at, length in enumerate(LENGTHS, 1)]
STEPS = {
    "concat": lambda it: it.pack(8, targets=True, window=3),
    "concat with bos": lambda it: it.pack(8, targets=True, bos=1, value=2),
    "split": lambda it: it.pack(8, strategy="best_fit", overlong="split", targets=True, bos=1),
    "budgets": lambda it: it.map(lambda own: own | {"a": [1]}).pack({"a": 2, "tokens": 20}, targets=True),
    "pad": lambda it: it.pad(20, targets=True, value=2),
    "left pad": lambda it: it.pad(20, fields=[*it[0].keys() - {"loss_mask"}], side="left", targets=True),
    "buckets": lambda it: it.pad(32, fields=[*it[0].keys() - {"loss_mask"}], buckets=[19], targets=True),
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("marks", [None, "loss_mask", "labels"])
def test_each_token_but_a_documents_first_is_a_target_once(step, marks):
    def marked(tokens):
        return {"loss_mask": tokens % 3 > 0, "labels": np.where(tokens % 3, tokens, -100)}[marks]

    documents = [it | ({marks: marked(it["tokens"])} if marks else {}) for it in DOCUMENTS]
    batch = first_batch(rows := STEPS[step](jl.from_sequence(documents)))
    mask, expected = batch["loss_mask"], np.concatenate([it["tokens"][1:] for it in DOCUMENTS])
    assert sorted(batch["targets"][mask]) == (expected[expected % 3 > 0] if marks else expected).tolist()
    assert (batch["targets"][mask] == batch["tokens"][mask] + 1).all()
    assert step == "buckets" or (first_batch(rows.select("targets"))["targets"] == batch["targets"]).all()


@pytest.mark.parametrize("keep_ends", [True, False])
def test_a_truncated_document_ends_where_it_is_cut(keep_ends):
    source = jl.from_sequence([{"text": "abcdef"}]).tokenize(str.encode, eos=1)
    for rows in (
        source.pad(4, truncate=True, keep_ends=keep_ends, targets=True),
        source.pack(4, strategy="best_fit", overlong="truncate", keep_ends=keep_ends, targets=True),
    ):
        assert rows[0]["targets"].tolist() == [98, 99, 1 if keep_ends else 100, 0]
        assert rows[0]["loss_mask"].tolist() == [True, True, True, False]


def test_each_dict_of_tokens_gets_its_own_targets():
    pairs = jl.from_sequence([{"chosen": {"tokens": [1, 2, 3]}, "rejected": {"input_ids": [4, 5]}}])
    for rows in (step(pairs, {"chosen": 4, "rejected": 3}, targets=True) for step in (jl.Source.pack, jl.Source.pad)):
        batch = next(iter(rows))
        assert (batch["chosen/targets"].tolist(), batch["rejected/targets"].tolist()) == ([2, 3, 0, 0], [5, 0, 0])


@pytest.mark.parametrize(
    ("record", "message"), [({"ids": [1]}, "needs a field 'tokens'"), ({"tokens": [1], "targets": [1]}, "Rename")]
)
@pytest.mark.parametrize("step", [jl.Source.pack, jl.Source.pad])
def test_targets_need_tokens_and_a_free_name(step, record, message):
    with pytest.raises(ValueError, match=message):
        step(jl.from_sequence([record]), 4, targets=True)[0]


@pytest.mark.parametrize("step", [jl.Source.pack, jl.Source.pad])
def test_a_loss_mask_is_padded_with_zeros_unless_it_is_named(step):
    source = jl.from_sequence([{"tokens": [5], "loss_mask": [True]}])
    assert [step(source, 2, value=9)[0][name].tolist() for name in source[0]] == [[5, 9], [True, False]]
    assert step(source, 2, value={"loss_mask": 1})[0]["loss_mask"].tolist() == [True, True]


def test_a_packed_row_lists_the_text_of_its_records():
    records = [{"tokens": [at] * 3, "x": [at], "name": f"n{at}", "tags": ["t"] * at, "raw": b"r"} for at in range(4)]
    rows = jl.from_sequence(records).pack({"tokens": 6, "x": 4})
    batch = next(iter(rows))
    assert (batch["name"], batch["tags"], batch["raw"]) == (["n0", "n1"], [[], ["t"]], [b"r", b"r"])
    with rows.compiled(2, host=["name", "tags", "raw"]) as loader:
        assert list(loader.step(loader.init())[0]["name"]) == [["n0", "n1"], ["n2", "n3"]]
    with pytest.raises(ValueError, match=r"host=\['name'\]"):
        first_batch(rows.select("tokens", "name"))
