"""callback.py LIBRARY SECONDS: Python calls C, which calls Python, which reads from the kernel."""

import ctypes
import os
import sys
from time import thread_time


def callback():
    source = os.open("/dev/urandom", os.O_RDONLY)
    while thread_time() < float(sys.argv[2]):
        os.read(source, 1 << 20)


def caller():
    ctypes.CDLL(sys.argv[1]).relay_outer(ctypes.CFUNCTYPE(None)(callback))


caller()
