"""Five threads that work and sleep by turns, beside some that come and go. Prints the ids of the five."""

import threading
import time

ids = [threading.get_native_id()]


def serve():
    while True:
        end = time.thread_time() + 0.002
        while time.thread_time() < end:
            sum(range(500))
        time.sleep(0.003)


def start(target):
    thread = threading.Thread(target=target, daemon=True)
    thread.start()
    return thread


ids += [start(serve).native_id for _ in range(4)]
print(*ids, flush=True)
while True:
    start(lambda: time.sleep(0.001)).join()
