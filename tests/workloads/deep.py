"""deep.py DEPTH SECONDS: spins in `bottom`, below DEPTH frames of `descend`."""

import sys
from time import thread_time


def bottom(seconds):
    end = thread_time() + seconds
    while thread_time() < end:
        for i in range(10_000):
            i * i


def descend(depth, seconds):
    if depth > 1:
        descend(depth - 1, seconds)
    else:
        bottom(seconds)


sys.setrecursionlimit(100_000)
descend(int(sys.argv[1]), float(sys.argv[2]))
