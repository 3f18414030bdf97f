"""Spins until it gets a byte, then hands its CPU to a child for a second, and so on."""

import os
import select
import time

os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
if os.fork() == 0:
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    while True:
        pass
while True:
    print("spinning", flush=True)
    while not select.select([0], [], [], 0)[0]:
        pass
    os.read(0, 1)
    time.sleep(1)
