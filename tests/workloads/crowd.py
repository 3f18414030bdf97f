"""Calls from threads, a forked child and a child that runs this again. Prints its own count."""

import os
import subprocess
import sys
import threading

CALLS = 3_000


def called():
    pass


def caller():
    for _ in range(CALLS):
        called()


if sys.argv[1:]:
    caller()
    sys.exit()
threads = [threading.Thread(target=caller) for _ in range(4)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
if os.fork() == 0:
    caller()
    os._exit(0)
os.wait()
subprocess.run([sys.executable, "-S", __file__, "child"], check=True)
print(CALLS * 6, file=sys.stderr)
sys.exit(3)
