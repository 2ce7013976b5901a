import struct

import numpy as np
import pytest

from jax_loader._base.errors import LoaderError, RecordError
from jax_loader._formats.tokens.reader import read_tokens
from jax_loader._nodes.leaves.reader import ReaderTraits
from tests.formats.tables import rows

DOCUMENTS = [[1, 2, 3], [], [4, 5], [60000]]


def reader_of(paths, length, dtype=None, overlap=0, **options):
    return read_tokens(paths, length, dtype=dtype, overlap=overlap, **options)._node.reader


def write_megatron(prefix, sequences=DOCUMENTS, firsts=None, dtype=np.uint16):
    """Follows Megatron-LM's `_IndexWriter`, which cannot be imported without torch."""
    firsts = range(len(sequences) + 1) if firsts is None else firsts
    sizes = np.array([len(sequence) for sequence in sequences], np.int32)
    pointers = (np.cumsum(sizes, dtype=np.int64) - sizes) * np.dtype(dtype).itemsize
    code = {np.uint16: 8, np.int32: 4, np.int64: 5}[dtype]
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(sizes), len(firsts))
    prefix.with_suffix(".idx").write_bytes(header + sizes.tobytes() + pointers.tobytes() + np.int64(firsts).tobytes())
    np.array([token for sequence in sequences for token in sequence], dtype).tofile(prefix.with_suffix(".bin"))
    return prefix


def tokens(*arguments, **options):
    return [row["tokens"] for row in rows(reader_of(*arguments, **options))]


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", ">u2", "int64"])
def test_windows_of_flat_and_npy_files(tmp_path, dtype):
    np.arange(11).astype(dtype).tofile(tmp_path / "flat.bin")
    np.save(tmp_path / "a.npy", np.arange(11).astype(dtype))
    for reader in (reader_of(tmp_path / "flat.bin", 4, dtype), reader_of(tmp_path / "a.npy", 4)):
        assert len(reader) == 2
        column = reader.read(np.array([1, 0]), None)["tokens"]
        np.testing.assert_array_equal(column, np.int32([[4, 5, 6, 7], [0, 1, 2, 3]]), strict=True)
        assert reader.lengths(np.array([0, 1]), "tokens").tolist() == [4, 4]


def test_overlap_skips_no_target_and_windows_stay_in_their_file(tmp_path):
    for name, values in {"a": range(7), "b": [], "c": [9], "d": range(10, 14)}.items():
        np.uint16(values).tofile(tmp_path / f"{name}.bin")
    (tmp_path / "meta.pkl").write_bytes(b"nanoGPT's vocabulary")
    assert tokens(tmp_path, 3, "uint16", overlap=1) == [[0, 1, 2], [2, 3, 4], [4, 5, 6], [10, 11, 12]]
    assert reader_of(tmp_path, 3, "uint16", 1).key(3).endswith("d.bin, tokens 0 to 3")


def test_the_header_of_llm_c_is_not_tokens(tmp_path):
    header = np.zeros(256, np.int32)
    header[:3] = 20240520, 1, 4
    (tmp_path / "a.bin").write_bytes(header.tobytes() + np.uint16([5, 6, 7, 8]).tobytes())
    assert tokens(tmp_path, 2) == tokens(tmp_path, 2, "uint16") == [[5, 6], [7, 8]]


@pytest.mark.parametrize("name", ["", "a", "a.bin", "a.idx", "a.*", "a.{bin,idx}"])
def test_a_megatron_pair_by_any_name(tmp_path, name):
    write_megatron(tmp_path / "a")
    assert tokens(tmp_path / name, None) == DOCUMENTS
    assert tokens(tmp_path / name, 3) == [[1, 2, 3], [4, 5, 60000]]


def test_documents_are_plain_views_with_known_lengths(tmp_path):
    write_megatron(tmp_path / "a")
    write_megatron(tmp_path / "b", [[7], [8, 9], [10]], firsts=[0, 2, 3])
    reader = reader_of(tmp_path, None)
    assert reader.lengths(np.arange(6), "tokens").tolist() == [3, 0, 2, 1, 3, 1]
    (document,) = reader.read(np.array([4]), None)["tokens"]
    assert document.tolist() == [7, 8, 9]
    assert (type(document), document.dtype, document.flags.owndata) == (np.ndarray, np.uint16, False)


def test_documents_of_mixed_files_have_one_dtype(tmp_path):
    write_megatron(tmp_path / "a")
    write_megatron(tmp_path / "b", dtype=np.int64)
    reader = reader_of(tmp_path, None)
    assert [reader.read(np.array([at]), None)["tokens"][0].dtype for at in (0, 1, 4)] == [np.int32] * 3
    assert tokens(tmp_path, None) == DOCUMENTS * 2


def test_a_rewritten_index_is_read_again(tmp_path):
    assert tokens(write_megatron(tmp_path / "a", [[1], [2]]), None) == [[1], [2]]
    assert tokens(write_megatron(tmp_path / "a", [[1], [2]], firsts=[0, 2]), None) == [[1, 2]]


def test_rows_of_a_matrix_are_documents(tmp_path):
    np.save(tmp_path / "a", np.arange(6).reshape(2, 3))
    assert tokens(tmp_path, None) == [[0, 1, 2], [3, 4, 5]]
    assert tokens(tmp_path, 2) == [[0, 1], [2, 3], [4, 5]]


def test_the_window_is_part_of_the_identity(tmp_path):
    np.save(tmp_path / "a", np.arange(11))
    assert len({reader_of(tmp_path, *options).identity() for options in [(4,), (5,), (5, None, 1)]}) == 3


def test_a_token_past_int32_is_not_wrapped(tmp_path):
    np.uint32([1, 2**31]).tofile(tmp_path / "a.bin")
    with pytest.raises(RecordError, match=r"2,147,483,648, which is past int32. Check that dtype"):
        read_tokens(tmp_path, 2, dtype="uint32")[0]


@pytest.mark.parametrize(
    ("name", "length", "options", "error", "message"),
    [
        ("a.bin", 2, {}, ValueError, "does not say how its tokens are stored. Pass dtype='uint16'"),
        ("a.bin", 2, {"dtype": "uint32"}, LoaderError, "no whole number of uint32"),
        ("a.bin", 2, {"dtype": "float32"}, ValueError, "dtype must be an integer type"),
        ("a.bin", 9, {"dtype": "uint16"}, ValueError, "length=9, but the longest file .* has 3 tokens"),
        ("a.bin", None, {"dtype": "uint16"}, ValueError, "length=None asks for whole documents"),
        ("a.bin", 0, {}, ValueError, "length must be at least 1"),
        ("a.bin", 2.5, {}, TypeError, "must be an integer, not 2.5"),
        ("a.bin", 2, {"overlap": 2}, ValueError, "overlap must be"),
        ("pair", 2, {"dtype": "int32"}, ValueError, "says that it holds uint16"),
        ("floats.npy", 2, {}, LoaderError, "holds float64"),
        ("typo", 2, {}, FileNotFoundError, "typo does not exist"),
    ],
)
def test_refusals(tmp_path, name, length, options, error, message):
    np.uint16([1, 2, 3]).tofile(tmp_path / "a.bin")
    np.save(tmp_path / "floats", np.zeros(4))
    write_megatron(tmp_path / "pair")
    with pytest.raises(error, match=message):
        read_tokens(tmp_path / name, length, **options)


@pytest.mark.parametrize(
    ("suffix", "damage", "cause"),
    [
        (".bin", lambda data: data[:-2], "describes 12 bytes of tokens, but its .bin has 10"),
        (".idx", lambda data: data[:-1], "is truncated"),
        (".idx", lambda data: b"TNTIDX" + data, "not a Megatron index"),
        (".idx", lambda data: data[:18] + b"\xff" * 8 + data[26:], "is truncated"),
        (".idx", lambda data: data[:34] + b"\x04" + data[35:], "sequences do not follow one another"),
        (".idx", lambda data: data[:-8] + struct.pack("<q", 9), "documents are out of order"),
    ],
)
def test_a_damaged_pair(tmp_path, suffix, damage, cause):
    path = write_megatron(tmp_path / "a").with_suffix(suffix)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(LoaderError, match=rf"a\.idx .*{cause}"):
        read_tokens(tmp_path, None)


@pytest.mark.parametrize(("length", "overlap"), [(1, 0), (4, 0), (4, 1), (5, 3), (40, 1)])
def test_padded_tails_mark_every_token_once(tmp_path, length, overlap):
    files = np.split(np.arange(1, 46, dtype=np.uint16), np.cumsum([0, 1, 2, 3, 4, 5, 6, 7, 8]))
    for number, values in enumerate(files):
        values.tofile(tmp_path / f"{number}.bin")
    found = rows(reader := reader_of(tmp_path, length, "uint16", overlap, tail="pad", pad_value=-1))
    values, marked = (np.array([row[name] for row in found]) for name in ("tokens", "loss_mask"))
    assert values[marked].tolist() == list(range(1, 46))
    assert marked.any(1).all()
    assert [row for row in values.tolist() if -1 not in row] == (
        tokens(tmp_path, length, "uint16", overlap) if length < 10 else []
    )
    assert reader.lengths(np.arange(len(found)), "tokens").tolist() == [length] * len(found)


def test_dropped_tails_are_counted_and_overlap_is_declared(tmp_path):
    for count in 0, 2, 5, 6:
        np.save(tmp_path / f"{count}.npy", np.arange(count))
    assert reader_of(tmp_path, 3, overlap=1)._traits == ReaderTraits(overlaps=True, left_out=2)
    assert reader_of(tmp_path, 3, tail="pad")._traits == ReaderTraits()


def test_an_epoch_with_padded_tails_scores_every_target(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(18))
    with read_tokens(tmp_path / "a.npy", 4 + 1, overlap=1, tail="pad").compiled(4, last_batch="pad") as loader:
        batches = [batch for batch, _ in loader.epoch(loader.init())]
    targets = [np.asarray(batch["tokens"])[:, 1:][np.asarray(batch["loss_mask"])[:, 1:]] for batch in batches]
    assert np.concatenate(targets).tolist() == list(range(1, 18))


@pytest.mark.parametrize(
    ("length", "options", "message"),
    [(None, {"tail": "pad"}, "whole documents"), (4, {"tail": True}, "one of"), (4, {"pad_value": 1}, "tail='pad'")],
)
def test_tail_settings_that_cannot_apply_are_refused(tmp_path, length, options, message):
    with pytest.raises(ValueError, match=message):
        read_tokens(write_megatron(tmp_path / "a"), length, **options)
