"""Slow reads, failing reads, interrupts, seeks and several threads at once, against the run without them."""

import errno
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jax_loader as jl
from tests.robustness.support import cropped, interrupt, signals
from tests.support import assert_same

STEPS = 20
pytestmark = [
    pytest.mark.filterwarnings("ignore:(Masked|Replaced) a bad record", "ignore:from_iterable.* one live iterator"),
    # Python reports and drops an interrupt that lands in a finaliser.
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
]


class Disk:
    """Mostly quick, sometimes slow, sometimes failing, and now and then out for longer than the retries."""

    def __init__(self, seed):
        self.random, self.outage, self.faults = random.Random(seed), 0, 0

    def __call__(self, record):
        luck = self.random.random()
        if luck < 0.002 or self.outage > 0:
            self.outage = self.outage - 1 if self.outage > 0 else 15
        elif luck > 0.03:
            time.sleep(0.003 * (luck > 0.9))
            return record
        self.faults += 1
        raise OSError(errno.EIO, "Input/output error")


def noisy(record, rng):
    if record["x"] == 5:
        raise ValueError("bad")
    return {"x": record["x"], "noise": np.float32(rng.random())}


def counting(read):
    return jl.from_iterable(lambda seed: (read({"x": seed % 7 + x}) for x in range(13)))


def documents(read):
    return jl.from_sequence([{"tokens": np.arange(1 + x % 9)} for x in range(40)]).shuffle().map(read)


LOADERS = {
    "dali": lambda read: signals({7}).shuffle().map(read).compiled(5, transform=cropped, on_error="mask", threads=2),
    "map": lambda read: signals().shuffle().map(read).random_map(noisy).compiled(5, on_error="replace", threads=3),
    "direct": lambda read: signals().map(read).shuffle().compiled(5, prefetch=0, threads=3, last_batch="pad"),
    "streams": lambda read: jl.mix({"a": counting(read), "b": counting(read)}).take(22).compiled(4, last_batch="drop"),
    "packed": lambda read: documents(read).pack(8, window=6).compiled(3, prefetch=4),
}


def wander(loader, expected, seed, step):
    """Steps and seeks at random, trying again after each fault."""
    chance, at, state = random.Random(seed), 0, loader.init(1)
    for _ in range(40):
        if at == STEPS or chance.random() < 0.2:
            at = chance.randrange(STEPS)
            state = step(loader.seek, state, step=at)
        batch, state = step(loader.step, state)
        assert_same(batch, expected[at][0])
        assert state == expected[at][1]
        at += 1


def patiently(call, *arguments, **keywords):
    while True:
        try:
            return call(*arguments, **keywords)
        except jl.LoaderError as error:
            if isinstance(error, jl.RecordError) or "Input/output error" not in str(error):
                raise


class Keyboard:
    """Sends real SIGINTs at random moments. They raise only inside the loader's calls."""

    def __init__(self, seed):
        self.armed, self.caught, self.done = False, 0, threading.Event()
        self.thread = threading.Thread(target=self.press, args=(random.Random(seed),))

    def press(self, chance):
        while not self.done.wait(chance.expovariate(1 / 0.01)):
            interrupt()

    def handle(self, *_):
        if self.armed:
            self.armed = False
            raise KeyboardInterrupt

    def step(self, call, *arguments, **keywords):
        for attempt in range(4):
            try:
                self.armed = attempt < 3  # A slow machine must get through too.
                result = patiently(call, *arguments, **keywords)
                self.armed = False
                return result
            except KeyboardInterrupt:
                self.caught += 1


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", LOADERS)
def test_a_run_with_faults_equals_the_run_without(no_pauses, ctrl_c, kind, seed):
    with LOADERS[kind](dict) as clean:
        expected = list(clean.iterate(clean.init(1), STEPS))
    disk, keyboard = Disk(seed), Keyboard(seed)
    signal.signal(signal.SIGINT, keyboard.handle)
    with LOADERS[kind](disk) as loader, ThreadPoolExecutor(2) as pool:
        patiently(loader.init)
        others = [pool.submit(wander, loader, expected, f"{seed} {own}", patiently) for own in range(2 * seed)]
        keyboard.thread.start()
        try:
            wander(loader, expected, seed, keyboard.step)
            while not (keyboard.caught and disk.faults):
                wander(loader, expected, seed, keyboard.step)
        finally:
            keyboard.armed = False
            keyboard.done.set()
            keyboard.thread.join()
        for other in others:
            other.result()
