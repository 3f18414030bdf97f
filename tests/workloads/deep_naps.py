"""Works and sleeps by turns, for ever, 5,000 frames deep."""

import sys
from time import sleep


def descend(depth):
    if depth > 1:
        return descend(depth - 1)
    print("ready", flush=True)
    while True:
        sum(range(50_000))
        sleep(0.0001)


sys.setrecursionlimit(100_000)
descend(5000)
