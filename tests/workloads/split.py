"""split.py ROUNDS: spends 60, 30 and 10 ms a round in three functions. Prints what each took."""

import json
import os
import sys
from time import thread_time


def spin(seconds):
    start = thread_time()
    while thread_time() - start < seconds:
        for i in range(5_000):
            i * i
    return thread_time() - start


def sixty():
    return spin(0.06)


def thirty():
    return spin(0.03)


def ten():
    return spin(0.01 + float(os.environ.get("REGRESSION", "0")))


times = dict.fromkeys(["sixty", "thirty", "ten"], 0.0)
for _ in range(int(sys.argv[1])):
    for function in sixty, thirty, ten:
        times[function.__name__] += function()
print(json.dumps({**times, "total": thread_time()}))
