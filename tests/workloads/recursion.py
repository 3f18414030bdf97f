"""recursion.py SECONDS FLAT_SHARE: a recursion from 500 beside a flat loop. Prints their times."""

import json
import sys
from time import thread_time


def foo(x):
    total = 0
    for i in range(300):
        total += i * i
    if x > 0:
        foo(x - 1)
    for i in range(300):
        total -= i * i


def flat(seconds):
    end = thread_time() + seconds
    while thread_time() < end:
        for i in range(10_000):
            i * i


seconds, flat_share = map(float, sys.argv[1:])
times = {"foo": 0.0, "flat": 0.0}
while thread_time() < seconds:
    start = thread_time()
    foo(500)
    middle = thread_time()
    flat((middle - start) * flat_share / (1 - flat_share))
    times["foo"] += middle - start
    times["flat"] += thread_time() - middle
print(json.dumps({**times, "total": thread_time()}))
