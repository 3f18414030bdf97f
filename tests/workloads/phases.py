"""Spends CPU time in the collector, in a library and at shutdown."""

import atexit
import gc
import json
import time


def repeat(work):
    end = time.thread_time() + 0.15
    while time.thread_time() < end:
        work()


def collects():
    repeat(gc.collect)


def encodes():
    repeat(lambda: json.dumps(kept[:1000], indent=1))


def leaves():
    repeat(lambda: sum(range(1000)))


kept = [[] for _ in range(50_000)]
collects()
encodes()
atexit.register(leaves)
