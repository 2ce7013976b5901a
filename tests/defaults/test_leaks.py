"""Under default arguments, a record that was held out is never trained on."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jax_loader as jl
from tests.support import Counting, first_batch, numbers, write_photos

SHARES = {"train": 0.8, "val": 0.2}


def members(source, field="x", shares=SHARES, **options):
    parts = source.split(shares, **options).values()
    return [[value for row in part for value in np.ravel(row[field]).tolist()] for part in parts]


def assert_no_record_moved(before, after):
    assert all(set(old) & {*after[0], *after[1]} <= set(new) for old, new in zip(before, after, strict=True))
    assert 0.1 < len(after[1]) / (len(after[0]) + len(after[1])) < 0.3


def test_sides_last_when_a_file_is_added_and_a_line_deleted(tmp_path):
    (tmp_path / "b.txt").write_text("".join(f"{n}\n" for n in range(1000)))
    before = members(jl.read_text(tmp_path), "text")
    (tmp_path / "a.txt").write_text("one more\n")
    (tmp_path / "b.txt").write_text("".join(f"{n}\n" for n in range(1, 1000)))
    assert_no_record_moved(before, members(jl.read_text(tmp_path), "text"))


@pytest.mark.parametrize("stable", [None, True])
def test_sides_last_when_shards_are_renumbered(tmp_path, stable):
    def sides(count):
        (folder := tmp_path / str(count)).mkdir()
        for at, own in enumerate(np.array_split(np.arange(400 * count), count + 1)):
            pq.write_table(pa.table({"x": own}), folder / f"data-{at:05}-of-{count + 1:05}.parquet")
        return members(jl.read_parquet(folder), stable=stable)

    assert_no_record_moved(sides(2), sides(3))


def test_first_lines_of_files_with_one_name_do_not_share_a_side(tmp_path):
    for at in range(100):
        (tmp_path / str(at)).mkdir()
        (tmp_path / f"{at}/data.jsonl").write_text(f'{{"x": {at}}}\n')
    assert 10 <= len(members(jl.read_manifest(tmp_path))[1]) <= 30


def test_a_photo_keeps_its_side_when_it_is_saved_again_or_a_class_is_added(tmp_path):
    def names(folder):
        parts = jl.read_images(folder).split(SHARES).values()
        return [[it.key for it in first_batch(part.select("label"), host="origin")["origin"]] for part in parts]

    before = names(write_photos(tmp_path / "old", 90, size=(8, 8)))
    write_photos(tmp_path / "new", 90, size=(9, 9)), write_photos(tmp_path / "new", 9, ("ant",), (8, 8))
    assert_no_record_moved(before, names(tmp_path / "new"))


def test_renaming_or_reordering_parts_moves_no_record():
    sides = members(numbers(1000))
    assert members(numbers(1000), shares={"z": 0.8, "a": 0.2}) == sides
    assert members(numbers(1000), shares={"test": 0.2, "train": 0.8}) == sides[::-1]


def test_duplicates_share_a_side_and_parts_are_in_storage_order():
    train, val = members(jl.from_arrays({"x": np.arange(1000) % 250}))
    assert not set(train) & set(val)
    assert val == sorted(set(val)) * 4


def test_exact_shares_of_a_billion_rows_read_nothing():
    parts = jl.from_sequence(rows := Counting(10**9)).split(SHARES, stable=False)
    assert [len(part) for part in parts.values()] == [8 * 10**8, 2 * 10**8]
    assert not rows.reads


def episodes():
    return jl.from_sequence([{"x": 100 * at + np.arange(9)} for at in range(40)])


@pytest.mark.parametrize("stable", [None, False])
@pytest.mark.parametrize(
    ("build", "unit"),
    [
        (lambda: episodes().explode("x"), 100),
        (lambda: episodes().explode("x").window(4), 100),
        (lambda: episodes().explode("x").window(4).shuffle(), 100),
        (lambda: jl.from_arrays({"x": np.arange(400), "k": np.arange(400) // 10}).window(4, by="k"), 10),
        (lambda: jl.concat([source := numbers(100), source[:20], source[:20]]), 1),
        (lambda: numbers(100)[[*range(100), *range(30)]], 1),
    ],
)
def test_a_unit_stays_on_one_side(build, unit, stable):
    train, val = ({x // unit for x in part} for part in members(build(), stable=stable))
    assert train and val and not train & val


def test_rows_without_a_unit_cannot_be_split(tmp_path):
    np.arange(1000, dtype="<u2").tofile(tmp_path / "tokens.bin")
    overlapping = jl.read_tokens(tmp_path / "tokens.bin", 8, dtype="uint16", overlap=4)
    for source in numbers(1000).window(8), episodes().pack(32), overlapping:
        with pytest.raises(ValueError, match=r"same data in two parts.*Split first"):
            source.split(SHARES)
        assert sum(map(len, source.split(SHARES, allow_overlap=True).values())) == len(source)
