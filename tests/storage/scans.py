"""Scans for other processes to import. Each file holds the id of the test's process."""

import os
import signal
import time

from jax_loader._base.errors import LoaderError
from jax_loader._base.limits import limits


def is_moved(files, number):
    return os.getpid() != int(files.read(number))


def describe(files, number):
    return number, is_moved(files, number), limits.json_depth


def failing(files, number):
    if number == 2:
        raise LoaderError("file 2 is bad") from OSError("the cause")


def killed(files, number):
    if is_moved(files, number):
        os.kill(os.getpid(), signal.SIGKILL)
    return number


def endless(files, number):
    if not is_moved(files, number):
        return
    with open(f"{files.path(number)}.pid", "w") as file:
        file.write(str(os.getpid()))
    while True:
        time.sleep(0.01)
