"""Calls 100 functions once each and drops them. The kernel cannot read all of their file's name."""

import ctypes
import mmap

file = "x" * 20_000 + ".py"
scope = {}
exec(compile("".join(f"def once_{index}(): pass\n" for index in range(100)), file, "exec"), scope)
page = ctypes.c_void_p((id(scope["once_0"].__code__.co_filename) + 8192) & -4096)
mprotect = ctypes.CDLL(None).mprotect
assert mprotect(page, 4096, 0) == 0
for index in range(100):
    scope.pop(f"once_{index}")()
    scope[index] = [bytes(size) for size in range(100, 300, 8)]
mprotect(page, 4096, mmap.PROT_READ | mmap.PROT_WRITE)
