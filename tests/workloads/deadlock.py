"""Two threads take two locks in opposite orders. Says when they have, and sleeps."""

import threading
import time

first, second = threading.Lock(), threading.Lock()
both = threading.Barrier(2)


def left():
    with first:
        both.wait()
        second.acquire()


def right():
    with second:
        both.wait()
        first.acquire()


def descend(depth):
    return descend(depth - 1) if depth else time.sleep(1000)


for target in left, right:
    threading.Thread(target=target, daemon=True).start()
time.sleep(0.3)
print("stuck", flush=True)
descend(200)
