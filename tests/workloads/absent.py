"""Runs a function whose file name lies partly in a page that the kernel cannot read. Prints its time."""

import ctypes
import json
import mmap
import os
import time

from burning import burn

scope = {"burn": burn}
exec(compile("def absent():\n    return burn(0.4)", "x" * 20_000 + ".py", "exec"), scope)
page = ctypes.c_void_p((id(scope["absent"].__code__.co_filename) + 8192) & -4096)
mprotect = ctypes.CDLL(None).mprotect
assert mprotect(page, 4096, 0) == 0
seconds = scope["absent"]()
mprotect(page, 4096, mmap.PROT_READ | mmap.PROT_WRITE)
print(json.dumps({"absent": seconds}), flush=True)
# The daemon can read a name only while the process lives, so no code may run just before it ends.
time.sleep(0.2)
os._exit(0)
