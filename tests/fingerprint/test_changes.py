"""Every reader, stored thing and kind of change: the new value or a refusal. A harmless change costs nothing."""

import contextlib
import gzip
import json
import os
import re
import shutil

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

import jax_loader as jl
from jax_loader._cache.writing import Shards
from jax_loader._nodes.passes import Pass
from jax_loader._storage import index
from tests.fingerprint.datasets import COUNT, DATASETS, lines, photos, put, written
from tests.processes import output_of

BEFORE, AFTER = 22, 23  # No sample of records has either.
# A state cannot look inside a user's reader, and it outlives a corrected caption or a cache that is written again.
NOT_IN_A_STATE = ("reader", "lerobot tasks", "cache")


@pytest.fixture(autouse=True)
def made(tmp_path, monkeypatch):
    """The names of the stored things that are made, or compared with their source."""

    def noted(owner, name, thing):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: (things.add(thing), original(*args))[1])

    things = set()
    monkeypatch.setenv("JAX_LOADER_CACHE", str(tmp_path / "stored"))
    noted(Pass, "_scan", "pass"), noted(index, "write_arrays", "index"), noted(Shards, "chunks", "cache")
    return things


def sevens(source, is_seven):
    return [at for at, record in enumerate(source) if is_seven(record)]


def passing(source, is_seven):
    return [bool(is_seven(record)) for record in source.filter(is_seven)]


def loader_of(source):
    return source.shuffle().map(lambda _: {"x": 0}).compiled(4, prefetch=0)


def store_all(source, is_seven, folder):
    assert sevens(source, is_seven) == sevens(source.cache(folder), is_seven) == [BEFORE]
    assert passing(source, is_seven) == [True]
    return loader_of(source).init()


def assert_nothing_stale(source, is_seven, folder, state, expected):
    assert sevens(source, is_seven) == expected
    assert passing(source, is_seven) == [True] * len(expected)
    with pytest.raises(jl.LoaderError, match=r"stale.*rebuild=True"):
        source.cache(folder)
    assert sevens(source.cache(folder, rebuild=True), is_seven) == expected
    if state is not None:
        with pytest.raises(jl.StateMismatchError):
            loader_of(source).restore(state)


@pytest.mark.parametrize("name", DATASETS)
def test_every_reader(name, made, tmp_path):
    _, read, is_seven, renamed = dataset = DATASETS[name]
    data, cache = written(dataset, tmp_path / "data", BEFORE), tmp_path / "cache"
    state = store_all(read(data), is_seven, cache)

    made.clear()
    store_all(read(data), is_seven, cache)
    assert not made

    copy = read(shutil.copytree(data, tmp_path / "copy", copy_function=shutil.copyfile))
    store_all(copy, is_seven, cache)
    loader_of(copy).restore(state)
    assert "cache" not in made

    written(dataset, data, AFTER)
    assert_nothing_stale(read(data), is_seven, cache, None, [AFTER])
    if name not in NOT_IN_A_STATE:
        with pytest.raises(jl.StateMismatchError):  # It has a sample of many files, with the first among them.
            loader_of(read(written(dataset, tmp_path / "other", 0))).restore(state)

    if renamed:
        state = loader_of(read(data)).init()
        os.rename(*(data / it for it in renamed))
        expected = AFTER + 32 if len(list(data.rglob("*.*"))) == 2 else AFTER - 1
        assert_nothing_stale(read(data), is_seven, cache, state, [expected])


@pytest.mark.parametrize("name", ["manifest", "folders"])
def test_other_classes(name, tmp_path):
    def read(*classes):
        if name == "folders":
            return jl.read_images(tmp_path / "data", classes=classes)
        return jl.read_manifest(tmp_path / "a.csv", label="label", classes=classes)

    labels = ["a"] * BEFORE + ["b", "c"] + ["d"] * (COUNT - AFTER - 1)
    put(tmp_path / "a.csv", lines(["label", *labels]))
    for label in "abcd":
        photos(tmp_path / "data" / label, [1] * labels.count(label))
    state = store_all(read(*"abcd"), is_one := lambda record: record["label"] == 1, tmp_path / "cache")
    assert_nothing_stale(read(*"acbd"), is_one, tmp_path / "cache", state, [AFTER])


def test_another_tokenizer(tmp_path):
    def read(*words):
        tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, unk_token="a"))
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        return jl.read_text(tmp_path / "a.txt").tokenize(tokenizer)

    put(tmp_path / "a.txt", lines(["a"] * BEFORE + ["b", "c"] + ["a"] * (COUNT - AFTER - 1)))
    state = store_all(read(*"abc"), is_one := lambda record: record["tokens"][0] == 1, tmp_path / "cache")
    assert_nothing_stale(read(*"acb"), is_one, tmp_path / "cache", state, [AFTER])


CODE = {
    "a constant": "def test(x): return x == N",
    "a global in a generator expression": "G = N\ndef test(x): return any(it == G for it in [x])",
    "a helper in one": "def bad(x): return x == N\ndef test(x): return any(bad(it) for it in [x])",
    "__call__": "class Test:\n def __call__(self, x): return x == N\ntest = Test()",
    "an attribute": "class Test:\n def __call__(self, x): return x == self.n\ntest = Test(); test.n = N",
    "a method": "class T:\n def own(self): return N\n def is_it(self, x): return x == self.own()\ntest = T().is_it",
    "functools.cache": "import functools\n@functools.cache\ndef test(x): return x == N",
    "a partial": "import functools, operator\ntest = functools.partial(operator.eq, N)",
    "a default": "def test(x, n=N): return x == n",
    "a closure": "test = (lambda n: lambda x: x == n)(N)",
    "a list": "L = [N]\ndef test(x): return x in L",
    "a nested dict": "C = {'a': {'b': {N}}}\ndef test(x): return x in C['a']['b']",
    "an array": "import numpy as np\nA = np.arange(99) == N\ndef test(x): return A[x]",
    "a pattern": "import re\nP = re.compile('N')\ndef test(x): return bool(P.fullmatch(str(x)))",
    "a namespace": "import argparse\nargs = argparse.Namespace(n=N)\ndef test(x): return x == args.n",
    "a function's attribute": "def test(x): return x == test.n\ntest.n = N",
    "records": "import numpy as np\nR = [{'a': np.array([N]), 'b': b''}]\ndef test(x): return x in R[0]['a']",
    "bytes": "B = [bytes([N])]\ndef test(x): return bytes([x]) in B",
    "a class's constant": "class C: n = N\ndef test(x): return x == C.n",
}
OUTSIDE = {
    "a file": "import pathlib\nP = pathlib.Path(FILE); P.write_text('N')\ndef test(x): return x == int(P.read_text())",
    "open": "with open(FILE, 'w') as f: f.write('N')\ndef test(x):\n with open(FILE) as f: return x == int(next(f))",
    "np.load": "from numpy import load as get, save\nsave(FILE, N)\ndef test(x): return x == get(FILE)",
    "the environment": "import os\nos.environ['a_value'] = 'N'\ndef test(x): return x == int(os.getenv('a_value'))",
}


@pytest.mark.parametrize("name", CODE | OUTSIDE)
def test_other_code(name, made, tmp_path, monkeypatch):
    def source(number, comment=""):
        program = re.sub(r"\bN\b", str(number), (CODE | OUTSIDE)[name])
        exec(f"{comment}{program}\nstep = lambda r: dict(x=test(int(r['x'])))", names := {"FILE": f"{tmp_path}/n.npy"})
        return jl.from_arrays({"x": np.arange(COUNT)}).map(names["step"])

    monkeypatch.setenv("a_value", "")
    state = store_all(source(BEFORE), is_true := lambda record: record["x"], tmp_path / "cache")
    made.clear()
    store_all(source(BEFORE, "# A comment.\n\n"), is_true, tmp_path / "cache")
    assert made == ({"pass", "cache"} if name in OUTSIDE else set())
    assert_nothing_stale(source(AFTER), is_true, tmp_path / "cache", None, [AFTER])
    loader_of(source(AFTER)).restore(state)  # A run may go on with a corrected function.


PROGRAM = """
import dataclasses, functools, re, sys, jax_loader as jl
from jax_loader._cache.writing import Shards
from jax_loader._nodes.passes import Pass
WORDS, PATTERN = {"1", "2", "3", "spam"}, re.compile("[0-8]")

@dataclasses.dataclass
class Keep:
    words: frozenset
    def __call__(self, record):
        HERE
        return any(word in self.words or word in {"a", "b", "c"} for word in record["text"].split())

@functools.cache
def length(text): return len(PATTERN.findall(text))

if sys.argv[2] == "again":
    Pass._scan = Shards.chunks = None
source = jl.read_text(sys.argv[1] + "/a.txt").filter(Keep(frozenset(WORDS)))
cached = source.map(lambda record: {"x": length(record["text"]) + (record["text"] in WORDS)}).cache(sys.argv[1] + "/c")
print(len(cached), cached.compiled(2).init())
"""


def test_a_new_process_with_other_lines_and_comments_makes_nothing_again(tmp_path, monkeypatch):
    put(tmp_path / "a.txt", lines(range(COUNT)))
    outputs = []
    for seed, (turn, text) in enumerate([("first", ""), ("again", '"""Why."""  # And a comment.\n')]):
        monkeypatch.setenv("PYTHONHASHSEED", str(seed))
        script = put(tmp_path / f"{turn}.py", PROGRAM.replace("HERE", text))
        outputs.append(output_of(str(script), str(tmp_path), turn))
    assert outputs[0] == outputs[1] and outputs[0].startswith("3 ")


def test_an_edit_that_changes_no_value_is_compared_once(made, tmp_path):
    source = jl.from_arrays({"x": np.arange(COUNT)})
    source.map(lambda record: {"x": record["x"] * 2}).cache(tmp_path / "cache", shard_records=10)
    for expected in {"cache"}, set():
        made.clear()
        assert source.map(lambda it: {"x": it["x"] + it["x"]}).cache(tmp_path / "cache")[BEFORE] == {"x": 44}
        assert made == expected


def test_a_version_stands_for_what_a_function_reads(made, tmp_path):
    source = jl.from_arrays({"x": np.arange(COUNT)}).map(lambda record: {"x": os.path.exists(str(record["x"]))})
    for expected in True, False:
        made.clear()
        source.cache(tmp_path / "cache", version=1)
        assert ("cache" in made) == expected


def test_a_stream_that_grows_is_noticed(tmp_path):
    def stream(count):
        return jl.from_iterable(lambda _: ({"x": at} for at in range(count)))

    stream(20).cache(tmp_path / "cache", shard_records=10)
    for count in 19, 21:
        with pytest.raises(jl.LoaderError, match="another number of records"):
            stream(count).cache(tmp_path / "cache")


@pytest.mark.parametrize("how", ["local", "compressed", "published"])
def test_an_index_of_a_file_that_kept_its_size_and_time(how, tmp_path):
    def write(*xs):
        text = lines(map(json.dumps, ({"x": x} for x in xs))).encode()
        os.utime(put(path, gzip.compress(text, 0) if how == "compressed" else text), (1e9, 1e9))

    path = tmp_path / "data" / ("a.jsonl.gz" if how == "compressed" else "a.jsonl")
    write(1, 2222)
    with index.publishing() if how == "published" else contextlib.nullcontext():
        assert list(jl.read_manifest(path)) == [{"x": 1}, {"x": 2222}]
    write(3333, 4)
    with pytest.warns(UserWarning, match="out of date") if how == "published" else contextlib.nullcontext():
        assert list(jl.read_manifest(path)) == [{"x": 3333}, {"x": 4}]
