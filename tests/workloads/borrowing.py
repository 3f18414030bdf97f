"""borrowing.py SETUP NAME=PATH...: runs SETUP, then functions that claim those paths as their source, then waits for input."""

import os
import sys
from time import thread_time

SOURCE = "def %s():\n end = thread_time() + 0.1\n while thread_time() < end: pass\n"

print("ready", flush=True)
sys.stdin.readline()
exec(sys.argv[1], {"os": os})
for name, path in (claim.split("=") for claim in sys.argv[2:]):
    names = {"thread_time": thread_time}
    exec(compile(SOURCE % name, path, "exec"), names)
    names[name]()
print("done", flush=True)
sys.stdin.readline()
