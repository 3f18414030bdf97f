"""For each line of input, makes that many calls and answers. A negative number never ends."""

import itertools
import sys


def served():
    pass


print("ready", flush=True)
for line in sys.stdin:
    for _ in range(int(line)) if int(line) >= 0 else itertools.count():
        served()
    print("done", flush=True)
