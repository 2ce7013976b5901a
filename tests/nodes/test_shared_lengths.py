"""Lengths that come from elsewhere than the documents in hand: other hosts, a published index, a background thread."""

import collections
import contextlib
import json
import os
import shutil
import threading
import time
from unittest import mock

import numpy as np
import pytest
import tokenizers

import jax_loader as jl
from jax_loader._cli.main import main
from jax_loader._nodes.pack import exchange, known, windows
from jax_loader._nodes.tokenize import Tokenize
from tests.hosts.measuring import WINDOW, packed, tokenizer_of, write_corpus
from tests.support import assert_same, run


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_LOADER_CACHE", str(tmp_path / "cache"))
    return write_corpus(tmp_path, shards=3, documents=200)


@pytest.fixture
def tokenised(monkeypatch):
    """The documents that each thread's name has tokenised."""
    counts, apply = collections.Counter(), Tokenize.apply

    def counting(self, rows, wanted):
        counts[threading.current_thread().name] += len(rows)
        return apply(self, rows, wanted)

    monkeypatch.setattr(Tokenize, "apply", counting)
    return counts


@contextlib.contextmanager
def as_host(number, count=3):
    with (
        mock.patch.object(exchange, "hosts", lambda: (number, count)),
        mock.patch.object(known, "hosts", exchange.hosts),
    ):
        yield


def planned(source, step, seed=0):
    """The state at a step. Seeking needs every length, and no row."""
    with source.compiled(4, prefetch=0) as loader:
        return loader.seek(loader.init(seed), step=step)


def publish(folder, *more):
    assert main(["index", str(folder), "--workers", "0", "--tokenizer", str(folder.parent), *more]) == 0


def test_a_host_that_sees_no_other_never_waits(corpus):
    expected = planned(packed(corpus), 60)
    with as_host(1), mock.patch.object(exchange, "time", wraps=time) as clock:
        assert planned(packed(corpus), 60) == expected
    assert clock.monotonic.called and not clock.sleep.called


def test_a_host_waits_once_for_one_that_has_died(corpus, monkeypatch, tokenised):
    expected, alone = planned(packed(corpus), 60), tokenised.total()
    with as_host(0):
        planned(packed(corpus), 20)
    tokenised.clear()
    waits, wait_for = [], exchange.Exchange.wait_for

    def timed(*arguments):
        with mock.patch.object(exchange, "time", wraps=time) as clock:
            found = wait_for(*arguments)
        waits.append(clock.sleep.called)
        return found

    monkeypatch.setattr(exchange, "_PATIENCE", 0.05)
    monkeypatch.setattr(exchange.Exchange, "wait_for", timed)
    with as_host(1):
        assert planned(packed(corpus), 60) == expected
    assert sum(waits) == 1 < len(waits)
    assert tokenised.total() < 0.85 * alone


@pytest.mark.parametrize("change", ["text", "tokenizer", "weights", "seed", "damage", "unwritable"])
def test_lengths_of_another_stream_are_never_taken(corpus, change):
    with as_host(0):
        planned(packed(corpus), 30)
    files, options = list((corpus / "cache/lengths").glob("*/*")), {}
    assert len(files) > 5
    if change == "text":  # The same size and the same time.
        times = os.stat(file := corpus / "a/0.jsonl")
        file.write_text(file.read_text().replace("a b", "aab"))
        os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    elif change == "tokenizer":
        (file := corpus / "tokenizer.json").write_text(file.read_text().replace("WhitespaceSplit", "Whitespace"))
    elif change == "weights":
        options = {"weights": {0: {"a": 2, "b": 1}, WINDOW + 3: {"a": 1, "b": 9}}}
    elif change == "damage":
        for file in files:
            file.write_bytes(file.read_bytes()[:-70] + b"\1" * 70)
    elif change == "unwritable":
        shutil.rmtree(corpus / "cache/lengths")
        (corpus / "cache/lengths").touch()
    with as_host(1):
        found = planned(packed(corpus, **options), 30, seed=int(change == "seed"))
    assert found == planned(packed(corpus, **options), 30, seed=int(change == "seed"))


def test_a_function_that_reads_a_file_is_shared_only_under_a_version(corpus):
    def source(version):
        cut = jl.read_manifest(corpus / "a").map(lambda r: {"tokens": [1] * int((corpus / "size").read_text())})
        return cut.shuffle().pack(8, window=WINDOW, version=version)

    (corpus / "size").write_text("3")
    with as_host(0):
        planned(source(None), 9)
        assert not (corpus / "cache/lengths").exists()
        planned(source(1), 9)
    assert (corpus / "cache/lengths").exists() and not list(corpus.glob("cache/passes/*.index"))
    (corpus / "size").write_text("5")
    with as_host(1):
        found = planned(source(1), 9)
    assert found == planned(source(None), 9)


def test_a_host_measures_no_document_again_in_later_epochs(corpus, tokenised):
    source = jl.read_manifest(corpus / "a").shuffle().tokenize(tokenizer_of(corpus)).pack(32, window=WINDOW)
    with as_host(0):
        found = planned(source, 300)
    assert found.epoch >= 2 and tokenised.total() <= 600 + 2 * WINDOW


def test_the_folder_stays_small(corpus, monkeypatch):
    monkeypatch.setattr(exchange, "_FILES", 1)
    with as_host(0, 2):
        planned(packed(corpus), 120)
    assert len(list((corpus / "cache/lengths").glob("*/*"))) == 16


CHAINS = {
    "mixed": lambda read, words: jl.mix({"a": read("a").shuffle(), "b": read("b").shuffle()}).tokenize(words, eos=1),
    "tokenised first": lambda read, words: read("a").tokenize(words, bos=2, eos=1).select("tokens").shuffle(),
    "renamed": lambda read, words: read("a").rename({"text": "body"}).tokenize(words, field="body").shuffle(block=50),
    "parts": lambda read, words: jl.concat([read("a")[7::2], read("b")]).shuffle().exclude([3]).tokenize(words),
    "striped": lambda read, words: jl.mix(
        {name: read(name).shuffle(block="auto", batch_size=4, stripes=2) for name in "ab"}
    ).tokenize(words),
}


@pytest.mark.parametrize("strategy", ["concat", "best_fit"])
@pytest.mark.parametrize("chain", CHAINS)
def test_published_lengths_plan_the_same_stream_with_no_tokenising(corpus, tokenised, chain, strategy):
    def source():
        documents = CHAINS[chain](lambda name: jl.read_manifest(corpus / name), tokenizer_of(corpus))
        return documents.pack(32, window=WINDOW, strategy=strategy)

    plain = source().compiled(4)
    expected, after = run(plain, plain.init(), 30)
    plain.close()
    publish(corpus / "a"), publish(corpus / "b")
    tokenised.clear()
    assert planned(source(), 30) == after and not tokenised
    with source().compiled(4) as loader:
        assert_same(run(loader, loader.init(), 30)[0], expected)


@pytest.mark.parametrize("other", ["tokenizer", "field", "map", "swapped"])
def test_published_lengths_serve_only_the_text_and_tokenizer_that_they_count(corpus, other):
    def source():
        read, words = jl.read_manifest(corpus / "c"), tokenizer_of(corpus)
        if other == "tokenizer":
            words = tokenizers.Tokenizer.from_str(words.to_str().replace("WhitespaceSplit", "Whitespace"))
        read = read.map(lambda r: {**r, "text": r["text"] * 2}) if other == "map" else read
        read = read.rename({"text": "title", "title": "text"}) if other == "swapped" else read
        return read.tokenize(words, field="title" if other == "field" else "text").select("tokens").shuffle().pack(8)

    (corpus / "c").mkdir()
    (corpus / "c/0.jsonl").write_text(
        "".join(json.dumps({"text": "a, b " * n, "title": "a"}) + "\n" for n in range(40))
    )
    expected = planned(source(), 4)
    publish(corpus / "c")
    assert planned(source(), 4) == expected


def test_shards_that_are_new_or_changed_are_measured_as_they_come(corpus, tokenised):
    publish(corpus / "a"), publish(corpus / "b")
    time.sleep(0.03)
    (corpus / "a/1.jsonl").write_text((corpus / "a/1.jsonl").read_text().replace("a b", "aab"))
    shutil.copy(corpus / "b/0.jsonl", corpus / "a/9.jsonl")
    tokenised.clear()
    with pytest.warns(UserWarning) as warned:
        found = planned(packed(corpus), 40)
    assert any("lengths published" in str(it.message) and "2 of 4 files" in str(it.message) for it in warned)
    partly = tokenised.total()
    tokenised.clear()
    publish(corpus / "a")
    assert tokenised.total() == 400
    for name in "ab":
        shutil.rmtree(corpus / name / ".jax_loader")
    tokenised.clear()
    assert planned(packed(corpus), 40) == found
    assert 0 < partly < tokenised.total() / 2


def test_published_lengths_survive_a_copy_and_mark_bad_records(corpus, tokenised, capsys):
    def loader(name):
        source = jl.read_manifest(corpus / name).tokenize(tokenizer_of(corpus), eos=1).shuffle()
        return source.pack(32, window=WINDOW, strategy="best_fit").compiled(4, on_error="mask", prefetch=0)

    with (corpus / "a/1.jsonl").open("a") as file:
        file.write('{"text": null}\n')
    words = sum(len((it["text"] or "").split()) for it in jl.read_manifest(corpus / "a")[:600] if it["text"])
    with pytest.warns(UserWarning, match="Masked"):
        expected, after = run(plain := loader("a"), plain.init(), 100)
    publish(corpus / "a", "--json")
    report = json.loads(capsys.readouterr().out)
    assert report["unreadable"] == 1 and words <= report["tokens"] < words + 30
    shutil.copytree(corpus / "a", corpus / "copy", copy_function=shutil.copy)
    tokenised.clear()
    copied = loader("copy")
    assert copied.seek(copied.init(), step=100) == after and not tokenised
    with pytest.warns(UserWarning, match="Masked"):
        assert_same(run(copied, copied.init(), 100)[0], expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--field", "text"], "Pass that too"),
        (["--tokenizer", "absent.json"], "no file absent.json"),
        (["--tokenizer", "a/0.jsonl"], "not a Hugging Face tokenizer"),
        (["--tokenizer", ".", "--field", "body"], "no field 'body'"),
    ],
)
def test_the_command_names_a_bad_argument(corpus, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(corpus)
    assert main(["index", "a", "--workers", "0", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_workers_divide_a_large_file(corpus, monkeypatch, tokenised):
    monkeypatch.setattr("jax_loader._storage.scanning._SPAN_BYTES", 3000)
    expected = planned(packed(corpus), 40)
    publish(corpus / "b")
    assert main(["index", str(corpus / "a"), "--workers", "1", "--tokenizer", str(corpus)]) == 0
    tokenised.clear()
    assert planned(packed(corpus), 40) == expected and not tokenised


@pytest.mark.parametrize("published", [False, True])
def test_the_next_window_is_read_before_a_step_needs_it(corpus, tokenised, published, monkeypatch):
    monkeypatch.setattr(windows, "_SLOW_CPU", 0)
    if published:
        publish(corpus / "a"), publish(corpus / "b")
    with packed(corpus, window=256).compiled(4, prefetch=1) as loader:
        tokenised.clear()
        state = run(loader, loader.init(), 3)[1]
        deadline = time.monotonic() + 60
        while tokenised["jax_loader map"] < 256 and time.monotonic() < deadline:
            time.sleep(0.01)
        assert tokenised["jax_loader map"] == 256
        assert sum(it.records for it in loader.progress(state).values()) < 128


def test_only_a_slow_window_is_worth_a_thread(monkeypatch):
    def tokens(record):
        threads.add(threading.current_thread().name)
        return {"tokens": [1, 2]}

    for seconds, expected in (60, False), (0, True):
        monkeypatch.setattr(windows, "_SLOW_CPU", seconds)
        monkeypatch.setattr(windows, "_SLOW_WALL", seconds)
        threads, source = set(), jl.from_arrays({"n": np.arange(64)}).map(tokens).pack(2, window=32)
        with source.compiled(4, threads=1) as loader:
            run(loader, loader.init(), 3)
            done = threading.Event()
            loader._compiled.runtime.background.submit(done.set)
            assert done.wait(60)
        assert ("jax_loader map" in threads) == expected


def test_a_failure_in_the_next_window_waits_for_its_step(monkeypatch):
    monkeypatch.setattr(windows, "_SLOW_CPU", 0)

    def tokens(record):
        if record["n"] == 40:
            raise jl.LoaderError("The disk is gone")
        return {"tokens": [1, 2]}

    with jl.from_arrays({"n": np.arange(64)}).map(tokens).pack(2, window=32).compiled(4) as loader:
        state = run(loader, loader.init(), 7)[1]
        with pytest.raises(jl.LoaderError, match="disk is gone"):
            run(loader, state, 2)


def test_published_lengths_plan_a_striped_run_through_its_changes(corpus, tokenised):
    def loader(excluded):
        rows = jl.read_manifest(corpus / "a").shuffle(block="auto", batch_size=4, stripes=2).exclude(excluded)
        return rows.tokenize(tokenizer_of(corpus)).pack(32, window=WINDOW).compiled(4, prefetch=0)

    def changed():
        new = loader(range(0, 600, 7))
        return new.seek(new.restore(saved, allow_changed=True), step=25)

    (corpus / "a/2.jsonl").rename(corpus / "later")
    old = loader([5])
    saved = run(old, old.init(), 3)[1]
    (corpus / "later").rename(corpus / "a/2.jsonl")
    expected = changed()
    assert loader(range(0, 600, 7)).progress(expected)["read_manifest"].records > 300
    publish(corpus / "a")
    tokenised.clear()
    assert changed() == expected and not tokenised
