"""Exit and fork, each in an interpreter of its own."""

import pytest

from tests.robustness.support import python

pytestmark = pytest.mark.xdist_group("exit and fork")  # Or each worker would make the `forks` fixture.

BUSY_DALI = """
    import threading, time
    import numpy as np
    from nvidia.dali import fn
    import jax_loader as jl

    def heavy(s):
        image = fn.resize(fn.noise.gaussian(s["image"]), size=(700, 700))
        return {"image": fn.resize(fn.gaussian_blur(image, sigma=4), size=(8, 8))}

    images = jl.from_arrays({"image": np.ones((64, 32, 32, 3), np.uint8)})
    loader = images.compiled(8, transform=heavy, prefetch=3)
    _, state = loader.step(loader.init())
"""


def test_exit_is_silent_and_waits_for_no_map():
    result = python(
        BUSY_DALI
        + """
    def forever(record):
        entered.set()
        time.sleep(10**6)

    def feed(loader):
        for _ in loader.iterate(loader.init()):
            pass

    entered = threading.Event()
    for own in (images.map(forever).compiled(4), images.compiled(2, transform=heavy), images.compiled(2)):
        threading.Thread(target=feed, args=(own,), daemon=True).start()
    entered.wait()
    abandoned = images.compiled(8, transform=heavy)
    abandoned.step(state)
    del abandoned
    loader.step(state)
    print("done")
    """
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "done\n", "")


def test_exit_outlasts_a_long_dali_run():
    result = python(
        """
        import threading, time
        import numpy as np
        from nvidia.dali import fn
        import jax_loader as jl

        def slow(x):
            if x == 1:
                entered.set()
                time.sleep(2)
            return x

        entered = threading.Event()
        import warnings
        warnings.filterwarnings("ignore", ".*python_function")
        transform = lambda s: {"x": fn.python_function(s["x"], function=slow)}
        loader = jl.from_arrays({"x": np.arange(9)}).compiled(1, transform=transform)
        loader.step(loader.init())
        entered.wait()
        raise SystemExit(3)
        """
    )
    assert (result.returncode, result.stderr) == (3, "")


@pytest.fixture(scope="module")
def forks():
    result = python(
        BUSY_DALI
        + """
    import gc, multiprocessing, os, signal, sys, warnings
    warnings.filterwarnings("ignore", ".*fork")  # JAX and Python each warn of any fork.

    def forked(name, action):
        loader.step(state)  # Its guesses are in flight.
        sys.stdout.flush()
        if not (child := os.fork()):
            signal.alarm(30)
            try:
                print(name, action())
            except jl.LoaderError as error:
                print(name, error)
            sys.exit(0)
        print(name, "exit", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

    def drop():
        loader.close()
        del globals()["loader"]
        return gc.collect() >= 0

    forked("step", lambda: loader.step(state))
    forked("new", lambda: images.compiled(2).init())
    forked("drop", drop)
    forked("look", lambda: (int(images[3]["image"].sum()), state.step, loader.stats().steps))
    loader.step(state)
    with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
        print("pool", pool.map(abs, range(-3, 0), 1))
        pool.close()
        pool.join()
    print("parent", loader.step(state)[1].step)
    """
    )
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


@pytest.mark.parametrize("name", ["step", "new"])
def test_a_forked_child_is_told_to_spawn(forks, name):
    assert f"{name} This process was forked after a loader had started" in forks
    assert f"{name} exit 0" in forks


def test_a_forked_child_may_drop_a_loader_and_look_at_data(forks):
    assert "drop True\ndrop exit 0" in forks
    assert "look (3072, 1, 5)\nlook exit 0" in forks


def test_a_fork_pool_ends_cleanly_and_the_parent_carries_on(forks):
    assert forks.endswith("pool [3, 2, 1]\nparent 2\n")


def test_a_child_forked_before_any_loader_starts_can_load():
    result = python(
        """
        import multiprocessing
        import numpy as np
        import jax_loader as jl

        loader = jl.from_arrays({"x": np.arange(9)}).map(dict).compiled(3)

        def batch(step):
            return loader.step(loader.seek(loader.init(), step=step))[0]["x"].tolist()

        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(pool.map(batch, [0, 2]))
        """
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "[[0, 1, 2], [6, 7, 8]]\n", "")
