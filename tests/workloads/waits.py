"""Waits and works in several ways, in turns of 40 ms. Prints the wall time that each took."""

import gc
import hashlib
import json
import os
import threading
import time

TURN = 0.04
reader, writer = os.pipe()
lock = threading.Lock()
block = bytes(1 << 20)
objects = [[] for _ in range(100_000)]


def repeat(work):
    end = time.perf_counter() + TURN
    while time.perf_counter() < end:
        work()


def sleeps():
    time.sleep(TURN)


def reads():
    threading.Timer(TURN, os.write, [writer, b"x"]).start()
    os.read(reader, 1)


def locks():
    threading.Timer(TURN, lock.release).start()
    lock.acquire()


def computes():
    repeat(lambda: sum(range(1000)))


def hashes():
    repeat(lambda: hashlib.sha256(block))


def collects():
    repeat(gc.collect)


lock.acquire()
functions = [sleeps, reads, locks, computes, hashes, collects]
times = {function.__name__: 0.0 for function in functions}
for _ in range(8):
    for function in functions:
        start = time.perf_counter()
        function()
        times[function.__name__] += time.perf_counter() - start
print(json.dumps(times))
