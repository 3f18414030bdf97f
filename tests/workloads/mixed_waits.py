"""Threads that live 8 s each, and mix short waits, long waits and work at one native place.

Prints each one's lifetime under its id, and the wall time of each function.
"""

import json
import random
import threading
import time

LIFETIME = 8
measured = {"brief": 0.0, "long": 0.0, "busy": 0.0}


def brief(_):
    time.sleep(0.002)


def long(left):
    time.sleep(min(left, 0.2))


def busy(_):
    end = time.thread_time() + 0.0005
    while time.thread_time() < end:
        pass


def live(born, weights):
    times, choices = dict.fromkeys([brief, long, busy], 0.0), random.Random(sum(weights))
    while (left := born + LIFETIME - time.monotonic()) > 0:
        [function] = choices.choices(list(times), weights)
        start = time.monotonic()
        function(left)
        times[function] += time.monotonic() - start
    for function, seconds in times.items():
        measured[function.__name__] += seconds
    measured[threading.get_native_id()] = time.monotonic() - born


threads = []
for weights in [(49 + n, 1, 0) for n in range(9)] + [(1, 0, 1 + n) for n in range(3)]:
    threads.append(threading.Thread(target=live, args=(time.monotonic(), weights)))
    threads[-1].start()
for thread in threads:
    thread.join()
print(json.dumps(measured))
