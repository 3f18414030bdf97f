"""The server's own clock: the time that has been spent inside each handler."""

import ctypes
import functools
import threading
import time
from collections import Counter
from contextlib import contextmanager

_seconds = Counter()
_lock = threading.Lock()
_usleep = ctypes.CDLL(None).usleep


@contextmanager
def timed(name):
    start = time.perf_counter()
    yield
    seconds = time.perf_counter() - start
    with _lock:
        _seconds[name] += seconds


def take():
    with _lock:
        taken = dict(_seconds)
        _seconds.clear()
    return taken


def compute(seconds=0.02):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(range(1000))


def block():
    """Holds its thread up, even under gevent."""
    _usleep(20_000)


def decorate(handler):
    @functools.wraps(handler)
    def wrapper(*arguments, **named):
        return handler(*arguments, **named)

    return wrapper
