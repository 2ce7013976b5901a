"""Scans for other processes to import. Each file holds the id of the test's process."""

import os
import signal
import sys
import time

from jax_loader._base.errors import LoaderError
from jax_loader._base.limits import limits
from jax_loader._storage.scan_progress import report_progress


def is_moved(files, number):
    report_progress(0)
    return os.getpid() != int(files.read(number))


def describe(files, number):
    return number, is_moved(files, number), limits.json_depth


def with_modules(scan, files, number):
    return scan(files, number), "jax" in sys.modules


def failing(files, number):
    report_progress(0)
    if number == 2:
        raise LoaderError("file 2 is bad") from OSError("the cause")


def killed(files, number):
    if is_moved(files, number):
        os.kill(os.getpid(), signal.SIGKILL)
    return number


def endless(files, number):
    if is_moved(files, number):
        with open(f"{files.path(number)}.pid", "w") as file:
            file.write(str(os.getpid()))
    while True:
        report_progress(0.1)
        time.sleep(0.01)
