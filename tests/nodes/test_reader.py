import errno

import numpy as np
import pytest

import jax_loader as jl


class Squares(jl.Reader):
    location = "squares.db"

    def __init__(self, count=12, version=1, fault=None):
        self.count, self.version, self.fault, self.asked = count, version, fault, []

    def __len__(self):
        return self.count

    def read(self, indices, wanted):
        self.asked.append((len(indices), wanted))
        if self.fault and 5 in indices:
            raise self.fault
        return {"x": indices.copy(), "square": [int(index) ** 2 for index in indices]}

    def identity(self):
        return self.version

    def key(self, index):
        return f"row {index}"


def first(reader, size=12, **options):
    loader = jl.from_reader(reader).compiled(size, prefetch=0, **options)
    return loader.step(loader.init())[0]


def test_a_reader_keeps_every_guarantee():
    assert first(Squares())["square"].tolist() == [n * n for n in range(12)]
    jl.testing.check_source(jl.from_reader(Squares()).shuffle())


def test_it_is_asked_once_a_batch_and_only_for_the_fields_in_use():
    loader = jl.from_reader(reader := Squares()).select("x").compiled(6, prefetch=0)
    _, state = loader.step(loader.init())
    reader.asked.clear()
    assert list(loader.step(state)[0]) == ["x"]
    assert reader.asked == [(6, ("x",))]


def test_an_exception_is_a_bad_record_named_by_its_key():
    with pytest.raises(jl.RecordError, match=r"(?s)row 5.*Squares.read raised KeyError"):
        first(Squares(fault=KeyError("gone")))
    with pytest.warns(UserWarning, match="row 5"):
        assert np.flatnonzero(~first(Squares(fault=KeyError("gone")), on_error="mask")["valid"]).tolist() == [5]


def test_a_loader_error_is_never_masked():
    with pytest.raises(jl.LoaderError, match="the database has gone"):
        first(Squares(fault=jl.LoaderError("the database has gone")), on_error="mask")


def test_a_failing_disk_is_never_masked(monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    with pytest.raises((jl.LoaderError, OSError), match="Input/output") as raised:
        first(Squares(fault=OSError(errno.EIO, "Input/output error")), on_error="mask")
    assert not isinstance(raised.value, jl.RecordError)


@pytest.mark.parametrize("other", [Squares(version=2), Squares(count=13)])
def test_a_state_is_refused_for_other_data(other):
    state = jl.from_reader(Squares()).compiled(4).init()
    assert jl.from_reader(Squares()).compiled(4).step(state)[0]["x"].tolist() == [0, 1, 2, 3]
    with pytest.raises(jl.StateMismatchError):
        jl.from_reader(other).compiled(4).step(state)


@pytest.mark.parametrize("answer", [{"x": [1]}, {"x": 3}, [{"x": 1}] * 12])
def test_an_answer_of_the_wrong_shape_names_the_method(answer):
    class Wrong(Squares):
        def read(self, indices, wanted):
            return answer

    with pytest.raises((jl.LoaderError, TypeError), match=r"Wrong\.read"):
        first(Wrong())


def test_the_class_itself_is_refused():
    with pytest.raises(TypeError, match="an instance of a subclass"):
        jl.from_reader(Squares)


def test_a_readers_own_attributes_do_not_confuse_a_cache(tmp_path):
    reader = Squares()
    reader.files = reader._files = ["a", "b"]
    reader.classes = ["even", "odd"]
    cached = jl.from_reader(reader).cache(tmp_path / "cache")
    assert (cached[3]["square"], cached.classes) == (9, ["even", "odd"])
