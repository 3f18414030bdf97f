"""slow_names.py FILE: for ever runs functions whose file names each have a page of FILE, which is all x."""

import ctypes
import itertools
import mmap
import os
import sys

from burning import burn

MAP_FIXED = 0x10

map_file = ctypes.CDLL(None).mmap
map_file.argtypes = [ctypes.c_long] * 6
map_file.restype = ctypes.c_long
file = os.open(sys.argv[1], os.O_RDONLY)
functions = []
for offset in range(0, os.fstat(file).st_size, mmap.PAGESIZE):
    scope = {"burn": burn}
    exec(compile("def slow():\n    burn(0.02)", f"{offset}{'x' * 20_000}.py", "exec"), scope)
    page = (id(scope["slow"].__code__.co_filename) + 8192) & -mmap.PAGESIZE
    assert map_file(page, mmap.PAGESIZE, mmap.PROT_READ, mmap.MAP_PRIVATE | MAP_FIXED, file, offset) == page
    functions.append(scope["slow"])
for function in itertools.cycle(functions):
    function()
