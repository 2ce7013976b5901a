"""What every reader of tables, arrays, text, tokens and COCO must do alike."""

import gzip
import json
import os
import pickle
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jax_loader import testing
from jax_loader._base.errors import LoaderError, RecordError
from jax_loader._formats.arrow.ipc import read_arrow
from jax_loader._formats.arrow.parquet import read_parquet
from jax_loader._formats.coco import read_coco
from jax_loader._formats.manifest.reader import read_manifest
from jax_loader._formats.numpy import read_numpy
from jax_loader._formats.text import read_text
from jax_loader._formats.tokens.reader import read_tokens
from tests import s3
from tests.formats.tables import records
from tests.formats.test_tokens import write_megatron

COUNT = 11
# How to open each dataset below a folder, and a file that its first record is read from.
READERS = {
    "parquet": (lambda top, **options: read_parquet(f"{top}/parquet", **options), "parquet/0.parquet"),
    "arrow": (lambda top, **options: read_arrow(f"{top}/arrow", **options), "arrow/0.arrow"),
    "csv": (lambda top, **options: read_manifest(f"{top}/a.csv", files=["path"], label="kind", **options), "0.jpg"),
    "jsonl": (lambda top, **options: read_manifest(f"{top}/a.jsonl", files=["path"], **options), "a.jsonl"),
    "numpy": (lambda top, **options: read_numpy(f"{top}/*.npz", **options), "0.npz"),
    "text": (lambda top, **options: read_text(f"{top}/text", **options), "text/0.txt"),
    "windows": (lambda top, **options: read_tokens(f"{top}/flat.bin", 4, dtype="u2", overlap=1, **options), "flat.bin"),
    "documents": (lambda top, **options: read_tokens(f"{top}/pair", None, **options), "pair.bin"),
    "coco": (lambda top, **options: read_coco(f"{top}/coco.json", top, **options), "0.jpg"),
}
every_reader = pytest.mark.parametrize("name", READERS)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    top = tmp_path_factory.mktemp("s3") / "bucket"
    for folder in ("parquet", "arrow", "text"):
        (top / folder).mkdir(parents=True)
    numbers = range(COUNT)
    lists = [list(range(n, n + 1 + n % 3)) for n in numbers]
    for n in numbers:
        (top / f"{n}.jpg").write_bytes(b"photo %d" % n)

    images = [{"bytes": None if n == 2 else b"x" * n, "path": f"{n}.jpg"} for n in numbers]
    for folder in "parquet", "arrow":
        shutil.copy(top / "2.jpg", top / folder)
    table = pa.table({"n": numbers, "ids": lists, "image": images, "word": pa.array("abcabcabcab").dictionary_encode()})
    for shard, (part, new) in enumerate([(table[:6], pa.ipc.new_stream), (table[6:], pa.ipc.new_file)]):
        pq.write_table(part, top / f"parquet/{shard}.parquet", row_group_size=4)
        with new(top / f"arrow/{shard}.arrow", table.schema) as writer:
            writer.write_table(part, max_chunksize=4)

    (top / "a.csv").write_text("path,kind,n\n" + "".join(f"{n}.jpg,{'ab'[n % 2]},{n}\n" for n in numbers))
    (top / "a.jsonl").write_text("".join(json.dumps({"path": f"{n}.jpg", "ids": lists[n]}) + "\n" for n in numbers))
    values = np.arange(COUNT * 2).reshape(-1, 2)
    np.savez(top / "0.npz", x=values[:6], y=np.asfortranarray(values[:6]))
    np.savez_compressed(top / "1.npz", x=values[6:], y=values[6:])
    (top / "text/0.txt").write_text("".join(f"line {n}\n" for n in numbers[:6]))
    (top / "text/1.txt.gz").write_bytes(gzip.compress("".join(f"line {n}\n" for n in numbers[6:]).encode()))
    np.arange(COUNT * 3 + 1, dtype=np.uint16).tofile(top / "flat.bin")
    write_megatron(top / "pair", lists)
    coco = {
        "categories": [{"id": 5, "name": "cat"}],
        "images": [{"id": n, "file_name": f"{n}.jpg", "width": 20, "height": 20} for n in numbers],
        "annotations": [{"image_id": n, "category_id": 5, "bbox": [x, 0, 2, 2]} for n in numbers for x in lists[n][1:]],
    }
    (top / "coco.json").write_text(json.dumps(coco))
    return top


@pytest.fixture(scope="module")
def server(data):
    with s3.serve(data.parent, live=False) as server:
        yield server


@every_reader
def test_conformance(data, name):
    source = READERS[name][0](data)
    assert len(source) == COUNT
    testing.check_source(source)


@every_reader
def test_s3_gives_the_same_records_and_takes_the_same_state(data, server, name):
    local, remote = READERS[name][0](data), READERS[name][0](server.url(data), storage_options=server.options)
    assert records(remote) == records(local)
    with local.map(lambda _: {"x": 1}).compiled(2) as here, remote.map(lambda _: {"x": 1}).compiled(2) as there:
        assert there.step(here.init())[1] == here.step(here.init())[1]


@pytest.mark.parametrize("read", [read_parquet, read_arrow])
def test_a_dropped_connection_changes_nothing(data, server, read):
    folder = data / read.__name__.removeprefix("read_")
    with s3.Proxy(server.port) as proxy:
        source = read(server.url(folder), storage_options=proxy.options)
        proxy.drops, proxy.drop_after = 2, 400
        assert records(source) == records(read(folder))
        assert proxy.drops == 0


@every_reader
def test_a_used_source_pickles(data, name):
    source = READERS[name][0](data)
    expected = records(source)
    assert records(pickle.loads(pickle.dumps(source))) == expected


@every_reader
def test_a_file_truncated_during_a_run_is_an_error(data, tmp_path, name):
    read, file = READERS[name]
    source = read(shutil.copytree(data, tmp_path / "copy"))
    assert source[0]
    os.truncate(tmp_path / "copy" / file, 0)
    with pytest.raises(LoaderError, match="has changed") as caught:
        source[0]
    assert not isinstance(caught.value, RecordError)


@pytest.mark.parametrize("values", [[1.0, None], [[1.0], None], [[1.0], [None]]], ids=["number", "list", "in a list"])
@pytest.mark.parametrize("padded", [False, True])
def test_a_null_in_a_batch_names_its_row_and_column(tmp_path, values, padded):
    pq.write_table(pa.table({"score": values, "ids": [[1], [2]]}), tmp_path / "a.parquet")
    source = read_parquet(tmp_path).pad(2) if padded else read_parquet(tmp_path)
    with source.compiled(2) as loader, pytest.raises(RecordError, match=r"a\.parquet, row 1.*'score'"):
        loader.step(loader.init())


@pytest.mark.parametrize("name", ["parquet", "arrow", "jsonl", "documents"])
def test_packing_is_planned_from_lengths(data, name):
    field = "tokens" if name == "documents" else "ids"
    source = READERS[name][0](data).select(field)
    tokens = [token for record in records(source) for token in record[field]]
    with source.rename({field: "tokens"}).pack(7).compiled(3) as loader:
        assert loader.steps_per_epoch == 1  # A stream's length would be unknown.
        assert np.ravel(loader.step(loader.init())[0]["tokens"]).tolist() == tokens
