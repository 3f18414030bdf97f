"""Holds the GIL for a second while it sleeps. Four threads want it for the last fifth of that."""

import ctypes
import threading
import time


def holds():
    ctypes.PyDLL(None).usleep(1_000_000)


threads = [threading.Thread(target=time.sleep, args=[0.8]) for _ in range(4)]
for thread in threads:
    thread.start()
holds()
