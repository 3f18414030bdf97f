"""A function that works for 1 ms, among 100,000 calls of an empty one. Prints its time."""

import sys
from time import thread_time


def empty():
    pass


def working():
    start = thread_time()
    while thread_time() - start < 0.001:
        for i in range(300):
            i * i
    return thread_time() - start


seconds = 0
for _ in range(500):
    seconds += working()
    for _ in range(200):
        empty()
print(seconds, file=sys.stderr)
