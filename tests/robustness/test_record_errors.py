import errno
import pickle
import traceback

import numpy as np
import pytest
from nvidia.dali import fn

import jax_loader as jl
from jax_loader._base import retry
from tests.robustness.support import cropped, failing_on, labelled, signals
from tests.support import assert_same, run, write_photos


class Rows:
    def __init__(self, check):
        self.check = check

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return self.check({"x": index + 1, "label": 10 * (index + 1)})


def stepping(check):
    return jl.from_step(lambda key: 1, lambda x: (check({"x": x}), x + 1), length=24)


def iterating(check):
    return jl.from_iterable(lambda seed: (check({"x": x}) for x in range(1, 25)))


STAGES = {
    "read": lambda: jl.from_sequence(Rows(failing_on({7}))).compiled(4),
    "map": lambda: labelled().map(failing_on({7})).compiled(4),
    "random_map": lambda: labelled().random_map(lambda record, rng: failing_on({7})(record)).compiled(4),
    "dali": lambda: signals({7}).compiled(4, transform=cropped),
}


def failure(loader, state):
    with pytest.raises(jl.RecordError) as caught:
        loader.step(state)
    return caught.value


@pytest.mark.parametrize("stage", STAGES)
def test_a_failure_names_the_record_and_keeps_the_users_traceback(stage):
    with STAGES[stage]() as loader:
        state = loader.seek(loader.init(), step=1)
        error = failure(loader, state)
        assert error.origin == loader.origins(state)[2]
    assert "record 6 of from_" in str(error)
    printed = "".join(traceback.format_exception(error))
    if stage == "dali":
        assert "out of bounds" in error.reason.lower()
        assert "in cropped" in printed
    else:
        assert "ValueError: cannot parse 7" in error.reason
        assert "in parse_record" in printed
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


@pytest.mark.parametrize("stage", STAGES)
def test_the_same_state_fails_again_alike_and_the_others_work(stage):
    with STAGES[stage]() as loader:
        first = loader.init()
        bad, after = loader.seek(first, step=1), loader.seek(first, step=2)
        messages = set()
        for _ in range(3):
            assert loader.step(first)[0]["x"].tolist() == [1, 2, 3, 4]
            messages |= {str(failure(loader, bad)), str(failure(loader, bad))}
            assert run(loader, after, 4)[0]["x"].tolist() == list(range(9, 25))
    assert len(messages) == 1


def test_of_several_bad_records_the_first_is_named():
    with labelled().map(failing_on({5, 9, 20})).compiled(24, threads=4) as loader:
        assert {failure(loader, loader.init()).origin.index for _ in range(10)} == {4}


def test_a_failure_names_the_file(tmp_path):
    photos = jl.read_images(write_photos(tmp_path, 6))
    spoilt = (tmp_path / "dog" / "0004.jpg").read_bytes()

    def size(record):
        return {"size": len(record["image"]) // (record["image"] != spoilt)}

    with photos.map(size).shuffle().compiled(6) as loader:
        assert "dog/0004.jpg" in str(failure(loader, loader.init()))


@pytest.mark.filterwarnings("ignore:.*python_function")
def test_a_failure_in_a_python_operator_names_the_record_and_the_cause():
    def halve(x):
        if x == 3:
            raise ArithmeticError("three is odd")
        return x[None] // 2

    with labelled().compiled(4, transform=lambda s: {"x": fn.python_function(s["x"], function=halve)}) as loader:
        error = failure(loader, loader.init())
    assert error.origin.index == 2
    assert "three is odd" in error.reason


def test_an_iterator_survives_a_failure():
    broken = {7}
    with labelled().map(failing_on(broken)).compiled(4, prefetch=0) as loader:
        steps = loader.iterate(loader.init())
        next(steps)
        with pytest.raises(jl.RecordError):
            next(steps)
        broken.clear()
        assert next(steps)[0]["x"].tolist() == [5, 6, 7, 8]


@pytest.mark.parametrize(
    "source",
    [stepping, iterating, lambda check: stepping(dict).map(check).filter(lambda record: True).take(24)],
    ids=["from_step", "from_iterable", "filter"],
)
def test_upstream_of_a_stream_a_bad_record_always_raises(source):
    with source(failing_on({3})).compiled(4, on_error="mask") as loader:
        assert failure(loader, loader.init()).origin.index == 2


@pytest.mark.parametrize("policy", ["mask", "replace"])
def test_a_mistake_in_the_program_is_never_hidden(policy):
    loader = labelled().map(lambda record: None).compiled(4, on_error=policy)
    with loader, pytest.raises(jl.LoaderError, match="must return a dict"):
        loader.step(loader.init())


class Flaky:
    """Fails `times` times on record 6, as a disk or a network does."""

    def __init__(self, error, times):
        self.error, self.left, self.calls = error, times, 0

    def __call__(self, record):
        if record["x"] == 7:
            self.calls, self.left = self.calls + 1, self.left - 1
            if self.left >= 0:
                raise self.error
        return record


READERS = {
    "map": lambda check: labelled().map(check),
    "from_sequence": lambda check: jl.from_sequence(Rows(check)),
    "from_iterable": iterating,
    "from_step": stepping,
}
PASSING = [
    OSError(errno.EIO, "Input/output error"),
    OSError(errno.ESTALE, "Stale"),
    ConnectionResetError(),
    TimeoutError(),
]


@pytest.mark.parametrize("error", PASSING, ids=repr)
@pytest.mark.parametrize("reader", READERS)
def test_a_passing_failure_is_retried(no_pauses, reader, error):
    with READERS[reader](Flaky(error, 3)).compiled(8, on_error="mask", prefetch=0) as loader:
        batch, _ = loader.step(loader.init())
        assert batch["x"].tolist() == list(range(1, 9))
        assert batch["valid"].all()
        assert loader.stats().bad_records == 0


@pytest.mark.parametrize("policy", ["raise", "mask"])
@pytest.mark.parametrize("reader", READERS)
def test_a_lasting_failure_is_raised_and_is_no_bad_record(no_pauses, reader, policy):
    flaky = Flaky(PASSING[0], 10**6)
    with READERS[reader](flaky).compiled(8, on_error=policy, prefetch=0) as loader:
        with pytest.raises(jl.LoaderError, match=r"failed \d times.*Input/output error") as caught:
            loader.step(loader.init())
        assert not isinstance(caught.value, jl.RecordError)
        assert caught.value.__cause__ is PASSING[0]
        assert len(retry.PAUSES) < flaky.calls <= len(retry.PAUSES) + 2
        assert loader.stats().bad_records == 0
        flaky.left = 0
        assert loader.step(loader.init())[0]["x"].tolist() == list(range(1, 9))


def test_a_lasting_failure_is_not_replaced(no_pauses):
    loader = labelled().map(Flaky(PASSING[0], 10**6)).compiled(8, on_error="replace")
    with loader, pytest.raises(jl.LoaderError, match="Input/output error"):
        loader.step(loader.init())


def test_a_decoders_oserror_is_a_bad_record_and_is_not_retried():
    flaky = Flaky(OSError("image file is truncated"), 10**6)
    with labelled().map(flaky).compiled(8, prefetch=0) as loader:
        assert failure(loader, loader.init()).origin.index == 6
    assert flaky.calls == 1


def test_a_failure_inside_dali_changes_no_later_batch():
    with signals().compiled(4, transform=cropped) as clean, signals({7}).compiled(4, transform=cropped) as loader:
        loader.step(loader.init())  # Its guesses now hold the bad batch, and the good one behind it.
        after = loader.seek(loader.init(), step=2)
        assert_same(run(loader, after, 4)[0], run(clean, clean.seek(clean.init(), step=2), 4)[0])
        assert len(np.unique(run(loader, after, 4)[0]["signal"] % 1)) > 8
