"""Two threads spin for a second, beside one that sleeps."""

import threading
import time


def spins():
    end = time.perf_counter() + 1
    while time.perf_counter() < end:
        for i in range(5000):
            i * i


def sleeps():
    time.sleep(1)


threads = [threading.Thread(target=target) for target in (sleeps, spins, spins)]
for thread in threads:
    thread.start()
