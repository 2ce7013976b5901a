"""Splits by name, group and stratum, and lists of indices."""

import shutil

import numpy as np
import pytest

import jax_loader as jl
from tests.support import first_batch, numbers, write_photos

SHARES = {"train": 0.7, "val": 0.2, "test": 0.1}


def sides(source, field="x", **options):
    parts = source.split(SHARES, **options)
    return {value: name for name, part in parts.items() for value in first_batch(part, host=field)[field].tolist()}


def test_no_photo_changes_sides_as_the_folder_grows_and_moves(tmp_path):
    write_photos(tmp_path / "old", 45), write_photos(tmp_path / "new", 80, ("cat", "dog", "emu"))
    write_photos(tmp_path / "new", 9, ("ant",), (40, 30))
    old, new = (sides(jl.read_images(tmp_path / at).select("image"), "image", stable=True) for at in ("old", "new"))
    assert len(new) == 89
    assert old.items() <= new.items()


def test_no_line_changes_sides_as_files_are_added_before_it(tmp_path):
    (tmp_path / "old").mkdir()
    (tmp_path / "old/b.txt").write_text("".join(f"b{at}\n" for at in range(3000)))
    (shutil.copytree(tmp_path / "old", tmp_path / "new") / "a.txt").write_text("a\n")
    old, new = (sides(jl.read_text(tmp_path / at), "text", stable=True) for at in ("old", "new"))
    assert old.items() < new.items()
    for name, share in SHARES.items():
        assert list(old.values()).count(name) / 3000 == pytest.approx(share, abs=0.03)
    assert old != sides(jl.read_text(tmp_path / "old"), "text", stable=True, seed=1)


def test_a_group_stays_together_in_any_data_and_any_type():
    def by_speaker(speakers):
        found = sides(
            jl.from_sequence([{"x": at, "s": s} for at, s in enumerate(speakers)]).select("x", "s").map(dict), by="s"
        )
        return {(int(np.ravel(speakers[at])[0]), side) for at, side in found.items()}

    assert len(ints := by_speaker(list(range(40)) * 3)) == 40
    assert ints < by_speaker([np.array([float(at)]) for at in reversed(range(60))])


def test_a_part_can_be_split_again():
    train = numbers(2000).split(SHARES, by="x")["train"]
    assert len(train.split(SHARES, by="x")["val"]) / len(train) == pytest.approx(0.2, abs=0.04)


def test_each_stratum_is_divided_in_the_shares():
    labels = np.repeat([0, 1, 2], [1000, 10, 37])
    parts = jl.from_arrays({"x": np.arange(1047), "label": labels}).shuffle().split(SHARES, stratify="label")
    batches = {name: first_batch(part) for name, part in parts.items()}
    for name, batch in batches.items():
        assert (abs(np.bincount(batch["label"]) - SHARES[name] * np.bincount(labels)) < 0.999).all()
    assert sorted(np.concatenate([batch["x"] for batch in batches.values()])) == list(range(1047))
    assert 300 < np.mean(batches["test"]["x"]) < 700


def test_refusals():
    with pytest.raises(ValueError, match="cannot go with stable or by"):
        numbers(9).split(SHARES, stable=True, stratify="x")
    with pytest.raises(ValueError, match=r"would be empty.* of 2 values of 'x'.*another seed"):
        jl.from_arrays({"x": [0, 1] * 9}).split(SHARES, by="x")
    with pytest.raises(ValueError, match=r"would be empty.* of 2 episodes.*stable=False"):
        jl.from_sequence([{"x": [1] * 50}, {"x": [2] * 50}]).explode("x").split(SHARES)
    with pytest.raises(jl.RecordError, match=r"record 1 .*'s' is null"):
        jl.from_sequence([{"s": 1}, {"s": None}]).split(SHARES, by="s")
    with pytest.raises(IndexError, match=r"indices\[2\] is -10"):
        numbers(9)[[0, -9, -10]]
    with pytest.raises(IndexError, match="each of the 9 records"):
        numbers(9)[np.ones(8, bool)]
    with pytest.raises(ValueError, match="slice before you shuffle"):
        numbers(9).shuffle()[[1]]


def test_indices_and_masks_are_copied():
    source = numbers(6)[indices := np.array([5, 0, 5, -2])]
    indices[:] = 0
    assert first_batch(source)["x"].tolist() == [5, 0, 5, 4]
    assert first_batch(numbers(6)[np.arange(6) % 2 == 1])["x"].tolist() == [1, 3, 5]
    assert not numbers(6)[[]]
