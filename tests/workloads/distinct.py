"""distinct.py PROGRAM FIRST COUNT: runs and deletes that many different copies of lives.c."""

import os
import sys

program, first, count = sys.argv[1], *map(int, sys.argv[2:])
with open(program, "rb") as file:
    image = file.read()
for number in range(first, first + count):
    path = f"{program}-{number}"
    with open(os.open(path, os.O_CREAT | os.O_WRONLY, 0o755), "wb") as file:
        file.write(image.replace(b"placeholder", b"copy_%06d" % number))
    os.waitpid(os.posix_spawn(path, [path, "spin", "0.002"], {}), 0)
    os.unlink(path)
